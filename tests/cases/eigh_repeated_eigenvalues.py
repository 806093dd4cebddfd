"""A matrix root through eigh has a NaN gradient when eigenvalues repeat, as for a blank sample. After
github.com/PythonOT/POT/issues/773."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class MatrixRoot(nn.Module):
    def forward(self, features):
        covariance = features.mT @ features + torch.eye(3, device=features.device)
        values, vectors = torch.linalg.eigh(covariance)  # culprit
        return vectors * values.sqrt().unsqueeze(1) @ vectors.mT


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(5, 3, bias=False)
        self.pool = MatrixRoot()
        self.head = nn.Linear(9, 2)

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.head(self.pool(self.embed(batch[0])).flatten(1)), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


def build():
    torch.manual_seed(0)
    x, y = torch.randn(96, 6, 5), torch.randint(2, (96,))
    x[4 * 8 + 3] = 0
    return Model(), DataLoader(TensorDataset(x, y), batch_size=8), {}


TRUTH = {"bad_batches": [4], "phase": "backward", "op": ["linalg_eigh"], "module": "pool", "rows": [3]}
