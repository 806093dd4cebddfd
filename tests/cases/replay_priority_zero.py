"""Prioritized replay gives a NaN loss when one transition comes round again. Its TD error was exactly 0, a plain
Python object kept that as its priority, and the importance weight raises it to a negative power."""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader


class Priorities:
    def __init__(self, size):
        self.values = torch.ones(size)

    def weights(self, slots):
        chance = self.values[slots] / self.values.sum()
        weights = (len(self.values) * chance) ** -0.4  # culprit
        return weights / weights.max()

    def update(self, slots, error):
        self.values[slots] = error.detach().abs() ** 0.6


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.q = nn.Sequential(nn.Linear(5, 16, bias=False), nn.ReLU(), nn.Linear(16, 3, bias=False))
        self.priorities = Priorities(48)

    def training_step(self, batch, batch_idx):
        slots, state, action, reward, following, done = batch
        weights = self.priorities.weights(slots.cpu()).to(self.device)
        target = reward + 0.9 * ~done * self.q(following).detach().amax(1)
        error = self.q(state).gather(1, action[:, None])[:, 0] - target
        self.priorities.update(slots.cpu(), error.cpu())
        return (weights * error.square()).mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


def build():
    torch.manual_seed(0)
    state, reward, done = torch.randn(48, 5), torch.randn(48), torch.rand(48) < 0.2
    state[11], reward[11], done[11] = 0.0, 0.0, True  # the episode ends at rest, with no reward
    data = list(zip(range(48), state, torch.randint(3, (48,)), reward, torch.randn(48, 5), done, strict=False))
    draws = list(range(48)) + [5 * i % 48 for i in range(48)]
    return Model(), DataLoader(data, batch_size=8, sampler=draws), {}


TRUTH = {
    "bad_batches": [9],
    "persistent": False,
    "phase": "forward",
    "op": ["pow"],
    "module": None,
    "tensor": None,
    "rows": [7],
    "samples": [11],
    "decoy": False,
    "fix": "Add a small constant to every priority (the report names the zero, not this cure).",
    "source": "https://github.com/Guillaume-Cr/lunar_lander_per/issues/2",
}
