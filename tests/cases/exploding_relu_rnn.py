"""A ReLU RNN trains well until the first bucket of long sequences arrives. Its recurrent weights
amplify the state at every step, and over hundreds of steps the matrix product inside nn.RNN
overflows."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(20, 8)
        self.rnn = nn.RNN(8, 12, nonlinearity="relu", batch_first=True)
        self.classifier = nn.Linear(12, 3)
        nn.init.uniform_(self.rnn.weight_hh_l0, 0.0, 0.3)

    def training_step(self, batch, batch_idx):
        tokens, y = batch
        embedded = self.embed(tokens)
        states, _ = self.rnn(embedded)  # culprit
        return F.cross_entropy(self.classifier(states[:, -1]), y)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


def build():
    torch.manual_seed(0)
    lengths = [6] * 12
    lengths[8] = 300
    buckets = [(torch.randint(20, (8, n)), torch.randint(3, (8,))) for n in lengths]
    return Model(), DataLoader(buckets, batch_size=None), {}


TRUTH = {
    "bad_batches": [8],
    "phase": "forward",
    "op": ["rnn", "addmm"],
    "module": "rnn",
    "rows": None,
    "decoy": False,
    "blame": ["state", "code", "sample"],
}
