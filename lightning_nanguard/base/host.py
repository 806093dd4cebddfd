"""What the engine needs to know of a training run, whichever framework drives it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_nanguard.base.draws import Draw
from lightning_nanguard.base.model import ModelIndex, parameters_of
from lightning_nanguard.base.ranks import Ranks
from lightning_nanguard.base.saved import Saved, SavedAccumulators


class Position(NamedTuple):
    """Where a batch comes in the run."""

    epoch: int
    global_step: int
    batch_idx: int


class Schedule(NamedTuple):
    """A learning rate scheduler, and whether it moves with the optimizer's steps or with the epochs."""

    scheduler: Any
    is_by_step: bool


class ForcedStep(NamedTuple):
    """What a framework that can't be vetoed has done with a step."""

    was_applied: bool
    grad_norm: float
    loss_scale: float


class BadOutput(NamedTuple):
    """A non-finite result of a step that has no loss to differentiate, such as a prediction."""

    name: str
    tensor: Tensor


class Backward(Protocol):
    """Runs the backward pass of a loss. In a replay it also takes a :class:`BadOutput`, and traces that."""

    def __call__(self, loss: Any, *args: Any, **kwargs: Any) -> None: ...


class Step(Protocol):
    """A training step that can be run again."""

    @property
    def function(self) -> Callable[..., Any]:
        """The user's own function. Its package counts as the user's code, even in site-packages."""

    def __call__(self, batch: Any, batch_idx: int, backward: Backward, is_last: bool) -> None:
        """Run the forward pass and hand each loss to ``backward``. Change no weights and log nothing."""

    def settings(self) -> dict[str, Any]:
        """Return the plain values that rebuild this step in another process."""


class Extent(Enum):
    """How much of a batch's work its step runs again."""

    WHOLE_STEP = auto()
    CALL_WITH_LOSS = auto()
    """The one call of the model, which returned the loss."""
    ONE_CALL = auto()
    """The one call of the model, without the loss that the loop made of its output."""
    SOME_CALLS = auto()
    """Any number of calls of the model's parts, without the code between them."""

    @property
    def has_loss(self) -> bool:
        return self in (Extent.WHOLE_STEP, Extent.CALL_WITH_LOSS)


def loss_from_model(model: nn.Module, batch: Any) -> Tensor:
    """Return the loss that a Hugging Face model computes itself. ``nanguard replay --loss`` names this function."""
    outputs = model(**batch)
    return outputs["loss"] if isinstance(outputs, dict) else outputs[0]


def unknown_loss() -> None:
    """Stands for a loss that has no function of its own, so that a bundle's command shows a placeholder."""


class SavedProgress(Saved, Protocol):
    """``global_step``, and whatever else the framework counts along with it."""

    def before_rollback(self) -> None:
        """Note what has to survive the rollback that is about to begin."""


class Host(ABC):
    """The facts of a run, and the few things that the engine asks a framework to do."""

    model: ModelIndex
    ranks: Ranks
    scaler: Any = None
    can_roll_back = True
    steps_freely = False
    """Whether one batch may make any number of optimizer steps, at moments that the host can't foresee."""
    sees_whole_step = True
    """Whether the host has the step as a function, or else only the model's calls."""
    clips_by_norm = False
    """Whether the host can clip with the norms that the check has computed."""
    is_stopped = False
    early_moves: Saved | None = None
    """The state from before the running optimizer step, for an optimizer that moves weights before the check."""

    @property
    @abstractmethod
    def optimizers(self) -> Sequence[Optimizer]: ...

    @property
    @abstractmethod
    def schedules(self) -> Sequence[Schedule]: ...

    @property
    @abstractmethod
    def global_step(self) -> int:
        """The number of updates that the weights have had."""

    @property
    @abstractmethod
    def position(self) -> Position:
        """The current batch."""

    @property
    def runs_forward_only(self) -> bool:
        """Whether the current batch only refreshes statistics, so that no optimizer step will follow it."""
        return False

    @property
    def upcoming(self) -> Position | None:
        """The batch after the current one, or ``None`` if none is known to come."""
        return None

    @property
    def can_survive_errors(self) -> bool:
        """Whether the run can go on after a step has raised. Other ranks would wait in that step's collectives."""
        return self.ranks.size == 1 and not self.model.is_sharded

    @property
    def averages(self) -> Sequence[nn.Module]:
        """The averaged copies of the model."""
        return ()

    @abstractmethod
    def step_for_replay(self) -> Step:
        """Return the current batch's step, in a form that can be run again."""

    def can_run_again(self, batches: int) -> bool:
        """Say whether the running optimizer step, of this many batches, can be run live once more."""
        return True

    def current_draw(self) -> Draw | None:
        """Return how the loader made the current batch, where the host can see the loader."""
        return None

    def backward_in_replay(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        loss.backward(*args, **kwargs)

    def parameters_in_step(self, optimizer: Optimizer | None) -> list[Tensor]:
        """Return the parameters whose gradients are judged before this optimizer steps."""
        return parameters_of(optimizer)

    def gradients_are_scaled(self, optimizer: Optimizer | None) -> bool:
        """Say whether the gradients still hold the loss scale when the host asks for a verdict."""
        return True

    @abstractmethod
    def save_progress(self) -> SavedProgress: ...

    def save_logs(self) -> SavedAccumulators | None:
        """Save the running values that the framework keeps of what the user logs."""
        return None

    @abstractmethod
    def is_time_to_log(self) -> bool: ...

    def publish(self, scalars: Callable[[], dict[str, float]], is_news: bool = False) -> None:  # noqa: B027
        """Show the guard's figures to the framework's own progress bar and callbacks, if it has any."""

    def stop(self) -> None:
        """End the run after this batch."""
        self.is_stopped = True
