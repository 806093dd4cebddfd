"""A run is healthy until it is resumed, and then blows up. Its checkpoint stored Adam's moments in float16, where the
small second moments became 0, so the first updates divide by eps alone and throw some weights far away."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader


def shrink(state):
    for moments in state["state"].values():
        for name in ("exp_avg", "exp_avg_sq"):
            moments[name] = moments[name].half()  # real fix
    return state


class Model(L.LightningModule):
    def __init__(self, optimizer_state=None):
        super().__init__()
        self.category = nn.Embedding(24, 8)
        self.body = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 2))
        self.optimizer_state = optimizer_state

    def training_step(self, batch, batch_idx):
        raw = self.body(torch.cat([batch["features"], self.category(batch["category"])], 1))
        size = raw.exp()  # culprit
        return F.smooth_l1_loss(size, batch["size"])

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=1e-2)
        if self.optimizer_state:
            optimizer.load_state_dict(self.optimizer_state)
        return optimizer


def boxes(n):
    items = [
        {"features": torch.randn(8), "category": torch.randint(24, ()), "size": 1 + torch.rand(2)} for _ in range(n)
    ]
    return DataLoader(items, batch_size=8)


def build():
    torch.manual_seed(0)
    first = Model()
    optimizer = first.configure_optimizers()
    for i, batch in enumerate(boxes(8 * 20)):
        optimizer.zero_grad()
        first.training_step(batch, i).backward()
        optimizer.step()
    resumed = Model(shrink(optimizer.state_dict()))
    resumed.load_state_dict(first.state_dict())
    return resumed, boxes(8 * 24), {}


TRUTH = {
    "bad_batches": [1],
    "persistent": True,
    "phase": ["forward", "optimizer"],
    "op": None,
    "module": None,
    "tensor": None,
    "rows": None,
    "decoy": False,
    "blame": ["state"],
    "innocent": True,
    "fix": "Save Adam's second moments in float32.",
    "source": "https://github.com/ultralytics/ultralytics/pull/24085",
}
