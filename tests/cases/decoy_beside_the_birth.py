"""The log already receives a harmless NaN, and makes a new one from a negative element beside it."""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader


class Block(nn.Module):
    def forward(self, w):
        x = w + 0
        x[0, 0] = float("nan")
        x[1, 1] = -1
        y = x.log()  # culprit
        return y[1].sum()


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(4, 4) + 1)
        self.block = Block()

    def training_step(self, use_block, batch_idx):
        return self.block(self.weight) if use_block else self.weight.mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


def build():
    torch.manual_seed(0)
    return Model(), DataLoader([i == 3 for i in range(6)], batch_size=None), {}


TRUTH = {
    "bad_batches": [3],
    "phase": "forward",
    "op": ["log"],
    "module": "block",
    "rows": None,
    "decoy": True,
    "blame": ["code"],
}
