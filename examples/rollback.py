"""A skip can't cure weights that are already NaN, so the guard returns to a snapshot."""

import lightning as L
import torch
from quick_start import PriceModel

from lightning_nanguard import NaNGuard


class FlipBits(L.Callback):
    """Stands in for a memory fault."""

    def on_train_epoch_start(self, trainer, model):
        if trainer.current_epoch == 1:
            model.layers[0].weight.data.view(torch.int32)[0, 0] = -1


if __name__ == "__main__":
    guard = NaNGuard(snapshot_every=10, rollback_lr_factor=0.5)
    L.Trainer(callbacks=[FlipBits(), guard], max_epochs=3).fit(PriceModel())
    print([incident.outcome for incident in guard.incidents])
