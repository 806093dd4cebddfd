"""A detector's targets are a list with a different number of boxes for each image. One box has its corners
swapped, and the log of its width is NaN. After github.com/dusty-nv/jetson-inference/issues/1495."""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader


class BoxCoder(nn.Module):
    def forward(self, boxes):
        return torch.log(boxes[:, 2:] - boxes[:, :2])  # culprit


def sample(boxes):
    corners = torch.rand(boxes, 2)
    return torch.randn(6), {"boxes": torch.cat([corners, corners + 0.1 + torch.rand(boxes, 2)], 1)}


def collate(samples):
    return torch.stack([image for image, _ in samples]), [target for _, target in samples]


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.regressor = nn.Linear(6, 2)
        self.coder = BoxCoder()

    def training_step(self, batch, batch_idx):
        sizes = self.regressor(batch[0])
        pairs = zip(sizes, batch[1], strict=True)
        errors = [(self.coder(target["boxes"]) - size).abs().mean() for size, target in pairs]
        return torch.stack(errors).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


def build():
    torch.manual_seed(0)
    samples = [sample(1 + i % 5) for i in range(96)]
    samples[4 * 8 + 2][1]["boxes"][1] = torch.tensor([0.9, 0.1, 0.2, 0.5])
    return Model(), DataLoader(samples, batch_size=8, collate_fn=collate), {}


TRUTH = {"bad_batches": [4], "phase": "forward", "op": ["log"], "module": "coder", "rows": [2]}
