"""A detector trains without augmentation and is NaN with it. The colour jitter runs after the normalisation, so it
gets negative pixels, for which it is not defined."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset


def jitter(image):
    return image ** (0.8 + 0.4 * torch.rand(()))  # born


class Photos(Dataset):
    def __init__(self):
        self.images, self.boxes = torch.rand(64, 12), torch.rand(64, 4)

    def __len__(self):
        return 64

    def __getitem__(self, index):
        image = (self.images[index] - 0.45) / 0.22
        return {"image": jitter(image), "target": self.boxes[index]}


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Flatten(), nn.Linear(12, 16), nn.ReLU(), nn.Linear(16, 4))

    def training_step(self, batch, batch_idx):
        return F.smooth_l1_loss(self.net(batch["image"]), batch["target"])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


def build():
    torch.manual_seed(0)
    return Model(), DataLoader(Photos(), batch_size=8), {}


TRUTH = {
    "bad_batches": [0],
    "rows": None,
    "persistent": True,
    "phase": "input",
    "tensor": "image",
    "blame": ["loader"],
    "from": "image",
    "innocent": True,
    "fix": "Augment first, and normalise afterwards.",
    "source": "https://github.com/tanjeffreyz/yolo-v1/issues/1",
}
