"""A compressor takes the root only of large values, so its output and the loss are finite, yet the
gradients are NaN. The root is still evaluated on a negative input; torch.where drops that NaN, but
the backward pass divides by it."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Compressor(nn.Module):
    def forward(self, level):
        compressed = level.sqrt()  # culprit
        return torch.where(level > 1, compressed, level)


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(6, 12), nn.Softplus())
        self.compressor = Compressor()
        self.head = nn.Linear(12, 1)

    def training_step(self, batch, batch_idx):
        x, baseline, y = batch
        level = self.encoder(x) + baseline
        return F.mse_loss(self.head(self.compressor(level)), y)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


def build():
    torch.manual_seed(0)
    x, baseline, y = torch.randn(96, 6), torch.rand(96, 1), torch.randn(96, 1)
    baseline[3 * 8 + 4] = -5.0
    return Model(), DataLoader(TensorDataset(x, baseline, y), batch_size=8), {}


TRUTH = {
    "bad_batches": [3],
    "phase": "forward",
    "op": ["sqrt"],
    "module": "compressor",
    "rows": [4],
    "decoy": False,
    "blame": ["code", "sample"],
}
