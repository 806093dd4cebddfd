"""The life of a step, whoever drives the run. A bad one goes on to the :class:`Responder`."""

import math
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_nanguard._compat.random_state import GlobalGenerators
from lightning_nanguard.checks.buffers import BufferCheck
from lightning_nanguard.checks.failure import Failure
from lightning_nanguard.checks.reading import Reading
from lightning_nanguard.checks.spikes import SpikeDetector
from lightning_nanguard.checks.state import StateCheck, find_poison, readable_rate
from lightning_nanguard.checks.step import StepCheck
from lightning_nanguard.checks.window import MicroBatch, Window
from lightning_nanguard.diagnosis.history import Record
from lightning_nanguard.diagnosis.replay import Scene, complains_of_values
from lightning_nanguard.incident import Incident, NonFiniteError
from lightning_nanguard.ledger import Ledger
from lightning_nanguard.model import parameters_of
from lightning_nanguard.options import Options
from lightning_nanguard.recovery.undo import UndoPoint
from lightning_nanguard.reporting.reporter import Reporter
from lightning_nanguard.responder import BadStep, Responder
from lightning_nanguard.rng import RandomState
from lightning_nanguard.run import Position, Run, Step


class Engine:
    """Before a batch, call ``prepare`` if it is needed, ``watch_metrics`` and ``begin``.

    Before an update, call ``check``, and then ``accept`` or ``reject``.
    """

    def __init__(
        self, options: Options, run: Run, ledger: Ledger, reporter: Reporter, on_incident: Callable[[Incident], None]
    ) -> None:
        _require_same_options(options, run)
        self.options, self.run, self.ledger, self.reporter = options, run, ledger, reporter
        self.window = Window()
        self.undo = UndoPoint(run)
        self.state_check = StateCheck(run.model)
        self.buffer_check = BufferCheck(self.undo.buffers, self.state_check.placeholders)
        self.step_check = StepCheck(run, self.buffer_check)
        self.responder = Responder(options, run, ledger, reporter, self.undo, self.state_check, on_incident)
        self.reading: Reading | None = None
        self.is_void = False
        """A rollback came in the middle of the open window, whose step must be discarded."""
        self._global_generators = GlobalGenerators()
        self._is_open = False
        self._is_trusted = False
        # Above it, Adam's second moment can overflow unseen while the weights stay finite.
        has_half = any(parameter.dtype == torch.float16 for parameter in run.model.parameters.values())
        self._largest_safe_norm = math.sqrt(torch.finfo(torch.float16).max) if has_half else math.inf
        self._good_batches: deque[MicroBatch] = deque(maxlen=2)
        self._last_update: Position | None = None

    def needs_preparing(self) -> bool:
        snapshots = self.responder.snapshots
        is_due = not self._is_trusted or snapshots.is_due() or (snapshots.needs_sizing and bool(self._last_update))
        return is_due and not self._is_open

    def prepare(self, position: Position) -> Incident | None:
        """Verify and snapshot the state."""
        snapshots = self.responder.snapshots
        if self._last_update is not None:
            snapshots.review_size()
        if self._is_trusted and not snapshots.is_due():
            return None
        self._is_trusted = True
        incident = self.verify(position)
        if snapshots.is_due():
            with self.ledger.rate_factor.lifted(self.run.optimizers):
                snapshots.take()
        return incident

    def watch_metrics(self) -> None:
        """Start the window's metrics now, for a batch whose hooks may log before ``begin``."""
        if self._is_open:
            self.undo.resume_metrics()
        else:
            self.undo.capture_metrics()

    def pause_metrics(self, ends_epoch: bool) -> None:
        """What a validation or an epoch's end does to the metrics is no part of the open window."""
        if self._is_open:
            self.undo.pause_metrics(ends_epoch)

    def begin(self, batch: Any, position: Position, step: Step | None = None) -> None:
        if not self._is_open:
            self._is_open = True
            self.undo.capture()
        model = self.run.model
        rng = RandomState.capture(model.device, model.generators, self._global_generators)
        self.window.add(MicroBatch.capture(batch, position, rng))
        self.window[-1].step = step

    def record_loss(self, loss: Tensor) -> None:
        if self.window:  # else it is a backward pass outside any training step
            if len(self.window) == 1 and not self.window[0].losses:
                self.undo.gradients.before_first_backward()
            self.step_check.record_loss(self.window[-1], loss)

    def record_gradients(self) -> None:
        if self.window:
            self.step_check.record_gradients(self.window[-1])

    def record_end(self) -> None:
        self.step_check.record_end(self.window[-1])

    def check(self, optimizer: Optimizer | None, still_scaled: bool = False) -> Failure | None:
        reading = self.reading = self.step_check.judge(self.window, optimizer, still_scaled)
        failure = reading.failure
        if failure is not None and failure.may_be_calibration:
            return self.confirm(optimizer, failure, reading.scale)
        if failure is None and self.options.spikes and reading.losses and optimizer is not None:
            return self._spike(optimizer, reading)
        return failure

    def confirm(self, optimizer: Optimizer | None, failure: Failure, scale: float) -> Failure | None:
        """Return ``None`` if the gradients overflowed only because of the loss scale."""
        return self.responder.investigator.fault_at_scale_one(self._scene(optimizer, failure.index), failure, scale)

    def accept(self, optimizer: Optimizer | None, has_updated: bool = True) -> None:
        """The step was not bad, and its update, if it has one, is made or is about to be."""
        reading, last = self.reading, self.window[-1]
        if has_updated:
            self.ledger.steps += 1
            self._last_update = last.position
        if reading is not None and reading.failure is None:
            self.responder.on_good_step(self._number_of(optimizer), self._record(optimizer, reading))
            self.undo.gradients.after_good_step(optimizer, reading.parameters)
            if reading.grad_norm > self._largest_safe_norm:
                self._is_trusted = False
            if last not in self._good_batches:
                last.step = None  # a closure may hold activations
                self._good_batches.append(last)
        self.close()

    def reject(
        self, optimizer: Optimizer | None, failure: Failure, take_back: Callable[[], None] | None = None
    ) -> Incident | None:
        """Deal with a bad step. ``take_back`` undoes what the optimizer did before the check."""
        assert self.reading is not None
        self.ledger.steps += 1
        bad = BadStep(
            failure=failure,
            scene=self._scene(optimizer, failure.index),
            optimizer=optimizer,
            number=self._number_of(optimizer),
            record=self._record(optimizer, self.reading),
            last_update=self._last_update,
            take_back=take_back,
        )
        if self.options.action == "warn" or failure.was_applied:
            self._last_update = self.window[-1].position
        try:
            return self.responder.on_bad_step(bad)
        finally:
            self.close()

    def discard(self, optimizer: Optimizer | None, take_back: Callable[[], None] | None = None) -> None:
        """Drop a step that is not bad itself, but follows a rollback or a stop."""
        self.ledger.steps += 1
        self.ledger.dropped_steps += 1
        self.undo.drop_step(optimizer, take_back)
        self.close()

    def rescue(self) -> bool:
        """After an exception, make the state finite without an incident. Say whether it is."""
        if self._is_open and self.undo.buffers.spoiled():
            self.undo.restore()
        if find_poison(self.run, self.state_check, rates=False) is None:
            return True
        snapshots = self.responder.snapshots
        if snapshots.steps:
            self.ledger.rate_factor.lift()
            self.reporter.announce("rescue", f"found the state non-finite and returned to step {snapshots.steps[-1]}.")
            snapshots.restore(snapshots.steps[-1])
        return find_poison(self.run, self.state_check, rates=False) is None

    def explain(self, error: Exception) -> None:
        """Look for a NaN behind an error from the user's step. With several ranks, the others would not join in."""
        is_alone = self.run.ranks.size == 1 and not self.run.model.is_sharded
        if is_alone and self.window and not isinstance(error, NonFiniteError) and complains_of_values(error):
            self._is_trusted = False  # for a loop that catches the error and goes on
            with self.reporter.shielded("look for the cause of this error"):
                self.responder.on_refusal(self._scene(None, len(self.window) - 1), self._last_update is not None)

    def abandon_batch(self) -> None:
        """Forget a batch whose own code raised, for a loop that goes on."""
        self.window.pop()
        if not self.window:
            if self.options.action != "warn" and self.undo.buffers.spoiled():
                self.undo.restore()
            self.close()

    def start_afresh(self) -> None:
        """Forget the snapshots, since the user has loaded another state."""
        self.responder.snapshots.clear()
        self._is_trusted, self._last_update = False, None
        self.close()

    def close(self) -> None:
        self.window = Window()
        self._is_open = self.is_void = False

    def continue_batch(self, micro: MicroBatch) -> None:
        """Open a new window inside a batch that steps more than one optimizer."""
        micro.losses = []
        self._is_open = True
        self.undo.capture()
        self.undo.capture_metrics()
        self.window.add(micro)

    def verify(self, upcoming: Position | None) -> Incident | None:
        """Make sure that the state is finite. ``upcoming`` is the next batch, or ``None`` if none will come."""
        spoiled = self.undo.buffers.spoiled() if self._is_open else []
        if spoiled and self.options.action != "warn":  # the open window will be dropped at its end
            self.buffer_check.healed += spoiled
            self.undo.restore()
        poison = find_poison(self.run, self.state_check, ignore=spoiled, rates=upcoming is not None)
        if poison is None:
            self.responder.poison_is_known = False
            return None
        if self._is_open and self.options.action != "warn":
            self.undo.restore()
        position = (self._last_update if poison.owner is not None else None) or upcoming or self.run.position
        incident = self.responder.on_poison(poison, position, self._last_update is not None)
        if self._is_open and self.options.action != "warn":
            self.is_void, self.buffer_check.healed = True, []
            self.undo.capture()
            self.undo.capture_metrics()
        return incident

    def scalars(self) -> dict[str, float]:
        reading, measured = self.reading, {}
        if reading is not None and reading.losses:
            measured = {"nanguard/grad_norm": reading.grad_norm, "nanguard/loss": reading.loss}
        return {name: value for name, value in measured.items() if math.isfinite(value)} | self.ledger.scalars()

    def _spike(self, optimizer: Optimizer | None, reading: Reading) -> Failure | None:
        detector = self.ledger.spikes.setdefault(self._number_of(optimizer), SpikeDetector())
        # One rollback gets its chance before a shift is taken as the new normal.
        tolerance = min(self.options.patience, self.options.max_consecutive_skips - 1)
        summary = detector.judge({"the loss": reading.loss, "the gradient norm": reading.grad_norm}, tolerance)
        if summary is None:
            return None
        _, index = max(self.run.ranks.gather(max(zip(reading.losses, self.window.loss_owners(), strict=True))))
        return Failure(check="spike", summary=summary, index=index)

    def _number_of(self, optimizer: Optimizer | None) -> int:
        optimizers = self.run.optimizers
        return optimizers.index(optimizer) if optimizer in optimizers else -1

    def _record(self, optimizer: Optimizer | None, reading: Reading) -> Record:
        rate = None if optimizer is None else readable_rate(optimizer.param_groups[0])
        step = self.window[-1].position.global_step
        return Record(step, reading.loss, math.nan if rate is None else rate, reading.parameters, reading.norms)

    def _scene(self, optimizer: Optimizer | None, index: int) -> Scene:
        self.run.model.refresh()
        # In manual optimization the guilty batch may have been good for an earlier optimizer.
        good = [micro for micro in self._good_batches if micro not in self.window]
        return Scene(
            model=self.run.model,
            step=self.window[index].step or self.run.step_for_replay(),
            window=self.window,
            index=index,
            parameters=parameters_of(optimizer) or list(self.run.model.parameters.values()),
            backward=self.run.backward_in_replay,
            rewind=self.undo.rewind_for_replay,
            ranks=self.run.ranks,
            usual_inputs=self.step_check.usual_inputs,
            good_batch=good[-1].batch if good else None,
            has_trained=self.responder.has_seen_good_step,
        )


def _require_same_options(options: Options, run: Run) -> None:
    by_rank = run.ranks.gather({name: value for name, value in vars(options).items() if name != "dirpath"})
    for rank, values in enumerate(by_rank):
        for name, value in values.items():
            if value != by_rank[0][name]:
                raise ValueError(
                    f"NaNGuard needs the same options on every rank, but `{name}` is {by_rank[0][name]!r} on rank 0 "
                    f"and {value!r} on rank {rank}."
                )
