"""A survival network has a NaN loss with small batches and none with large ones. Most patients are censored, so a small
batch now and then holds no event, and the partial likelihood is averaged over zero events."""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader


def partial_likelihood_loss(risk, time, event):
    order = time.argsort(descending=True)
    risk, event = risk[order], event[order]
    return ((risk.logcumsumexp(0) - risk) * event).sum() / event.sum()  # culprit


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.risk = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 1))

    def training_step(self, batch, batch_idx):
        return partial_likelihood_loss(self.risk(batch["covariates"])[:, 0], batch["time"], batch["event"])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


def build():
    torch.manual_seed(0)
    patients = [
        {"covariates": torch.randn(6), "time": 1 + 60 * torch.rand(()), "event": (torch.rand(()) < 0.2).float()}
        for _ in range(20 * 8)
    ]
    return Model(), DataLoader(patients, batch_size=8, shuffle=True), {}


TRUTH = {
    "bad_batches": [12, 13],
    "persistent": False,
    "phase": "forward",
    "op": ["div"],
    "module": None,
    "tensor": None,
    "rows": None,
    "decoy": False,
    "blame": ["code"],
    "from": "event",
    "innocent": True,
    "fix": "Guard the division by the number of events. A censored patient is not a bad sample.",
    "source": "https://github.com/havakv/pycox/issues/124",
}
