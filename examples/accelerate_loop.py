"""LoopGuard with Accelerate. Its backward takes the place of accelerator.backward. Needs `pip install accelerate`."""

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch.utils.data import DataLoader, TensorDataset

from lightning_nanguard import LoopGuard

if __name__ == "__main__":
    features = torch.randn(64, 4)
    features[21, 2] = float("nan")
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.Adam(model.parameters())
    loader = DataLoader(TensorDataset(features, torch.randn(64, 1)), batch_size=8)

    accelerator = Accelerator(gradient_accumulation_steps=2)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    guard = LoopGuard(model, optimizer, accelerator=accelerator)
    for batch in loader:
        with accelerator.accumulate(model):
            if guard.backward(lambda batch: F.mse_loss(model(batch[0]), batch[1]), batch).ok:
                optimizer.step()
                optimizer.zero_grad()
    guard.verify()
