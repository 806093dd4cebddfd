"""The KL divergence of two Bernoullis is Inf when the prior is certain. The Inf is written as a constant
inside torch.distributions, and averaged into the loss. After github.com/pytorch/pytorch/issues/15288."""

import lightning as L
import torch
from torch import nn
from torch.distributions import Bernoulli, kl_divergence
from torch.utils.data import DataLoader, TensorDataset


class Prior(nn.Module):
    def forward(self, logits, prior):
        return kl_divergence(Bernoulli(logits=logits), Bernoulli(probs=prior)).mean()  # culprit


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(4, 3)
        self.prior = Prior()

    def training_step(self, batch, batch_idx):
        return self.prior(self.encoder(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


def build():
    torch.manual_seed(0)
    x, prior = torch.randn(96, 4), 0.1 + 0.8 * torch.rand(96, 3)
    prior[3 * 8 + 6, 1] = 0
    return Model(), DataLoader(TensorDataset(x, prior), batch_size=8), {}


TRUTH = {"bad_batches": [3], "phase": "forward", "op": ["mean"], "module": "prior", "rows": [6]}
