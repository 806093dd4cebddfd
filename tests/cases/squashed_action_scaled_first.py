"""A soft actor-critic policy scales its sampled action before the tanh correction, so a wide action range
takes the log of a negative number. After github.com/cpnota/autonomous-learning-library/issues/139."""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean = nn.Linear(4, 16)

    def log_prob(self, state, reach):
        normal = torch.distributions.Normal(self.mean(state), 1.0)
        raw = normal.rsample()
        log_prob = normal.log_prob(raw)
        log_prob -= torch.log(1 - (raw.tanh() * reach).pow(2) + 1e-6)  # culprit
        return log_prob.sum(1)


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.policy = Policy()

    def training_step(self, batch, batch_idx):
        return self.policy.log_prob(*batch).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


def build():
    torch.manual_seed(0)
    state, reach = torch.randn(96, 4), torch.full((96, 1), 0.9)
    reach[2 * 8 + 7] = 2
    return Model(), DataLoader(TensorDataset(state, reach), batch_size=8), {}


TRUTH = {"bad_batches": [2], "phase": "forward", "op": ["log"], "module": "policy", "rows": [7]}
