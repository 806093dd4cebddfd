"""A training step in a form that can be run again, and where its batch comes in the run."""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

from torch import Tensor


class Position(NamedTuple):
    """Where a batch comes in the run."""

    epoch: int
    global_step: int
    batch_idx: int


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


def unknown_loss() -> None:
    """Stands for a loss that has no function of its own, so that only the script can replay its bundle."""
