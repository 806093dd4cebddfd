"""Handling a bad step or a non-finite state: diagnose it, decide, apply the decision, and report."""

import math
from collections.abc import Callable, Generator
from dataclasses import replace

from lightning_nanguard._diagnosis.case import Case, Plan, Reason, Remedy, Result
from lightning_nanguard._diagnosis.fault_cache import is_worth_a_replay
from lightning_nanguard._engine.bundle_saver import BundleSaver
from lightning_nanguard._engine.examiner import Examiner, Problem, StatesOfRun
from lightning_nanguard._engine.policy import Policy
from lightning_nanguard._engine.repairs import Repairs
from lightning_nanguard._engine.repairs.harmless import HarmlessFailures
from lightning_nanguard._engine.rollbacks import Rollbacks
from lightning_nanguard._engine.run import Run
from lightning_nanguard._engine.update import Handling, Retry, Update
from lightning_nanguard._monitor.history import Record, RunUp
from lightning_nanguard._monitor.savepoint import Redo
from lightning_nanguard._reporting.wording import incident_of
from lightning_nanguard._utils.saved import restore_all
from lightning_nanguard.incident import Incident, NonFiniteError

RETRIES_PER_BATCH = 4
"""Each retry can cure one fault of one batch on one rank."""


class BadStepHandler:
    """Takes each bad step from its check to its incident. Every rank makes the same calls."""

    def __init__(self, run: Run, rollbacks: Rollbacks, on_incident: Callable[[Incident], None]) -> None:
        self._run = run
        self._context = run.context
        self._rollbacks = rollbacks
        self._on_incident = on_incident
        self._bundles = BundleSaver(run)
        self._written_weights: tuple[str, ...] = ()
        self.policy = Policy(run.options)
        self.repairs = Repairs(run)
        self.harmless = HarmlessFailures(run)
        self.examiner = Examiner(run, rollbacks, self.repairs)

    def handle(self, problem: Problem, update: Update | None) -> Handling:
        """Handle a bad step or, with no ``update``, a state that is non-finite between steps.

        This is a generator, since the engine has to act between the stages. It yields a :class:`Retry` whenever a
        repair wants the step run again. It yields the :class:`Plan` so that the engine can leave the optimizer's code
        before anything is undone. At last it yields the incident, or raises :class:`NonFiniteError`.
        """
        case = self._diagnose(problem, update)
        if case is None:  # action="warn" has reported this state already
            return
        case = yield from self._find_remedies(case, update)
        case = self._decide(case, update)
        assert case.plan is not None
        yield case.plan
        run_up = self._run_up(case, update)  # now, since a rollback rewinds the history
        case = self._apply(case, update, run_up)
        yield self._report(case, run_up)

    def _diagnose(self, problem: Problem, update: Update | None) -> Case | None:
        self._run.snapshots.agree()
        case = self.examiner.open_case(problem, update)
        if case is None or update is None:
            return case
        may_go_ahead = case.is_spike or self.harmless.may_apply(case, update.window)
        if self._run.options.drops_steps and not may_go_ahead and update.passing_error is None:
            # The step is sure to be skipped or run again, and the replays need the memory.
            self._run.recorder.gradients.free(self._context.parameters_in_step(update.optimizer))
        return self.examiner.diagnose_step(case, update, lambda: self._run_up(case, update))

    def _find_remedies(self, first: Case, update: Update | None) -> Generator[Retry, None, Case]:
        """Return the case with the remedies that save it, if any. Those that run the step again are tried out."""
        name, remedy = self._propose(first, update, {}, may_retry=True)
        if update is None or remedy is None or remedy.window is None:
            return replace(first, remedies=(remedy,) if remedy else ())
        redo = Redo(update.savepoint)
        retries_left = RETRIES_PER_BATCH * len(update.window) * self._context.ranks.size
        tried: dict[str, Remedy] = {}
        later = None
        is_repaired = False
        try:
            while remedy is not None and remedy.window is not None:
                tried[name] = remedy
                retries_left -= 1
                yield Retry(remedy.window, redo)
                if update.failure is None or update.has_raised_in_retry:
                    remedy = None
                    break
                later = self._diagnose(update.failure, update)
                name, remedy = ("", None) if later is None else self._propose(later, update, tried, retries_left > 0)
            is_repaired = update.failure is None or (remedy is not None and remedy.restore is None)
        finally:
            redo.finish(is_repaired)
            if not is_repaired:
                for failed in tried.values():
                    failed.withdraw()
        if later is not None and remedy is not None and remedy.restore is not None:
            return replace(later, remedies=(remedy,))  # the first failure had hidden a divergence
        return replace(first, remedies=tuple(reversed(tried.values())) if is_repaired else ())

    def _propose(
        self, case: Case, update: Update | None, tried: dict[str, Remedy], may_retry: bool
    ) -> tuple[str, Remedy | None]:
        """Return a remedy for a case, if there is one, and the name of its repair."""
        if case.plan is not None:  # an error that the guard can only explain
            return "", None
        if update is None:
            return self.repairs.propose(case, tried, can_retry=False)
        if remedy := self.harmless.propose(case):
            return "", remedy
        can_retry = may_retry and self.repairs.run_steps_again and bool(case.replayer and update.optimizer)
        if can_retry:
            has_all_batches = not self._context.ranks.any(any(micro.missing for micro in update.window))
            can_retry = has_all_batches and self._context.can_run_again(len(update.window))
        return self.repairs.propose(case, tried, can_retry)

    def _decide(self, case: Case, update: Update | None) -> Case:
        """Return the case with its plan. If that ends the run, the diagnosis is completed first."""
        if case.plan is None:
            case = replace(case, plan=self.policy.plan(case, StatesOfRun(self.examiner, case, update)))
        assert case.plan is not None
        if case.plan.outcome in ("raised", "stopped"):
            case = self.examiner.complete_diagnosis(case)
        if case.plan is None or case.plan.reason is Reason.ERROR or case.remedies or not self._run.options.drops_steps:
            return case
        return replace(case, plan=replace(case.plan, offer=self.repairs.offer(case)))

    def _apply(self, case: Case, update: Update | None, run_up: RunUp) -> Case:
        """Change the run as the plan says, and return the case with the result."""
        context = self._context
        # The ranks may have measured before they reduced their gradients, and the incident must be the same on all.
        trend = context.ranks.gather(run_up.trend())[0]
        machine = self._run.machines[case.diagnosis.rank] if context.ranks.size > 1 else ""
        case = replace(case, trend=trend, machine=machine)
        if update is not None:
            case = self._end_step(case, update)
        for remedy in case.remedies:
            remedy.keep()
        assert case.plan is not None
        if case.plan.restore is not None:
            case = self._roll_back(case, case.plan, case.plan.restore)
        assert case.plan is not None
        if case.plan.outcome == "raised" or case.is_still_nonfinite:
            checkpoint = self._rollbacks.checkpoint_to_resume()
            result = replace(case.result, checkpoint=checkpoint, knows_checkpoints=context.knows_checkpoints)
            case = replace(case, result=result)
        if case.plan is not None and case.plan.outcome == "stopped":
            context.stop()
        return case

    def _end_step(self, case: Case, update: Update) -> Case:
        """Undo the step unless it goes ahead, and save its bundle while the weights are still those that it saw."""
        run = self._run
        run.guard_state.count_step()
        if case.drops_step:
            self.undo(update)
            if case.failure is not None and case.failure.scale_before_collapse is not None:
                self._context.set_loss_scale(case.failure.scale_before_collapse)
            if is_worth_a_replay(run.guard_state.bad_steps + 1):  # it takes a pass over the frozen weights
                self._written_weights = tuple(
                    self._context.ranks.gather(list(run.snapshots.frozen.changed_weights()))[0]
                )
            has_others = len(self._context.optimizers) > 1 and case.number >= 0
            case = replace(case, result=Result(written_weights=self._written_weights, has_other_optimizers=has_others))
        elif case.remedies and case.remedies[0].outcome == "warned":
            update.savepoint.metrics.restore_nonfinite(alone=False)
        # What only a live trace has shown may lie outside what a bundle holds.
        if case.recorded is None or case.diagnosis.is_from_live_trace or not run.options.save_bundles:
            return case
        return replace(
            case, bundle=self._bundles.save(self._incident(case), case.recorded, update.savepoint, case.diagnosis)
        )

    def undo(self, update: Update) -> None:
        """Take back what a step's forward and backward passes have changed."""
        update.savepoint.restore(update.before_optimizer)
        for optimizer in self._context.optimizers if update.error else [update.optimizer]:
            self._run.recorder.gradients.clear(optimizer, has_raised=update.error is not None)

    def _roll_back(self, case: Case, plan: Plan, step: int) -> Case:
        run = self._run
        if case.only_untrained:
            run.snapshots.find(step).restore_only(case.only_untrained)
            return replace(
                case, result=Result(is_still_nonfinite=self.examiner.find_nonfinite_state(lrs=False) is not None)
            )
        is_held = plan.hold is not None and self._rollbacks.hold(plan.hold, step)
        if plan.reason is Reason.LAST_ATTEMPT and not is_held:  # it could not be taken back
            return replace(case, plan=Plan("raised", Reason.TOO_MANY_SKIPS, in_a_row=plan.in_a_row, offer=plan.offer))
        if step < case.step and plan.reason is not Reason.LAST_ATTEMPT:
            run.checkpoints.forget_after(self.examiner.evidence(case).last_valid_step(plan.hold or step))
        factor = run.options.rollback_lr_factor if plan.outcome == "rolled_back" else 1.0
        unrelated_models = self._context.save_unrelated_models(
            case.optimizer, case.nonfinite_state.parameters if case.nonfinite_state else ()
        )
        snapshot = self._rollbacks.roll_back(step, factor)
        restore_all([unrelated_models])
        restored = [saved.owner for saved in snapshot.objects if saved.error is None]
        missed = [owner for owner in self._context.registered if not any(owner is other for other in restored)]
        result = Result(
            # A snapshot can't cure a tensor that is newer than itself.
            is_still_nonfinite=self.examiner.find_nonfinite_state(lrs=False) is not None,
            has_unrelated_models=unrelated_models is not None,
            restored_objects=tuple(type(owner).__name__ for owner in restored),
            missed_objects=tuple(type(owner).__name__ for owner in missed),
        )
        return replace(case, result=result)

    def _report(self, case: Case, run_up: RunUp) -> Incident:
        """Record the incident and tell everyone. Raise :class:`NonFiniteError` if the guard has given up."""
        assert case.plan is not None
        reporter = self._run.reporter
        incident = self._incident(case)
        self._run.guard_state.record(incident, case.drops_step)
        reporter.incident(incident, run_up, is_news=any(remedy.is_news for remedy in case.remedies))
        self._context.publish(reporter.counts, is_news=True)
        with reporter.catching_errors("run on_incident"):
            self._on_incident(incident)
        lets_error_through = case.error is not None and not self._run.options.survives_errors
        if incident.outcome == "raised" and not lets_error_through and case.plan.reason is not Reason.ERROR:
            raise NonFiniteError(incident) from case.error
        return incident

    def _incident(self, case: Case) -> Incident:
        return incident_of(case, self._context.model, self._run.options, self._context.ranks.size)

    def _run_up(self, case: Case, update: Update | None) -> RunUp:
        bad = Record(self._context.global_step, math.nan, 0.0, [], []) if update is None else self.record_of(update)
        run_up = self._run.guard_state.histories[case.number].run_up(bad, self._context.model, self._context.ranks)
        drift = case.diagnosis.drift
        return run_up if drift is None else replace(run_up, drift_limit=drift.limit)

    def record_of(self, update: Update) -> Record:
        """Return a step's figures for the history."""
        stats = update.stats
        assert stats is not None
        lr = stats.learning_rate
        if update.optimizer is not None and self.repairs.enabled:  # Repairs need it, so accept a sync.
            lr = self._run.guard_state.lr_factor.lr_in_force(update.number, update.optimizer)
        step = update.window[-1].position.global_step
        return Record(step, stats.loss, lr, stats.parameters, stats.norms, bool(stats.losses))
