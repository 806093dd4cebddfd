"""Monotonic attention has a finite loss and NaN gradients on a long utterance. The running chance of not having
stopped falls to about 1e-26. Dividing by it is still finite, but the division's backward pass squares it."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader


class MonotonicAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.energy = nn.Linear(8, 1)

    def forward(self, memory, previous, real):
        stop = self.energy(memory)[..., 0].sigmoid() * real
        passed = (1 - stop).clamp(min=1e-10).log().cumsum(1)
        reached = F.pad(passed[:, :-1], (1, 0)).exp()
        arrivals = previous / reached  # culprit
        return stop * reached * arrivals.cumsum(1)


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.encode, self.attention, self.head = nn.Linear(5, 8), MonotonicAttention(), nn.Linear(8, 4)

    def training_step(self, batch, batch_idx):
        frames, lengths, labels = batch
        real = torch.arange(frames.shape[1], device=self.device) < lengths[:, None]
        memory = self.encode(frames).tanh()
        alignment = self.attention(memory, real / lengths[:, None], real)
        return F.cross_entropy(self.head((alignment[..., None] * memory).sum(1)), labels)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


def collate(samples):
    frames, labels = zip(*sorted(samples, key=lambda sample: -len(sample[0])), strict=False)
    return pad_sequence(frames, batch_first=True), torch.tensor([len(f) for f in frames]), torch.stack(labels)


def build():
    torch.manual_seed(0)
    lengths = torch.randint(10, 30, (48,)).tolist()
    lengths[6 * 4 + 2] = 85
    model = Model()
    nn.init.zeros_(model.attention.energy.bias)
    data = [(torch.randn(n, 5), torch.randint(4, ())) for n in lengths]
    return model, DataLoader(data, batch_size=4, collate_fn=collate), {}


TRUTH = {
    "bad_batches": [6],
    "persistent": False,
    "phase": "backward",
    "op": ["div"],
    "module": "attention",
    "tensor": None,
    "rows": [0],
    "samples": [26],
    "decoy": False,
    "fix": "Clamp the cumulative product to at least 1e-10 in the denominator.",
    "source": "https://github.com/j-min/MoChA-pytorch/issues/4",
}
