"""A model that was built on the meta device is NaN at once. Its table of rotary frequencies is in no checkpoint, so
it keeps whatever its new memory held, here a huge finite number."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("inv_freq", 1 / 100 ** torch.linspace(0, 1, 6), persistent=False)
        self.inv_freq.copy_(torch.tensor([0.0, 1e-41, 2.8e38, 0.0, 7e-45, 3.0]))  # as after to_empty()

    def forward(self, x):
        angles = torch.outer(torch.arange(4.0).to(self.inv_freq), self.inv_freq)  # culprit
        return (x[:, None] * angles.cos()).mean(1)


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.rotary, self.head = Rotary(), nn.Linear(6, 3)

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.head(self.rotary(batch[0])), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


def build():
    torch.manual_seed(0)
    return Model(), DataLoader(TensorDataset(torch.randn(64, 6), torch.randint(3, (64,))), batch_size=8), {}


TRUTH = {
    "bad_batches": [0],
    "rows": None,
    "persistent": True,
    "phase": "forward",
    "op": ["mul"],
    "blame": ["state"],
    "from": "inv_freq",
    "innocent": True,
    "fix": "Compute the table again after loading.",
    "source": "https://github.com/huggingface/transformers/issues/45902",
}
