"""A Trainer, as the engine sees it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lightning_nanguard._compat import lightning as compat
from lightning_nanguard._compat.lightning import Trainer
from lightning_nanguard._compat.lightning_state import SavedAveraging, SavedLogs, averaged_models, averaging_callbacks
from lightning_nanguard._compat.torch import unscales_in_step
from lightning_nanguard.base.draws import Draw
from lightning_nanguard.base.host import Host, Position, Schedule, Step
from lightning_nanguard.base.model import ModelIndex
from lightning_nanguard.base.ranks import Ranks
from lightning_nanguard.hosts.lightning.loaders import LoaderWatch
from lightning_nanguard.hosts.lightning.monitors import monitored_names
from lightning_nanguard.hosts.lightning.training_step import TrainingStep


def model_of(trainer: Trainer) -> ModelIndex:
    """Index a Trainer's module, inside its wrapper if that is one of torch's."""
    wrapped = trainer.strategy.model
    return ModelIndex(wrapped if type(wrapped).__module__.startswith("torch.") else trainer.lightning_module)


class TrainerHost(Host):
    """The facts of one ``fit``."""

    def __init__(self, trainer: Trainer, loaders: LoaderWatch) -> None:
        self.trainer, self.loaders = trainer, loaders
        self.module, self._strategy = trainer.lightning_module, trainer.strategy
        self._progress = compat.Progress(trainer)
        self.steps_freely = not self.module.automatic_optimization
        self.model = model_of(trainer)
        self.ranks = Ranks.connect(trainer.strategy.root_device) if trainer.world_size > 1 else Ranks()
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        self.scaler = scaler if scaler is not None and scaler.is_enabled() else None
        self.training_step = trainer.strategy.training_step
        self.takes_batch_idx = True
        self.steps_in_batch = 0
        """The optimizer steps that this batch has already made or dropped."""
        self.raw_steps = 0
        """Those made behind Lightning's back, which ``trainer.global_step`` misses."""
        self.rollbacks = 0
        self._is_monitored = any(name.startswith("nanguard/") for name in monitored_names(trainer))
        self._minimums: tuple[Any, Any] | None = None

    @property
    def optimizers(self) -> Sequence[Optimizer]:
        return self._strategy.optimizers

    @property
    def schedules(self) -> Sequence[Schedule]:
        configs = self.trainer.lr_scheduler_configs
        if not self.steps_freely:
            return [Schedule(config.scheduler, config.interval == "step") for config in configs]
        epochs = self.trainer.current_epoch + (1 if self.trainer.is_last_batch else 0)
        return [Schedule(config.scheduler, getattr(config.scheduler, "last_epoch", 0) > epochs) for config in configs]

    @property
    def global_step(self) -> int:
        return self._progress.global_step() + self.raw_steps

    @property
    def averages(self) -> Sequence[nn.Module]:
        return averaged_models(self.trainer)

    @property
    def position(self) -> Position:
        epoch, step, batch_idx = self._progress.position()
        return Position(epoch, step + self.raw_steps, batch_idx)

    @property
    def runs_forward_only(self) -> bool:
        return compat.runs_forward_only(self.trainer)

    @property
    def upcoming(self) -> Position | None:
        trainer, (epoch, step, batch_idx) = self.trainer, self.position
        if trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step:
            return None
        if trainer.is_last_batch or batch_idx + 1 >= trainer.num_training_batches:
            return None if 0 <= trainer.max_epochs <= epoch + 1 else Position(epoch + 1, step, 0)
        return Position(epoch, step, batch_idx + 1)

    def can_run_again(self, batches: int) -> bool:
        # A manual step can start afresh only if it is one batch, and has made no other update.
        return not self.steps_freely or (batches == 1 and self.steps_in_batch == 0)

    def step_for_replay(self) -> Step:
        return TrainingStep(self.trainer, self.training_step, self.model, self.takes_batch_idx, self.steps_in_batch)

    def current_draw(self) -> Draw | None:
        return self.loaders.current_draw()

    def gradients_are_scaled(self, optimizer: Optimizer | None) -> bool:
        return unscales_in_step(optimizer)

    def save_logs(self) -> SavedLogs:
        return SavedLogs(self.trainer, self.ranks.union)

    def save_progress(self) -> "_SavedProgress":
        return _SavedProgress(self)

    def is_time_to_log(self) -> bool:
        return compat.should_log(self.trainer)

    def publish(self, scalars: Callable[[], dict[str, float]], is_news: bool = False) -> None:
        # Past self.log, whose metrics would stall a GPU and be undone with the step.
        if self._is_monitored or is_news:
            values = scalars()
            tensors = {name: torch.tensor(float(value), device="cpu") for name, value in values.items()}
            compat.callback_metrics(self.trainer).update(tensors)
            shown = ("nanguard/skipped_steps", "nanguard/rollbacks", "nanguard/repaired_steps")
            compat.progress_bar_metrics(self.trainer).update({name: values[name] for name in shown if values.get(name)})

    def stop(self) -> None:
        loop = self.trainer.fit_loop
        self._minimums = self._minimums or (loop.min_epochs, loop.epoch_loop.min_steps)
        loop.min_epochs = loop.epoch_loop.min_steps = None
        self.is_stopped = self.trainer.should_stop = True

    def close(self) -> None:
        """Give the Trainer back the ``min_epochs`` and ``min_steps`` that a stop overrode."""
        if self._minimums is not None:
            loop = self.trainer.fit_loop
            loop.min_epochs, loop.epoch_loop.min_steps = self._minimums


class _SavedProgress:
    def __init__(self, host: TrainerHost) -> None:
        self.host, self.step, self.raw_steps = host, host.trainer.global_step, host.raw_steps
        self.averaging = [SavedAveraging(callback, host.module) for callback in averaging_callbacks(host.trainer)]

    def before_rollback(self) -> None:
        for saved in self.averaging:
            saved.before_rollback()

    def restore(self) -> None:
        compat.set_global_step(self.host.trainer, self.step)
        compat.rewind_checkpoint_callbacks(self.host.trainer, self.step)
        self.host.raw_steps = self.raw_steps
        self.host.rollbacks += 1
        for saved in self.averaging:
            saved.restore()
