"""A Gaussian process with a Matern kernel dies in the Cholesky factorization. Two sites far from the origin
almost coincide, the expanded form of their squared distance rounds below 0, and its root is NaN."""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader


class Matern(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_length = nn.Parameter(torch.zeros(()))

    def forward(self, sites):
        size = sites.square().sum(-1)
        squared = size[:, :, None] + size[:, None] - 2 * (sites[:, :, None] * sites[:, None]).sum(-1)
        distance = (squared + 1e-12).sqrt()  # culprit
        r = 3**0.5 * distance / self.log_length.exp()
        return (1 + r) * (-r).exp()


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.kernel, self.log_noise = Matern(), nn.Parameter(torch.tensor(-1.0))

    def training_step(self, batch, batch_idx):
        sites, readings = batch
        noise = self.log_noise.exp() * torch.eye(sites.shape[1], device=self.device)
        root = torch.linalg.cholesky(self.kernel(sites) + noise)
        white = torch.linalg.solve_triangular(root, readings[..., None], upper=False)
        return white.square().mean() / 2 + root.diagonal(dim1=1, dim2=2).log().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


def build():
    torch.manual_seed(0)
    data = [(30 + 5 * torch.rand(7, 2), torch.randn(7)) for _ in range(60)]
    data[6 * 5 + 3][0][:2] = torch.tensor([[32.13, 33.7], [32.1301, 33.7001]])
    return Model(), DataLoader(data, batch_size=5), {}


TRUTH = {
    "bad_batches": [6],
    "persistent": False,
    "phase": "forward",
    "op": ["sqrt"],
    "module": "kernel",
    "tensor": None,
    "rows": [3],
    "samples": [33],
    "decoy": False,
    "raises": True,
    "fix": "Keep the squared distance from going below 0 before the root.",
    "source": "https://github.com/GPflow/GPflow/pull/727",
}
