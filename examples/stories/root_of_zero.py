"""Anomaly mode blames the square, but sqrt at 0 made the Inf. Add --pdb to the report's command to stop there."""

import torch
from torch import nn

from lightning_nanguard import LoopGuard

torch.manual_seed(0)
model = nn.Linear(4, 3)


def loss_fn(batch):
    squared = (model(batch[0]) - model(batch[1])).pow(2).sum(1)
    return squared.sqrt().mean()  # culprit


if __name__ == "__main__":
    batches = torch.randn(10, 2, 8, 4)
    batches[4, 1, 6] = batches[4, 0, 6]  # a pair of duplicates
    optimizer = torch.optim.Adam(model.parameters())
    guard = LoopGuard(model, optimizer)
    for first, second in batches:
        optimizer.zero_grad()
        if guard.backward(loss_fn, (first, second)).ok:
            optimizer.step()
    guard.verify()
