"""A hand-written cross entropy becomes NaN on a very confident prediction. Softmax underflows to
exactly 0, its log is -Inf, and the zeros of the one-hot target then turn that into NaN."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class SoftTargetLoss(nn.Module):
    def forward(self, logits, target):
        probs = logits.softmax(1)
        log_probs = probs.log()  # culprit
        return -(target * log_probs).sum(1).mean()


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(6, 16), nn.ReLU())
        self.classifier = nn.Linear(16, 5)
        self.criterion = SoftTargetLoss()

    def training_step(self, batch, batch_idx):
        x, target = batch
        return self.criterion(self.classifier(self.backbone(x)), target)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


def build():
    torch.manual_seed(0)
    x, target = torch.randn(96, 6), F.one_hot(torch.randint(5, (96,)), 5).float()
    x[[2 * 8 + 1, 2 * 8 + 6]] *= 1e4
    return Model(), DataLoader(TensorDataset(x, target), batch_size=8), {}


TRUTH = {
    "bad_batches": [2],
    "phase": "forward",
    "op": ["log"],
    "module": "criterion",
    "rows": [1, 6],
    "decoy": False,
    "blame": ["code", "sample"],
}
