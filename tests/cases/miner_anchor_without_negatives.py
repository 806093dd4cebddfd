"""Distance-weighted mining dies while drawing negatives. One anchor is beyond the cutoff from every item of
another class, so all its weights are masked to 0, and normalizing them is 0/0."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader


class Miner(nn.Module):
    @torch.no_grad()
    def forward(self, points, labels):
        d = torch.cdist(points, points).clamp(0.5, 1.99)
        n = points.shape[1]
        rarity = d ** (2 - n) * (1 - d**2 / 4) ** ((3 - n) / 2)
        weights = rarity * (labels[:, None] != labels) * (d < 1.4)
        chances = weights / weights.sum(1, keepdim=True)  # culprit
        return torch.multinomial(chances, 1)[:, 0]


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.encode, self.miner = nn.Linear(10, 6, bias=False), Miner()

    def training_step(self, batch, batch_idx):
        x, labels = batch
        points = F.normalize(self.encode(x))
        partner = (labels[:, None] == labels).fill_diagonal_(False).float().argmax(1)
        return F.triplet_margin_loss(points, points[partner], points[self.miner(points, labels)], margin=0.2)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


def build():
    torch.manual_seed(0)
    x = 2 + 0.5 * torch.randn(96, 10)
    x[4 * 8 + 5] *= -1  # unlike everything else
    return Model(), DataLoader(list(zip(x, torch.arange(96) % 4, strict=False)), batch_size=8), {}


TRUTH = {
    "bad_batches": [4],
    "persistent": False,
    "phase": "forward",
    "op": ["div"],
    "module": "miner",
    "tensor": None,
    "rows": [5],
    "samples": [37],
    "decoy": False,
    "raises": True,
    "fix": "Draw no triplet for an anchor whose weights do not sum to more than 0.",
    "source": "https://github.com/KevinMusgrave/pytorch-metric-learning/pull/230",
}
