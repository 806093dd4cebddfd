"""nanmean drops the 0/0 of an absent class from a Dice loss, and the gradient is NaN all the same. The sums
run over the whole batch, so no row is to blame. After github.com/pytorch/pytorch/issues/67180."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Dice(nn.Module):
    def forward(self, probabilities, target):
        recall = (probabilities * target).sum(0) / target.sum(0)  # culprit
        return 1 - recall.nanmean()


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(4, 3)
        self.dice = Dice()

    def training_step(self, batch, batch_idx):
        return self.dice(self.body(batch[0]).softmax(1), F.one_hot(batch[1], 3))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


def build():
    torch.manual_seed(0)
    x, y = torch.randn(96, 4), torch.arange(96) % 3
    y[5 * 8 : 6 * 8] %= 2
    return Model(), DataLoader(TensorDataset(x, y), batch_size=8), {}


TRUTH = {"bad_batches": [5], "phase": "backward", "op": ["div"], "module": "dice", "rows": None}
