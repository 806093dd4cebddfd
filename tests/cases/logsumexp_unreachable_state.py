"""The forward algorithm of a tagger is finite, but a state that no path reaches gives logsumexp a column of
-inf and a NaN gradient. After github.com/pytorch/pytorch/issues/49724."""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Lattice(nn.Module):
    def __init__(self):
        super().__init__()
        self.transitions = nn.Parameter(torch.zeros(3, 3))
        self.transitions.data[0, 2] = float("-inf")

    def forward(self, emissions, allowed):
        emissions = emissions.masked_fill(~allowed, float("-inf"))
        alpha = emissions[:, 0]
        for step in range(1, emissions.shape[1]):
            paths = alpha.unsqueeze(2) + self.transitions
            alpha = paths.logsumexp(1) + emissions[:, step]  # culprit
        return alpha.logsumexp(1)


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.emit = nn.Linear(4, 3)
        self.lattice = Lattice()

    def training_step(self, batch, batch_idx):
        return self.lattice(self.emit(batch[0]), batch[1]).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


def build():
    torch.manual_seed(0)
    x, allowed = torch.randn(96, 5, 4), torch.ones(96, 5, 3, dtype=torch.bool)
    allowed[::3, 1, 0] = False
    allowed[6 * 8 + 5, 2, 1:] = False
    return Model(), DataLoader(TensorDataset(x, allowed), batch_size=8), {}


TRUTH = {"bad_batches": [6], "phase": "backward", "op": ["logsumexp"], "module": "lattice", "rows": [5]}
