"""The forward pass is clean, the gradients are NaN, and anomaly mode blames the square. A group
with a single member lies exactly on its own centre, so sqrt is differentiated at 0 and yields Inf;
the square merely turns that Inf into NaN."""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Spread(nn.Module):
    def forward(self, points, member):
        centre = (points * member / member.sum(1, keepdim=True)).sum(1, keepdim=True)
        offsets = (points - centre.detach()) * member
        squared = offsets.pow(2).sum((1, 2))
        return squared.sqrt()  # culprit


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(8, 4)
        self.dist = Spread()

    def forward(self, points, member):
        points = self.project(points)
        return self.dist(points, member) - self.dist(points, 1 - member).log1p()


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.positions = nn.Embedding(20, 8)
        self.head = Head()

    def training_step(self, batch, batch_idx):
        ids, member = batch
        return self.head(self.positions(ids), member.unsqueeze(-1)).mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


def build():
    torch.manual_seed(0)
    ids = torch.rand(96, 20).argsort(1)[:, :10]
    group_size = torch.randint(3, 8, (96, 1))
    group_size[4 * 8 + 6] = group_size[9 * 8 + 6] = 1
    member = (torch.arange(10) < group_size).float()
    return Model(), DataLoader(TensorDataset(ids, member), batch_size=8), {}


TRUTH = {
    "bad_batches": [4, 9],
    "phase": "backward",
    "op": ["sqrt"],
    "module": "head.dist",
    "rows": [6],
    "decoy": False,
    "blame": ["code", "sample"],
}
