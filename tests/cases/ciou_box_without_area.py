"""An anchor-free detector's box loss turns NaN now and then early in training. Its side distances come from a ReLU, so
a box can have neither width nor height, and the aspect-ratio term of the complete IoU loss divides one by the other."""

import math

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader


def complete_iou_loss(pred, truth, eps=1e-6):
    overlap = (torch.min(pred[:, 2:], truth[:, 2:]) - torch.max(pred[:, :2], truth[:, :2])).clamp(min=0).prod(1)
    (w1, h1), (w2, h2) = (pred[:, 2:] - pred[:, :2]).unbind(1), (truth[:, 2:] - truth[:, :2]).unbind(1)
    iou = overlap / (w1 * h1 + w2 * h2 - overlap + eps)
    hull = torch.max(pred[:, 2:], truth[:, 2:]) - torch.min(pred[:, :2], truth[:, :2])
    apart = ((pred[:, :2] + pred[:, 2:] - truth[:, :2] - truth[:, 2:]) ** 2).sum(1) / 4
    aspect = (4 / math.pi**2) * torch.pow(
        torch.atan(w2 / h2) - torch.atan(w1 / h1),  # culprit
        2,
    )
    return 1 - iou + apart / ((hull**2).sum(1) + eps) + aspect**2 / (1 - iou + aspect + eps)


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.sides = nn.Linear(8, 4)
        self.sides.weight.data.abs_()
        nn.init.constant_(self.sides.bias, 1.0)

    def training_step(self, batch, batch_idx):
        features, targets = batch
        points = torch.cat([target["points"] for target in targets])
        reach = self.sides(torch.cat(features)).relu()
        pred = torch.cat([points - reach[:, :2], points + reach[:, 2:]], 1)
        return complete_iou_loss(pred, torch.cat([target["boxes"] for target in targets])).mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


def build():
    torch.manual_seed(0)
    data = []
    for i in range(48):
        points = 10 * torch.rand(1 + i % 3, 2)
        boxes = torch.cat([points - 0.5 - torch.rand_like(points), points + 0.5 + torch.rand_like(points)], 1)
        data.append((0.3 * torch.randn(len(points), 8), {"image_id": 1000 + i, "points": points, "boxes": boxes}))
    data[5 * 4 + 2][0][0] = data[9 * 4 + 1][0][0] = -1.5
    return Model(), DataLoader(data, batch_size=4, collate_fn=lambda items: tuple(zip(*items, strict=False))), {}


TRUTH = {
    "bad_batches": [5, 9],
    "persistent": False,
    "phase": "forward",
    "op": ["div"],
    "module": None,
    "tensor": None,
    "rows": [2],
    "decoy": False,
    "blame": ["code", "sample"],
    "fix": "Add eps to the heights.",
    "source": "https://github.com/open-mmlab/mmdetection/pull/3394",
}
