"""The log density of a Dirichlet is finite at a denormal share, and its gradient overflows. After
github.com/pytorch/pytorch/issues/28441."""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Mixture(nn.Module):
    def forward(self, logits):
        prior = torch.distributions.Dirichlet(logits.new_tensor([2.5, 10.0, 2.0]))
        return -prior.log_prob(logits.softmax(1)).sum()  # culprit


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(4, 3)
        self.mixture = Mixture()

    def training_step(self, batch, batch_idx):
        return self.mixture(self.body(batch[0]) + batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


def build():
    torch.manual_seed(0)
    x, offset = torch.randn(96, 4), torch.zeros(96, 3)
    offset[8 * 8 + 0, 1] = -93
    return Model(), DataLoader(TensorDataset(x, offset), batch_size=8), {}


TRUTH = {"bad_batches": [8], "phase": "backward", "op": ["xlogy"], "module": "mixture", "rows": [0]}
