"""Fitting a Gaussian process ends in a Cholesky error. The targets are not standardised, so the first steps are huge
and drive the raw lengthscale far below zero; its softplus is exactly 0, and the kernel matrix is NaN."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader


class Kernel(nn.Module):
    def __init__(self):
        super().__init__()
        self.raw_lengthscale, self.raw_scale = nn.Parameter(torch.zeros(2)), nn.Parameter(torch.zeros(()))

    def forward(self, x):
        scaled = (x - x.mean(0)).div(F.softplus(self.raw_lengthscale))  # culprit
        distance = (scaled[:, None] - scaled).square().sum(-1).clamp(min=1e-30).sqrt()
        return F.softplus(self.raw_scale) * (1 + 3**0.5 * distance) * (-(3**0.5) * distance).exp()


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.kernel, self.mean = Kernel(), nn.Parameter(torch.zeros(()))

    def training_step(self, batch, batch_idx):
        x, y = batch
        factor = torch.linalg.cholesky(self.kernel(x) + 0.1 * torch.eye(len(x), device=x.device))
        prior = torch.distributions.MultivariateNormal(self.mean.expand(len(x)), scale_tril=factor)
        return -prior.log_prob(y) / len(x)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def build():
    torch.manual_seed(0)
    x = torch.rand(16, 2)
    y = 70 + 150 * (9 * x[:, 0]).sin() * (8 * x[:, 1]).cos()  # real fix
    return Model(), DataLoader([(x, y)] * 24, batch_size=None), {}


TRUTH = {
    "bad_batches": [1],
    "persistent": True,
    "phase": "forward",
    "op": ["div"],
    "module": "kernel",
    "tensor": None,
    "rows": None,
    "decoy": False,
    "blame": ["weights"],
    "from": "raw_lengthscale",
    "innocent": True,
    "fix": "Standardise the targets (and bound the lengthscale).",
    "source": "https://github.com/meta-pytorch/botorch/issues/160",
}
