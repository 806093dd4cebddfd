"""Mutual distillation has a finite loss and NaN gradients when one teacher probability underflows to 0. After
github.com/pytorch/pytorch/issues/89558."""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.student, self.teacher = nn.Linear(4, 5), nn.Linear(4, 5)
        self.divergence = nn.KLDivLoss(reduction="batchmean")

    def training_step(self, batch, batch_idx):
        (x,) = batch
        return self.divergence(self.student(x).log_softmax(1), self.teacher(x).softmax(1))  # culprit

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


def build():
    torch.manual_seed(0)
    x = torch.randn(96, 4)
    x[[9 * 8 + 1, 9 * 8 + 4]] *= 1e4
    return Model(), DataLoader(TensorDataset(x), batch_size=8), {}


TRUTH = {"bad_batches": [9], "phase": "backward", "op": ["xlogy"], "module": "divergence", "rows": [1, 4]}
