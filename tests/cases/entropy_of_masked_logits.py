"""The -inf mask is deliberate and survives log_softmax. Multiplying it by a zero probability is
the fault."""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader


class Block(nn.Module):
    def forward(self, w):
        masked = w.masked_fill(torch.eye(4, dtype=torch.bool, device=w.device), float("-inf"))
        log_p = masked.log_softmax(1)
        p = log_p.exp()
        terms = p * log_p  # culprit
        return -terms.sum()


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
    "op": ["mul"],
    "module": "block",
    "rows": None,
    "decoy": True,
    "blame": ["code"],
}
