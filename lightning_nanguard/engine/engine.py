"""The verbs through which a host drives the guard, and the order of what each one does."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_nanguard.base.batch_copies import BatchCopier
from lightning_nanguard.base.devices import is_alive, is_capturing
from lightning_nanguard.base.host import ForcedStep, Host, Step
from lightning_nanguard.checks.device_asserts import BCE_ADVICE, asserting_losses
from lightning_nanguard.checks.failure import Failure
from lightning_nanguard.checks.reading import Reading
from lightning_nanguard.checks.recorder import Recorder
from lightning_nanguard.checks.window import MicroBatch, Window
from lightning_nanguard.engine.claims import claim
from lightning_nanguard.engine.keeper import Keeper
from lightning_nanguard.engine.responder import Responder
from lightning_nanguard.engine.update import Phase, Update
from lightning_nanguard.incident import Incident
from lightning_nanguard.ledger import Ledger
from lightning_nanguard.options import Options, require_same
from lightning_nanguard.reporting.reporter import Reporter
from lightning_nanguard.state.metrics import SavedMetrics
from lightning_nanguard.state.redo import Redo
from lightning_nanguard.state.savepoint import Savepoint

MAX_WINDOW = 1024


class Barrier(Enum):
    """A moment between batches at which every rank calls the engine."""

    BATCH = auto()
    """Before a batch and all its hooks."""
    VALIDATION = auto()
    CHECKPOINT = auto()
    EPOCH_END = auto()
    END = auto()
    RELOAD = auto()
    """The user has loaded another state."""


class Verdict(NamedTuple):
    """Whether the optimizer may go ahead, and what the step measured."""

    is_allowed: bool
    grad_norm: float | None = None
    has_loss: bool = True
    device_norms: Tensor | None = None
    """The norm of each gradient, exactly as torch's clipping would compute it, if the host ``clips_by_norm``."""

    @property
    def makes_update(self) -> bool:
        return self.is_allowed and self.has_loss


class Engine:
    """Guards one run.

    For each batch a host calls ``barrier(BATCH)``, ``begin_batch``, the ``record`` verbs and ``end_batch``. Around
    each optimizer step it calls ``before_update`` and, whatever the verdict, ``after_update``. Between those, a
    veto may turn into a ``retry``.
    """

    def __init__(
        self, options: Options, host: Host, ledger: Ledger, reporter: Reporter, on_incident: Callable[[Incident], None]
    ) -> None:
        require_same(host.ranks.gather(options))
        if host.sees_whole_step:
            claim(host.optimizers)
        self._host, self._ledger, self._reporter = host, ledger, reporter
        self._recorder = Recorder(host, bool(options.diagnose), reporter.batch_limit, reporter.buffer_not_undone)
        self._keeper = Keeper(options, host, ledger, reporter, self._recorder)
        self._responder = Responder(options, host, ledger, reporter, self._recorder, self._keeper, on_incident)
        self._logs_rate = "learning_rate" in options.repairs
        self._looks_for_jumps = options.spikes or self._logs_rate
        self._update: Update | None = None
        self._batch: MicroBatch | None = None
        """The one that is running."""
        self._batch_metrics: SavedMetrics | None = None
        """From the start of the running batch."""
        self._last_metrics: SavedMetrics | None = None
        """From the start of the last update, while no evaluation or repair can have changed one unseen."""
        self._figures: dict[str, float] = {}
        host.publish(self._scalars, is_news=ledger.bad_steps > 0)
        for name in asserting_losses(host.model)[:1] if host.model.device.type not in ("cpu", "mps") else ():
            reporter.announce(
                "bce", f"can't save the run if NaN reaches the nn.BCELoss `{name}` on a GPU. {BCE_ADVICE}"
            )

    @property
    def copier(self) -> BatchCopier:
        """For a host that records its batches itself."""
        return self._recorder.copier

    def stands_aside(self) -> bool:
        """Say whether a graph is being captured. Nothing can be checked then, so the host must only pass calls on."""
        if not is_capturing(self._host.model.device):
            return False
        self._reporter.graph_capture()
        return True

    def barrier(self, reason: Barrier) -> Incident | None:
        """Make sure that the state is finite if it is about to be trusted. Return the incident if it was not."""
        if reason is Barrier.BATCH:
            return self._before_batch()
        self._last_metrics = None
        if reason is Barrier.RELOAD:
            self._update = None
            self._keeper.forget()
            self._responder.repairer.apply()
            return None
        upcoming, incident = None if reason is Barrier.END else self._host.upcoming, None
        # The last epoch's end counts as the run's, since averaging callbacks overwrite the weights after it.
        if reason in (Barrier.EPOCH_END, Barrier.END) and upcoming is None:
            self._judge_without_optimizer()
        if reason is not Barrier.EPOCH_END or upcoming is None:
            incident = self._responder.verify(self._update, upcoming)
        if self._update is not None and reason in (Barrier.VALIDATION, Barrier.EPOCH_END):
            self._update.savepoint.metrics.pause(ends_epoch=reason is Barrier.EPOCH_END)
        return incident

    def begin_batch(self, batch: Any, step: Step | None = None, again: MicroBatch | None = None) -> None:
        """Record a batch just before its forward pass.

        ``step`` is its own, where that differs from batch to batch. A batch from ``retry`` is passed as ``again`` too.
        """
        update = self._update = self._update or self._new_update()
        if update.phase is Phase.ALLOWED:
            update.evaluate_again()
        elif not update.window and again is None:
            update.savepoint.save_model(with_lists=self._responder.repairer.reruns_steps)
        self._batch = self._recorder.add_batch(update.window, batch, step, again)

    def record_loss(self, loss: Tensor) -> None:
        """Record a loss just before its backward pass."""
        if self._update is not None and self._update.window:  # else it is a backward pass outside any step
            self._recorder.add_loss(self._update.window, loss)

    def record_gradients(self) -> None:
        """Record the gradients after a backward pass that the optimizer's step may not follow at once."""
        if self._update is not None and self._update.window:
            self._recorder.check.record_gradients(self._update.window[-1])

    def begin_forward(self) -> None:
        """Begin a batch that a host will know only from ``record_backward``, since it just watches the loop."""
        update = self._update = self._update or self._new_update()
        if update.phase is Phase.ALLOWED:
            update.evaluate_again()
        elif not update.window:
            update.savepoint.save_model()
        elif update.reading is not None:
            self._recorder.check.record_reading(update.window[-1], update.reading)

    def record_backward(self, micro: MicroBatch, loss: Tensor | None, optimizer: Optimizer) -> Reading:
        """Record that batch and measure the gradients at once, before the loop's own clipping changes them."""
        update = self._update = self._update or self._new_update()
        self._recorder.append(update.window, micro)
        if loss is not None:
            self._recorder.add_loss(update.window, loss)
        earlier, reading = update.reading, self._recorder.check.measure(update.window, optimizer)
        if earlier is not None and earlier.has_bad_gradients:
            reading.keep_gradients_of(earlier)
        self._batch, update.reading, update.is_read_early = micro, reading, True
        return reading

    def forget_window(self) -> None:
        """Forget the batches so far, whose gradients the loop has thrown away."""
        if self._update is not None:
            self._update = Update(self._update.savepoint)
        self._batch = None

    def record_error(self, error: BaseException) -> bool:
        """Say whether an error from the batch is only a bad step. If so, the host goes on as after a NaN loss."""
        update = self._update
        if update is None or not update.window:
            return False
        if not all(map(is_alive, self._host.model.devices)):  # any work would raise, and hide the user's error
            self._update = self._batch = None
            return False
        if self._responder.blames_nan(update, error) or self._responder.gives_up_retry(update, error):
            self.record_loss(torch.tensor(math.nan, device="cpu"))
            if self._responder.survives_errors:
                return True
            self._judge_without_optimizer()
        else:  # a loop may catch the error and go on
            update.window.pop()
            if not update.window:
                self._responder.clean_up_after_error(update)
        self._batch = None
        return False

    def before_update(self, optimizer: Optimizer | None, forced: ForcedStep | None = None) -> Verdict:
        """Judge the step. A host that can't be vetoed calls this after the fact, and says what was ``forced``."""
        update = self._update = self._update or self._new_update()
        update.optimizer, update.is_step = optimizer, optimizer is not None or forced is not None
        optimizers = self._host.optimizers
        update.number = optimizers.index(optimizer) if optimizer in optimizers else -1
        if forced is None and (self._host.is_stopped or update.is_obsolete):
            update.enter(Phase.VETOED)
            return Verdict(False)
        if not update.window:
            return Verdict(True)
        update.enter(Phase.MEASURED)
        if update.reading is None or not update.is_read_early:
            update.reading = self._recorder.check.measure(update.window, optimizer, with_other_ranks=True)
        reading = update.reading
        failure = self._find_failure(update, forced)
        if reading.losses:
            self._figures = {"nanguard/grad_norm": reading.grad_norm, "nanguard/loss": reading.loss}
            if self._logs_rate and optimizer is not None:
                self._figures["nanguard/lr"] = self._ledger.rate_factor.rate_in_force(update.number, optimizer)
        update.case = None
        if failure or update.retry:
            update.case, self._last_metrics = self._responder.assess_step(update, failure), None
        is_allowed = update.case is None or (update.retry is None and not update.case.drops_step)
        update.enter(Phase.ALLOWED if is_allowed else Phase.VETOED)
        if is_allowed and update.case is not None:  # now, while the weights are those that the step saw
            self._restore_nonfinite_metrics()
            update.incident = self._responder.carry_out(update.case, update)
        return Verdict(is_allowed, reading.grad_norm, bool(reading.losses), reading.device_norms)

    def retry(self) -> list[MicroBatch]:
        """After a veto, return the batches that a repair wants run again, if any, and rewind to before them.

        The host runs each through the same verbs, with ``end_batch`` between them, and asks for a new verdict.
        """
        update = self._update
        if update is None or update.retry is None or update.retry.batches is None:
            return []
        retry, batches, update.retry.batches = update.retry, update.retry.batches, None
        update.enter(Phase.COLLECTING)
        update.window, update.error, self._batch_metrics = Window(), None, None
        if retry.redo is None:
            retry.redo = Redo(update.savepoint)
        else:
            retry.redo.rewind()
        self._recorder.gradients.clear(update.optimizer)
        return batches

    def after_update(self) -> Incident | None:
        """Finish the step: count it if it was allowed, and otherwise undo it, recover and report."""
        update = self._update
        if update is None or update.phase is Phase.COLLECTING:
            return None
        update.enter(Phase.APPLIED if update.phase is Phase.ALLOWED else Phase.DROPPED)
        self._update = None
        if update.phase is Phase.APPLIED:
            self._responder.on_applied(update)
        else:
            update.incident = self._responder.on_dropped(update)
        self._host.early_moves = None
        self._host.publish(self._scalars)
        may_go_on = self._host.steps_freely or (update.phase is Phase.DROPPED and self._host.sees_whole_step)
        if self._batch is not None and may_go_on:
            self._continue_batch(update, self._batch)
        return update.incident

    def end_batch(self) -> None:
        """End a batch, after all its hooks."""
        update, host = self._update, self._host
        if update is not None and update.earlier_in_batch:
            self._undo_late_changes(update)
        elif update is not None or self._responder.has_seen_empty_batch:
            self._restore_nonfinite_metrics()
        self._batch = self._batch_metrics = None
        if update is not None and self._update is update and update.window:
            if host.steps_freely and len(update.window) >= MAX_WINDOW:
                self._reporter.no_optimizer_step(MAX_WINDOW)
                self._judge_without_optimizer()
            elif host.runs_forward_only or (host.steps_freely and (update.error or not update.has_loss)):
                self._judge_without_optimizer()
            else:
                self._recorder.end_batch(update.window[-1])
        if self._update is None and self._reporter.sinks and host.is_time_to_log():
            self._reporter.scalars(self._scalars())

    def emergency(self, goes_on: bool) -> AbstractContextManager[bool]:
        """Make the state finite, if that can be done, for a checkpoint after an error or from a signal handler.

        The ranks are not in step then, so nothing communicates. If the run ``goes_on``, the block's end undoes it.
        """
        if not all(map(is_alive, self._host.model.devices)):
            return nullcontext(True)  # saving then fails just as it does without the guard
        savepoint = self._update.savepoint if self._update is not None and self._update.window else None
        return self._keeper.rescued(savepoint, goes_on) if self._responder.policy.drops_steps else nullcontext(True)

    def close(self) -> None:
        """Undo the repairs' patches, and free the snapshots, which must not wait for the garbage collector."""
        self._keeper.forget()
        self._ledger.float32.lift()

    def _new_update(self) -> Update:
        savepoint = Savepoint(self._host, self._recorder.buffers, self._last_metrics)
        self._last_metrics = savepoint.metrics
        return Update(savepoint)

    def _before_batch(self) -> Incident | None:
        update = self._update
        if update is not None and update.window:
            update.savepoint.metrics.resume()
            self._batch_metrics = SavedMetrics(self._host, update.savepoint.metrics)
            return None
        self._update = None
        incident = None
        if self._keeper.needs_verifying():
            incident = self._responder.verify(None, self._host.position)
            self._keeper.keep_verified()
        self._update = self._new_update()
        self._batch_metrics = self._update.savepoint.metrics
        return incident

    def _find_failure(self, update: Update, forced: ForcedStep | None) -> Failure | None:
        assert update.reading is not None
        failure = self._recorder.check.find_failure(update.window, update.optimizer, update.reading, forced)
        update.is_good = False
        if failure is not None and failure.may_be_calibration:
            return self._responder.unless_calibration(update, failure)
        if failure is None and self._looks_for_jumps and not update.is_trial_point:
            failure = self._responder.find_jump(update)
        update.is_good = failure is None
        return failure

    def _judge_without_optimizer(self) -> None:
        """Judge a window that no optimizer step will end."""
        if self._update is not None and self._update.window and self._update.phase is Phase.COLLECTING:
            self._batch = None
            self.before_update(None)
            self.after_update()

    def _continue_batch(self, ended: Update, batch: MicroBatch) -> None:
        """Open the next update inside a batch, whose remaining code may step again, log or change buffers."""
        update = self._update = self._new_update()
        update.savepoint.save_model()
        update.earlier_in_batch = (*ended.earlier_in_batch, ended.phase)
        if self._host.steps_freely:
            rolled_back = ended.case is not None and ended.case.has_rolled_back
            update.is_obsolete = rolled_back or (ended.is_obsolete and bool(ended.earlier_in_batch))
            batch.losses = []
            update.window.append(batch)

    def _undo_late_changes(self, update: Update) -> None:
        """Undo what a batch went on to do after a dropped step."""
        if update.earlier_in_batch[-1] is Phase.DROPPED:
            update.savepoint.restore()
        elif Phase.DROPPED in update.earlier_in_batch:
            update.savepoint.metrics.restore_nonfinite(alone=False)
        update.earlier_in_batch = ()
        if not update.has_loss:
            self._update = None

    def _restore_nonfinite_metrics(self) -> None:
        """Undo the NaN metrics of a batch with a NaN loss, whose window may yet go ahead without it."""
        batch, metrics = self._batch, self._batch_metrics
        if batch is not None and metrics is not None and self._responder.may_be_empty(batch, self._update):
            metrics.restore_nonfinite(alone=True)

    def _scalars(self) -> dict[str, float]:
        return {name: value for name, value in self._figures.items() if math.isfinite(value)} | self._reporter.counts()
