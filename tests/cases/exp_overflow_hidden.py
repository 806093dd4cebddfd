"""Predictions and loss are finite, yet the gradients are NaN. A hand-written sigmoid overflows exp
to Inf in the forward pass on an outlier row; the reciprocal hides it as 0, and the backward pass
multiplies the saved Inf by zero."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.score = nn.Linear(16, 16)

    def forward(self, h):
        odds = torch.exp(-self.score(h))  # culprit
        return 1 / (1 + odds)


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(6, 16), nn.ReLU())
        self.gate = Gate()
        self.classifier = nn.Linear(16, 3)

    def training_step(self, batch, batch_idx):
        x, y = batch
        return F.cross_entropy(self.classifier(self.gate(self.encoder(x))), y)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


def build():
    torch.manual_seed(0)
    x, y = torch.randn(96, 6), torch.randint(3, (96,))
    x[5 * 8 + 2] *= 1e4
    return Model(), DataLoader(TensorDataset(x, y), batch_size=8), {}


TRUTH = {
    "bad_batches": [5],
    "phase": "forward",
    "op": ["exp"],
    "module": "gate",
    "rows": [2],
    "decoy": False,
    "blame": ["code", "sample"],
}
