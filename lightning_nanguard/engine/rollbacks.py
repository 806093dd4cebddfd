"""Taking snapshots of verified state, and restoring them."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch
from torch.optim import Optimizer

from lightning_nanguard._compat.patching import do_nothing
from lightning_nanguard.base.step import Position
from lightning_nanguard.checks.poison import find_own_poison
from lightning_nanguard.rerun.replayer import Replayer
from lightning_nanguard.run import Run
from lightning_nanguard.state.savepoint import Savepoint
from lightning_nanguard.state.snapshot import Snapshot

WATCHED_STEPS = 500


class Rollbacks:
    """Decides when the state is verified and gets a snapshot, and returns to one."""

    def __init__(self, run: Run) -> None:
        self.host, self.ledger, self.reporter, self.recorder = run.host, run.ledger, run.reporter, run.recorder
        self.snapshots = run.snapshots
        self.last_update: Position | None = None
        self.is_trusted = False
        """Whether the state may go unchecked until the next snapshot."""
        self.just_before: Snapshot | None = None
        """A snapshot from just before the running optimizer step, if there is one."""
        self.recorded: list[tuple[Optimizer, Replayer]] = []
        """The latest updates, if they can be made again."""
        self.steps_to_watch = 0
        """While an optimizer is under suspicion, each step is verified and gets a snapshot of its own."""
        # Above this norm Adam's second moment can overflow unseen, while the weights stay finite.
        has_half = any(parameter.dtype == torch.float16 for parameter in run.host.model.parameters.values())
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

    def distrust(self) -> None:
        """Have the state verified before the next batch. Several ranks can do that only together."""
        self.is_trusted &= self.host.ranks.size > 1

    def record_update(self, optimizer: Optimizer, replayer: Replayer) -> None:
        """Keep an update that has a snapshot from ``just_before``, so that it can be made again."""
        assert self.just_before is not None
        window = list(map(replace, replayer.scene.window))
        replayer.scene = replace(replayer.scene, window=window, rewind=do_nothing, snapshots=[self.just_before])
        self.recorded.append((optimizer, replayer))

    def suspect_optimizer(self, is_suspect: bool) -> None:
        self.steps_to_watch = WATCHED_STEPS if is_suspect else 0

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
        for history in self.ledger.histories.values():
            history.rewind(step)
        self.recorder.gradients.clear_after_rollback(snapshot.with_gradient)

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
