"""The one owner of a training step: the methods that integrations call, and the order of what each one does."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_nanguard._diagnosis.fault_cache import is_worth_a_replay
from lightning_nanguard._engine.bad_step import BadStepHandler
from lightning_nanguard._engine.rollbacks import Rollbacks
from lightning_nanguard._engine.run import Run
from lightning_nanguard._engine.update import NEVER_MOVE_EARLY, CheckResult, EarlyMovers, Retry, Update
from lightning_nanguard._monitor.failure import Failure
from lightning_nanguard._monitor.norms import Norms, read
from lightning_nanguard._monitor.savepoint import SavedMetrics, Savepoint
from lightning_nanguard._monitor.step_statistics import StepStatistics
from lightning_nanguard._monitor.window import AccumulationWindow, MicroBatch
from lightning_nanguard._utils.context import ForcedStep, hand_over, is_diverted
from lightning_nanguard._utils.model import is_third_party, parameters_of
from lightning_nanguard._utils.saved import restore_all
from lightning_nanguard._utils.step import Position, Step
from lightning_nanguard._utils.tensors import is_alive, is_capturing
from lightning_nanguard.incident import Incident

Closure = Callable[[], Any]
RunAgain = Callable[[list[MicroBatch], int], None]
"""Runs the batch at an index of a repaired window through :meth:`Engine.run_batch`."""


class SkipStep(BaseException):
    """Leaves an optimizer's step. It is no ``Exception``, so that the user's own handlers let it through."""


class Engine:
    """Guards the steps of one run. An integration makes these calls for each batch, on every rank::

        before_batch()          # before the framework's hooks
        run_batch(batch, work)  # the work calls record_loss() before its backward pass
        check(optimizer)        # if the batch ends an accumulation window; otherwise record_gradients()
        finish_step()           # after the update, or in its place
        end_batch()             # after the framework's hooks

    If the check has to be made inside the optimizer's step, :meth:`step` takes the place of the third and fourth.
    """

    _steps_many_times_a_batch = False

    def __init__(self, run: Run, on_incident: Callable[[Incident], None]) -> None:
        self._options = run.options
        self._context = run.context
        self._guard_state = run.guard_state
        self._reporter = run.reporter
        self._recorder = run.recorder
        self._snapshots = run.snapshots
        self._lr_factor = run.guard_state.lr_factor
        self._rollbacks = Rollbacks(run)
        self._handler = BadStepHandler(run, self._rollbacks, on_incident)
        self._examiner = self._handler.examiner
        self._repairs = self._handler.repairs
        self._looks_for_jumps = run.options.spikes or bool(self._repairs.enabled)
        self._movers = EarlyMovers()
        self._update: Update | None = None
        self._batch: MicroBatch | None = None
        """The batch that is running."""
        self._batch_metrics: SavedMetrics | None = None
        """The metrics at the start of that batch."""
        self._last_metrics: SavedMetrics | None = None
        """The metrics at the start of the last update, as long as no evaluation or repair can have changed them."""
        self._last_stats: StepStatistics | None = None
        self._last_lr: float | None = None
        self._check_result = CheckResult(True)
        self._was_skipped = False
        self._checked_optimizer: Optimizer | None = None
        self._is_in_closure = False
        self._written_weights: list[Tensor] = []
        self._is_diverted = is_diverted()
        # A model that is on the CPU now may be moved later, but only where there is an accelerator.
        self._can_capture = self._context.model.device.type != "cpu" or torch.cuda.is_available()
        self._context.publish(self._scalars, is_news=run.guard_state.bad_steps > 0)
        for repair in self._repairs.enabled:
            repair.apply()

    @property
    def step_was_skipped(self) -> bool:
        """Whether the latest step was skipped. Schedulers, loss scales and weight averages go by this."""
        return self._was_skipped

    @property
    def is_skipping(self) -> bool:
        """Whether the running step is to be skipped, and :meth:`finish_step` has yet to undo it."""
        return self._was_skipped and self._update is not None and self._update.check_result is not None

    @property
    def is_in_closure(self) -> bool:
        return self._is_in_closure

    @property
    def check_result(self) -> CheckResult:
        """The result of the latest check."""
        return self._check_result

    def stands_aside(self) -> bool:
        """Say whether a CUDA graph is being captured. Nothing can be checked then, so calls must only be passed on."""
        if not (self._can_capture and is_capturing(self._context.model.device)):
            return False
        self._reporter.graph_capture()
        return True

    # A batch

    def before_batch(self) -> Incident | None:
        """Get ready for a batch, before any of its hooks. Return the incident if the state was non-finite."""
        self._was_skipped = False
        incident = self._prepare_update()
        if self._context.zero is not None:
            self._context.zero.before_batch()
        if self._context.shows_lowered_lrs and self._lr_factor.is_active:
            self._lr_factor.apply(self._context.optimizers)
        return incident

    def run_batch(self, batch: Any, work: Closure, step: Step | None = None, again: MicroBatch | None = None) -> Any:
        """Record a batch, and return what its ``work`` gives. An error that is only a bad step gives a NaN loss.

        ``step`` is the batch's own, where that differs from batch to batch. A retry passes its batch as ``again`` too.
        """
        if self._is_diverted:
            hand_over(self._context, step, batch)
        update = self._update or self._open_update()
        if update.check_result is not None and update.check_result.is_allowed:
            update.evaluate_again()
        elif not update.window and again is None:
            update.savepoint.save_model(self._repairs.run_steps_again)
            if self._repairs.run_steps_again:
                self._save_written_weights(update.savepoint)
        self._batch = self._recorder.add_batch(update.window, batch, step, again)
        try:
            return work()
        except BaseException as error:
            if not self.is_only_a_bad_step(error):
                raise
        return self._context.loss_after_error()

    def record_loss(self, loss: Tensor, source: Tensor | None = None) -> None:
        """Record a loss just before its backward pass. If it is a scaled copy, that pass starts at ``source``."""
        update = self._update
        if update is None or not update.window:  # a backward pass outside any step
            return
        if self._recorder.gradients.temporary_zeros and not update.earlier_in_batch:
            self._recorder.gradients.remove_temporary_zeros()
        self._recorder.add_loss(update.window, loss)
        weight = update.window[-1].weight
        source = loss if source is None else source
        if weight != 1 and source.requires_grad:
            source.register_hook(lambda gradient: gradient * weight)

    def record_gradients(self) -> None:
        """Record the gradients after a backward pass that the optimizer's step may not follow at once."""
        if self._update is not None and self._update.window:
            self._recorder.check.record_gradients(self._update.window[-1])

    def is_only_a_bad_step(self, error: BaseException) -> bool:
        """Take note of an error from the running batch. Say whether the run can go on as after a NaN loss."""
        update = self._update
        if update is None or not update.window:
            return False
        if not all(map(is_alive, self._context.model.devices)):  # any work would raise, and hide the user's error
            self._update = None
            self._batch = None
            return False
        found = self._examiner.nan_behind(update, error)
        update.error = update.error or found
        if not found and update.retry and isinstance(error, Exception) and self._context.can_survive_errors:
            self._reporter.failed("run a step again to repair it", error)
            update.has_raised_in_retry = True
        if found or update.has_raised_in_retry:
            update.window[-1].has_raised = True
            self.record_loss(torch.tensor(math.nan, device="cpu"))
            if self._options.survives_errors:
                return True
            self._check_without_optimizer()
        else:
            self._forget_batch(update)
        self._batch = None
        return False

    def for_running_total(self, loss: Tensor) -> Tensor:
        """Return a batch's loss as the framework may add it up. A step can go ahead although that loss is NaN."""
        return loss.nan_to_num(0.0, 0.0, 0.0) if self._options.allows_nan_loss_without_gradient else loss

    def end_batch(self) -> None:
        """End a batch, after all its hooks."""
        update = self._update
        if update is not None and update.earlier_in_batch:
            self._undo_late_changes(update)
        elif update is not None or self._handler.harmless.has_seen_empty_batch:
            self._restore_nonfinite_metrics()
        self._batch = None
        self._batch_metrics = None
        if update is not None and self._update is update and update.window:
            if self._gets_no_step(update):
                self._check_without_optimizer()
            else:
                self._recorder.end_batch(update.window[-1])
        if self._update is None and self._reporter.sinks and self._context.is_time_to_log():
            self._reporter.scalars(self._scalars())

    # The optimizer's step

    def check(
        self, optimizer: Optimizer | None, run_again: RunAgain | None = None, forced: ForcedStep | None = None
    ) -> CheckResult:
        """Check the step, after any retries. A framework that keeps the gradients to itself says what is ``forced``."""
        check_result = self._check_once(optimizer, forced)
        while run_again is not None and not check_result.is_allowed and self._retry(run_again):
            check_result = self._check_once(optimizer, None)
        self._check_result = check_result
        self._was_skipped = not check_result.is_allowed
        self._checked_optimizer = optimizer
        if check_result.is_allowed and self._lr_factor.is_active:
            self._lr_factor.apply(self._context.optimizers)
        return check_result

    def skip_if_bad(self, optimizer: Optimizer) -> CheckResult:
        """Check the step from inside :meth:`step`, and leave the optimizer's code if it is bad."""
        check_result = self.check(optimizer)
        if not check_result.is_allowed:
            raise SkipStep
        return check_result

    def step(
        self,
        optimizer: Optimizer,
        do_step: Callable[[Any], Any],
        closure: Closure | None = None,
        run_again: RunAgain | None = None,
    ) -> Any:
        """Run ``do_step(closure)``, which makes the update unless a check inside it fails, and finish the step.

        Return its result or, after a skip, the closure's first result, as an optimizer does.
        """
        results: list[Any] = []
        may_move_early = closure is not None and type(optimizer) not in NEVER_MOVE_EARLY
        watched = closure and partial(self._evaluate, optimizer, closure, may_move_early, results)
        while True:
            self._was_skipped = False
            if may_move_early:
                self._save_before_optimizer(optimizer)
            if self._lr_factor.is_active:  # before the closure, since LBFGS reads its learning rate first
                self._lr_factor.apply(self._context.optimizers)
            try:
                result = do_step(watched)
            except SkipStep:
                result = results[0] if results else None
            finally:
                if self._lr_factor.applied and not self._context.shows_lowered_lrs:
                    self._lr_factor.lift()
            if not (self._was_skipped and run_again is not None and self._retry(run_again)):
                self.finish_step()
                return result

    def step_deepspeed(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Stand in for the step of DeepSpeed's engine, and check it if it ends a window. ``finish_step`` follows."""
        zero = self._context.zero
        assert zero is not None
        if not zero.engine.is_gradient_accumulation_boundary():
            return original(*args, **kwargs)
        (norms,) = read(Norms(zero.gradients))
        norm = math.sqrt(self._context.ranks.sum([sum(norm * norm for norm in norms)])[0]) / zero.loss_scale
        check_result = self.check(zero.engine.basic_optimizer, forced=ForcedStep(None, norm, zero.loss_scale))
        with nullcontext() if check_result.is_allowed else zero.skipping_step():
            return original(*args, **kwargs)

    def finish_step(self) -> Incident | None:
        """End the step that has been checked: count it or, if it is skipped, undo it, recover and report."""
        if self._lr_factor.applied and not self._context.shows_lowered_lrs:
            self._lr_factor.lift()
        update = self._update
        if update is None or update.check_result is None:
            return None
        self._context.count_step(update.check_result.is_allowed, update.check_result.has_loss)
        return self._end_update(update, update.check_result)

    def step_scheduler(self, run: Closure, is_by_step: bool) -> Any:
        """Let a scheduler set its learning rates, unless it follows the steps and the last was skipped."""
        if is_by_step and self._was_skipped:
            return None
        if not self._lr_factor.is_active:
            return run()
        with self.own_lrs():
            return run()

    def own_lrs(self) -> AbstractContextManager[None]:
        """Return a context in which the optimizers show their own learning rates, as a checkpoint must hold them."""
        return self._lr_factor.lifted(self._context.optimizers)

    @property
    def lowers_lrs(self) -> bool:
        """Whether updates must go through :meth:`step` even where the check comes before them."""
        return self._lr_factor.is_active

    # Between batches. These make sure that the state is finite, and return the incident if it was not.

    def before_validation(self, is_last: bool) -> None:
        """Check the state before a validation. Before the run's last, also return to its best state."""
        self.before_checkpoint(is_last)
        if self._update is not None:
            self._update.savepoint.metrics.pause(ends_epoch=False)

    def before_checkpoint(self, is_last: bool) -> Incident | None:
        """Check the state before it is saved. If no batch will follow, also return to the run's best state."""
        self._last_metrics = None
        incident = self._check_state(self._update, self._context.upcoming)
        if is_last:
            self.return_to_best_state(is_with_other_ranks=True)
        return incident

    def after_epoch(self, is_last: bool) -> None:
        """End an epoch, before its hooks. The last is the run's end, since those may overwrite the weights."""
        self._last_metrics = None
        if is_last:
            self.after_training()
        if self._update is not None:
            self._update.savepoint.metrics.pause(ends_epoch=True)

    def after_training(self) -> None:
        """Check the last, unfinished window and the state, and return to the run's best state."""
        self._last_metrics = None
        self._check_without_optimizer()
        self._check_state(self._update, None)
        self.return_to_best_state(is_with_other_ranks=True)

    def after_loading(self) -> None:
        """Start afresh from a state that the user has loaded."""
        self._last_metrics = None
        self._update = None
        self._rollbacks.forget()
        self._recorder.state_check.forget_placeholders()
        self._examiner.check_start(is_reloaded=True)
        for repair in self._repairs.enabled:
            repair.apply()

    def after_registering(self) -> None:
        """Take a snapshot before the next batch, since the earlier ones lack an object that has been registered."""
        self._snapshots.make_due()
        self._rollbacks.distrust()

    def return_to_best_state(self, is_with_other_ranks: bool = False) -> None:
        """Return to the state that a rollback has left, if the run has not caught up with it."""
        if self._rollbacks.is_behind and all(map(is_alive, self._context.model.devices)):
            with self._replacing_state(self._update):
                self._rollbacks.return_to_held(is_with_other_ranks)

    def best_state_alone(self, goes_on: bool) -> AbstractContextManager[bool]:
        """Return a context for a checkpoint after an error or a signal, which yields whether the state is finite.

        The ranks are not in step then, so nothing communicates. If the run ``goes_on``, the block's end undoes it all.
        """
        if not self._options.drops_steps or not all(map(is_alive, self._context.model.devices)):
            return nullcontext(True)  # on a dead device, saving fails just as it does without the guard
        savepoint = self._update.savepoint if self._update is not None and self._update.window else None
        return self._rollbacks.best_state_alone(savepoint, goes_on)

    def keep_out_of_graphs(self) -> None:
        """Keep ``torch.compile`` from tracing the guard's own work, for steps that are made inside compiled code."""
        names = ("stands_aside", "record_loss", "record_gradients", "check", "finish_step", "_retry")
        parts = {
            self: (*names, "_save_before_optimizer"),
            self._movers: ("before_closure",),
        }
        for part, methods in parts.items():
            for name in methods:
                setattr(part, name, torch.compiler.disable(getattr(part, name)))

    def close(self) -> None:
        """Undo the patches, and free the snapshots, which must not wait for the garbage collector."""
        self._rollbacks.forget()
        self._lr_factor.lift()
        self._last_stats = None
        for repair in self._repairs.enabled:
            repair.lift()
        for history in self._guard_state.histories.values():
            history.records.clear()  # they hold the parameters

    # The start of an update

    def _prepare_update(self) -> Incident | None:
        """Go on with the open accumulation window, or else take any snapshot that is due and open another."""
        update = self._update
        if update is not None and update.window:
            update.savepoint.metrics.resume()
            self._batch_metrics = SavedMetrics(self._context, update.savepoint.metrics)
            return None
        self._update = None
        incident = None
        if self._context.global_step >= self._rollbacks.next_check and self._rollbacks.needs_check():
            incident = self._check_state(None, self._context.position)
            self._examiner.check_start()
            self._rollbacks.keep_checked()
        if monotonic() >= self._snapshots.next_memory_check:
            self._snapshots.give_memory_back()
        self._batch_metrics = self._open_update().savepoint.metrics
        return incident

    def _open_update(self) -> Update:
        savepoint = Savepoint(self._context, self._recorder.buffers, self._last_metrics)
        self._last_metrics = savepoint.metrics
        self._update = Update(savepoint)
        return self._update

    def _save_written_weights(self, savepoint: Savepoint) -> None:
        """Copy the weights that the step itself writes, such as an EMA teacher's, so that a retry writes them once."""
        if is_worth_a_replay(self._guard_state.steps):  # finding them takes a pass over the frozen weights
            self._written_weights = list(self._snapshots.frozen.changed_weights().values())
        savepoint.written_weights = [(weight, weight.detach().clone()) for weight in self._written_weights]

    def _save_before_optimizer(self, optimizer: Optimizer) -> None:
        update = self._update or self._open_update()
        update.before_optimizer = self._movers.before_step(optimizer)

    def _evaluate(self, optimizer: Optimizer, closure: Closure, may_move_early: bool, results: list[Any]) -> Any:
        if may_move_early:
            self._movers.before_closure(optimizer)
        self._is_in_closure = True
        try:
            result = closure()
        finally:
            self._is_in_closure = False
        if not results:
            results.append(result)
        if self._was_skipped and self._checked_optimizer is optimizer:  # the closure has made the check itself
            raise SkipStep
        return result

    def _forget_batch(self, update: Update) -> None:
        """Take back a batch that has raised. The loop may catch the error and go on, so no NaN may stay behind."""
        update.window.pop()
        if update.window:
            return
        if self._context.ranks.size == 1:  # several ranks can check the state only together
            self._rollbacks.distrust()
        if self._options.drops_steps and self._recorder.buffers.turned_nonfinite():
            update.savepoint.restore()

    # The check

    def _check_once(self, optimizer: Optimizer | None, forced: ForcedStep | None) -> CheckResult:
        update = self._update or self._open_update()
        optimizers = self._context.optimizers
        update.optimizer = optimizer
        update.is_step = optimizer is not None or forced is not None
        update.number = optimizers.index(optimizer) if optimizer in optimizers else -1
        can_skip = forced is None or forced.was_applied is None
        if can_skip and (self._context.is_stopped or update.is_obsolete):
            update.check_result = CheckResult(False)
            return update.check_result
        if not update.window:
            return CheckResult(True)
        if self._recorder.gradients.temporary_zeros:
            self._recorder.gradients.remove_temporary_zeros(parameters_of(optimizer))
        try:
            stats = update.stats = self._read(update, optimizer)
            if self._recorder.buffers.unwritten:
                self._recorder.buffers.notice_writes()
            if stats.is_plainly_good and forced is None and not self._looks_for_jumps:
                update.is_good = True
                update.failure = None
            else:
                update.failure = self._find_failure(update, stats, forced)
            is_allowed = (update.failure is None and update.retry is None) or self._handle(update)
        except BaseException:
            self._abandon(update)
            raise
        if stats.losses:
            self._last_stats = stats
            if self._repairs.enabled and optimizer is not None:
                self._last_lr = self._lr_factor.lr_in_force(update.number, optimizer)
        update.check_result = CheckResult(is_allowed, stats.grad_norm, bool(stats.losses), stats.device_norms)
        if is_allowed and update.handling is not None:  # now, while the weights are those that the step saw
            self._restore_nonfinite_metrics()
            self._conclude(update)
        return update.check_result

    def _read(self, update: Update, optimizer: Optimizer | None) -> StepStatistics:
        return self._recorder.check.measure(update.window, optimizer, with_other_ranks=True)

    def _find_failure(self, update: Update, stats: StepStatistics, forced: ForcedStep | None) -> Failure | None:
        failure = self._recorder.check.find_failure(update.window, update.optimizer, stats, forced)
        update.is_good = False
        if failure is None:
            if self._looks_for_jumps and stats.losses and update.optimizer is not None and not update.is_trial_point:
                failure = self._examiner.find_jump(update, stats)
            update.is_good = failure is None
            return failure
        if failure.may_be_scaler_overflow:
            return self._examiner.unless_scaler_overflow(update, failure, stats.scale)
        if self._handler.harmless.is_cleaned_by_module(failure, update.window, update.optimizer):
            return replace(failure, is_cleaned=True)
        return failure

    def _handle(self, update: Update) -> bool:
        """Take a bad step, or its retry, up to the decision. Say whether the optimizer may go ahead."""
        self._last_metrics = None
        if update.retry is None:
            assert update.failure is not None
            update.handling = self._handler.handle(update.failure, update)
        assert update.handling is not None
        decision = next(update.handling, None)
        update.retry = decision if isinstance(decision, Retry) else None
        if decision is None:
            update.handling = None
            return True
        was_applied = update.failure is not None and update.failure.was_applied
        return was_applied or getattr(decision, "lets_step_through", False)

    def _conclude(self, update: Update) -> None:
        """Apply the decision on a bad step, and report it."""
        handling = update.handling
        assert handling is not None
        update.handling = None
        (incident,) = handling
        assert isinstance(incident, Incident)
        update.incident = incident

    def _retry(self, run_again: RunAgain) -> bool:
        """Run the batches again if a repair has asked for that, and say whether it has."""
        update = self._update
        if update is None or update.retry is None or update.check_result is None:
            return False
        batches, redo = update.retry
        update.check_result = None
        update.window = AccumulationWindow()
        update.error = None
        self._batch_metrics = None
        redo.rewind()
        restore_all([update.before_optimizer])
        self._recorder.gradients.clear(update.optimizer)
        for index in range(len(batches)):
            if index:
                self.record_gradients()
                self.end_batch()
            run_again(batches, index)
        return True

    def _abandon(self, update: Update) -> None:
        """Skip a step whose check was cut short, as by Ctrl-C, so that the loop can be run again."""
        self._update = None
        self._batch = None
        if update.handling is not None:
            update.handling.close()
        if self._options.drops_steps and all(map(is_alive, self._context.model.devices)):
            self._handler.undo(update)

    def _check_without_optimizer(self) -> None:
        """Check and end an accumulation window that no optimizer step will end."""
        update = self._update
        if update is not None and update.window and update.check_result is None:
            self._batch = None
            self._end_update(update, self._check_once(None, None))

    # The end of an update

    def _end_update(self, update: Update, check_result: CheckResult) -> Incident | None:
        self._update = None
        if check_result.is_allowed:
            self._note_applied(update)
        elif update.handling is not None:
            self._conclude(update)
        else:  # the step is not bad itself, but follows a rollback or a stop
            self._guard_state.count_step(is_lost=True)
            self._handler.undo(update)
        if self._context.shows_scalars:
            self._context.publish(self._scalars)
        if self._batch is not None and (self._steps_many_times_a_batch or not check_result.is_allowed):
            self._continue_batch(update, self._batch, was_skipped=not check_result.is_allowed)
        return update.incident

    def _note_applied(self, update: Update) -> None:
        stats = update.stats
        assert stats is not None
        last = update.window[-1]
        optimizer = update.optimizer
        rollbacks = self._rollbacks
        if update.is_step:
            if update.incident is None:  # an incident has counted its own step
                self._guard_state.steps += 1
            rollbacks.last_update = last.position
            if stats.grad_norm > rollbacks.largest_safe_norm:
                rollbacks.distrust()
        if stats.parameters:
            self._recorder.gradients.stepped[id(optimizer)] = stats.parameters
        if not update.is_good:
            return
        if self._handler.policy.skipped_in_a_row:
            self._handler.policy.on_good_step(update.number)
        if blow_up := self._guard_state.histories[update.number].add(self._handler.record_of(update)):
            self._reporter.announce("blow-up", str(blow_up))
        if rollbacks.just_before and optimizer and is_third_party(optimizer) and self._examiner.may_replay:
            rollbacks.record_update(optimizer, self._examiner.replayer(update, 0))
        if self._guard_state.bad_steps:
            self._examiner.investigator.fault_cache.mark_as_good(last.batch_indices)
        self._recorder.keep_as_good(last)

    def _gets_no_step(self, update: Update) -> bool:
        """Say whether no optimizer step will end a window that is open after its batch."""
        return self._context.runs_forward_only

    def _continue_batch(self, ended: Update, batch: MicroBatch, was_skipped: bool) -> None:
        """After a skipped step, save the state once more, since the rest of its batch may log or change buffers."""
        self._open_in_batch(ended, was_skipped)

    def _open_in_batch(self, ended: Update, was_skipped: bool) -> Update:
        update = self._open_update()
        update.savepoint.save_model()
        update.earlier_in_batch = (*ended.earlier_in_batch, was_skipped)
        return update

    def _undo_late_changes(self, update: Update) -> None:
        """Undo what a batch went on to do after a skipped step."""
        if update.earlier_in_batch[-1]:
            update.savepoint.restore()
        elif any(update.earlier_in_batch):
            update.savepoint.metrics.restore_nonfinite(alone=False)
        update.earlier_in_batch = ()
        if not update.has_loss:
            self._update = None

    def _restore_nonfinite_metrics(self) -> None:
        """Undo the NaN metrics of a batch with a NaN loss, whose window may yet go ahead without it."""
        if (
            self._batch is not None
            and self._batch_metrics is not None
            and self._handler.harmless.has_bad_loss(self._batch)
        ):
            self._batch_metrics.restore_nonfinite(alone=True)

    def _scalars(self) -> dict[str, float]:
        figures = {}
        if self._last_stats is not None:
            figures = {"nanguard/grad_norm": self._last_stats.grad_norm, "nanguard/loss": self._last_stats.loss}
        if self._last_lr is not None and "learning_rate" in self._options.repairs:
            figures["nanguard/lr"] = self._last_lr
        return {name: value for name, value in figures.items() if math.isfinite(value)} | self._reporter.counts()

    # The state between steps

    def _check_state(self, update: Update | None, upcoming: Position | None) -> Incident | None:
        """Make sure that the state is finite. ``upcoming`` is the next batch, or ``None`` if none is known to come."""
        turned_nonfinite = self._recorder.buffers.turned_nonfinite() if update is not None and update.window else []
        if update is not None and turned_nonfinite and self._options.drops_steps:
            # The accumulation window will be skipped at its end.
            self._recorder.check.buffers.mark_restored(turned_nonfinite)
            update.savepoint.restore()
        problem = self._examiner.find_new_nonfinite_state(turned_nonfinite, upcoming)
        if problem is None:
            return None
        with self._replacing_state(update if self._options.drops_steps else None):
            *_, incident = self._handler.handle(problem, None)
        assert isinstance(incident, Incident)
        return incident

    @contextmanager
    def _replacing_state(self, update: Update | None) -> Iterator[None]:
        """Give up an open window, whose batches ran with weights that the block replaces."""
        if update is not None and update.window:
            update.savepoint.restore()
        yield
        if update is not None:
            self._recorder.check.buffers.forget_restored()
            update.is_obsolete = bool(update.window)
            update.savepoint = Savepoint(self._context, self._recorder.buffers)
            update.savepoint.save_model()
