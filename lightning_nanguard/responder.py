"""What happens to a bad step: diagnose, recover, report, in that order."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch.optim import Optimizer

from lightning_nanguard.bundler import Bundler
from lightning_nanguard.checks.failure import Failure, Poison
from lightning_nanguard.diagnosis import culprits
from lightning_nanguard.diagnosis.history import History, Record, RunUp
from lightning_nanguard.diagnosis.investigator import Diagnosis, Investigator
from lightning_nanguard.diagnosis.replay import Scene
from lightning_nanguard.incident import Incident, NonFiniteError, with_note
from lightning_nanguard.ledger import Ledger
from lightning_nanguard.model import parameters_of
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
    find_poison: Callable[[], Poison | None]
    take_back: Callable[[], None] | None


class Responder:
    def __init__(
        self,
        options: Options,
        run: Run,
        ledger: Ledger,
        reporter: Reporter,
        undo: UndoPoint,
        on_incident: Callable[[Incident], None],
    ) -> None:
        self.options, self.run, self.ledger, self.reporter, self.undo = options, run, ledger, reporter, undo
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
        position, changes_run = scene.window[failure.index].position, self.options.action != "warn"
        poison = None if failure.check == "spike" else bad.find_poison()
        if poison is not None and self.poison_is_known:
            if poison.check == "parameter" or failure.check in ("buffer", "optimizer"):
                return None
            poison = None

        if poison is not None and failure.was_applied:
            diagnosis = Diagnosis(remark="the update was applied, so the weights that the step saw are gone.")
        elif poison is not None:
            diagnosis = self._diagnose_poison(poison, bad.last_update is not None or bad.take_back is not None)
        elif failure.check == "spike":
            diagnosis = Diagnosis()
        else:
            diagnosis = self.investigator.diagnose(scene, failure)
        incident = _incident(position, failure.check, failure.summary, failure.parameters, diagnosis)
        if poison is not None and bad.take_back is None:
            blamed = position if poison.owner is None or failure.was_applied else bad.last_update or position
            incident = _incident(blamed, failure.check, poison.summary, poison.parameters, diagnosis)

        if changes_run:
            self.undo.drop_step(bad.optimizer, bad.take_back)
            poison = bad.find_poison() if poison is not None and bad.take_back is not None else poison
        fault = Fault(
            step=self.run.global_step,
            optimizer=bad.number,
            poisoned=poison is not None,
            bad_data=bool(failure.inputs),
            spike=failure.check == "spike",
            was_applied=failure.was_applied,
        )
        run_up = self.history.run_up(bad.number, bad.record, self.run.model)
        if self.run.ranks.size > 1 and diagnosis.culprit is None and failure.ranks:
            incident = with_note(incident, "Ranks", f"noticed on {', '.join(map(str, failure.ranks[:16]))}")
        return self._conclude(
            incident, fault, run_up, scene if poison is None else None, changes_run and not failure.was_applied
        )

    def on_poison(self, poison: Poison, position: Position, has_updated: bool) -> Incident | None:
        if self.poison_is_known:
            return None
        diagnosis = self._diagnose_poison(poison, has_updated)
        incident = _incident(position, poison.check, poison.summary, poison.parameters, diagnosis)
        run_up = self.history.run_up(0, Record(self.run.global_step, float("nan"), 0.0, [], []), self.run.model)
        return self._conclude(incident, Fault(step=self.run.global_step, poisoned=True), run_up, None, False)

    def _diagnose_poison(self, poison: Poison, has_updated: bool) -> Diagnosis:
        if self.options.action == "warn":
            self.poison_is_known = True
            if self.ledger.incidents and has_updated and poison.owner is not None:
                return Diagnosis(remark='most likely the earlier bad step, which action="warn" let through.')
        culprit = culprits.of_poison(poison, self.run.model, self.run.optimizers, has_updated)
        return Diagnosis(culprit, remark="" if culprit else "something wrote to it outside the training step.")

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
        self._recover(decision)

        self.ledger.record(incident, drops)
        self.reporter.incident(incident, run_up, self.ledger)
        with self.reporter.shielded("run on_incident"):
            self.on_incident(incident)
        if decision.outcome == "raised":
            raise NonFiniteError(incident)
        if decision.outcome == "stopped":
            self.run.stop()
        return incident

    def _recover(self, decision: Decision) -> None:
        if decision.restore is None:
            return
        factor = self.ledger.rate_factor
        with factor.lifted(self.run.optimizers):
            self.snapshots.restore(decision.restore)
            if decision.outcome == "rolled_back":
                factor.value *= self.options.rollback_lr_factor
        self.history.rewind(decision.restore)
        for optimizer in self.run.optimizers:
            for parameter in parameters_of(optimizer):
                parameter.grad = None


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
