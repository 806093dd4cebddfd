"""A motion model that fills in frames between keys goes NaN on one clip. The joint rests for two keys in a row,
the angle between their quaternions is 0, and spherical interpolation divides by its sine."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader


class InBetween(nn.Module):
    def forward(self, start, end, t):
        angle = (start * end).sum(-1, keepdim=True).clamp(-1, 1).acos()
        blend = ((1 - t) * angle).sin() * start + (t * angle).sin() * end
        return blend / angle.sin()  # culprit


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.between, self.correct = InBetween(), nn.Sequential(nn.Linear(4, 16), nn.GELU(), nn.Linear(16, 4))

    def training_step(self, clips, batch_idx):
        start = torch.cat([clip["keys"][:-1] for clip in clips])
        end = torch.cat([clip["keys"][1:] for clip in clips])
        guess = self.between(start, end, 0.5)
        return F.mse_loss(guess + self.correct(guess), torch.cat([clip["middle"] for clip in clips]))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


def build():
    torch.manual_seed(0)
    data = []
    for n in torch.randint(4, 10, (65,)).tolist():
        data.append({"keys": F.normalize(torch.randn(n, 4)), "middle": F.normalize(torch.randn(n - 1, 4))})
    for index in (4 * 5 + 2, 10 * 5 + 4):
        data[index]["keys"][1:3] = torch.tensor([1.0, 0.0, 0.0, 0.0])
    return Model(), DataLoader(data, batch_size=5, collate_fn=list), {}


TRUTH = {
    "bad_batches": [4, 10],
    "persistent": False,
    "phase": "forward",
    "op": ["div"],
    "module": "between",
    "tensor": None,
    "rows": [2],
    "samples": [22],
    "decoy": False,
    "fix": "Return the starting rotation when the angle is 0.",
    "source": "https://github.com/dfki-ric/pytransform3d/issues/45",
}
