"""Finding out what is wrong with a step or with the state, and opening a case for it."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from lightning_nanguard._diagnosis.case import Case, Plan, Reason
from lightning_nanguard._diagnosis.culprits import locate_spike
from lightning_nanguard._diagnosis.drift import DriftFinder
from lightning_nanguard._diagnosis.experiments import (
    diagnose_update,
    fault_at_scale_one,
    first_failing_batch,
    reproduce_error,
    window_loss,
    with_finite_parameters,
    writes_nonfinite_state,
)
from lightning_nanguard._diagnosis.fault_cache import is_worth_a_replay
from lightning_nanguard._diagnosis.findings import Diagnosis, InputFinding, Unknown, diagnose_nonfinite_state
from lightning_nanguard._diagnosis.insights import with_state_insight
from lightning_nanguard._diagnosis.investigator import Investigator
from lightning_nanguard._engine.evidence import Evidence
from lightning_nanguard._engine.repairs import Repairs
from lightning_nanguard._engine.rollbacks import Rollbacks
from lightning_nanguard._engine.run import Run
from lightning_nanguard._engine.update import SavedOptimizerStep, StepError, Update
from lightning_nanguard._monitor.failure import Failure, NonFiniteState, Symptom
from lightning_nanguard._monitor.history import GRADIENT_NORM, LOSS, LossScaleHistory, RunUp, SpikeDetector
from lightning_nanguard._monitor.state_check import damaged_moments, find_nonfinite_state, infinite_parameters
from lightning_nanguard._monitor.step_statistics import StepStatistics
from lightning_nanguard._replay.recorded_step import RecordedStep
from lightning_nanguard._replay.replay import ReplayConfig
from lightning_nanguard._replay.replayer import Replayer
from lightning_nanguard._utils.model import is_third_party, parameters_of
from lightning_nanguard._utils.step import Position
from lightning_nanguard.incident import NonFiniteError

_NEVER_FROM_NAN = (NonFiniteError, MemoryError, torch.cuda.OutOfMemoryError, StopIteration)


class StateProblem(NamedTuple):
    """A non-finite value that was found between steps, and the batch to which it is charged."""

    nonfinite_state: NonFiniteState
    position: Position


Problem = Failure | StateProblem


class Examiner:
    """Turns a failed check into a diagnosed case, and leaves the run as it was. Every rank makes the same calls."""

    def __init__(self, run: Run, rollbacks: Rollbacks, repairs: Repairs) -> None:
        self.run = run
        self.context = run.context
        self.rollbacks = rollbacks
        self.repairs = repairs
        self.investigator = Investigator(
            run.why_no_replay, run.guard_state.fault_cache, "all" if repairs.run_steps_again else "some"
        )
        self.drifts = DriftFinder()
        self._loss_scales = LossScaleHistory()
        self.find_nonfinite_state = partial(find_nonfinite_state, run.context, run.recorder.state_check)
        self._stops_at_effect = run.options.diagnose == "auto" and not repairs.enabled
        self._is_nonfinite_state_known = False
        """Whether ``action="warn"`` has reported that the state is non-finite."""
        self._damaged_moments: list[str] | None = None
        """``None`` until the state that the run begins with has been looked at."""

    @property
    def may_replay(self) -> bool:
        """Whether steps are replayed, and no outside effect has put an end to that."""
        has_ended = self._stops_at_effect and self.run.guard_state.fault_cache.effects.on_all_ranks is not None
        return self.run.why_no_replay is None and not has_ended

    def check_start(self, is_reloaded: bool = False) -> None:
        """Warn once of a state that can't train well, although it is finite."""
        if self._damaged_moments is not None and not is_reloaded:
            return
        model = self.context.model
        reporter = self.run.reporter
        self._damaged_moments = []
        with reporter.catching_errors("check the state that the run begins with"):
            self._damaged_moments = list(damaged_moments(model, self.context.optimizers))
            infinite = list(infinite_parameters(model))
            if self.context.ranks.rank == 0 or model.is_sharded:
                reporter.bad_start(infinite, self._damaged_moments)

    def replayer(self, update: Update, index: int) -> Replayer:
        """Return a replayer for one of an update's batches."""
        context = self.context
        recorder = self.run.recorder
        context.model.refresh()
        recorder.notice_edits(update.window[-1])
        recorder.buffers.notice_changes()
        raised = update.error if update.error is not None and update.error.micro_batch == index else None
        recorded = RecordedStep(
            model=context.model,
            step=update.window[index].step or context.step_for_replay(),
            window=update.window,
            index=index,
            is_in_run=True,
            parameters=context.parameters_in_step(update.optimizer) or list(context.model.parameters.values()),
            with_gradient=[] if update.stats is None else list(map(context.model.name_of, update.stats.parameters)),
            backward=context.backward_in_replay,
            metrics=update.savepoint.metrics.metrics,
            setting=nullcontext if context.zero is None else context.zero.bypassed,
            rewind=update.savepoint.rewind_for_replay,
            snapshots=self.run.snapshots.kept,
            raised=raised and type(raised.error),
            usual_inputs=recorder.check.usual_inputs,
            good=recorder.good_batch(update.window),
            recent_good=recorder.recent_good(),
            first_batch=recorder.first_batch,
            optimizer=update.optimizer,
            history=self.run.guard_state.histories[update.number],
            early_weights=self.run.snapshots.early_weights,
            has_trained=recorder.usual_infinities is not None,
            usual_infinities=recorder.usual_infinities or (),
            damaged_moments=self._damaged_moments or (),
        )
        return Replayer(
            recorded,
            context.ranks,
            self.run.reporter.failed,
            self.run.guard_state.fault_cache.effects,
            self._stops_at_effect,
        )

    def unless_scaler_overflow(self, update: Update, failure: Failure, scale: float) -> Failure | None:
        """Return ``None`` if the step overflowed only because of the loss scale."""
        options = self.run.options
        history = self._loss_scales
        has_collapsed = history.note_overflow(scale, self.run.guard_state.steps)
        is_asked_for = options.diagnose is True or bool(options.repairs)
        index = None
        if self.may_replay and (has_collapsed or is_asked_for or history.has_met_fault):
            index = fault_at_scale_one(self.replayer(update, failure.index))
        if index is None:
            return failure if scale <= 1 else None
        history.has_met_fault = True
        earlier_scale = history.before_fall if has_collapsed and history.before_fall > scale else None
        return replace(failure, index=index, scale_before_collapse=earlier_scale)

    def find_jump(self, update: Update, stats: StepStatistics) -> Failure | None:
        """Return the failure of a finite step whose loss shows a divergence or a spike, where those are asked for."""

        def worst_batch() -> int:
            own = max(zip(stats.losses, update.window.loss_owners(), strict=True))
            return max(self.context.ranks.gather(own))[1]

        options = self.run.options
        symptom = None
        for repair in self.repairs.enabled:
            symptom = symptom or repair.detect(update.number, stats, lambda: self.replayer(update, worst_batch()))
        if symptom is None and options.spikes:
            # One rollback gets its chance before a shift is taken as the new normal.
            tolerance = min(options.patience, options.max_consecutive_skips - 1)
            detector = self.run.guard_state.spikes.setdefault(update.number, SpikeDetector())
            spike = detector.judge({LOSS: stats.loss, GRADIENT_NORM: stats.grad_norm}, tolerance)
            symptom = spike and Symptom("spike", spike=spike)
            if detector.new_normal is not None:
                self.run.reporter.new_normal(detector.new_normal, tolerance, self.context.global_step)
        return None if symptom is None else Failure(symptom=symptom, index=worst_batch())

    def evidence(self, case: Case) -> Evidence:
        history = self.run.guard_state.histories[case.number]
        return Evidence(self.context, self.run.snapshots.kept, history)

    def is_good_batch_a_spike(self, case: Case, update: Update | None) -> bool:
        """Say whether the last good batch's loss is now a spike too, which shows that the weights are the cause."""
        if update is None or case.failure is None or not self.may_replay:
            return False
        replayer = self.replayer(update, case.failure.index)
        loss = replayer.run_search("test the weights", partial(window_loss, replayer, ReplayConfig(on_good_batch=True)))
        return loss is not None and self.run.guard_state.spikes[case.number].spike_in(LOSS, loss) is not None

    def nan_behind(self, update: Update, error: BaseException) -> StepError | None:
        """Return the running batch's error with its cause, if that is a NaN or Inf."""
        if not isinstance(error, Exception) or isinstance(error, _NEVER_FROM_NAN):
            return None
        index = len(update.window) - 1
        replay = None
        if self.context.can_survive_errors and self.run.why_no_replay is None:
            with self.run.reporter.catching_errors("look for the cause of this error"):
                replay = reproduce_error(self.replayer(update, index), error)
        return None if replay is None else StepError(index, error, replay)

    def find_new_nonfinite_state(self, ignore: list[str], upcoming: Position | None) -> StateProblem | None:
        """Check the state between steps. ``upcoming`` is the next batch, or ``None`` if none will come."""
        nonfinite_state = self.find_nonfinite_state(ignore=ignore, lrs=upcoming is not None)
        if nonfinite_state is None or self._is_nonfinite_state_known:
            self._is_nonfinite_state_known = nonfinite_state is not None
            return None
        last_update = self.rollbacks.last_update if nonfinite_state.owner is not None else None
        return StateProblem(nonfinite_state, last_update or upcoming or self.context.position)

    def open_case(self, problem: Problem, update: Update | None) -> Case | None:
        """Return the case of a problem, without replaying its step yet. There is none if it has been reported."""
        step = self.context.global_step
        if isinstance(problem, StateProblem):
            diagnosis = self._diagnose_nonfinite_state(problem.nonfinite_state)
            return Case(
                position=problem.position, step=step, nonfinite_state=problem.nonfinite_state, diagnosis=diagnosis
            )
        assert update is not None
        failure = problem
        nonfinite_state = self.find_nonfinite_state(ignore=failure.buffers) if failure.symptom.spike is None else None
        if nonfinite_state is not None and self._is_nonfinite_state_known:
            if nonfinite_state.check == "parameter" or failure.check in ("buffer", "optimizer"):
                return None
            nonfinite_state = None
        raised = update.error if update.error is not None and update.error.micro_batch == failure.index else None
        return Case(
            position=update.window[failure.index].position,
            step=step,
            optimizer=update.optimizer,
            number=update.number,
            stats=update.stats,
            failure=failure,
            nonfinite_state=nonfinite_state,
            error=raised and raised.error,
        )

    def diagnose_step(self, case: Case, update: Update, run_up: Callable[[], RunUp]) -> Case | None:
        """Return a bad step's case with its diagnosis."""
        case = self._with_batch_located(case, update)
        failure = case.failure
        assert failure is not None
        replayer = self.replayer(update, failure.index)
        if case.is_spike:
            return self._diagnose_spike(case, update, replayer, run_up())
        if case.nonfinite_state is not None:
            case = self._diagnose_step_with_nonfinite_state(case, update, replayer)
        else:
            reproduced = update.error.replay if case.error is not None and update.error is not None else None
            diagnosis = self.investigator.diagnose(replayer, failure, reproduced, self.is_diverging())
            if self.may_replay:
                diagnosis = self.drifts.review(replayer, diagnosis)
            case = replace(case, replayer=replayer, recorded=replayer.recorded, diagnosis=diagnosis)
            is_placeholder = case.key in self.run.recorder.state_check.placeholders
            case = replace(case, is_from_initial_nan=self.context.ranks.any(is_placeholder))
        if update.passing_error is None:
            return case
        if case.diagnosis.finding is None:
            return None  # nothing links the loop's error to a NaN
        return replace(case, error=update.passing_error, plan=Plan("raised", Reason.ERROR))

    def complete_diagnosis(self, case: Case) -> Case:
        """Return the case that ends a run with a whole diagnosis, even if it is a repeat."""
        if case.replayer is None or (case.plan is not None and case.plan.reason is Reason.ERROR):
            return case
        diagnosis = self.investigator.for_last_report(case.replayer, case.diagnosis, self.is_diverging())
        if self.may_replay:
            diagnosis = self.drifts.review(case.replayer, diagnosis)
        return replace(case, diagnosis=diagnosis)

    def is_diverging(self) -> bool:
        return any(history.points_to_lr() for history in self.run.guard_state.histories.values())

    def _with_batch_located(self, case: Case, update: Update) -> Case:
        """Find the batch behind bad gradients by replay, where sharding may have hidden those of earlier batches."""
        failure = case.failure
        assert failure is not None
        may_be_hidden = self.context.model.is_sharded or self.context.zero is not None
        is_at_last_batch = failure.check == "gradient" and failure.index == len(update.window) - 1 > 0
        if not (may_be_hidden and is_at_last_batch and self.may_replay) or case.nonfinite_state is not None:
            return case
        index = first_failing_batch(self.replayer(update, failure.index))
        return replace(case, failure=replace(failure, index=index), position=update.window[index].position)

    def _diagnose_spike(self, case: Case, update: Update, replayer: Replayer, run_up: RunUp) -> Case:
        assert case.failure is not None and case.failure.symptom.spike is not None and update.stats is not None
        spike = case.failure.symptom.spike
        losses = list(zip(update.stats.losses, update.window.loss_owners(), strict=True))
        may_replay = self.may_replay and is_worth_a_replay(
            self.run.guard_state.fault_cache.count("symptom", spike.name)
        )
        diagnosis, index = locate_spike(replayer, spike, losses, run_up, may_replay)
        recorded = self.replayer(update, index).recorded if self.run.options.diagnose else None
        return replace(case, diagnosis=diagnosis, position=update.window[index].position, recorded=recorded)

    def _diagnose_step_with_nonfinite_state(self, case: Case, update: Update, replayer: Replayer) -> Case:
        """Diagnose a step after which the state is non-finite.

        The weights that it began with are gone, so a replay can only show that the step itself writes them.
        """
        nonfinite_state = case.nonfinite_state
        failure = case.failure
        assert nonfinite_state is not None and failure is not None
        has_moved = update.before_optimizer is not None
        is_replayable = self.may_replay and not (failure.was_applied or self._is_nonfinite_state_known or has_moved)
        if is_replayable and nonfinite_state.check == "parameter":
            with_finite_weights = replayer.of(with_finite_parameters(replayer.recorded, nonfinite_state.parameters))
            if writes_nonfinite_state(with_finite_weights, nonfinite_state.parameters):
                self._is_nonfinite_state_known = not self.run.options.drops_steps
                return replace(case, diagnosis=self.investigator.diagnose(with_finite_weights, failure))
        diagnosis = self._diagnose_nonfinite_state(nonfinite_state, has_moved)
        if failure.inputs and (diagnosis.finding is None or failure.was_applied) and not self._is_nonfinite_state_known:
            diagnosis = self.investigator.name_input(replayer, failure.inputs[0])
        elif failure.was_applied:
            diagnosis = Diagnosis(unknown=Unknown.ALREADY_APPLIED)
        is_cured_by_skip = self.run.options.drops_steps and self._was_finite_before(update, failure)
        is_from_this_step = is_cured_by_skip or failure.was_applied or isinstance(diagnosis.finding, InputFinding)
        position = case.position
        if nonfinite_state.owner is not None and not is_from_this_step:
            position = self.rollbacks.last_update or position
        return replace(case, diagnosis=diagnosis, is_cured_by_skip=is_cured_by_skip, position=position)

    def _was_finite_before(self, update: Update, failure: Failure) -> bool:
        """Say whether the state was finite before an optimizer such as LBFGS began this step."""
        if update.before_optimizer is None or update.optimizer is None:
            return False
        present = SavedOptimizerStep(update.optimizer)
        update.before_optimizer.restore()
        try:
            return self.find_nonfinite_state(ignore=failure.buffers) is None
        finally:
            present.restore()

    def _diagnose_nonfinite_state(self, nonfinite_state: NonFiniteState, has_moved: bool = False) -> Diagnosis:
        rollbacks = self.rollbacks
        model = self.context.model
        optimizers = self.context.optimizers
        has_updated = has_moved or rollbacks.last_update is not None
        self._is_nonfinite_state_known = not self.run.options.drops_steps
        was_let_through = self._is_nonfinite_state_known and bool(self.run.guard_state.incidents)
        if was_let_through and has_updated and nonfinite_state.owner is not None:
            return Diagnosis(unknown=Unknown.LET_THROUGH)
        parameter = model.parameters.get(nonfinite_state.owner or "")
        suspects = [o for o in optimizers if is_third_party(o) and any(p is parameter for p in parameters_of(o))]
        for optimizer, replayer in rollbacks.recorded:
            if optimizer in suspects and (diagnosis := diagnose_update(replayer, optimizer, nonfinite_state)):
                rollbacks.suspect_optimizer(False)
                return with_state_insight(diagnosis, model)
        if suspects and has_updated and not rollbacks.recorded and self.may_replay:
            rollbacks.suspect_optimizer(True)
        return with_state_insight(diagnose_nonfinite_state(nonfinite_state, model, optimizers, has_updated), model)


class StatesOfRun:
    """The states that a run could go on from after a case, as the policy asks about them."""

    def __init__(self, examiner: Examiner, case: Case, update: Update | None) -> None:
        run = examiner.run
        self._examiner = examiner
        self._case = case
        self._update = update
        self.snapshots = run.snapshots.steps
        self.held = None if run.snapshots.held is None else run.snapshots.held.step
        self.has_succeeded = (
            examiner.rollbacks.last_update is not None or run.guard_state.steps > run.guard_state.dropped_steps
        )
        self.can_take_rollback_back = run.context.can_take_rollback_back

    def newest_valid_snapshot(self) -> int:
        return self._examiner.evidence(self._case).newest_valid_snapshot()

    def far_better_snapshot(self) -> int | None:
        case = self._case
        if case.is_spike:
            return self.snapshots[-1] if self._examiner.is_good_batch_a_spike(case, self._update) else None
        return self._examiner.evidence(case).far_better_snapshot(case.replayer if self._examiner.may_replay else None)
