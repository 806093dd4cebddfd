"""One optimizer step, from its first batch to its verdict."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from torch.optim import Optimizer

from lightning_nanguard.checks.reading import Reading
from lightning_nanguard.checks.window import MicroBatch, Window
from lightning_nanguard.diagnosis.attempts import Attempt
from lightning_nanguard.incident import Incident
from lightning_nanguard.recovery.remedies import Cut, Remedy
from lightning_nanguard.reporting.cases import Case
from lightning_nanguard.state.redo import Redo
from lightning_nanguard.state.savepoint import Savepoint

ROUNDS_PER_BATCH = 4


class Phase(Enum):
    """How far an update has come."""

    COLLECTING = auto()
    """Its batches are running."""
    MEASURED = auto()
    """Its losses and norms are on the host."""
    ALLOWED = auto()
    """The optimizer may go ahead."""
    VETOED = auto()
    APPLIED = auto()
    DROPPED = auto()

    __hash__ = object.__hash__  # Enum's own is written in Python, and this one is used on every step


_NEXT = {
    Phase.COLLECTING: (Phase.MEASURED, Phase.VETOED),
    Phase.MEASURED: (Phase.ALLOWED, Phase.VETOED),
    # An optimizer such as LBFGS evaluates its closure again, and each evaluation is judged.
    Phase.ALLOWED: (Phase.APPLIED, Phase.COLLECTING, Phase.MEASURED, Phase.VETOED),
    Phase.VETOED: (Phase.DROPPED, Phase.COLLECTING),  # the second is a repair's retry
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
    batches_in_step: int
    chosen_before: dict[str, bool]
    """The modules that ran in float32 before."""
    remedy: Remedy = field(default_factory=Remedy)
    batches: list[MicroBatch] | None = None
    """Those to run next."""
    redo: Redo | None = None
    rounds: int = 0
    has_raised: bool = False

    def may_go_on(self) -> bool:
        """Count a round, and say whether it is allowed. Each can cure one fault of one batch on one rank."""
        self.rounds += 1
        return self.rounds <= ROUNDS_PER_BATCH * self.batches_in_step

    def finish(self, is_repaired: bool) -> Case:
        if self.redo is not None:
            self.redo.finish(is_repaired)
        self.case.remedy = self.remedy if is_repaired else None
        return self.case


@dataclass(slots=True)
class Update:
    """The batches, savepoint, measurement and phase of one optimizer step."""

    savepoint: Savepoint
    window: Window = field(default_factory=Window)
    phase: Phase = Phase.COLLECTING
    optimizer: Optimizer | None = None
    number: int = -1
    """The optimizer's place among the run's."""
    is_step: bool = False
    """Whether an optimizer step ends it, as opposed to the end of the run or of a batch that makes none."""
    reading: Reading | None = None
    is_read_early: bool = False
    """Whether the reading is taken after each backward pass, and not when the optimizer steps."""
    is_trial_point: bool = False
    """Whether the optimizer has moved the weights to probe the loss, which may well be high there."""
    is_good: bool = False
    """Whether no rank found anything non-finite, not even an overflow of the loss scale."""
    error: StepError | None = None
    retry: Retry | None = None
    cut: Cut | None = None
    """The cut of the learning rate that its finite loss calls for."""
    case: Case | None = None
    """What is wrong with it, if anything."""
    incident: Incident | None = None
    is_obsolete: bool = False
    """Whether a rollback has replaced the weights that its batches ran with."""
    earlier_in_batch: tuple[Phase, ...] = ()
    """How the optimizer steps ended that the running batch made before this one."""

    def enter(self, phase: Phase) -> None:
        assert phase in _NEXT.get(self.phase, ()), f"an update can't go from {self.phase.name} to {phase.name}"
        self.phase = phase

    def evaluate_again(self) -> None:
        """Take back the last batch, which an optimizer such as LBFGS is about to run once more."""
        self.enter(Phase.COLLECTING)
        self.window.pop()
        self.reading, self.is_trial_point = None, True

    @property
    def has_loss(self) -> bool:
        return any(micro.losses for micro in self.window)
