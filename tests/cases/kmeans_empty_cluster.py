"""A quantized autoencoder has a NaN loss from the step at which its codebook, a plain Python object, is set up
by k-means. Two seeds are the same item, so one cluster stays empty, and the mean of no vectors is NaN."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader


class Codebook:
    def __init__(self, size, warmup):
        self.size, self.warmup, self.seen, self.codes = size, warmup, [], None

    def fit(self, points):
        codes = points[: self.size].clone()
        for _ in range(3):
            nearest = (points[:, None] - codes).square().sum(-1).argmin(1)
            for k in range(self.size):
                codes[k] = points[nearest == k].mean(0)  # culprit
        self.codes = codes

    def quantize(self, z):
        if len(self.seen) < self.warmup:
            self.seen.append(z)
            return z
        if self.codes is None:
            self.fit(torch.cat(self.seen))
        return self.codes[(z[:, None] - self.codes).square().sum(-1).argmin(1)]


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.encode, self.decode, self.codebook = nn.Linear(9, 4), nn.Linear(4, 9), Codebook(6, warmup=4)

    def training_step(self, x, batch_idx):
        z = self.encode(x)
        code = self.codebook.quantize(z.detach())
        return F.mse_loss(self.decode(z + (code - z).detach()), x) + 0.25 * F.mse_loss(z, code)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


def build():
    torch.manual_seed(0)
    items = torch.randn(128, 9)
    items[1] = items[3] = 0  # two items without a description
    return Model(), DataLoader(items, batch_size=8), {}


TRUTH = {
    "bad_batches": [4],
    "persistent": True,
    "phase": "forward",
    "op": ["mean"],
    "module": None,
    "tensor": None,
    "rows": None,
    "samples": None,
    "decoy": False,
    "fix": "Take no mean for an empty cluster: keep or reseed its centroid.",
    "source": "https://github.com/EdoardoBotta/RQ-VAE-Recommender/pull/27",
}
