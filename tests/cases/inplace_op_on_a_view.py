"""A square root is taken in place on a view that holds zeros, so its autograd node has no call of
its own."""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader


class Block(nn.Module):
    def forward(self, w):
        y = w * 0
        row = y[0]
        row.sqrt_()  # culprit
        return (y + row).sum()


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
    "phase": "backward",
    "op": ["sqrt"],
    "module": "block",
    "rows": None,
    "decoy": False,
    "blame": ["code"],
}
