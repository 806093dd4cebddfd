"""One row of a hard Gumbel-softmax turns NaN, and feeding the same logits in again works fine. The
-inf padding mask is deliberate and harmless: the noise sampler drew exactly 0, whose log makes the
noise infinite, so only the same RNG state reproduces it."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class GumbelPicker(nn.Module):
    def forward(self, logits):
        waiting_time = -torch.log1p(-torch.rand(logits.shape).to(logits))
        noise = -waiting_time.log()  # culprit
        soft = (logits + noise).softmax(-1)
        hard = F.one_hot(soft.argmax(-1), soft.shape[-1])
        return hard + soft - soft.detach()


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(4, 8)
        self.scorer = nn.Linear(8, 1)
        self.picker = GumbelPicker()
        self.head = nn.Linear(8, 1)

    def on_train_start(self):
        torch.manual_seed(11993)  # this stream holds a one-in-16-million exact zero

    def training_step(self, batch, batch_idx):
        items, padding, y = batch
        h = self.encoder(items).tanh()
        logits = self.scorer(h).squeeze(-1).masked_fill(padding, float("-inf"))
        chosen = (self.picker(logits).unsqueeze(-1) * h).sum(1)
        return F.mse_loss(self.head(chosen), y)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


def build():
    torch.manual_seed(0)
    items, y = torch.randn(96, 24, 4), torch.randn(96, 1)
    padding = torch.arange(24) >= torch.randint(18, 23, (96, 1))
    dataset = TensorDataset(items, padding, y)
    return Model(), DataLoader(dataset, batch_size=8, generator=torch.Generator()), {}


TRUTH = {
    "bad_batches": [4],
    "phase": "forward",
    "op": ["log"],
    "module": "picker",
    "rows": [2],
    "decoy": True,
    "blame": ["code"],
}
