"""A ``transformers.Trainer``, as the engine sees it."""

from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lightning_nanguard._compat import transformers as compat
from lightning_nanguard._compat.accelerate import foreign_backend, unwrap_prepared_optimizer, unwrap_prepared_scheduler
from lightning_nanguard.base.draws import Draw
from lightning_nanguard.base.host import Host, Position, Schedule, Step
from lightning_nanguard.base.model import ModelIndex
from lightning_nanguard.base.ranks import Ranks


def why_not_covered(trainer: Any) -> str | None:
    """Return why the guard can't protect this Trainer's run, or ``None`` if it can."""
    if trainer is None or not compat.has_known_loop(trainer):
        return (
            "this version of transformers has another training loop. Upgrade it to 5.3 or later, or use `nanguard run`"
        )
    if backend := foreign_backend(trainer.accelerator):
        return f"it covers one process and DDP, and this run uses {backend}"
    if any(word in str(trainer.args.optim).lower() for word in ("lomo", "layerwise")):
        return "this optimizer updates the weights inside the backward pass, before a step can be checked"
    return None


class TransformersHost(Host):
    """The facts of one ``train``."""

    def __init__(self, trainer: Any, windows: int) -> None:
        self.trainer = trainer
        self.model = ModelIndex(trainer.model_wrapped)
        self.optimizer = unwrap_prepared_optimizer(trainer.optimizer)
        self.ranks = Ranks.connect(trainer.args.device) if trainer.args.world_size > 1 else Ranks()
        scaler = trainer.accelerator.scaler
        self.scaler = scaler if scaler is not None and scaler.is_enabled() else None
        self.windows = windows
        """The accumulation windows drawn so far, the dropped ones included."""
        self.epoch, self.batch_idx = 0, 0
        self.step: Step | None = None
        self.draw: Draw | None = None

    @property
    def optimizers(self) -> Sequence[Optimizer]:
        return (self.optimizer,)

    @property
    def schedules(self) -> Sequence[Schedule]:
        scheduler = unwrap_prepared_scheduler(self.trainer.lr_scheduler)
        return [Schedule(scheduler, not isinstance(scheduler, ReduceLROnPlateau))]

    @property
    def global_step(self) -> int:
        return self.trainer.state.global_step

    @property
    def position(self) -> Position:
        return Position(self.epoch, self.global_step, self.batch_idx)

    def step_for_replay(self) -> Step:
        assert self.step is not None
        return self.step

    def current_draw(self) -> Draw | None:
        return self.draw

    def save_logs(self) -> compat.SavedTotals:
        return compat.SavedTotals(self.trainer)

    def save_progress(self) -> "_SavedProgress":
        return _SavedProgress(self.trainer)

    def is_time_to_log(self) -> bool:
        every = self.trainer.state.logging_steps
        return bool(every) and self.global_step % every == 0

    def stop(self) -> None:
        self.is_stopped = self.trainer.control.should_training_stop = True


class _SavedProgress:
    def __init__(self, trainer: Any) -> None:
        self.state, self.totals = trainer.state, compat.SavedTotals(trainer)
        self.step, self.logs = self.state.global_step, len(self.state.log_history)

    def before_rollback(self) -> None:
        pass

    def restore(self) -> None:
        self.state.global_step = self.step
        del self.state.log_history[self.logs :]
        self.totals.restore()
