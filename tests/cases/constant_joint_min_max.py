"""A robot policy has a NaN loss from its first step on a new dataset. One joint never moves in the recordings, so its
stored minimum and maximum are equal, and scaling to [-1, 1] is 0/0 in that column."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader


class Normalize(nn.Module):
    def __init__(self, stats):
        super().__init__()
        self.stats = nn.ModuleDict(
            {
                key: nn.ParameterDict({name: nn.Parameter(t, requires_grad=False) for name, t in pair.items()})
                for key, pair in stats.items()
            }
        )

    @torch.no_grad()
    def forward(self, batch):
        batch = dict(batch)
        for key, pair in self.stats.items():
            low, high = pair["low"], pair["high"]
            batch[key] = (batch[key] - low) / (high - low)  # culprit
            batch[key] = 2 * batch[key] - 1
        return batch


class Model(L.LightningModule):
    def __init__(self, stats):
        super().__init__()
        self.normalize = Normalize(stats)
        self.policy = nn.Sequential(nn.Linear(7, 16), nn.Mish(), nn.Linear(16, 7))

    def training_step(self, batch, batch_idx):
        batch = self.normalize(batch)
        return F.mse_loss(self.policy(batch["state"]), batch["action"])

    def configure_optimizers(self):
        return torch.optim.Adam(self.policy.parameters(), lr=1e-3)


def build():
    torch.manual_seed(0)
    columns = {"state": torch.randn(128, 7), "action": torch.randn(128, 7)}
    columns["action"][:, 4] = 1.57
    stats = {key: {"low": t.amin(0), "high": t.amax(0)} for key, t in columns.items()}
    data = [{key: t[i] for key, t in columns.items()} for i in range(128)]
    return Model(stats), DataLoader(data, batch_size=8, shuffle=True), {}


TRUTH = {
    "bad_batches": [0],
    "persistent": True,
    "phase": "forward",
    "op": ["div"],
    "module": "normalize",
    "tensor": None,
    "rows": None,
    "decoy": False,
    "blame": ["state", "code"],
    "from": "stats.action",
    "innocent": True,
    "fix": "Add 1e-8 to the range, and warn of the constant column.",
    "source": "https://github.com/huggingface/lerobot/issues/211",
}
