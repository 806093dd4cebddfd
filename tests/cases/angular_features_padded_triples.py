"""An interatomic potential has a finite loss and NaN gradients when a batch mixes cluster sizes. Padded triples
name atom 0 three times, so their cosine is 0/0, and it is masked only after the learned basis has used it."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader


class AngularFeatures(nn.Module):
    def __init__(self):
        super().__init__()
        self.centres = nn.Parameter(torch.linspace(-1, 1, 6))

    def forward(self, positions, triples, real):
        centre, left, right = positions[torch.arange(len(positions))[:, None, None], triples].unbind(2)
        u, v = left - centre, right - centre
        cosine = (u * v).sum(-1) / (u.norm(dim=-1) * v.norm(dim=-1))  # culprit
        basis = (-4 * (cosine[..., None] - self.centres).square()).exp()
        return basis.masked_fill(~real[..., None], 0).sum(1)


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.angular, self.energy = AngularFeatures(), nn.Sequential(nn.Linear(6, 12), nn.SiLU(), nn.Linear(12, 1))

    def training_step(self, batch, batch_idx):
        positions, triples, real, energy = batch
        return F.mse_loss(self.energy(self.angular(positions, triples, real))[:, 0], energy)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


def collate(samples):
    positions, energy = zip(*samples, strict=False)
    triples = [torch.combinations(torch.arange(len(p)), 3) for p in positions]
    real = [torch.ones(len(t), dtype=torch.bool) for t in triples]
    return *(pad_sequence(part, batch_first=True) for part in (positions, triples, real)), torch.stack(energy)


def build():
    torch.manual_seed(0)
    data = [(torch.randn(4 if i in (31, 34) else 5, 3), torch.randn(())) for i in range(72)]
    return Model(), DataLoader(data, batch_size=6, collate_fn=collate), {}


TRUTH = {
    "bad_batches": [5],
    "persistent": False,
    "phase": "forward",
    "op": ["div"],
    "module": "angular",
    "tensor": None,
    "rows": [1, 4],
    "samples": [31, 34],
    "decoy": False,
    "fix": "Mask the padded triples' cosines before anything else uses them.",
    "source": "https://github.com/atomistic-machine-learning/schnetpack/issues/84",
}
