"""A detector has NaN losses on a custom dataset. A few annotations have equal left and right edges, and the target
transform in the dataset takes the log of that width."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Annotations(Dataset):
    def __init__(self):
        corners = torch.rand(96, 2)
        self.images, self.boxes = torch.rand(96, 6), torch.cat([corners, corners + 0.2], 1)
        self.boxes[[19, 58], 2] = self.boxes[[19, 58], 0]

    def __len__(self):
        return 96

    def __getitem__(self, index):
        box = self.boxes[index]
        return {"image": self.images[index], "target": ((box[2:] - box[:2]) / 0.3).log()}  # born


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Flatten(), nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 2))

    def training_step(self, batch, batch_idx):
        return F.smooth_l1_loss(self.net(batch["image"]), batch["target"])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


def build():
    torch.manual_seed(0)
    return Model(), DataLoader(Annotations(), batch_size=8), {}


TRUTH = {
    "bad_batches": [2, 7],
    "rows": [3],
    "samples": [19],
    "phase": "input",
    "tensor": "target",
    "blame": ["sample", "loader"],
    "from": "target",
    "fix": "Correct or drop the annotations without width.",
    "source": "https://github.com/qfgaohao/pytorch-ssd/issues/112",
}
