"""The one pipeline for bad steps, poisoned state and errors: diagnose, decide, act, report."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from lightning_nanguard._compat.patching import do_nothing
from lightning_nanguard.base.host import Host, Position
from lightning_nanguard.base.model import is_third_party, parameters_of
from lightning_nanguard.bundles.saver import BundleSaver
from lightning_nanguard.checks.failure import Failure, Poison, Sign, Spike
from lightning_nanguard.checks.growth import LossWatch
from lightning_nanguard.checks.poison import find_poison
from lightning_nanguard.checks.recorder import Recorder
from lightning_nanguard.checks.spikes import SpikeDetector
from lightning_nanguard.checks.trend import Record
from lightning_nanguard.checks.window import MicroBatch
from lightning_nanguard.diagnosis.empty_batches import only_empty_batches_failed
from lightning_nanguard.diagnosis.errors import reproduce_error
from lightning_nanguard.diagnosis.findings import Diagnosis, InputFinding, RowBasis, Unknown, diagnose_poison
from lightning_nanguard.diagnosis.investigator import Investigator
from lightning_nanguard.diagnosis.tracing.seeds import usual_infinities
from lightning_nanguard.diagnosis.updates import RecordedUpdate, diagnose_update
from lightning_nanguard.diagnosis.weights import are_weights_at_fault
from lightning_nanguard.engine.keeper import WATCHED_STEPS, Keeper
from lightning_nanguard.engine.repairer import Repairer
from lightning_nanguard.engine.update import Retry, StepError, Update
from lightning_nanguard.incident import Incident, NonFiniteError
from lightning_nanguard.ledger import Ledger
from lightning_nanguard.options import Options
from lightning_nanguard.recovery.policy import Fault, Policy, Reason
from lightning_nanguard.recovery.remedies import Cut
from lightning_nanguard.reporting.cases import Case, incident_of
from lightning_nanguard.reporting.reporter import Reporter
from lightning_nanguard.rerun.scene import Scene
from lightning_nanguard.state.savepoint import Savepoint


class Responder:
    """Decides on each case before it acts, and builds its incident once."""

    def __init__(
        self,
        options: Options,
        host: Host,
        ledger: Ledger,
        reporter: Reporter,
        recorder: Recorder,
        keeper: Keeper,
        on_incident: Callable[[Incident], None],
    ) -> None:
        self.options, self.host, self.ledger, self.reporter, self.recorder = options, host, ledger, reporter, recorder
        self.on_incident = on_incident
        self.policy = Policy(options)
        self.keeper = keeper
        self.bundles = BundleSaver(host.model, reporter.folder, ledger.incidents, keeper.snapshots)
        self.find_poison = partial(find_poison, host, recorder.state_check)
        is_sharded = options.diagnose == "auto" and host.ranks.any(host.model.is_sharded)
        why_no_replay = Unknown.SHARDED if is_sharded else None if options.diagnose else Unknown.NOT_ASKED
        self.repairer = Repairer(options, host, ledger, reporter, keeper, may_replay=why_no_replay is None)
        self.investigator = Investigator(
            why_no_replay, reporter.failed, "all" if self.repairer.reruns_steps else "some"
        )
        self.investigator.explained = {incident.culprit.key for incident in ledger.incidents if incident.culprit}
        self.investigator.is_diverging = self._is_diverging
        self.survives_errors = options.action not in ("raise", "warn")
        self.usual_infinities: set[str] | None = None
        """Known once a step has been good."""
        self.has_seen_empty_batch = False
        self.poison_is_known = False
        """Whether ``action="warn"`` has reported the poison that the state holds."""

    # Good steps, and the checks between steps

    def on_applied(self, update: Update) -> None:
        reading, last, keeper = update.reading, update.window[-1], self.keeper
        assert reading is not None
        if update.is_step:
            self.ledger.steps += 1 if update.case is None else 0  # a case has counted its own
            keeper.note_update(last.position, reading.grad_norm)
        if update.is_good:
            if self.usual_infinities is None:
                self.host.model.refresh()
                self.usual_infinities = usual_infinities(self.host.model)
            number, record = update.number, self._record(update)
            self.policy.on_good_step(number)
            keeper.history.add(number, record)
            if update.optimizer is not None and reading.losses:
                self._loss_watch(number).add(record.step, record.loss, record.learning_rate)
            if (
                keeper.just_before
                and update.optimizer
                and is_third_party(update.optimizer)
                and self.investigator.may_replay
            ):
                scene = replace(self._scene(update, 0), window=list(map(replace, update.window)), rewind=do_nothing)
                keeper.recorded.append(RecordedUpdate(scene, update.optimizer, keeper.just_before))
            self.investigator.offenders.acquit(last.draw)
            self.recorder.keep_as_good(last)
        self.recorder.gradients.after_good_step(update.optimizer, reading.parameters)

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
        position = (self.keeper.last_update if poison.owner is not None else None) or upcoming or self.host.position
        case = Case(position=position, poison=poison, diagnosis=self._diagnose_poison(poison))
        case.cut = self._find_cut(case, None)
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

    # Is the step bad?

    def unless_calibration(self, update: Update, failure: Failure) -> Failure | None:
        """Return ``None`` if the step overflowed only because of the loss scale."""
        assert update.reading is not None
        return self.investigator.fault_at_scale_one(self._scene(update, failure.index), failure, update.reading.scale)

    def find_jump(self, update: Update) -> Failure | None:
        """Return the failure of a finite step whose loss shows a divergence or a spike, where those are asked for."""
        reading, number = update.reading, update.number
        if reading is None or not reading.losses or update.optimizer is None:
            return None
        sign, watch = None, self._loss_watch(number)
        # Where two optimizers compete, one's loss rises whenever the other wins.
        if "learning_rate" in self.repairer.enabled and reading.loss > watch.high and len(self.host.optimizers) == 1:
            update.cut = self.repairer.find_cut(watch, reading.loss, self._scene(update, self._worst(update)), False)
            if update.cut is not None:
                sign = Sign("divergence", spike=Spike("the loss", reading.loss, update.cut.growth.usual_loss))
        if sign is None and self.options.spikes:
            # One rollback gets its chance before a shift is taken as the new normal.
            tolerance = min(self.options.patience, self.options.max_consecutive_skips - 1)
            detector = self.ledger.spikes.setdefault(number, SpikeDetector())
            spike = detector.judge({"the loss": reading.loss, "the gradient norm": reading.grad_norm}, tolerance)
            sign = spike and Sign("spike", spike=spike)
        return None if sign is None else Failure(sign=sign, index=self._worst(update))

    def _worst(self, update: Update) -> int:
        """Return the micro-batch with the highest loss on any rank."""
        assert update.reading is not None
        own = max(zip(update.reading.losses, update.window.loss_owners(), strict=True))
        return max(self.host.ranks.gather(own))[1]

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

    def gives_up_retry(self, update: Update, error: BaseException) -> bool:
        """Say whether an error comes from a repair's second run, which then only counts as having failed."""
        if update.retry is None or not isinstance(error, Exception) or not self.host.can_survive_errors:
            return False
        self.reporter.failed("run a step again to repair it", error)
        update.retry.has_raised = True
        return True

    def clean_up_after_error(self, update: Update) -> None:
        """Leave no NaN behind from a batch that raised, and check the state before the next."""
        self.keeper.is_trusted &= self.host.ranks.size > 1  # several ranks can check it only together
        if self.policy.drops_steps and self.recorder.buffers.spoiled():
            update.savepoint.restore()

    def may_be_empty(self, batch: MicroBatch, update: Update | None) -> bool:
        """Say whether a batch has a non-finite loss, in a window that may go ahead if the batch added nothing."""
        if not self.options.keeps_empty_batches or (update is None and not self.has_seen_empty_batch):
            return False
        # On an accelerator the look costs a stall, so it waits until the run is known to have such batches.
        return any((loss.is_cpu or self.has_seen_empty_batch) and not math.isfinite(loss) for loss in batch.losses)

    # Diagnose and decide

    def assess_step(self, update: Update, failure: Failure | None) -> Case | None:
        """Return the case of a bad or repaired step with its plan. There is none for a good step or known poison.

        A case without a plan asks for the batches in ``update.retry`` to be run again.
        """
        retry = update.retry
        case = None if failure is None or (retry and retry.has_raised) else self._diagnose_step(update, failure)
        if case is None and retry is None:
            return None
        number, is_saved = update.number, failure is None
        if case is not None and case.failure is not None:
            is_saved = self._added_nothing(update, case, case.failure)
            if not is_saved:
                case.cut = update.cut or self._find_cut(case, update)
            if not is_saved and case.cut is None and self._propose_repair(update, case):
                return case
        if update.retry is not None:
            retry, update.retry = update.retry, None
            first = retry.finish(is_saved)
            # The first failure is the one to report, unless it has hidden a divergence.
            case = first if case is None or case.cut is None else case
            if not is_saved:
                self.repairer.withdraw(retry.remedy, retry.chosen_before)
        assert case is not None
        self._decide(case, number, self._record(update), added_nothing=is_saved and case.remedy is None)
        return case

    def _diagnose_step(self, update: Update, failure: Failure) -> Case | None:
        is_finite = failure.sign.spike is not None
        poison = None if is_finite else self.find_poison(ignore=failure.buffers)
        if poison is not None and self.poison_is_known:
            if poison.check == "parameter" or failure.check in ("buffer", "optimizer"):
                return None
            poison = None
        raised = update.error if update.error is not None and update.error.micro_batch == failure.index else None
        scene = replace(self._scene(update, failure.index), raised=raised and type(raised.error))
        case = Case(position=scene.suspect.position, failure=failure, poison=poison, error=raised and raised.error)
        if poison is not None:
            self._assess_poisoned_step(case, poison, failure, scene)
        elif not is_finite:
            if self.policy.drops_steps and not self._may_have_added_nothing(update, failure):
                self.recorder.gradients.free(self.host.parameters_in_step(update.optimizer))
            case.scene, case.diagnosis = scene, self.investigator.diagnose(scene, failure, raised and raised.replay)
        return case

    def _may_have_added_nothing(self, update: Update, failure: Failure) -> bool:
        return self.options.keeps_empty_batches and failure.is_loss_only and len(update.window) > 1 and not update.error

    def _added_nothing(self, update: Update, case: Case, failure: Failure) -> bool:
        if (
            not self._may_have_added_nothing(update, failure)
            or case.scene is None
            or update.reading is None
            or update.optimizer is None
        ):
            return False
        may_replay = self.investigator.may_replay
        return only_empty_batches_failed(case.scene, update.window, update.reading, update.optimizer, may_replay)

    def _find_cut(self, case: Case, update: Update | None) -> Cut | None:
        """Return the cut of the learning rate for a non-finite step or state, unless the data is at fault."""
        is_data = (
            case.failure is not None and bool(case.failure.inputs)
        ) or case.diagnosis.rows.basis is RowBasis.KNOWN_BAD
        is_other_poison = case.poison is not None and (bool(case.poison.untrained) or case.poison.owner is None)
        if (
            "learning_rate" not in self.repairer.enabled
            or is_data
            or is_other_poison
            or not (case.scene or case.poison)
        ):
            return None
        watch = self._loss_watch(0 if update is None else update.number)
        return self.repairer.find_cut(watch, math.nan, case.scene, case.poison is not None)

    def _propose_repair(self, update: Update, case: Case) -> bool:
        scene, retry = case.scene, update.retry
        can_run = (
            self.repairer.reruns_steps and update.optimizer is not None and self.host.can_run_again(len(update.window))
        )
        if scene is None or not can_run or self.host.ranks.any(any(micro.missing for micro in update.window)):
            return False
        retry = retry or Retry(case, len(update.window) * self.host.ranks.size, dict(self.ledger.float32.chosen))
        retry.batches = self.repairer.propose(case, scene, retry.remedy) if retry.may_go_on() else None
        if retry.batches is not None:
            update.retry = retry
        return retry.batches is not None

    def _assess_poisoned_step(self, case: Case, poison: Poison, failure: Failure, scene: Scene) -> None:
        """The weights that the step began with are gone, so there is nothing to replay."""
        early_moves = self.host.early_moves
        case.diagnosis = self._diagnose_poison(poison, has_moved=early_moves is not None)
        if failure.inputs and (case.diagnosis.finding is None or failure.was_applied) and not self.poison_is_known:
            case.diagnosis = self.investigator.name_input(scene, failure.inputs[0])
        elif failure.was_applied:
            case.diagnosis = Diagnosis(unknown=Unknown.ALREADY_APPLIED)
        if (
            early_moves is not None and self.policy.drops_steps
        ):  # the poison may have come from this very step, and a skip then cures it
            early_moves.restore()
            case.is_cured_by_skip = self.find_poison(ignore=failure.buffers) is None
        is_from_this_step = (
            case.is_cured_by_skip or failure.was_applied or isinstance(case.diagnosis.finding, InputFinding)
        )
        if poison.owner is not None and not is_from_this_step:
            case.position = self.keeper.last_update or case.position

    def _diagnose_poison(self, poison: Poison, has_moved: bool = False) -> Diagnosis:
        keeper, model = self.keeper, self.host.model
        has_updated = has_moved or keeper.last_update is not None
        self.poison_is_known = not self.policy.drops_steps
        if self.poison_is_known and self.ledger.incidents and has_updated and poison.owner is not None:
            return Diagnosis(unknown=Unknown.LET_THROUGH)
        parameter = model.parameters.get(poison.owner or "")
        suspects = [
            o for o in self.host.optimizers if is_third_party(o) and any(p is parameter for p in parameters_of(o))
        ]
        for recorded in keeper.recorded:
            if recorded.optimizer in suspects and (diagnosis := diagnose_update(recorded, poison)):
                keeper.steps_to_watch = 0
                return diagnosis
        if suspects and has_updated and not keeper.recorded and self.investigator.may_replay:
            keeper.steps_to_watch = WATCHED_STEPS
        return diagnose_poison(poison, model, self.host.optimizers, has_updated)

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
            is_repaired=case.remedy is not None,
            diverged_since=None if case.cut is None else case.cut.restore,
            has_succeeded=self.keeper.last_update is not None or self.ledger.steps > self.ledger.dropped_steps,
            are_weights_at_fault=partial(are_weights_at_fault, case.scene, self.keeper.snapshots.kept)
            if case.scene and self.investigator.may_replay
            else do_nothing,
        )
        case.plan = self.policy.plan(case.fault, self.keeper.snapshots.steps)
        if case.scene is not None and case.plan.outcome in ("raised", "stopped"):
            case.diagnosis = self.investigator.for_last_report(case.diagnosis, case.scene)
        if case.remedy is None and case.cut is None and not added_nothing and self.policy.drops_steps:
            case.offer = self.repairer.offer(case, self.ledger.losses.get(optimizer), record.loss)
        case.run_up = self.keeper.history.run_up(optimizer, record, self.host.model)
        # Each rank of a sharded model has its own norms, and the incident must be the same on all.
        case.trend = self.host.ranks.gather(case.run_up.trend())[0]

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
            if case.scene is not None and case.is_worth_a_bundle and self.options.save_bundles:  # before any rollback
                case.bundle = self.bundles.save(word(), case.scene, update.savepoint, case.diagnosis.insight.patch)
        if case.plan.restore is not None:
            self._roll_back(case, case.plan.restore)
        incident = word()
        self.ledger.record(incident, case.drops_step)
        self.reporter.incident(incident, case.run_up, is_news=bool(case.cut or (case.remedy and case.remedy.modules)))
        if case.remedy is not None and case.remedy.rows and case.scene is not None:
            self.ledger.rows_left_out += case.remedy.rows
            rows_per_step = case.remedy.rows_in_batch * len(case.scene.window) * self.host.ranks.size
            self.reporter.rows_left_out(case.remedy.rows, rows_per_step)
        self.host.publish(self.reporter.counts, is_news=True)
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
        assert case.plan is not None and case.fault is not None
        factor = self.options.rollback_lr_factor if case.plan.outcome == "rolled_back" else 1.0
        if case.cut is not None:
            self.ledger.cuts += 1
            if factor == 1:
                self.ledger.rate_factor.caps[max(case.fault.optimizer, 0)] = case.cut.rate
        if case.poison is not None and case.fault.only_untrained:
            self.keeper.restore_untrained(case.poison)
        else:
            self.keeper.roll_back(step, factor)
        # A snapshot can't cure a tensor that is newer than itself.
        case.is_still_poisoned = self.find_poison(rates=False) is not None

    def _is_diverging(self) -> bool:
        growths = ((watch, watch.growth(math.nan)) for watch in self.ledger.losses.values())
        return any(growth is not None and watch.points_to_rate(growth) for watch, growth in growths)

    def _loss_watch(self, number: int) -> LossWatch:
        return self.ledger.losses.get(number) or self.ledger.losses.setdefault(number, LossWatch())

    def _record(self, update: Update) -> Record:
        reading = update.reading
        assert reading is not None
        rate = reading.learning_rate
        if update.optimizer is not None and self.repairer.enabled:  # a rate on a GPU is worth its stall then
            rate = self.ledger.rate_factor.rate_in_force(update.number, update.optimizer)
        return Record(update.window[-1].position.global_step, reading.loss, rate, reading.parameters, reading.norms)

    def _scene(self, update: Update, index: int) -> Scene:
        host = self.host
        host.model.refresh()
        self.recorder.notice_edits(update.window[-1])
        self.recorder.buffers.notice_changes()
        return Scene(
            model=host.model,
            step=update.window[index].step or host.step_for_replay(),
            window=update.window,
            index=index,
            parameters=host.parameters_in_step(update.optimizer) or list(host.model.parameters.values()),
            backward=host.backward_in_replay,
            rewind=update.savepoint.rewind_for_replay,
            ranks=host.ranks,
            usual_inputs=self.recorder.check.usual_inputs,
            good=self.recorder.good_batch(update.window),
            has_trained=self.usual_infinities is not None,
            usual_infinities=self.usual_infinities or (),
            batches_per_step=len(update.window),
        )


_NEVER_FROM_NAN = (NonFiniteError, MemoryError, torch.cuda.OutOfMemoryError, StopIteration)
