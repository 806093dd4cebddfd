"""A memory-saving Mish activation has a stable forward pass but gives NaN gradients for large
inputs. Its hand-written backward uses raw exponentials, which overflow and then cancel as
Inf/Inf."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class MishFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * F.softplus(x).tanh()

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        growth = torch.exp(2 * x) + 2 * torch.exp(x)  # culprit
        squash = growth / (growth + 2)
        return grad * (squash + x * x.sigmoid() * (1 - squash.square()))


class Mish(nn.Module):
    def forward(self, x):
        return MishFunction.apply(x)  # culprit


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Linear(6, 16), Mish())
        self.neck = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 16), Mish())
        self.classifier = nn.Linear(16, 3)

    def training_step(self, batch, batch_idx):
        x, y = batch
        return F.cross_entropy(self.classifier(self.neck(self.stem(x))), y)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


def build():
    torch.manual_seed(0)
    x, y = torch.randn(96, 6), torch.randint(3, (96,))
    x[4 * 8 + 7] *= 1e3
    return Model(), DataLoader(TensorDataset(x, y), batch_size=8), {}


TRUTH = {
    "bad_batches": [4],
    "phase": "backward",
    "op": ["exp in MishFunctionBackward"],
    "module": "stem.1",
    "rows": [7],
    "decoy": False,
    "blame": ["kernel", "code", "sample"],
}
