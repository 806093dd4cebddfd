"""Every row of a self-distillation loss turns NaN at once. The targets are built in place and
without gradients; at a low temperature the exponential overflows on one row, and the balancing
steps spread that over the whole batch."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Sinkhorn(nn.Module):
    @torch.no_grad()
    def forward(self, scores):
        plan = scores / 0.05
        plan.exp_()  # culprit
        for _ in range(3):
            plan /= plan.sum(0, keepdim=True)
            plan /= plan.sum(1, keepdim=True)
        return plan


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(6, 16), nn.ReLU(inplace=True))
        self.prototypes = nn.Linear(16, 10, bias=False)
        self.assign = Sinkhorn()

    def training_step(self, batch, batch_idx):
        view, other_view = batch
        target = self.assign(self.prototypes(self.backbone(other_view)))
        return F.cross_entropy(self.prototypes(self.backbone(view)) / 0.1, target)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


def build():
    torch.manual_seed(0)
    view = torch.randn(96, 6)
    other_view = view + 0.1 * torch.randn_like(view)
    other_view[6 * 8 + 2] *= 255
    return Model(), DataLoader(TensorDataset(view, other_view), batch_size=8), {}


TRUTH = {
    "bad_batches": [6],
    "phase": "forward",
    "op": ["exp"],
    "module": "assign",
    "rows": [2],
    "decoy": False,
    "blame": ["code", "sample"],
}
