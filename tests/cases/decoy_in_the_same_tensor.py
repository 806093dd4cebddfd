"""One tensor holds a harmless NaN row and a harmful Inf row. Only the second reaches the loss."""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader


class Block(nn.Module):
    def forward(self, w):
        x = w.clone()
        x[0] = (-w[0]).detach().log()
        x[1] = w[1] / 0  # culprit
        return (x @ w.detach())[1:].sum()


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
    "op": ["div"],
    "module": "block",
    "rows": None,
    "decoy": True,
    "blame": ["code"],
}
