"""A Trainer, as the engine sees it."""

import os
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from lightning_nanguard._compat import lightning as compat
from lightning_nanguard._compat.lightning import Trainer
from lightning_nanguard.model import ModelIndex
from lightning_nanguard.ranks import Ranks
from lightning_nanguard.run import Position, Run, Step
from lightning_nanguard.trainer.step import TrainingStep


class TrainerRun(Run):
    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.module = trainer.lightning_module
        wrapped = trainer.strategy.model
        is_torch_wrapper = type(wrapped).__module__.startswith("torch.")
        self.model = ModelIndex(wrapped if is_torch_wrapper else self.module)
        self.ranks = Ranks.connect(trainer.strategy.root_device) if trainer.world_size > 1 else Ranks()
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        self.scaler = scaler if scaler is not None and scaler.is_enabled() else None
        self.training_step = trainer.strategy.training_step
        self.takes_batch_idx = True
        self.steps_in_batch = 0
        """The optimizer steps that this batch has already made or dropped."""
        self.raw_steps = 0
        """Those made behind Lightning's back, which ``trainer.global_step`` misses."""
        self.is_stopped = False
        self._limits: tuple[Any, Any] | None = None

    @property
    def optimizers(self) -> Sequence[Optimizer]:
        return self.trainer.optimizers

    @property
    def schedulers(self) -> Sequence[tuple[Any, bool]]:
        configs = self.trainer.lr_scheduler_configs
        if self.module.automatic_optimization:
            return [(config.scheduler, config.interval == "step") for config in configs]
        epochs = self.trainer.current_epoch + self.trainer.is_last_batch
        return [(config.scheduler, getattr(config.scheduler, "last_epoch", 0) > epochs) for config in configs]

    @property
    def global_step(self) -> int:
        return self.trainer.global_step + self.raw_steps

    @property
    def averages(self) -> Sequence[nn.Module]:
        return compat.averaged_models(self.trainer)

    @property
    def position(self) -> Position:
        return Position(self.trainer.current_epoch, self.global_step, compat.batch_index(self.trainer))

    @property
    def upcoming(self) -> Position | None:
        """The batch after this one, or ``None`` if training ends here."""
        trainer, (epoch, step, batch_idx) = self.trainer, self.position
        if trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step:
            return None
        if trainer.is_last_batch or batch_idx + 1 >= trainer.num_training_batches:
            return None if 0 <= trainer.max_epochs <= epoch + 1 else Position(epoch + 1, step, 0)
        return Position(epoch, step, batch_idx + 1)

    def step_for_replay(self) -> Step:
        return TrainingStep(self.trainer, self.training_step, self.model, self.takes_batch_idx, self.steps_in_batch)

    def capture_logged(self) -> Callable[[bool], None]:
        return compat.capture_logged(self.trainer, self.ranks.union)

    def capture_progress(self) -> Callable[[], None]:
        step, raw_steps = self.trainer.global_step, self.raw_steps
        rewind_callbacks = compat.capture_callback_markers(self.trainer)

        def rewind() -> None:
            compat.set_global_step(self.trainer, step)
            self.raw_steps = raw_steps
            rewind_callbacks()

        return rewind

    def stop(self) -> None:
        loop = self.trainer.fit_loop
        self._limits = self._limits or (loop.min_epochs, loop.epoch_loop.min_steps)
        loop.min_epochs = loop.epoch_loop.min_steps = None
        self.is_stopped = self.trainer.should_stop = True

    def close(self) -> None:
        if self._limits is not None:
            loop = self.trainer.fit_loop
            loop.min_epochs, loop.epoch_loop.min_steps = self._limits

    def default_folder(self) -> str:
        return os.path.join(self.trainer.log_dir or self.trainer.default_root_dir, "nanguard")
