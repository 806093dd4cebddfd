"""What to do about a bad step: a state machine that touches no tensor, so every rank decides alike."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from lightning_nanguard.incident import Outcome
from lightning_nanguard.options import Options


@dataclass(frozen=True, kw_only=True)
class Fault:
    """What the policy needs to know of a bad step, or of poison that was found between steps."""

    step: int
    optimizer: int = 0
    poisoned: bool = False
    """The weights, buffers or optimizer state are non-finite, so a skip can't help."""
    only_untrained: bool = False
    """The poison lies only in a part that no optimizer trains."""
    bad_data: bool = False
    spike: bool = False
    was_applied: bool = False
    added_nothing: bool = False
    """A micro-batch's loss was bad, but its gradients were exactly 0."""
    is_repaired: bool = False
    """The step has run again with a repair, and was good."""
    diverged_since: int | None = None
    """The snapshot to return to, where the learning rate is to be cut."""
    has_succeeded: bool = True
    """Whether any step of the run has been good."""
    are_weights_at_fault: Callable[[], bool | None] = lambda: None
    """Asks the replays, which costs time. ``None`` means that they can't tell."""


class Reason(Enum):
    """Why a plan is not simply what ``action`` names."""

    ACTION = auto()
    ALREADY_APPLIED = auto()
    ADDED_NOTHING = auto()
    DIVERGENCE = auto()
    POISON = auto()
    UNTRAINED_POISON = auto()
    PATIENCE = auto()
    WEIGHTS_CLEARED = auto()
    POISON_WITHOUT_SNAPSHOT = auto()
    PATIENCE_WITHOUT_SNAPSHOT = auto()
    NEVER_SUCCEEDED = auto()
    TOO_MANY_SKIPS = auto()
    TOO_MANY_ROLLBACKS = auto()


@dataclass(frozen=True)
class Plan:
    """What the guard is about to do."""

    outcome: Outcome
    reason: Reason = Reason.ACTION
    restore: int | None = None
    """The step of the snapshot to return to."""
    in_a_row: int = 0
    """The bad steps behind the reason."""
    tried: tuple[int, ...] = ()
    """The steps that earlier rollbacks returned to."""


@dataclass
class Policy:
    """Turns each fault into a plan, and counts toward the limits."""

    options: Options
    # Counted per optimizer: in a GAN, one's good steps must not reset the other's count.
    dropped_in_a_row: Counter[int] = field(default_factory=Counter)
    strikes: Counter[int] = field(default_factory=Counter)
    """Of those, the ones since the last rollback whose batch was finite."""
    returned_to: list[int] = field(default_factory=list)
    """The rollbacks since the run last got clear of its failures."""
    furthest_failure: int = -1

    @property
    def drops_steps(self) -> bool:
        return self.options.action != "warn"

    def on_good_step(self, optimizer: int = 0) -> None:
        if optimizer in self.dropped_in_a_row:
            del self.dropped_in_a_row[optimizer], self.strikes[optimizer]

    def plan(self, fault: Fault, snapshots: Sequence[int]) -> Plan:
        """Decide, given the steps of the snapshots from oldest to newest."""
        action = self.options.action
        if not self.drops_steps:
            return Plan("warned")
        if fault.was_applied and not fault.poisoned and action not in ("stop", "raise"):
            return Plan("warned", Reason.ALREADY_APPLIED)
        if fault.added_nothing or fault.is_repaired:
            self.on_good_step(fault.optimizer)
            return Plan("repaired") if fault.is_repaired else Plan("warned", Reason.ADDED_NOTHING)
        if fault.diverged_since is not None:  # cuts have a limit of their own
            self.strikes.clear()
            return Plan("rolled_back", Reason.DIVERGENCE, fault.diverged_since)
        if fault.step >= self.furthest_failure + self.options.snapshot_every:
            self.returned_to.clear()
        self.dropped_in_a_row[fault.optimizer] += 1
        if not fault.bad_data:
            self.strikes[fault.optimizer] += 1
        dropped = self.dropped_in_a_row[fault.optimizer]

        if fault.poisoned and not snapshots:
            return Plan("raised", Reason.POISON_WITHOUT_SNAPSHOT)
        rescue = snapshots[-1] if fault.poisoned else None
        if action in ("stop", "raise"):
            return Plan("stopped" if action == "stop" else "raised", restore=rescue)
        if dropped >= self.options.max_consecutive_skips:
            return Plan("raised", Reason.TOO_MANY_SKIPS, rescue, dropped)
        if fault.only_untrained:
            return Plan("rolled_back", Reason.UNTRAINED_POISON, rescue)
        if fault.poisoned:
            plan = self._roll_back(fault, snapshots, Reason.POISON)
        elif action == "rollback" and snapshots:
            plan = self._roll_back(fault, snapshots, Reason.ACTION)
        elif action == "auto" and not fault.bad_data and self.strikes[fault.optimizer] % self.options.patience == 0:
            plan = self._out_of_patience(fault, snapshots)
        else:
            plan = Plan("skipped")
        # A spike is only a suspicion, so it never ends a run.
        return Plan("skipped") if fault.spike and plan.outcome == "raised" else plan

    def _out_of_patience(self, fault: Fault, snapshots: Sequence[int]) -> Plan:
        """Roll back only if that can help. Batches can fail whatever the weights, and often come in a row."""
        strikes = self.strikes[fault.optimizer]
        if not fault.has_succeeded:
            is_hopeless = strikes >= self.options.patience * (self.options.max_rollbacks + 1)
            return Plan("raised", Reason.NEVER_SUCCEEDED, in_a_row=strikes) if is_hopeless else Plan("skipped")
        at_fault = None if fault.spike else fault.are_weights_at_fault()
        if at_fault is False:
            return Plan("skipped", Reason.WEIGHTS_CLEARED, in_a_row=strikes)
        if snapshots:
            return self._roll_back(fault, snapshots, Reason.PATIENCE)
        return Plan("raised", Reason.PATIENCE_WITHOUT_SNAPSHOT, in_a_row=strikes) if at_fault else Plan("skipped")

    def _roll_back(self, fault: Fault, snapshots: Sequence[int], reason: Reason) -> Plan:
        target, strikes = snapshots[-1], self.strikes[fault.optimizer]
        if len(self.returned_to) >= self.options.max_rollbacks:
            rescue = target if fault.poisoned else None
            return Plan("raised", Reason.TOO_MANY_ROLLBACKS, rescue, tried=tuple(self.returned_to))
        if self.returned_to and target <= self.furthest_failure:  # a repeat: the last snapshot was doomed
            target = max((step for step in snapshots if step < self.returned_to[-1]), default=snapshots[0])
        self.returned_to.append(target)
        self.furthest_failure = max(self.furthest_failure, fault.step)
        self.strikes.clear()
        return Plan("rolled_back", reason, target, strikes)
