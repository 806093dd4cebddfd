"""A sequence model that trains on its own samples dies in torch.multinomial. The sampler exponentiates logits
over a low temperature without subtracting their maximum, and one confident step overflows."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader


class Sampler(nn.Module):
    @torch.no_grad()
    def forward(self, logits):
        odds = (logits / 0.05).exp()  # culprit
        return torch.multinomial(odds, 1)[:, 0]


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.rnn, self.head, self.shortcut = nn.GRU(6, 12), nn.Linear(12, 5), nn.Linear(6, 5)
        self.sampler, self.embed, self.refine = Sampler(), nn.Embedding(5, 12), nn.Linear(12, 5)

    def training_step(self, batch, batch_idx):
        frames, labels = batch
        hidden = self.rnn(frames)[0].data
        logits = self.head(hidden) + self.shortcut(frames.data)
        second = self.refine(hidden + self.embed(self.sampler(logits)))
        return F.cross_entropy(logits, labels.data) + F.cross_entropy(second, labels.data)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


def collate(samples):
    frames, labels = zip(*sorted(samples, key=lambda sample: -len(sample[0])), strict=False)
    return pack_sequence(frames), pack_sequence(labels)


def build():
    torch.manual_seed(0)
    model = Model()
    data = [(torch.randn(n, 6), torch.randint(5, (n,))) for n in [6, 9, 4, 11, 7] * 12]
    frames, labels = data[7 * 5]
    direction = model.shortcut.weight.detach()[labels[3]]
    frames[3] = 7 * direction / direction.square().sum()  # an unmistakable frame
    return model, DataLoader(data, batch_size=5, collate_fn=collate), {}


TRUTH = {
    "bad_batches": [7],
    "persistent": False,
    "phase": "forward",
    "op": ["exp"],
    "module": "sampler",
    "tensor": None,
    "rows": [0],  # a packed batch has no row for each sample, so this is its place among those drawn
    "samples": [35],
    "decoy": False,
    "raises": True,
    "fix": "Sample from softmax(logits / temperature) (the report names the overflow, not this cure).",
    "source": "https://github.com/pytorch/pytorch/issues/7014",
}
