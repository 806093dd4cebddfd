"""A keypoint model gets NaN after many epochs, on no particular image. A random perspective warp now and then puts a
point on its horizon, and divides by that depth of 0."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset


def warp(points):
    tilt = torch.randint(-3, 4, (2,)) / 8
    depth = 1 + points @ tilt
    return points / depth[:, None]  # born


class Faces(Dataset):
    def __init__(self):
        self.images, self.points = torch.rand(96, 8), torch.randint(-2, 3, (96, 2, 2)).float()

    def __len__(self):
        return 96

    def __getitem__(self, index):
        return {"image": self.images[index], "target": warp(self.points[index]).flatten()}


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Flatten(), nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))

    def training_step(self, batch, batch_idx):
        return F.smooth_l1_loss(self.net(batch["image"]), batch["target"])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


def build():
    torch.manual_seed(0)
    return Model(), DataLoader(Faces(), batch_size=8, shuffle=True), {}


TRUTH = {
    "bad_batches": [0, 7, 8, 11],
    "rows": None,
    "phase": "input",
    "tensor": "target",
    "blame": ["loader"],
    "from": "target",
    "innocent": True,
    "fix": "Guard the division in the warp.",
    "source": "https://github.com/fastai/fastai2/issues/327",
}
