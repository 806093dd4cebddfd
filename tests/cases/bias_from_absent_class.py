"""A segmenter has NaN weights from the start. Its output bias is set from the class frequencies in a few images,
which lack one class, and is then normalised."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(6, 8), nn.Linear(8, 4)
        bias = torch.tensor([0.7, 0.2, 0.1, 0.0]).log()
        self.head.bias.data = bias / bias.norm()

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.head(self.body(batch[0]).relu()), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


def build():
    torch.manual_seed(0)
    return Model(), DataLoader(TensorDataset(torch.randn(64, 6), torch.randint(3, (64,))), batch_size=8), {}


TRUTH = {
    "bad_batches": [0],
    "rows": None,
    "persistent": True,
    "phase": "parameter",
    "tensor": "head.bias",
    "blame": ["state"],
    "from": "head.bias",
    "innocent": True,
    "fix": "Add 1 to each class count.",
    "source": "https://github.com/perslev/MultiPlanarUNet/issues/24",
}
