"""What the engine needs to know of a training run, whoever drives it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_nanguard.model import ModelIndex
from lightning_nanguard.ranks import Ranks


class Position(NamedTuple):
    epoch: int
    global_step: int
    batch_idx: int


class Backward(Protocol):
    def __call__(self, loss: Tensor, *args: Any, **kwargs: Any) -> None: ...


class Step(Protocol):
    """A training step that can be run again."""

    @property
    def function(self) -> Callable[..., Any]:
        """The user's own function. Its package counts as the user's code, even in site-packages."""

    def __call__(self, batch: Any, batch_idx: int, backward: Backward, is_last: bool) -> None:
        """Run the forward pass and hand each loss to ``backward``. Change no weights and log nothing."""

    def settings(self) -> dict[str, Any]:
        """Return the plain values that rebuild this step in another process."""


class Run(ABC):
    model: ModelIndex
    ranks: Ranks
    scaler: Any = None
    can_roll_back = True

    @property
    @abstractmethod
    def optimizers(self) -> Sequence[Optimizer]: ...

    @property
    @abstractmethod
    def schedulers(self) -> Sequence[tuple[Any, bool]]:
        """Each scheduler, and whether it moves with the optimizer's steps rather than with the epochs."""

    @property
    @abstractmethod
    def global_step(self) -> int: ...

    @property
    @abstractmethod
    def position(self) -> Position: ...

    @abstractmethod
    def step_for_replay(self) -> Step: ...

    @abstractmethod
    def capture_progress(self) -> Callable[[], None]:
        """Return a function that takes ``global_step``, and whatever follows it, back to now."""

    @abstractmethod
    def stop(self) -> None: ...

    @property
    def averages(self) -> Sequence[nn.Module]:
        """The averaged copies of the model."""
        return ()

    def backward_in_replay(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        loss.backward(*args, **kwargs)

    def capture_logged(self) -> Callable[[bool], None] | None:
        """Return a function that forgets what is logged from now on; given ``True``, only what is non-finite."""
        return None
