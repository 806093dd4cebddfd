"""Which driver fits a Trainer's strategy."""

from lightning_nanguard._compat.lightning import Trainer
from lightning_nanguard.hosts.lightning.deepspeed import DeepSpeedDriver
from lightning_nanguard.hosts.lightning.driver import Driver
from lightning_nanguard.hosts.lightning.manual import ManualDriver
from lightning_nanguard.reporting import console

COVERED = ("SingleDeviceStrategy", "DDPStrategy", "FSDPStrategy", "ModelParallelStrategy")


def driver_for(trainer: Trainer) -> type[Driver] | None:
    """Return the driver for a Trainer. For a strategy that the guard can't protect, say so and return ``None``."""
    # By name, since each exists under both of Lightning's import names.
    names = {kind.__name__ for kind in type(trainer.strategy).__mro__}
    is_automatic = trainer.lightning_module.automatic_optimization
    is_xla = trainer.strategy.root_device.type == "xla" or any("XLA" in name for name in names)
    if "DeepSpeedStrategy" in names:
        if is_automatic:
            return DeepSpeedDriver
    elif not is_xla and not names.isdisjoint(COVERED):
        return Driver if is_automatic else ManualDriver
    console.say(
        f"NaNGuard does not cover this use of {type(trainer.strategy).__name__}, so this run is NOT PROTECTED. It "
        "covers a single device, DDP, FSDP, ModelParallelStrategy, and DeepSpeed with automatic optimization."
    )
    return None
