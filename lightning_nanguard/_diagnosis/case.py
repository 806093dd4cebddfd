"""Records that describe one bad step: what is wrong, what the guard decides to do, and the result."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum

from torch.optim import Optimizer

from lightning_nanguard._diagnosis.findings import Diagnosis
from lightning_nanguard._monitor.failure import Failure, NonFiniteState
from lightning_nanguard._monitor.history import Trend
from lightning_nanguard._monitor.step_statistics import StepStatistics
from lightning_nanguard._monitor.window import MicroBatch
from lightning_nanguard._replay.recorded_step import RecordedStep
from lightning_nanguard._replay.replayer import Replayer
from lightning_nanguard._utils.patching import do_nothing
from lightning_nanguard._utils.step import Position
from lightning_nanguard._utils.text import Line
from lightning_nanguard.incident import Outcome, Stage


class Reason(Enum):
    """Why the guard does something other than what ``action`` names. Each value starts the report's "Action" line."""

    ERROR = "The guard can't resume a loop that it only watches, so the error passes through."
    NONFINITE_STATE = "The state itself was non-finite, so a skip could not help."
    NONFINITE_WITHOUT_SNAPSHOT = "The state is non-finite, and there is no snapshot to return to."
    RUINED_WEIGHTS = "{in_a_row} steps in a row were bad, and the weights are far worse than those of a snapshot."
    NO_BETTER_SNAPSHOT = "{in_a_row} steps in a row were bad, but nothing shows that a rollback would help."
    LAST_ATTEMPT = (
        "{in_a_row} steps in a row were skipped (max_consecutive_skips), so the guard tries a rollback that it can "
        "take back."
    )
    NEVER_SUCCEEDED = "Every step so far has failed, {in_a_row} of them on finite inputs."
    TOO_MANY_SKIPS = "{in_a_row} steps in a row were skipped (max_consecutive_skips)."
    TOO_MANY_ROLLBACKS = "The guard makes no further rollback (max_rollbacks={max_rollbacks})."


@dataclass(frozen=True, kw_only=True)
class Remedy:
    """What a repair does about a bad step: retry the step, roll back to a snapshot, or allow the update."""

    words: str
    """The report's text. For a retry it completes "The step ran again ...", and otherwise it is whole sentences."""
    window: list[MicroBatch] | None = None
    """The micro-batches to run in the retry."""
    restore: int | None = None
    """The step of the snapshot to return to."""
    notes: Sequence[Line] = ()
    is_news: bool = False
    """Whether the remedy also affects later steps, and therefore gets a full report."""
    keep: Callable[[], None] = do_nothing
    """This is called when the remedy is applied."""
    withdraw: Callable[[], None] = do_nothing
    """This is called if the step fails in spite of the remedy."""

    @property
    def outcome(self) -> Outcome:
        if self.window is not None:
            return "repaired"
        return "warned" if self.restore is None else "rolled_back"


@dataclass(frozen=True)
class Plan:
    """What the guard has decided to do."""

    outcome: Outcome
    reason: Reason | None = None
    restore: int | None = None
    """The step of the snapshot to return to."""
    hold: int | None = None
    """The step of a state to keep in memory, so that the rollback can be undone until training reaches that step."""
    in_a_row: int = 0
    """The number of consecutive bad steps, for the text of ``reason``."""
    tried: tuple[int, ...] = ()
    """The steps that earlier rollbacks returned to."""
    offer: str | None = None
    """A sentence that suggests a disabled repair which would have helped."""

    @property
    def lets_step_through(self) -> bool:
        return self.outcome in ("warned", "repaired")


@dataclass(frozen=True, kw_only=True)
class Result:
    """The result of applying a plan."""

    is_still_nonfinite: bool = False
    """Whether the state is non-finite even after the rollback."""
    has_unrelated_models: bool = False
    """Whether the loop trains other models, which the rollback left unchanged."""
    restored_objects: tuple[str, ...] = ()
    """The class names of the registered objects that the rollback has restored."""
    missed_objects: tuple[str, ...] = ()
    """The class names of the registered objects that the rollback did not restore."""
    written_weights: tuple[str, ...] = ()
    """The weights that the user's own code changes. A skip does not undo that."""
    has_other_optimizers: bool = False
    """Whether the skipped step is that of one optimizer among several."""
    checkpoint: str | None = None
    """The file to resume from, if the guard has given up and there is one."""
    knows_checkpoints: bool = False
    """Whether the guard sees the checkpoints that this run saves."""


@dataclass(frozen=True)
class SavedBundle:
    """The outcome of saving a bundle."""

    path: str | None = None
    command: str = ""
    apply_command: str = ""
    has_weights: bool = True
    left_out: tuple[str, ...] = ()
    error: str = ""


@dataclass(frozen=True, kw_only=True)
class Case:
    """One bad step, non-finite state or error, with all that its report needs."""

    position: Position
    stage: Stage = "train"
    step: int = 0
    """The ``global_step`` at which it was noticed."""
    optimizer: Optimizer | None = None
    number: int = 0
    """The optimizer's index among the run's optimizers."""
    stats: StepStatistics | None = None
    failure: Failure | None = None
    nonfinite_state: NonFiniteState | None = None
    error: Exception | None = None
    """The exception that the step raised."""
    replayer: Replayer | None = None
    """Replays the step. It is ``None`` if a replay can't show the fault."""
    recorded: RecordedStep | None = None
    """The recorded step, if it is worth saving as a bundle."""
    diagnosis: Diagnosis = field(default_factory=Diagnosis)
    is_from_initial_nan: bool = False
    """Whether a replay has traced the failure to a buffer or frozen weight that held NaN from the start."""
    is_cured_by_skip: bool = False
    """Whether this step itself made the state non-finite, with an optimizer that changes weights before the check."""
    remedies: tuple[Remedy, ...] = ()
    plan: Plan | None = None
    """The guard's decision. It is ``None`` outside a run, where there is nothing to decide."""
    result: Result = field(default_factory=Result)
    trend: Trend | None = None
    machine: str = ""
    """The host name of the failing rank, where there are several ranks."""
    bundle: SavedBundle = field(default_factory=SavedBundle)
    differences: tuple[str, ...] = ()
    """How the replay of a bundle differs from the run that saved it."""

    @property
    def offer(self) -> str | None:
        return None if self.plan is None else self.plan.offer

    @property
    def is_still_nonfinite(self) -> bool:
        return self.result.is_still_nonfinite

    @property
    def has_nonfinite_state(self) -> bool:
        """Whether the weights, buffers or optimizer state are non-finite, so that a skip can't help."""
        return self.nonfinite_state is not None and not self.is_cured_by_skip

    @property
    def only_untrained(self) -> tuple[str, ...]:
        """The names of the non-finite tensors, if all are in parts of the model that no optimizer trains."""
        return self.nonfinite_state.untrained if self.nonfinite_state is not None and self.has_nonfinite_state else ()

    @property
    def has_bad_data(self) -> bool:
        return self.failure is not None and bool(self.failure.inputs)

    @property
    def has_only_a_bad_loss(self) -> bool:
        """Whether only the loss is non-finite, so that the update itself would have been finite."""
        if self.failure is None or self.stats is None or self.has_nonfinite_state or self.error is not None:
            return False
        return self.failure.is_loss_only and math.isfinite(self.stats.grad_norm)

    @property
    def is_spike(self) -> bool:
        return self.failure is not None and self.failure.check == "spike"

    @property
    def was_applied(self) -> bool:
        return self.failure is not None and self.failure.was_applied

    @property
    def key(self) -> str | None:
        """A key that is equal for all cases with the same culprit."""
        return None if self.diagnosis.finding is None else self.diagnosis.finding.key

    @property
    def drops_step(self) -> bool:
        """Whether the case is about an optimizer step, and the guard skips that step."""
        is_let_through = self.plan is None or self.plan.lets_step_through
        return self.failure is not None and not self.was_applied and not is_let_through

    @property
    def restored_step(self) -> int | None:
        """The step that the trained weights correspond to after a rollback, or ``None`` without a rollback."""
        if self.plan is None or self.plan.restore is None:
            return None
        return self.step if self.only_untrained else self.plan.restore

    @property
    def lost_steps(self) -> int:
        return 0 if self.restored_step is None else max(self.step - self.restored_step, 0)
