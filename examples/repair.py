"""Two faults that skipping can't cure: a bad sample in every batch, and a learning rate that is far too high."""

import lightning as L
import torch
from quick_start import PriceModel
from torch.utils.data import DataLoader

from lightning_nanguard import NaNGuard


class Hasty(PriceModel):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=2.0)


if __name__ == "__main__":
    torch.manual_seed(0)
    model = Hasty()
    whole_dataset = DataLoader(model.train_dataloader().dataset, batch_size=256)
    guard = NaNGuard(repair=True)
    L.Trainer(callbacks=[guard], max_epochs=20, devices=1).fit(model, whole_dataset)
    print(sorted({incident.outcome for incident in guard.incidents}))
