"""clip_grad_norm_ returns NaN, and then every gradient is. The guard looks before clipping."""

import torch
from torch import nn


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean = nn.Linear(4, 1)
        self.variance = nn.Parameter(torch.tensor([1.0, 1.0, 0.0]))

    def loss(self, batch):
        features, sensor = batch
        spread = self.variance[sensor].sqrt()  # culprit
        return (self.mean(features).squeeze(1) + spread).square().mean()


if __name__ == "__main__":
    torch.manual_seed(0)
    model, sensors = Forecaster(), torch.randint(2, (10, 8))
    sensors[5, 2] = 2  # a sensor that is rarely seen
    optimizer = torch.optim.Adam(model.parameters())
    for batch in zip(torch.randn(10, 8, 4), sensors, strict=True):
        optimizer.zero_grad()
        model.loss(batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
