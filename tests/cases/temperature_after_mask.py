"""A contrastive loss is finite and only the learned temperature gets a NaN gradient. Padded
candidates are set to -inf on purpose, but are divided by the temperature afterwards, so the
backward pass of that division multiplies zero by infinity."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class InfoNCE(nn.Module):
    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.tensor(0.5))

    def forward(self, query, candidates, padding):
        similarity = F.cosine_similarity(query.unsqueeze(1), candidates, dim=2)
        similarity = similarity.masked_fill(padding, float("-inf"))
        logits = similarity / self.temperature  # culprit
        return -logits.log_softmax(1)[:, 0].mean()


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.query_encoder = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 8))
        self.passage_encoder = nn.Linear(6, 8)
        self.contrast = InfoNCE()

    def training_step(self, batch, batch_idx):
        query, passages, padding = batch
        return self.contrast(self.query_encoder(query), self.passage_encoder(passages), padding)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


def build():
    torch.manual_seed(0)
    query, passages = torch.randn(96, 6), torch.randn(96, 5, 6)
    padding = torch.zeros(96, 5, dtype=torch.bool)
    padding[3 * 8 + 6, 3:] = True
    return Model(), DataLoader(TensorDataset(query, passages, padding), batch_size=8), {}


TRUTH = {
    "bad_batches": [3],
    "phase": "backward",
    "op": ["div"],
    "module": "contrast",
    "rows": [6],
    "decoy": True,
    "blame": ["code"],
}
