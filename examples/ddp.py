"""Two processes. Both drop the step, and the report names the rank whose batch was at fault."""

import lightning as L
from quick_start import PriceModel

from lightning_nanguard import NaNGuard

if __name__ == "__main__":
    L.Trainer(callbacks=[NaNGuard()], accelerator="cpu", devices=2, strategy="ddp", max_epochs=2).fit(PriceModel())
