"""The outputs and the loss are finite, and the gradients are NaN: exp overflowed, and a division hid the Inf."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)


def loss_fn(batch):
    odds = torch.exp(-model(batch))  # culprit
    return (1 / (1 + odds)).mean()


if __name__ == "__main__":
    batches = torch.randn(10, 8, 4)
    batches[6, 2] = -1e3 * model.weight.detach().sign()  # a reading in the wrong unit
    optimizer = torch.optim.Adam(model.parameters())
    for batch in batches:
        optimizer.zero_grad()
        loss_fn(batch).backward()
        optimizer.step()
