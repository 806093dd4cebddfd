"""No divisor is zero and the forward pass is finite, but a custom Function receives NaN next to
gradients above 1e28. One of five divisions has a tiny divisor, and its backward pass overflows when
it divides by it twice; the Function only passes that on."""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Blend(torch.autograd.Function):
    @staticmethod
    def forward(ctx, near, far):
        return 0.75 * near + 0.25 * far

    @staticmethod
    def backward(ctx, grad):
        return 0.75 * grad, 0.25 * grad


class Camera(nn.Module):
    def forward(self, xy, depth):
        xy = xy / (1 + xy.abs())
        depth = depth / 2
        on_plane = xy / depth  # culprit
        return on_plane / 4


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(6, 16), nn.Tanh())
        self.position = nn.Linear(16, 2)
        self.depth_range = nn.Linear(16, 2)
        self.camera = Camera()

    def training_step(self, batch, batch_idx):
        x, scene_scale, column = batch
        h = self.encoder(x)
        near, far = (self.depth_range(h).sigmoid() * scene_scale).chunk(2, dim=1)
        pixel = self.camera(self.position(h), Blend.apply(near, far))
        return (pixel[:, 0] - column).abs().sum() / len(x)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


def build():
    torch.manual_seed(0)
    x, scene_scale, column = torch.randn(96, 6), torch.rand(96, 1) + 1, torch.randn(96)
    scene_scale[7 * 8 + 1] = 1e-15  # huge gradient, still finite
    scene_scale[7 * 8 + 5] = 1e-25
    return Model(), DataLoader(TensorDataset(x, scene_scale, column), batch_size=8), {}


TRUTH = {
    "bad_batches": [7],
    "phase": "backward",
    "op": ["div"],
    "module": "camera",
    "rows": [5],
    "decoy": False,
    "blame": ["code", "sample"],
}
