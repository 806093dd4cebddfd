"""A DETR under float16 autocast dies in the Hungarian matcher. A confident query's sigmoid rounds to 1,
the 1e-8 in log(1 - p + 1e-8) is 0 in float16, and the solver refuses an infinite cost. The solver
here stands in for SciPy's, and refuses the same matrices."""

import itertools

import lightning as L
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader


def linear_sum_assignment(cost):
    if np.isnan(cost).any() or np.isneginf(cost).any():
        raise ValueError("matrix contains invalid numeric entries")
    objects = list(range(cost.shape[1]))
    options = itertools.permutations(range(len(cost)), len(objects))
    queries = list(min(options, key=lambda option: cost[list(option), objects].sum()))
    if np.isinf(cost[queries, objects]).any():
        raise ValueError("cost matrix is infeasible")
    return queries, objects


class Matcher(nn.Module):
    @torch.no_grad()
    def forward(self, logits, labels):
        p = logits.sigmoid()
        if_absent = -0.75 * p**2 * (1 - p + 1e-8).log()  # culprit
        if_present = -0.25 * (1 - p) ** 2 * (p + 1e-8).log()
        cost = (if_present - if_absent).float().cpu()
        return [linear_sum_assignment(c[:, wanted.cpu()].numpy()) for c, wanted in zip(cost, labels, strict=False)]


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.classify, self.matcher = nn.Linear(8, 3), Matcher()

    def training_step(self, batch, batch_idx):
        queries, labels = batch
        with torch.autocast(self.device.type, torch.float16):
            logits = self.classify(queries)
            pairs = self.matcher(logits, labels)
        target = torch.zeros(logits.shape, device=self.device)
        for image, (query, thing) in enumerate(pairs):
            target[image, query, labels[image][thing]] = 1
        return F.binary_cross_entropy_with_logits(logits.float(), target)

    def configure_optimizers(self):
        return torch.optim.Adam([p for p in self.parameters() if p.requires_grad], lr=1e-3)


def collate(samples):
    queries, labels = zip(*samples, strict=False)
    return torch.stack(queries), list(labels)


def build():
    torch.manual_seed(0)
    model = Model()
    data = [(torch.randn(4, 8), torch.randint(3, (int(torch.randint(1, 3, ())),))) for _ in range(48)]
    queries, labels = data[5 * 4 + 1]
    direction = model.classify.weight.detach()[labels[0]]
    queries[2] = 11 * direction / direction.square().sum()  # a very clear object
    return model, DataLoader(data, batch_size=4, collate_fn=collate), {}


TRUTH = {
    "bad_batches": [5],
    "persistent": False,
    "phase": "forward",
    "op": ["log"],
    "module": "matcher",
    "tensor": None,
    "rows": [1],
    "decoy": False,
    "raises": True,
    "fix": "Replace non-finite costs by a large finite one before the solver.",
    "source": "https://github.com/huggingface/transformers/issues/47065",
    "blame": ["precision"],
}
