"""An instance segmenter has a NaN box loss. Boxes come from the masks after a random downscaling, in which a small
object can vanish, and NumPy then takes the log of a height of 0."""

import lightning as L
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Masks(Dataset):
    def __init__(self):
        self.rng = np.random.default_rng(0)
        self.images, self.heights = torch.rand(96, 6), self.rng.integers(3, 40, 96)

    def __len__(self):
        return 96

    def __getitem__(self, index):
        height = np.floor(self.heights[index : index + 1] * self.rng.uniform(0.1, 1))
        delta = np.log(height / 16)  # born
        return {"image": self.images[index], "target": delta.astype(np.float32)}


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Flatten(), nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 1))

    def training_step(self, batch, batch_idx):
        return F.smooth_l1_loss(self.net(batch["image"]), batch["target"])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


def build():
    torch.manual_seed(0)
    return Model(), DataLoader(Masks(), batch_size=8), {}


TRUTH = {
    "bad_batches": [0, 5, 8],
    "rows": None,
    "phase": "input",
    "tensor": "target",
    "blame": ["loader"],
    "from": "target",
    "innocent": True,
    "fix": "Leave out the objects that the resizing has erased.",
    "source": "https://github.com/matterport/Mask_RCNN/issues/159",
}
