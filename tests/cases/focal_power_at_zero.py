"""Focal loss with gamma 0.5 is finite, but its gradients are NaN once a prediction is perfectly
right. The miss probability is then exactly 0, where a power below 1 has infinite slope. The 0/0 in
the logged recall of an absent class is harmless."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class FocalLoss(nn.Module):
    def forward(self, logits, target):
        entropy = F.binary_cross_entropy_with_logits(logits, target, reduction="none")
        miss = 1 - torch.exp(-entropy)
        focus = miss.pow(0.5)  # culprit
        return (focus * entropy).mean()


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(6, 16), nn.ReLU())
        self.tagger = nn.Linear(16, 20)
        self.criterion = FocalLoss()

    def training_step(self, batch, batch_idx):
        x, target = batch
        logits = self.tagger(self.backbone(x))
        recall = ((logits > 0) * target).sum(0) / target.sum(0)
        self.log("recall", recall.nanmean())
        return self.criterion(logits, target)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


def build():
    torch.manual_seed(0)
    x, target = torch.randn(96, 6), torch.randint(2, (96, 20)).float()
    target[:, 0] = 0
    x[10 * 8 + 5] *= 1e3
    return Model(), DataLoader(TensorDataset(x, target), batch_size=8), {}


TRUTH = {
    "bad_batches": [10],
    "phase": "backward",
    "op": ["pow"],
    "module": "criterion",
    "rows": [5],
    "decoy": True,
    "blame": ["code", "sample"],
}
