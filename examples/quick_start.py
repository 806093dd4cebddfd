"""One line guards a run. The other Lightning examples reuse this model."""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_nanguard import NaNGuard


class PriceModel(L.LightningModule):
    def __init__(self, width: int = 16):
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 1))

    def training_step(self, batch, batch_idx):
        features, price = batch
        return (self.layers(features) - price.log()).square().mean()  # one item is free, and log(0) is -inf

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)

    def train_dataloader(self):
        features = torch.randn(256, 4, generator=torch.Generator().manual_seed(0))
        prices = features.sum(1, keepdim=True).exp()
        prices[100] = 0
        return DataLoader(TensorDataset(features, prices), batch_size=16)


if __name__ == "__main__":
    L.Trainer(callbacks=[NaNGuard()], max_epochs=2).fit(PriceModel())
