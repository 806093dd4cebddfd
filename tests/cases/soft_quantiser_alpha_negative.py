"""A quantised network turns NaN after some steps. The learned sharpness of its soft rounding has no lower bound,
training pushes it below 0, and the formula takes a log of it."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class SoftRound(nn.Module):
    def __init__(self):
        super().__init__()
        self.alpha = nn.Parameter(torch.tensor(0.2))

    def forward(self, x):
        slope = (2 / self.alpha - 1).log()  # culprit
        return (slope * x).tanh() / (1 - self.alpha)


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.quantise, self.head = SoftRound(), nn.Linear(6, 3)

    def training_step(self, batch, batch_idx):
        levels = self.quantise(batch[0])
        return F.cross_entropy(self.head(levels), batch[1]) + 5 * F.mse_loss(levels, batch[0].sign())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.03)


def build():
    torch.manual_seed(0)
    return Model(), DataLoader(TensorDataset(torch.randn(480, 6), torch.randint(3, (480,))), batch_size=8), {}


TRUTH = {
    "bad_batches": [7],
    "rows": None,
    "persistent": True,
    "phase": "forward",
    "op": ["log"],
    "blame": ["weights"],
    "from": "alpha",
    "innocent": True,
    "fix": "Keep alpha between 0 and 1.",
    "source": "https://github.com/ricky40403/DSQ/issues/4",
}
