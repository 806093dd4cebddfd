"""A spectral loss is finite but its gradients are NaN. One magnitude module serves both the target
and, inside a reentrant checkpoint, the prediction. Silence in the target is harmless; in the
prediction, sqrt is differentiated at zero."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset


class Magnitude(nn.Module):
    def forward(self, waveform):
        parts = torch.view_as_real(torch.fft.rfft(waveform.unfold(1, 8, 4)))
        power = parts.square().sum(-1)
        return power.sqrt()  # culprit


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(32, 16), nn.ReLU())
        self.gain = nn.Sequential(nn.Linear(16, 32), nn.Sigmoid())
        self.magnitude = Magnitude()

    def training_step(self, batch, batch_idx):
        noisy, clean = batch
        wanted = self.magnitude(clean)
        enhanced = noisy * self.gain(self.encoder(noisy))
        obtained = checkpoint(self.magnitude, enhanced, use_reentrant=True)
        return F.l1_loss(obtained, wanted)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


def build():
    torch.manual_seed(0)
    clean = torch.randn(96, 32)
    clean[::8] = 0  # noise-only clips
    noisy = clean + 0.3 * torch.randn_like(clean)
    noisy[2 * 8 + 5, 16:] = 0
    return Model(), DataLoader(TensorDataset(noisy, clean), batch_size=8), {}


TRUTH = {
    "bad_batches": [2],
    "phase": "backward",
    "op": ["sqrt"],
    "module": "magnitude",
    "rows": [5],
    "decoy": False,
    "blame": ["code", "sample"],
}
