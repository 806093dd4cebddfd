"""What happens to a bad step: diagnose, recover, report, in that order."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch.optim import Optimizer

from lightning_nanguard.bundler import Bundler
from lightning_nanguard.checks.failure import Failure, Poison
from lightning_nanguard.checks.state import StateCheck, find_poison
from lightning_nanguard.diagnosis import culprits
from lightning_nanguard.diagnosis.history import History, Record, RunUp
from lightning_nanguard.diagnosis.investigator import Diagnosis, Investigator
from lightning_nanguard.diagnosis.replay import Scene
from lightning_nanguard.incident import Incident, NonFiniteError, with_note
from lightning_nanguard.ledger import Ledger
from lightning_nanguard.options import Options
from lightning_nanguard.recovery.policy import Decision, Fault, Policy
from lightning_nanguard.recovery.snapshots import Snapshots
from lightning_nanguard.recovery.undo import UndoPoint
from lightning_nanguard.reporting import wording
from lightning_nanguard.reporting.reporter import Reporter
from lightning_nanguard.run import Position, Run


@dataclass(frozen=True, kw_only=True)
class BadStep:
    failure: Failure
    scene: Scene
    optimizer: Optimizer | None
    number: int
    """The optimizer's place among the run's."""
    record: Record
    last_update: Position | None
    take_back: Callable[[], None] | None


class Responder:
    def __init__(
        self,
        options: Options,
        run: Run,
        ledger: Ledger,
        reporter: Reporter,
        undo: UndoPoint,
        state_check: StateCheck,
        on_incident: Callable[[Incident], None],
    ) -> None:
        self.options, self.run, self.ledger, self.reporter, self.undo = options, run, ledger, reporter, undo
        self.find_poison = partial(find_poison, run, state_check)
        self.on_incident = on_incident
        self.policy = Policy(options)
        self.snapshots = Snapshots(run, options, reporter.announce)
        self.history = History()
        may_replay = not run.ranks.any(run.model.is_sharded) if options.diagnose == "auto" else options.diagnose
        self.investigator = Investigator(may_replay, wording.why_no_replay(options), reporter.warn)
        self.has_seen_good_step = False
        self.poison_is_known = False
        """Under ``action="warn"``, which reports poisoned state once."""
        self.bundler = Bundler(run.model, undo, reporter.folder)

    def on_good_step(self, optimizer: int, record: Record) -> None:
        self.has_seen_good_step = True
        self.policy.on_good_step(optimizer)
        self.history.add(optimizer, record)

    def on_bad_step(self, bad: BadStep) -> Incident | None:
        failure, scene = bad.failure, bad.scene
        changes_run = self.options.action != "warn"
        poison = None if failure.check == "spike" else self.find_poison(ignore=failure.buffers)
        if poison is not None and self.poison_is_known:
            if poison.check == "parameter" or failure.check in ("buffer", "optimizer"):
                return None
            poison = None
        incident = self._explain(bad, poison)
        if changes_run:
            self.undo.drop_step(bad.optimizer, bad.take_back)
            poison = self.find_poison() if poison is not None and bad.take_back is not None else poison
        fault = Fault(
            step=self.run.global_step,
            optimizer=bad.number,
            poisoned=poison is not None,
            bad_data=bool(failure.inputs),
            spike=failure.check == "spike",
            was_applied=failure.was_applied,
        )
        run_up = self.history.run_up(bad.number, bad.record, self.run.model)
        if self.run.ranks.size > 1 and incident.culprit is None and failure.ranks:
            incident = with_note(incident, "Ranks", f"noticed on {', '.join(map(str, failure.ranks[:16]))}")
        return self._conclude(
            incident, fault, run_up, scene if poison is None else None, changes_run and not failure.was_applied
        )

    def _explain(self, bad: BadStep, poison: Poison | None) -> Incident:
        failure, position = bad.failure, bad.scene.window[bad.failure.index].position
        if poison is None:
            diagnosis = Diagnosis() if failure.check == "spike" else self.investigator.diagnose(bad.scene, failure)
            return _incident(position, failure.check, failure.summary, failure.parameters, diagnosis)
        # The weights that the step began with are gone, so there is nothing to replay.
        diagnosis = self._diagnose_poison(poison, bad.last_update is not None or bad.take_back is not None)
        if failure.inputs and (diagnosis.culprit is None or failure.was_applied) and not self.poison_is_known:
            diagnosis = self.investigator.name_input(bad.scene, failure.inputs[0])
        elif failure.was_applied:
            diagnosis = Diagnosis(remark="the update was applied, so the weights that the step saw are gone.")
        elif poison.owner is not None and bad.take_back is None:
            position = bad.last_update or position
        return _incident(position, failure.check, poison.summary, poison.parameters, diagnosis)

    def on_poison(self, poison: Poison, position: Position, has_updated: bool) -> Incident | None:
        if self.poison_is_known:
            return None
        diagnosis = self._diagnose_poison(poison, has_updated)
        incident = _incident(position, poison.check, poison.summary, poison.parameters, diagnosis)
        fault = Fault(step=self.run.global_step, poisoned=True)
        return self._conclude(incident, fault, self._past_run_up(), None, False)

    def on_refusal(self, scene: Scene, has_updated: bool) -> None:
        """Report the culprit behind an error that is about to end the step, if there is one."""
        poison = self.find_poison(ignore=self.undo.buffers.spoiled(), rates=False)
        if poison is None:
            failure = Failure(check="loss", summary=wording.REFUSED, index=scene.index)
            diagnosis = self.investigator.diagnose(scene, failure)
        else:
            diagnosis = self._diagnose_poison(poison, has_updated)
        if diagnosis.culprit is not None:
            incident = _incident(scene.window[scene.index].position, "loss", wording.REFUSED, (), diagnosis)
            incident = replace(incident, outcome="raised", notes=wording.AFTER_REFUSAL)
            if poison is None and self.options.save_bundles:
                incident = self.bundler.save(incident, scene)
            self._report(incident, self._past_run_up(), drops=False)

    def _past_run_up(self) -> RunUp:
        return self.history.run_up(0, Record(self.run.global_step, float("nan"), 0.0, [], []), self.run.model)

    def _diagnose_poison(self, poison: Poison, has_updated: bool) -> Diagnosis:
        if self.options.action == "warn":
            self.poison_is_known = True
            if self.ledger.incidents and has_updated and poison.owner is not None:
                return Diagnosis(remark='most likely the earlier bad step, which action="warn" let through.')
        culprit = culprits.of_poison(poison, self.run.model, self.run.optimizers, has_updated)
        return Diagnosis(culprit, remark="" if culprit else "the guard knows of no optimizer that updates it.")

    def _conclude(self, incident: Incident, fault: Fault, run_up: RunUp, scene: Scene | None, drops: bool) -> Incident:
        decision = self.policy.on_bad_step(fault, self.snapshots.steps)
        lost = 0 if decision.restore is None else fault.step - decision.restore
        incident = replace(incident, outcome=decision.outcome, restored_step=decision.restore, lost_steps=lost)
        # Each rank of a sharded model has its own norms, and the incident must be the same on all.
        if trend := self.run.ranks.gather(run_up.describe())[0]:
            incident = with_note(incident, "Run-up", trend)
        incident = replace(incident, notes=(*incident.notes, *wording.action(incident, decision, fault, self.options)))
        if scene is not None and self.options.save_bundles:
            incident = self.bundler.save(incident, scene)
        if not self._recover(decision):
            incident = with_note(replace(incident, outcome="raised"), "Next", wording.STILL_POISONED)

        self._report(incident, run_up, drops)
        if incident.outcome == "raised":
            raise NonFiniteError(incident)
        if incident.outcome == "stopped":
            self.run.stop()
        return incident

    def _report(self, incident: Incident, run_up: RunUp, drops: bool) -> None:
        self.ledger.record(incident, drops)
        self.reporter.incident(incident, run_up, self.ledger)
        with self.reporter.shielded("run on_incident"):
            self.on_incident(incident)

    def _recover(self, decision: Decision) -> bool:
        """Say whether that worked. A snapshot can't cure a tensor that is newer than itself."""
        if decision.restore is None:
            return True
        factor = self.ledger.rate_factor
        with factor.lifted(self.run.optimizers):
            snapshot = self.snapshots.restore(decision.restore)
            if decision.outcome == "rolled_back":
                factor.value *= self.options.rollback_lr_factor
        self.history.rewind(decision.restore)
        self.undo.gradients.clear_after_rollback(snapshot.with_gradient)
        return self.find_poison(rates=False) is None


def _incident(position: Position, check: Any, summary: str, parameters: tuple[str, ...], found: Diagnosis) -> Incident:
    return Incident(
        **position._asdict(),
        check=check,
        outcome="warned",
        summary=summary,
        parameters=parameters,
        culprit=found.culprit,
        reproduced=found.reproduced,
        notes=(("Unknown", found.remark),) if found.remark else (),
    )
