"""The good states of a run: when to verify and snapshot one, and returning to one."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch

from lightning_nanguard.base.host import Host, Position
from lightning_nanguard.checks.failure import Poison
from lightning_nanguard.checks.poison import find_own_poison
from lightning_nanguard.checks.recorder import Recorder
from lightning_nanguard.checks.trend import History
from lightning_nanguard.diagnosis.updates import RecordedUpdate
from lightning_nanguard.ledger import Ledger
from lightning_nanguard.options import Options
from lightning_nanguard.reporting.reporter import Reporter
from lightning_nanguard.state.savepoint import Savepoint
from lightning_nanguard.state.snapshot import Snapshot
from lightning_nanguard.state.snapshots import Snapshots

WATCHED_STEPS = 500


class Keeper:
    """Owns the snapshots, and what is remembered of the steps since."""

    def __init__(self, options: Options, host: Host, ledger: Ledger, reporter: Reporter, recorder: Recorder) -> None:
        self.host, self.ledger, self.reporter, self.recorder = host, ledger, reporter, recorder
        self.snapshots = Snapshots(host, options, reporter.snapshot_trouble)
        self.history = History()
        self.last_update: Position | None = None
        self.is_trusted = False
        """Whether the state may go unchecked until the next snapshot."""
        self.just_before: Snapshot | None = None
        """A snapshot from just before the running optimizer step, if there is one."""
        self.recorded: list[RecordedUpdate] = []
        """The latest updates, if they can be made again."""
        self.steps_to_watch = 0
        """While an optimizer is under suspicion, each step is verified and gets a snapshot of its own."""
        # Above this norm Adam's second moment can overflow unseen, while the weights stay finite.
        has_half = any(parameter.dtype == torch.float16 for parameter in host.model.parameters.values())
        self._largest_safe_norm = math.sqrt(torch.finfo(torch.float16).max) if has_half else math.inf

    def needs_verifying(self) -> bool:
        if self.snapshots.needs_sizing and self.last_update is not None:
            self.snapshots.review_size()
        self.just_before = None
        return not self.is_trusted or self.snapshots.is_due() or self.steps_to_watch > 0 or bool(self.recorded)

    def keep_verified(self) -> None:
        """Take the snapshots that are due, of a state that has just been verified."""
        self.is_trusted, self.recorded = True, []
        if self.last_update is None and not self.snapshots.is_enabled:  # bundles need to know what is frozen
            self.snapshots.frozen.review()
        if self.snapshots.is_due():
            with self.ledger.rate_factor.lifted(self.host.optimizers):
                self.snapshots.take()
        if self.snapshots.steps[-1:] == [self.host.global_step]:
            self.just_before = self.snapshots.kept[-1]
        elif self.steps_to_watch > 0:
            self.just_before = self.snapshots.take_extra()
        self.steps_to_watch -= 1

    def note_update(self, position: Position, grad_norm: float) -> None:
        self.last_update = position
        if grad_norm > self._largest_safe_norm:
            self.is_trusted = False

    def forget(self) -> None:
        self.is_trusted, self.last_update, self.just_before, self.recorded = False, None, None, []
        self.recorder.buffers.forget()
        self.snapshots.clear()  # last, since it gives back only the pinned memory that nothing holds

    def roll_back(self, step: int, rate_factor: float) -> None:
        rates = self.ledger.rate_factor
        with rates.lifted(self.host.optimizers):
            snapshot = self.snapshots.restore(step)
            rates.value *= rate_factor
        for name in self.snapshots.frozen.review()[:1]:
            self.reporter.warn("frozen", f"could not roll {name} back: it seemed frozen, and no copy of it fitted.")
        self.just_before, self.recorded = None, []
        self.history.rewind(step)
        for watch in self.ledger.losses.values():
            watch.rewind(step)
        self.recorder.gradients.clear_after_rollback(snapshot.with_gradient)

    def restore_untrained(self, poison: Poison) -> None:
        self.snapshots.kept[-1].restore_only(poison.untrained)

    @contextmanager
    def rescued(self, savepoint: Savepoint | None, goes_on: bool) -> Iterator[bool]:
        """Make this rank's state finite without an incident or a collective, and yield whether it is."""
        find_poison = partial(find_own_poison, self.host, self.recorder.state_check, rates=False)
        if not (savepoint is not None and savepoint.buffers.spoiled()) and find_poison() is None:
            yield True
            return
        present = Snapshot(self.host) if goes_on else None
        if savepoint is not None:
            savepoint.buffers.before_drop()
            savepoint.buffers.restore()
        if self.snapshots.kept and find_poison():
            self.reporter.warn("rescue", f"found the state non-finite and returned to step {self.snapshots.steps[-1]}.")
            self.snapshots.kept[-1].roll_back()
        try:
            yield find_poison() is None
        finally:
            if present is not None:
                present.restore()
