"""F.normalize guards its division with 1e-12, which is 0 in float16, so an all-padding row gives 0/0. After
github.com/pytorch/pytorch/pull/192017."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader


class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        self.bag = nn.Embedding(20, 8, padding_idx=0)

    def forward(self, tokens):
        return F.normalize(self.bag(tokens).sum(0), dim=1)  # culprit


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.tower = Tower()
        self.head = nn.Linear(8, 3)

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.head(self.tower(batch["tokens"])), batch["label"])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


def build():
    torch.manual_seed(0)
    batches = [{"tokens": torch.randint(1, 20, (5, 8)), "label": torch.randint(3, (8,))} for _ in range(12)]
    batches[5]["tokens"][:, 6] = 0  # sequence first
    return Model(), DataLoader(batches, batch_size=None), {"precision": "16-true"}


TRUTH = {"bad_batches": [5], "phase": "forward", "op": ["div"], "module": "tower", "rows": [6]}
