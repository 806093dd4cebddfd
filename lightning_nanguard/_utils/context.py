"""The framework context: the interface through which the engine sees a training run in any framework."""

import math
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_nanguard._utils.loaders import BatchIndices
from lightning_nanguard._utils.model import ModelIndex
from lightning_nanguard._utils.ranks import Ranks
from lightning_nanguard._utils.saved import Saved, SavedAccumulators
from lightning_nanguard._utils.sharding import Zero, backward_past_hooks
from lightning_nanguard._utils.step import Position, Step

_PARAMETERS = itemgetter("params")


class Schedule(NamedTuple):
    """A learning rate scheduler, and whether it is stepped after every optimizer step or after every epoch."""

    scheduler: Any
    is_by_step: bool


class ForcedStep(NamedTuple):
    """What a framework reports about an optimizer step whose gradients the guard can't read."""

    was_applied: bool | None
    """Whether the update was applied. ``None`` means that it is still to come, and can be skipped."""
    grad_norm: float
    loss_scale: float


def loss_from_model(model: nn.Module, batch: Any) -> Tensor:
    """Return the loss that a Hugging Face model computes itself. ``nanguard replay --loss`` names this function."""
    outputs = model(**batch)
    return outputs["loss"] if isinstance(outputs, dict) else outputs[0]


class SavedProgress(Saved):
    """The saved ``global_step``, and the framework's other progress counters."""

    def before_rollback(self) -> None:
        """Record the values that must survive the rollback that is about to begin."""


class FrameworkContext(ABC):
    """The framework context: describes a run to the engine, and performs the operations that depend on a framework."""

    model: ModelIndex
    ranks: Ranks
    scaler: Any = None
    zero: Zero | None = None
    """The DeepSpeed engine, if DeepSpeed applies the updates and the guard can skip them."""
    can_roll_back = True
    why_no_second_run: str | None = None
    """The reason why this run can't retry a step, as a repair needs to, or ``None`` if it can."""
    weighs_ranks_alike = True
    """Whether each rank's loss has the same weight in the gradients, whatever the other ranks' batches hold."""
    shows_lowered_lrs = False
    """Whether a lowered learning rate can stay set between updates, because the engine sees every scheduler step."""
    clips_by_norm = False
    """Whether gradient clipping can reuse the norms that the step check has computed."""
    has_gradients_after_step = True
    """Whether the user's code can read the gradients between an optimizer step and the next batch."""
    shows_scalars = False
    """Whether ``publish`` has to be called after every step, since a callback monitors one of the scalars."""
    is_stopped = False
    can_take_rollback_back = True
    """Whether the guard is told of the run's end, or of a save, early enough to undo a rollback that didn't help."""
    knows_checkpoints = False
    """Whether the guard sees the checkpoints that the run saves."""
    sees_whole_step = True
    """Whether a replay runs the whole step, including the computation of the loss."""
    registered: Sequence[Any] = ()
    """The objects that the user has registered for inclusion in snapshots."""

    @property
    @abstractmethod
    def optimizers(self) -> Sequence[Optimizer]: ...

    @property
    @abstractmethod
    def schedules(self) -> Sequence[Schedule]: ...

    @property
    @abstractmethod
    def global_step(self) -> int:
        """The number of updates that have been applied to the weights."""

    @property
    @abstractmethod
    def position(self) -> Position:
        """The position of the current batch."""

    @property
    def runs_forward_only(self) -> bool:
        """Whether the current batch only refreshes statistics, so that no optimizer step will follow it."""
        return False

    @property
    def upcoming(self) -> Position | None:
        """The position of the next batch, or ``None`` if no next batch is known."""
        return None

    @property
    def can_survive_errors(self) -> bool:
        """Whether training can continue after a step has raised. Other ranks would hang in that step's collectives."""
        return self.ranks.size == 1 and not self.model.is_sharded and self.zero is None

    @property
    def averages(self) -> Sequence[nn.Module]:
        """The averaged copies of the model."""
        return ()

    @abstractmethod
    def step_for_replay(self) -> Step:
        """Return the current batch's step, in a form that can be replayed."""

    def can_run_again(self, batches: int) -> bool:
        """Return whether the current optimizer step, which has this many batches, can be retried."""
        return True

    def current_batch_indices(self) -> BatchIndices | None:
        """Return the loader and the batch indices of the current batch, or ``None`` if the loader is not visible."""
        return None

    def backward_in_replay(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """Run the backward pass of a replay, bypassing DeepSpeed's gradient hooks if there are any."""
        if self.zero is None:
            loss.backward(*args, **kwargs)
        else:
            backward_past_hooks(self.zero.engine.module, loss)

    def parameters_in_step(self, optimizer: Optimizer | None) -> list[Tensor]:
        """Return the parameters whose gradients are checked before this optimizer steps."""
        if optimizer is None or self.zero is not None:
            return []
        return list(chain.from_iterable(map(_PARAMETERS, optimizer.param_groups)))

    def gradients_are_scaled(self, optimizer: Optimizer | None) -> bool:
        """Return whether the gradients are still multiplied by the loss scale when they are checked."""
        return True

    def loss_after_error(self) -> Any:
        """Return the value to use as the result of a step that raised because of a NaN."""
        return torch.full((), math.nan, device=self.model.device)

    def let_module_clean_gradients(self, optimizer: Optimizer | None) -> bool:
        """Run the user's hook that may edit the gradients earlier than usual. Return whether there is such a hook."""
        return False

    def set_loss_scale(self, scale: float) -> None:
        if self.zero is not None:
            self.zero.set_loss_scale(scale)
        elif self.scaler is not None:
            self.scaler.update(scale)

    def count_step(self, is_allowed: bool, has_loss: bool) -> None:  # noqa: B027
        """Update the framework's own counters after a step has been allowed or skipped."""

    @property
    def log_step(self) -> int:
        """The step that the loggers use."""
        return self.global_step

    @abstractmethod
    def save_progress(self) -> SavedProgress: ...

    def save_unrelated_models(self, optimizer: Optimizer | None, with_nonfinite_state: Sequence[str]) -> Saved | None:
        """Save the other models, which a rollback for this optimizer or these non-finite parameters must not change."""
        return None

    def save_logs(self) -> SavedAccumulators | None:
        """Save the running values that the framework keeps of what the user logs."""
        return None

    @abstractmethod
    def is_time_to_log(self) -> bool: ...

    def publish(self, scalars: Callable[[], dict[str, float]], is_news: bool = False) -> None:  # noqa: B027
        """Pass the guard's metrics to the framework's progress bar and callbacks, if it has any."""

    def stop(self) -> None:
        """End the run after this batch."""
        self.is_stopped = True


# ``nanguard replay --run`` takes a script's first training step from its context, and ends the process there.

_PID_VARIABLE = "NANGUARD_REPLAYING_PROCESS"
"""Holds the id of the replaying process. Child processes inherit it, so they exit instead of training."""
_receiver: Callable[[ModelIndex, Step, Any], None] | None = None


def divert_first_step(receiver: Callable[[ModelIndex, Step, Any], None]) -> None:
    """Arrange for the first training step to be passed to ``receiver`` instead of being run."""
    global _receiver
    _receiver = receiver
    os.environ[_PID_VARIABLE] = str(os.getpid())


def is_diverted() -> bool:
    """Say whether this process, or one that has started it, has called :func:`divert_first_step`."""
    return _PID_VARIABLE in os.environ


def hand_over(context: FrameworkContext, step: Step | None, batch: Any) -> None:
    """Pass the step that is about to run, and its batch, to the receiver. This never returns."""
    if _receiver is not None and os.environ[_PID_VARIABLE] == str(os.getpid()) and context.ranks.size == 1:
        _receiver(context.model, step or context.step_for_replay(), batch)
    print("nanguard: the script trains in other processes, where --run can't replay. Use --model.", file=sys.stderr)
    sys.stderr.flush()
    os._exit(2)
