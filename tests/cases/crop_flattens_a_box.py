"""A detector has an infinite box loss now and then, although every annotation has an area. A random crop clips a box
at the side of the image to a width of 0, and the target encoding takes its log."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Scenes(Dataset):
    def __init__(self):
        corners = torch.randint(0, 200, (96, 2)).float()
        self.images, self.boxes = torch.rand(96, 6), torch.cat([corners, corners + 40], 1)

    def __len__(self):
        return 96

    def __getitem__(self, index):
        left = torch.randint(0, 80, ())
        return {"image": self.images[index], "box": (self.boxes[index] - left).clamp(0, 240)}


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
    return Model(), DataLoader(Scenes(), batch_size=8, shuffle=True), {}


TRUTH = {
    "bad_batches": [0, 2, 3, 9, 11],
    "rows": None,
    "phase": "forward",
    "op": ["log"],
    "blame": ["loader"],
    "from": "box",
    "innocent": True,
    "fix": "Drop the boxes that the crop leaves without area.",
    "source": "https://github.com/amdegroot/ssd.pytorch/pull/116",
}
