"""A policy is ruined by the very last step of the epoch, in spite of an epsilon in the denominator.
The final minibatch has one row, and the unbiased standard deviation of one advantage is NaN."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Whiten(nn.Module):
    def forward(self, advantage):
        spread = advantage.std()  # culprit
        return (advantage - advantage.mean()) / (spread + 1e-8)


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(6, 16), nn.Tanh())
        self.policy = nn.Linear(16, 3)
        self.value = nn.Linear(16, 1)
        self.whiten = Whiten()

    def training_step(self, batch, batch_idx):
        state, action, reward = batch
        h = self.trunk(state)
        error = reward - self.value(h).squeeze(1)
        surprise = F.cross_entropy(self.policy(h), action, reduction="none")
        return (surprise * self.whiten(error.detach())).mean() + error.square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


def build():
    torch.manual_seed(0)
    state, action, reward = torch.randn(89, 6), torch.randint(3, (89,)), torch.randn(89)
    return Model(), DataLoader(TensorDataset(state, action, reward), batch_size=8), {}


TRUTH = {
    "bad_batches": [11],
    "phase": "forward",
    "op": ["std"],
    "module": "whiten",
    "rows": None,
    "decoy": False,
    "blame": ["code", "loader"],
}
