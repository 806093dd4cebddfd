"""What to do about a bad step: a state machine that touches no tensor, so every rank decides alike."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from lightning_nanguard.incident import Outcome
from lightning_nanguard.options import Options


@dataclass(frozen=True, kw_only=True)
class Fault:
    step: int
    optimizer: int = 0
    poisoned: bool = False
    """The weights, buffers or optimizer state are non-finite, so a skip can't help."""
    bad_data: bool = False
    spike: bool = False
    was_applied: bool = False


@dataclass(frozen=True)
class Decision:
    outcome: Outcome
    restore: int | None = None
    """The step of the snapshot to return to."""
    reason: str = ""


@dataclass
class Policy:
    options: Options
    # By optimizer, or a healthy generator would excuse its critic for ever.
    dropped_in_a_row: Counter[int] = field(default_factory=Counter)
    strikes: Counter[int] = field(default_factory=Counter)
    returned_to: list[int] = field(default_factory=list)
    """The rollbacks since the run last got clear of its failures."""
    furthest_failure: int = -1

    def on_good_step(self, optimizer: int = 0) -> None:
        if optimizer in self.dropped_in_a_row:
            del self.dropped_in_a_row[optimizer], self.strikes[optimizer]

    def on_bad_step(self, fault: Fault, snapshots: Sequence[int]) -> Decision:
        """Decide, given the steps of the snapshots from oldest to newest."""
        action = self.options.action
        if action == "warn" or (fault.was_applied and not fault.poisoned and action not in ("stop", "raise")):
            return Decision("warned")
        if fault.step >= self.furthest_failure + self.options.snapshot_every:
            self.returned_to.clear()
        self.dropped_in_a_row[fault.optimizer] += 1
        self.strikes[fault.optimizer] += not fault.bad_data
        dropped = self.dropped_in_a_row[fault.optimizer]

        rescue = snapshots[-1] if fault.poisoned and snapshots else None
        if action == "stop" and (rescue is not None or not fault.poisoned):
            return Decision("stopped", rescue)
        if fault.poisoned and not snapshots:
            return Decision("raised", None, "The state is non-finite, and there is no snapshot to return to.")
        if action == "raise":
            return Decision("raised", rescue)
        if dropped >= self.options.max_consecutive_skips:
            return Decision("raised", rescue, f"{dropped} steps in a row were dropped (max_consecutive_skips).")
        out_of_patience = (
            action == "auto" and not fault.bad_data and self.strikes[fault.optimizer] >= self.options.patience
        )
        if fault.poisoned or out_of_patience or (action == "rollback" and snapshots):
            decision = self._roll_back(fault, snapshots, rescue)
            # A spike is only a suspicion, so it never ends a run.
            return Decision("skipped") if fault.spike and decision.outcome == "raised" else decision
        return Decision("skipped")

    def _roll_back(self, fault: Fault, snapshots: Sequence[int], rescue: int | None) -> Decision:
        strikes = self.strikes[fault.optimizer]
        if not snapshots:
            return Decision(
                "raised", None, f"{strikes} steps in a row were bad, and there is no snapshot to return to."
            )
        if len(self.returned_to) >= self.options.max_rollbacks:
            history = ", ".join(map(str, self.returned_to))
            tried = f"Rolling back to step {history} did not help" if history else "No rollback is allowed"
            return Decision("raised", rescue, f"{tried} (max_rollbacks={self.options.max_rollbacks}).")
        target = snapshots[-1]
        if self.returned_to and target <= self.furthest_failure:  # a repeat: the last snapshot was doomed
            target = max((step for step in snapshots if step < self.returned_to[-1]), default=snapshots[0])
        self.returned_to.append(target)
        self.furthest_failure = max(self.furthest_failure, fault.step)
        self.strikes.clear()
        if fault.poisoned:
            return Decision("rolled_back", target, "The state itself was non-finite, so a skip could not help.")
        patience = f"{strikes} steps in a row were bad (patience)." if self.options.action == "auto" else ""
        return Decision("rolled_back", target, patience)
