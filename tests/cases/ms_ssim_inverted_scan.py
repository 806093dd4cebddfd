"""A denoiser trained on multi-scale SSIM has a NaN loss on one batch. One scan is stored as a negative, so its
structure term is below 0, and each scale's term is raised to a fractional power."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader


class MultiScaleSimilarity(nn.Module):
    def forward(self, a, b):
        terms = []
        for _ in range(3):
            mean_a, mean_b, aa, bb, ab = (F.avg_pool2d(t, 3, 1) for t in (a, b, a * a, b * b, a * b))
            structure = (2 * (ab - mean_a * mean_b) + 9e-4) / (aa - mean_a**2 + bb - mean_b**2 + 9e-4)
            terms.append(structure.mean((1, 2, 3)))
            a, b = F.avg_pool2d(a, 2), F.avg_pool2d(b, 2)
        weighted = torch.stack(terms) ** a.new_tensor([[0.2], [0.45], [0.35]])  # culprit
        return weighted.prod(0)


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.residual = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 1, 3, padding=1))
        self.similarity = MultiScaleSimilarity()

    def training_step(self, batch, batch_idx):
        noisy, clean = batch
        return 1 - self.similarity(noisy + 0.1 * self.residual(noisy), clean).mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


def build():
    torch.manual_seed(0)
    clean = torch.rand(48, 1, 16, 16)
    noisy = clean + 0.1 * torch.randn_like(clean)
    noisy[21] = 1 - noisy[21]
    order = torch.Generator().manual_seed(2)
    return Model(), DataLoader(list(zip(noisy, clean, strict=False)), batch_size=4, shuffle=True, generator=order), {}


TRUTH = {
    "bad_batches": [3],
    "persistent": False,
    "phase": "forward",
    "op": ["pow"],
    "module": "similarity",
    "tensor": None,
    "rows": [1],
    "samples": [21],
    "decoy": False,
    "fix": "Map each scale's term into [0, 1] before the power.",
    "source": "https://github.com/jorge-pessoa/pytorch-msssim/issues/2",
}
