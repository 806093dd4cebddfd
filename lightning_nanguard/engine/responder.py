"""The one pipeline for bad steps, poisoned state and errors: diagnose, decide, act, report."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch

from lightning_nanguard.base.host import Host, Position
from lightning_nanguard.base.model import parameters_of
from lightning_nanguard.bundles.saver import BundleSaver
from lightning_nanguard.checks.failure import Failure, Poison, Sign
from lightning_nanguard.checks.locate import left_norms_unchanged, micro_batches_with_bad_loss
from lightning_nanguard.checks.poison import find_own_poison, find_poison
from lightning_nanguard.checks.recorder import Recorder
from lightning_nanguard.checks.spikes import SpikeDetector
from lightning_nanguard.checks.trend import History, Record
from lightning_nanguard.checks.window import MicroBatch
from lightning_nanguard.diagnosis.errors import reproduce_error
from lightning_nanguard.diagnosis.findings import Diagnosis, Unknown, diagnose_poison
from lightning_nanguard.diagnosis.investigator import Investigator
from lightning_nanguard.diagnosis.weights import adds_no_gradient, are_weights_at_fault
from lightning_nanguard.engine.update import StepError, Update
from lightning_nanguard.incident import Incident, NonFiniteError
from lightning_nanguard.ledger import Ledger
from lightning_nanguard.options import Options
from lightning_nanguard.recovery.policy import Fault, Policy, Reason
from lightning_nanguard.reporting.cases import Case, incident_of
from lightning_nanguard.reporting.reporter import Reporter
from lightning_nanguard.rerun.scene import Scene
from lightning_nanguard.state.savepoint import Savepoint
from lightning_nanguard.state.snapshot import Snapshot
from lightning_nanguard.state.snapshots import Snapshots


class Responder:
    """Decides on each case before it acts, and keeps what that takes: the snapshots and the recent past."""

    def __init__(
        self,
        options: Options,
        host: Host,
        ledger: Ledger,
        reporter: Reporter,
        recorder: Recorder,
        on_incident: Callable[[Incident], None],
    ) -> None:
        self.options, self.host, self.ledger, self.reporter, self.recorder = options, host, ledger, reporter, recorder
        self.on_incident = on_incident
        self.policy = Policy(options)
        self.snapshots = Snapshots(host, options, reporter.snapshot_trouble)
        self.history = History()
        self.bundles = BundleSaver(host.model, reporter.folder)
        self.find_poison = partial(find_poison, host, recorder.state_check)
        is_sharded = options.diagnose == "auto" and host.ranks.any(host.model.is_sharded)
        why_no_replay = Unknown.SHARDED if is_sharded else None if options.diagnose else Unknown.NOT_ASKED
        self.investigator = Investigator(why_no_replay, reporter.failed)
        self.survives_errors = options.action not in ("raise", "warn")
        self.last_update: Position | None = None
        self.is_trusted = False
        """Whether the state may go unchecked until the next snapshot."""
        self.has_seen_good_step = False
        self.has_seen_empty_batch = False
        self.poison_is_known = False
        """Whether ``action="warn"`` has reported the poison that the state holds."""
        # Above this norm Adam's second moment can overflow unseen, while the weights stay finite.
        has_half = any(parameter.dtype == torch.float16 for parameter in host.model.parameters.values())
        self.largest_safe_norm = math.sqrt(torch.finfo(torch.float16).max) if has_half else math.inf

    # Good steps, and the checks between steps

    def before_first_batch(self) -> Incident | None:
        """Verify the state and take a snapshot, where either is due."""
        if self.snapshots.needs_sizing and self.last_update is not None:
            self.snapshots.review_size()
        if self.is_trusted and not self.snapshots.is_due():
            return None
        self.is_trusted = True
        incident = self.verify(None, self.host.position)
        if self.snapshots.is_due():
            with self.ledger.rate_factor.lifted(self.host.optimizers):
                self.snapshots.take()
        return incident

    def on_applied(self, update: Update) -> None:
        reading, case = update.reading, update.case
        assert reading is not None
        if update.is_step:
            self.ledger.steps += 1 if case is None else 0  # a case has counted its own
            self.last_update = update.window[-1].position
        if update.is_good:
            self.has_seen_good_step = True
            self.policy.on_good_step(self._number_of(update))
            self.history.add(self._number_of(update), self._record(update))
            self.recorder.keep_as_good(update.window[-1])
        self.recorder.gradients.after_good_step(update.optimizer, reading.parameters)
        self.is_trusted &= not reading.grad_norm > self.largest_safe_norm

    def forget_past(self) -> None:
        self.snapshots.clear()
        self.is_trusted, self.last_update = False, None

    def verify(self, update: Update | None, upcoming: Position | None) -> Incident | None:
        """Make sure that the state is finite. ``upcoming`` is the next batch, or ``None`` if none will come."""
        is_open = update is not None and bool(update.window)
        spoiled = self.recorder.buffers.spoiled() if is_open else []
        if update is not None and spoiled and self.policy.drops_steps:  # the window will be dropped at its end
            self.recorder.check.buffers.healed += spoiled
            update.savepoint.restore()
        poison = self.find_poison(ignore=spoiled, rates=upcoming is not None)
        if poison is None or self.poison_is_known:
            self.poison_is_known = poison is not None
            return None
        position = (self.last_update if poison.owner is not None else None) or upcoming or self.host.position
        case = Case(position=position, poison=poison, diagnosis=self._diagnose_poison(poison))
        self._decide(case, 0, Record(self.host.global_step, math.nan, 0.0, [], []))
        if update is None or not self.policy.drops_steps:
            return self.carry_out(case, None)
        if is_open:
            update.savepoint.restore()
        incident = self.carry_out(case, None)
        update.is_obsolete, self.recorder.check.buffers.healed = is_open, []
        update.savepoint = Savepoint(self.host, self.recorder.buffers)
        update.savepoint.save_model()
        return incident

    @contextmanager
    def rescued(self, savepoint: Savepoint | None, goes_on: bool) -> Iterator[bool]:
        """Make this rank's state finite without an incident, and yield whether it is."""
        has_poison = partial(find_own_poison, self.host, self.recorder.state_check, rates=False)
        is_spoiled = savepoint is not None and bool(savepoint.buffers.spoiled())
        needs_rescue = self.policy.drops_steps and (is_spoiled or has_poison() is not None)
        present = Snapshot(self.host) if needs_rescue and goes_on else None
        if needs_rescue and savepoint is not None:
            savepoint.buffers.restore()
        if needs_rescue and self.snapshots.kept and has_poison():
            self.reporter.warn("rescue", f"found the state non-finite and returned to step {self.snapshots.steps[-1]}.")
            self.snapshots.kept[-1].roll_back()
        try:
            yield not needs_rescue or has_poison() is None
        finally:
            if present is not None:
                present.restore()

    # Is the step bad?

    def unless_calibration(self, update: Update, failure: Failure) -> Failure | None:
        """Return ``None`` if the step overflowed only because of the loss scale."""
        assert update.reading is not None
        return self.investigator.fault_at_scale_one(self._scene(update, failure.index), failure, update.reading.scale)

    def find_spike(self, update: Update) -> Failure | None:
        reading = update.reading
        if not self.options.spikes or reading is None or not reading.losses or update.optimizer is None:
            return None
        detector = self.ledger.spikes.setdefault(self._number_of(update), SpikeDetector())
        # One rollback gets its chance before a shift is taken as the new normal.
        tolerance = min(self.options.patience, self.options.max_consecutive_skips - 1)
        spike = detector.judge({"the loss": reading.loss, "the gradient norm": reading.grad_norm}, tolerance)
        if spike is None:
            return None
        _, index = max(self.host.ranks.gather(max(zip(reading.losses, update.window.loss_owners(), strict=True))))
        return Failure(sign=Sign("spike", spike=spike), index=index)

    def blames_nan(self, update: Update, error: BaseException) -> bool:
        """Say whether a NaN or Inf caused an error from the running batch."""
        is_candidate = isinstance(error, Exception) and not isinstance(error, _NEVER_FROM_NAN)
        if not is_candidate or not self.host.can_survive_errors or not self.investigator.may_replay:
            return False
        assert isinstance(error, Exception)
        index, replay = len(update.window) - 1, None
        with self.reporter.shielded("look for the cause of this error"):
            replay = reproduce_error(self._scene(update, index), error)
        if replay is not None:
            update.error = update.error or StepError(index, error, replay)
        return replay is not None

    def clean_up_after_error(self, update: Update) -> None:
        """Leave no NaN behind from a batch that raised, and check the state before the next."""
        self.is_trusted &= self.host.ranks.size > 1  # several ranks can check it only together
        if self.policy.drops_steps and self.recorder.buffers.spoiled():
            update.savepoint.restore()

    def may_be_empty(self, batch: MicroBatch, update: Update | None) -> bool:
        """Say whether a batch has a non-finite loss, in a window that may go ahead if the batch added nothing."""
        if not self.options.keeps_empty_batches or (update is None and not self.has_seen_empty_batch):
            return False
        # On an accelerator the look costs a stall, so it waits until the run is known to have such batches.
        return any((loss.is_cpu or self.has_seen_empty_batch) and not math.isfinite(loss) for loss in batch.losses)

    # Diagnose and decide

    def assess_step(self, update: Update, failure: Failure) -> Case | None:
        """Return the case of a bad step with its plan, or ``None`` if it only shows poison that is known."""
        poison = None if failure.check == "spike" else self.find_poison(ignore=failure.buffers)
        if poison is not None and self.poison_is_known:
            if poison.check == "parameter" or failure.check in ("buffer", "optimizer"):
                return None
            poison = None
        scene = self._scene(update, failure.index)
        case = Case(position=scene.suspect.position, failure=failure, poison=poison)
        raised = update.error if update.error is not None and update.error.micro_batch == failure.index else None
        case.error = raised and raised.error
        if poison is not None:
            self._assess_poisoned_step(case, poison, failure, scene)
        elif failure.check != "spike":
            case.scene, case.diagnosis = scene, self.investigator.diagnose(scene, failure, raised and raised.replay)
        self._decide(
            case,
            self._number_of(update),
            self._record(update),
            added_nothing=poison is None and self._added_nothing(update, failure, scene),
        )
        return case

    def _assess_poisoned_step(self, case: Case, poison: Poison, failure: Failure, scene: Scene) -> None:
        """The weights that the step began with are gone, so there is nothing to replay."""
        early_moves = self.host.early_moves
        case.diagnosis = self._diagnose_poison(poison, has_moved=early_moves is not None)
        if failure.inputs and (case.diagnosis.finding is None or failure.was_applied) and not self.poison_is_known:
            case.diagnosis = self.investigator.name_input(scene, failure.inputs[0])
        elif failure.was_applied:
            case.diagnosis = Diagnosis(unknown=Unknown.ALREADY_APPLIED)
        elif poison.owner is not None and early_moves is None:
            case.position = self.last_update or case.position
        if (
            early_moves is not None and self.policy.drops_steps
        ):  # the poison may have come from this very step, and a skip then cures it
            early_moves.restore()
            case.is_cured_by_skip = self.find_poison(ignore=failure.buffers) is None

    def _diagnose_poison(self, poison: Poison, has_moved: bool = False) -> Diagnosis:
        has_updated = has_moved or self.last_update is not None
        self.poison_is_known = not self.policy.drops_steps
        if self.poison_is_known and self.ledger.incidents and has_updated and poison.owner is not None:
            return Diagnosis(unknown=Unknown.LET_THROUGH)
        return diagnose_poison(poison, self.host.model, self.host.optimizers, has_updated)

    def _added_nothing(self, update: Update, failure: Failure, scene: Scene) -> bool:
        """Say whether the window has good batches, and each one with a bad loss added exactly nothing to them."""
        window, reading, ranks = update.window, update.reading, self.host.ranks
        if not (self.options.keeps_empty_batches and failure.is_loss_only and len(window) > 1 and reading):
            return False
        bad = micro_batches_with_bad_loss(window, reading)
        if update.error or update.optimizer is None or not ranks.any(bool(set(window.loss_owners()) - set(bad))):
            return False
        return all(
            (ranks.size == 1 and left_norms_unchanged(window, index, update.optimizer, reading))
            or (self.investigator.may_replay and adds_no_gradient(replace(scene, index=index), index in bad))
            for index in sorted(ranks.union(bad))
        )

    def _decide(self, case: Case, optimizer: int, record: Record, added_nothing: bool = False) -> None:
        failure, poison = case.failure, None if case.is_cured_by_skip else case.poison
        case.fault = Fault(
            step=self.host.global_step,
            optimizer=optimizer,
            poisoned=poison is not None,
            only_untrained=poison is not None and bool(poison.untrained),
            bad_data=failure is not None and bool(failure.inputs),
            spike=failure is not None and failure.check == "spike",
            was_applied=failure is not None and failure.was_applied,
            added_nothing=added_nothing,
            has_succeeded=self.last_update is not None or self.ledger.steps > self.ledger.dropped_steps,
            are_weights_at_fault=partial(self._are_weights_at_fault, case),
        )
        case.plan = self.policy.plan(case.fault, self.snapshots.steps)
        case.run_up = self.history.run_up(optimizer, record, self.host.model)
        # Each rank of a sharded model has its own norms, and the incident must be the same on all.
        case.trend = self.host.ranks.gather(case.run_up.trend())[0]

    def _are_weights_at_fault(self, case: Case) -> bool | None:
        if case.scene is None or not self.investigator.may_replay:
            return None
        return are_weights_at_fault(case.scene, self.snapshots.kept, case.error)

    # Act and report

    def on_dropped(self, update: Update) -> Incident | None:
        if update.case is not None:
            return self.carry_out(update.case, update)
        # The step is not bad itself, but follows a rollback or a stop.
        self.ledger.steps += 1
        self.ledger.dropped_steps += 1
        self._undo(update)
        return None

    def carry_out(self, case: Case, update: Update | None) -> Incident:
        """Act on a case's plan and report it. Raises :class:`NonFiniteError` if the plan is to give up."""
        assert case.plan is not None and case.run_up is not None
        word = partial(incident_of, case, self.host.model, self.options, self.host.ranks.size)
        if update is not None:
            self.ledger.steps += 1
            if case.drops_step:
                self._undo(update)
            elif case.plan.reason is Reason.ADDED_NOTHING:
                self.has_seen_empty_batch = True
                update.savepoint.metrics.restore_nonfinite(alone=False)
            if case.scene is not None and self.options.save_bundles:  # before a rollback replaces the weights
                case.bundle = self.bundles.save(word(), case.scene, update.savepoint)
        if case.plan.restore is not None:
            self._roll_back(case, case.plan.restore)
        incident = word()
        self.ledger.record(incident, case.drops_step)
        self.reporter.incident(incident, case.run_up)
        self.host.publish(self.ledger.scalars, is_news=True)
        with self.reporter.shielded("run on_incident"):
            self.on_incident(incident)
        if incident.outcome == "raised" and (case.error is None or self.survives_errors):
            raise NonFiniteError(incident) from case.error
        if incident.outcome == "stopped":
            self.host.stop()
        return incident

    def _undo(self, update: Update) -> None:
        update.savepoint.restore(self.host.early_moves)
        for optimizer in self.host.optimizers if update.error else [update.optimizer]:
            self.recorder.gradients.clear(optimizer)

    def _roll_back(self, case: Case, step: int) -> None:
        if case.poison is not None and case.fault is not None and case.fault.only_untrained:
            self.snapshots.kept[-1].restore_only(case.poison.untrained)
        else:
            factor = self.ledger.rate_factor
            with factor.lifted(self.host.optimizers):
                snapshot = self.snapshots.restore(step)
                if case.plan is not None and case.plan.outcome == "rolled_back":
                    factor.value *= self.options.rollback_lr_factor
            self.history.rewind(step)
            self.recorder.gradients.clear_after_rollback(snapshot.with_gradient)
        # A snapshot can't cure a tensor that is newer than itself.
        case.is_still_poisoned = self.find_poison(rates=False) is not None

    def _number_of(self, update: Update) -> int:
        """Return the place of an update's optimizer among the run's, or -1."""
        optimizers = self.host.optimizers
        return optimizers.index(update.optimizer) if update.optimizer in optimizers else -1

    def _record(self, update: Update) -> Record:
        assert update.reading is not None
        return Record.of(update.window[-1].position.global_step, update.reading, update.optimizer)

    def _scene(self, update: Update, index: int) -> Scene:
        host = self.host
        host.model.refresh()
        self.recorder.notice_edits(update.window[-1])
        return Scene(
            model=host.model,
            step=update.window[index].step or host.step_for_replay(),
            window=update.window,
            index=index,
            parameters=parameters_of(update.optimizer) or list(host.model.parameters.values()),
            backward=host.backward_in_replay,
            rewind=update.savepoint.rewind_for_replay,
            ranks=host.ranks,
            usual_inputs=self.recorder.check.usual_inputs,
            good=self.recorder.good_batch(update.window),
            has_trained=self.has_seen_good_step,
        )


_NEVER_FROM_NAN = (NonFiniteError, MemoryError, torch.cuda.OutOfMemoryError, StopIteration)
