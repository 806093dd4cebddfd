"""A hand-written Adam variant ruins an embedding on the first batch that uses it, with finite gradients. Rows
that were not looked up have a second moment of 0, and epsilon is added after the reciprocal root."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader


class FastAdam(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure):
        with torch.enable_grad():
            loss = closure()
        for group in self.param_groups:
            for p in group["params"]:
                if p.grad is None:
                    continue
                state = self.state[p]
                t = state["step"] = state.get("step", 0) + 1
                first = state.setdefault("first", torch.zeros_like(p)).lerp_(p.grad, 0.1)
                second = state.setdefault("second", torch.zeros_like(p)).lerp_(p.grad.square(), 0.001)
                scale = (second / (1 - 0.999**t)).rsqrt()  # culprit
                p.addcmul_(first, scale.add_(1e-8), value=-group["lr"] / (1 - 0.9**t))
        return loss


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.body, self.coupon, self.head = nn.Linear(6, 8), nn.Embedding(5, 8), nn.Linear(8, 1)

    def training_step(self, batch, batch_idx):
        x, coupon, y = batch
        hidden, used = self.body(x), coupon >= 0
        if used.any():
            hidden = hidden + used[:, None] * self.coupon(coupon.clamp(min=0))
        return F.mse_loss(self.head(hidden.tanh())[:, 0], y)

    def configure_optimizers(self):
        return FastAdam(self.parameters(), lr=1e-3)


def build():
    torch.manual_seed(0)
    coupon = torch.full((112,), -1)
    coupon[5 * 8 : 6 * 8] = torch.tensor([1, 2, 2, 1, 1, 2, 1, 2])  # a short campaign
    return Model(), DataLoader(list(zip(torch.randn(112, 6), coupon, torch.randn(112), strict=False)), batch_size=8), {}


TRUTH = {
    "bad_batches": [5],
    "persistent": True,
    "phase": "optimizer",
    "op": None,  # rsqrt, which is named only if the fault recurs: no snapshot comes just before this update
    "module": "coupon",
    "tensor": None,
    "rows": None,
    "samples": None,
    "decoy": False,
    "fix": "Add epsilon before the reciprocal root.",
    "source": "https://github.com/kozistr/pytorch_optimizer/issues/480",
}
