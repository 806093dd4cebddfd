"""Anomaly mode blames the square, but sqrt at 0 made the Inf."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 3)


def loss_fn(batch):
    squared = (model(batch[0]) - model(batch[1])).pow(2).sum(1)
    return squared.sqrt().mean()  # culprit


if __name__ == "__main__":
    batches = torch.randn(10, 2, 8, 4)
    batches[4, 1, 6] = batches[4, 0, 6]  # a pair of duplicates
    optimizer = torch.optim.Adam(model.parameters())
    for first, second in batches:
        optimizer.zero_grad()
        loss_fn((first, second)).backward()
        optimizer.step()
