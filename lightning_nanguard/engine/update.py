"""One optimizer step, from its first batch to its verdict."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from torch.optim import Optimizer

from lightning_nanguard.case import Case, Remedy
from lightning_nanguard.checks.reading import Reading
from lightning_nanguard.checks.window import MicroBatch, Window
from lightning_nanguard.incident import Incident
from lightning_nanguard.rerun.replay import Attempt
from lightning_nanguard.state.savepoint import Redo, Savepoint

ROUNDS_PER_BATCH = 4


class Progress(Enum):
    """How far an update has come."""

    COLLECTING = auto()
    """Its batches are running."""
    MEASURED = auto()
    """Its losses and norms are on the CPU."""
    ALLOWED = auto()
    """The optimizer may go ahead."""
    VETOED = auto()
    APPLIED = auto()
    DROPPED = auto()

    __hash__ = object.__hash__  # Enum's own is written in Python, and this one is used on every step


_NEXT = {
    Progress.COLLECTING: (Progress.MEASURED, Progress.VETOED),
    Progress.MEASURED: (Progress.ALLOWED, Progress.VETOED),
    # An optimizer such as LBFGS evaluates its closure again, and each evaluation is judged.
    Progress.ALLOWED: (Progress.APPLIED, Progress.COLLECTING, Progress.MEASURED, Progress.VETOED),
    Progress.VETOED: (Progress.DROPPED, Progress.COLLECTING),  # the second is a repair's retry
}


class StepError(NamedTuple):
    """An error from one of the batches, and the replay which showed that a NaN or Inf caused it."""

    micro_batch: int
    error: Exception
    replay: Attempt


@dataclass
class Retry:
    """A bad step that is being run again with a repair."""

    case: Case
    """Its first failure."""
    redo: Redo
    rounds_left: int
    """Each round can cure one fault of one batch on one rank."""
    remedies: dict[str, Remedy] = field(default_factory=dict)
    """By the repair's name."""
    batches: list[MicroBatch] | None = None
    """Those to run next."""
    has_raised: bool = False

    def finish(self, is_repaired: bool) -> Case:
        self.redo.finish(is_repaired)
        for remedy in self.remedies.values():
            if is_repaired:
                self.case.remedies.insert(0, remedy)
            else:
                remedy.withdraw()
        return self.case


@dataclass(slots=True)
class Update:
    """The batches, savepoint, measurement and progress of one optimizer step."""

    savepoint: Savepoint
    window: Window = field(default_factory=Window)
    progress: Progress = Progress.COLLECTING
    optimizer: Optimizer | None = None
    number: int = -1
    """The optimizer's place among the run's."""
    is_step: bool = False
    """Whether an optimizer step ends it, as opposed to the end of the run or of a batch that makes none."""
    reading: Reading | None = None
    has_hidden_gradients: bool = False
    is_trial_point: bool = False
    """Whether the optimizer has moved the weights to probe the loss, which may well be high there."""
    is_good: bool = False
    """Whether no rank found anything non-finite, not even an overflow of the loss scale."""
    error: StepError | None = None
    retry: Retry | None = None
    case: Case | None = None
    """What is wrong with it, if anything."""
    incident: Incident | None = None
    is_obsolete: bool = False
    """Whether a rollback has replaced the weights that its batches ran with."""
    earlier_in_batch: tuple[Progress, ...] = ()
    """How the optimizer steps ended that the running batch made before this one."""

    def enter(self, progress: Progress) -> None:
        assert progress in _NEXT.get(self.progress, ()), (
            f"an update can't go from {self.progress.name} to {progress.name}"
        )
        self.progress = progress

    def evaluate_again(self) -> None:
        """Take back the last batch, which an optimizer such as LBFGS is about to run once more."""
        self.enter(Progress.COLLECTING)
        self.window.pop()
        self.reading, self.is_trial_point = None, True

    @property
    def has_loss(self) -> bool:
        return any(micro.losses for micro in self.window)
