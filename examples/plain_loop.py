"""LoopGuard in a loop of your own. A pair of duplicates has the distance 0, where the root's slope is infinite."""

import torch
from torch import nn

from lightning_nanguard import LoopGuard

torch.manual_seed(0)
model = nn.Linear(4, 3)


def loss_fn(batch):
    squared = (model(batch[0]) - model(batch[1])).pow(2).sum(1)
    return squared.sqrt().mean()


if __name__ == "__main__":
    batches = torch.randn(10, 2, 8, 4)
    batches[4, 1, 6] = batches[4, 0, 6]
    optimizer = torch.optim.Adam(model.parameters())
    guard = LoopGuard(model, optimizer)
    for first, second in batches:
        optimizer.zero_grad()
        if guard.backward(loss_fn, (first, second)).ok:
            optimizer.step()
    guard.verify()
