"""watch around a loop that stays as it is. `nanguard run` does the same for a script with no guard in it."""

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

from lightning_nanguard import watch


class Model(torch.nn.Linear):
    def forward(self, counts):
        return super().forward(counts / counts.sum(1, keepdim=True))


if __name__ == "__main__":
    counts = torch.rand(64, 4)
    counts[21] = 0
    model = Model(4, 1)
    optimizer = torch.optim.Adam(model.parameters())
    with watch(model, optimizer):
        for inputs, targets in DataLoader(TensorDataset(counts, torch.randn(64, 1)), batch_size=8, shuffle=True):
            optimizer.zero_grad()
            F.mse_loss(model(inputs), targets).backward()
            optimizer.step()
