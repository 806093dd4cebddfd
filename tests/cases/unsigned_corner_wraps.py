"""A detector gets a NaN box loss on a new dataset. The reader subtracts 1 from each corner, in unsigned integers, so
a box that starts at 0 starts at 65535 and has a negative width."""

import lightning as L
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Annotations(Dataset):
    def __init__(self):
        corners = np.random.default_rng(0).integers(1, 200, (96, 2))
        corners[[29, 70], 0] = 0
        self.images, self.boxes = torch.rand(96, 6), np.concatenate([corners, corners + 40], 1).astype(np.uint16)

    def __len__(self):
        return 96

    def __getitem__(self, index):
        return {"image": self.images[index], "box": (self.boxes[index] - 1).astype(np.float32)}


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(6, 2)

    def training_step(self, batch, batch_idx):
        boxes = batch["box"]
        sizes = (boxes[:, 2:] - boxes[:, :2]) / 64
        return F.smooth_l1_loss(self.net(batch["image"]), sizes.log())  # culprit

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


def build():
    torch.manual_seed(0)
    return Model(), DataLoader(Annotations(), batch_size=8), {}


TRUTH = {
    "bad_batches": [3, 8],
    "rows": [5],
    "samples": [29],
    "phase": "forward",
    "op": ["log"],
    "blame": ["sample", "loader"],
    "from": "box",
    "fix": "Do not subtract 1 from corners that count from 0.",
    "source": "https://github.com/jwyang/faster-rcnn.pytorch/issues/349",
}
