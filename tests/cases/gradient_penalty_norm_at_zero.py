"""Training is fine until a gradient penalty is added; then a blank input gives NaN gradients from a
finite loss. The critic takes a norm of its features, which has a safe first derivative at zero but
a NaN second derivative. The penalty's own norm is innocent."""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Magnitude(nn.Module):
    def forward(self, h):
        groups = h.unflatten(1, (4, 4))
        return torch.linalg.vector_norm(groups, dim=2)  # culprit


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.filters = nn.Linear(6, 16, bias=False)
        self.magnitude = Magnitude()
        self.critic = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        self.shortcut = nn.Linear(6, 1)

    def training_step(self, batch, batch_idx):
        x, sign = batch
        x = x.detach().requires_grad_()
        score = self.critic(self.magnitude(self.filters(x))) + self.shortcut(x)
        (slope,) = torch.autograd.grad(score.sum(), x, create_graph=True)
        penalty = (slope.norm(dim=1) - 1).square().mean()
        return (sign * score).mean() + 10 * penalty

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


def build():
    torch.manual_seed(0)
    x, sign = torch.randn(96, 6), torch.randn(96, 1).sign()
    x[7 * 8 + 6] = 0
    return Model(), DataLoader(TensorDataset(x, sign), batch_size=8), {}


TRUTH = {
    "bad_batches": [7],
    "phase": "backward",
    "op": ["norm", "div"],
    "module": "magnitude",
    "rows": [6],
    "decoy": False,
    "blame": ["code", "sample"],
}
