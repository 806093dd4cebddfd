"""Missing labels are NaN in every batch. One task drops them before its loss, which is safe, and the other
after, which spoils the gradient. After github.com/pytorch/pytorch/issues/121416."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(4, 2)

    def training_step(self, batch, batch_idx):
        x, y = batch
        prediction, known = self.body(x), ~y.isnan()
        early = F.mse_loss(prediction[known[:, 0], 0], y[known[:, 0], 0])
        late = F.mse_loss(prediction[:, 1], y[:, 1], reduction="none")[known[:, 1]].mean()
        return early + late

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


def build():
    torch.manual_seed(0)
    x, y = torch.randn(96, 4), torch.randn(96, 2)
    y[::4, 0] = y[7 * 8 + 2, 1] = float("nan")
    return Model(), DataLoader(TensorDataset(x, y), batch_size=8), {}


TRUTH = {"bad_batches": [7], "phase": "input", "op": None, "module": None, "rows": [2], "tensor": "1"}
