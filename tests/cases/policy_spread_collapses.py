"""A policy dies late in training. Its log standard deviation has no lower bound and keeps falling, until the variance
underflows to 0."""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.mean, self.log_std = nn.Linear(6, 2), nn.Parameter(torch.zeros(2))

    def training_step(self, batch, batch_idx):
        mean, std = self.mean(batch[0]), self.log_std.exp()
        action = (mean + std * torch.randn_like(mean)).detach()
        log_prob = -((action - mean) ** 2) / (2 * std**2) - self.log_std  # culprit
        return -log_prob.mean() + self.log_std.sum()

    def configure_optimizers(self):
        return torch.optim.SGD([self.log_std], lr=6.0)


def build():
    torch.manual_seed(0)
    return Model(), DataLoader(TensorDataset(torch.randn(480, 6), torch.randint(3, (480,))), batch_size=8), {}


TRUTH = {
    "bad_batches": [7],
    "rows": None,
    "persistent": True,
    "blame": ["weights"],
    "from": "log_std",
    "innocent": True,
    "fix": "Bound the log standard deviation from below.",
    "source": "https://github.com/leggedrobotics/rsl_rl/pull/190",
}
