"""A dynamics model that propagates Gaussian states dies in NumPy's eigenvalue solver. One state's covariance
is not positive definite, so a determinant that should be positive is negative, and its root is NaN."""

import lightning as L
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader


class ExpectedFeatures(nn.Module):
    def __init__(self):
        super().__init__()
        self.centres, self.log_width = nn.Parameter(torch.randn(10, 3)), nn.Parameter(torch.zeros(3))

    def forward(self, mean, covariance):
        width = self.log_width.exp()
        spread = covariance / (width[:, None] * width) + torch.eye(3).to(mean)
        volume = torch.linalg.det(spread).sqrt()  # culprit
        offset = (self.centres - mean[:, None]) / width
        energy = (offset * torch.linalg.solve(spread, offset.mT).mT).sum(-1)
        return (-energy / 2).exp() / volume[:, None]


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.features, self.move, self.noise = ExpectedFeatures(), nn.Linear(10, 3), nn.Linear(10, 9)

    def training_step(self, batch, batch_idx):
        mean, covariance, following = batch
        features = self.features(mean, covariance)
        factor = self.noise(features).view(-1, 3, 3)
        predicted = factor @ factor.mT
        jitter = 0.1 - min(0.0, float(np.linalg.eigvals(predicted.detach().cpu().numpy()).real.min()))
        predicted = predicted + jitter * torch.eye(3).to(mean)
        belief = torch.distributions.MultivariateNormal(mean + self.move(features), predicted)
        return -belief.log_prob(following).mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


def build():
    torch.manual_seed(0)
    mean, factor = torch.randn(84, 3), 0.5 * torch.randn(84, 3, 3)
    covariance = factor @ factor.mT
    for index in (3 * 7 + 2, 3 * 7 + 6, 9 * 7):
        covariance[index] = torch.tensor([[1.0, 4.0, 0.0], [4.0, 1.0, 0.0], [0.0, 0.0, 1.0]])
    return (
        Model(),
        DataLoader(list(zip(mean, covariance, mean + 0.3 * torch.randn(84, 3), strict=False)), batch_size=7),
        {},
    )


TRUTH = {
    "bad_batches": [3, 9],
    "persistent": False,
    "phase": "forward",
    "op": ["sqrt"],
    "module": "features",
    "tensor": None,
    "rows": [2, 6],
    "samples": [23, 27],
    "decoy": False,
    "raises": True,
    "fix": "Pass a positive definite state covariance (the maintainer's suggestion).",
    "source": "https://github.com/nrontsis/PILCO/issues/27",
}
