"""All that is known of one incident, and the Incident that puts it into words."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from lightning_nanguard.base import text
from lightning_nanguard.base.host import Position
from lightning_nanguard.base.model import ModelIndex
from lightning_nanguard.checks.failure import Failure, Poison
from lightning_nanguard.checks.trend import RunUp, Trend
from lightning_nanguard.diagnosis.findings import Diagnosis
from lightning_nanguard.incident import Incident, Stage
from lightning_nanguard.options import Options
from lightning_nanguard.recovery.policy import Fault, Plan
from lightning_nanguard.recovery.remedies import Cut, Offer, Remedy
from lightning_nanguard.reporting import repairs, wording
from lightning_nanguard.reporting.culprits import culprit_of
from lightning_nanguard.rerun.scene import Scene


@dataclass(frozen=True)
class SavedBundle:
    """How saving a reproduction went."""

    path: str | None = None
    command: str = ""
    factory: tuple[str, ...] = ()
    """The lines of a function to complete, where the command can't build the model by itself."""
    apply_command: str = ""
    has_weights: bool = True
    left_out: tuple[str, ...] = ()
    error: str = ""


@dataclass(kw_only=True)
class Case:
    """One bad step, poisoned state or error, as it goes through diagnosis, decision and recovery."""

    position: Position
    stage: Stage = "train"
    failure: Failure | None = None
    poison: Poison | None = None
    error: Exception | None = None
    """What the step raised."""
    diagnosis: Diagnosis = field(default_factory=Diagnosis)
    run_up: RunUp | None = None
    trend: Trend | None = None
    scene: Scene | None = None
    """The step, if it can be run again."""
    fault: Fault | None = None
    plan: Plan | None = None
    """``None`` outside a run, where there is nothing to decide."""
    remedy: Remedy | None = None
    cut: Cut | None = None
    offer: Offer | None = None
    bundle: SavedBundle = field(default_factory=SavedBundle)
    is_cured_by_skip: bool = False
    """Whether the poison came from the step itself, under an optimizer that moves weights before the check."""
    is_still_poisoned: bool = False
    """Whether the state stayed non-finite after the plan was carried out."""
    differences: tuple[str, ...] = ()
    """How the replay of a bundle differs from the run that saved it."""

    @property
    def drops_step(self) -> bool:
        """Whether the case has an optimizer step that the guard keeps from being applied."""
        is_let_through = self.plan is None or self.plan.outcome in ("warned", "repaired")
        return self.failure is not None and not self.failure.was_applied and not is_let_through

    @property
    def is_worth_a_bundle(self) -> bool:
        """Whether the fault may lie in what a bundle holds, which is not so if only a live trace has shown it."""
        return not self.diagnosis.is_from_live_trace

    @property
    def has_rolled_back(self) -> bool:
        return self.restored_step is not None

    @property
    def restored_step(self) -> int | None:
        """The step that the trained weights are at after a rollback."""
        if self.plan is None or self.fault is None or self.plan.restore is None:
            return None
        return self.fault.step if self.fault.only_untrained else self.plan.restore

    @property
    def lost_steps(self) -> int:
        return 0 if self.fault is None or self.restored_step is None else self.fault.step - self.restored_step


def incident_of(case: Case, model: ModelIndex, options: Options | None = None, ranks: int = 1) -> Incident:
    """Put a case into words."""
    noticed, damaged = case.failure or case.poison, case.poison or case.failure
    assert noticed is not None and damaged is not None
    return Incident(
        **case.position._asdict(),
        stage=case.stage,
        check=noticed.check,
        outcome="raised" if case.is_still_poisoned else case.plan.outcome if case.plan else "warned",
        restored_step=case.restored_step,
        lost_steps=case.lost_steps,
        parameters=damaged.parameters,
        culprit=culprit_of(case.diagnosis, model),
        reproduced=case.diagnosis.reproduced,
        bundle=case.bundle.path,
        summary=wording.summary(damaged, case.error),
        notes=tuple(_notes(case, options, ranks)),
    )


def _notes(case: Case, options: Options | None, ranks: int) -> Iterator[text.Line]:
    if case.diagnosis.unknown is not None:
        yield "Unknown", wording.why_unknown(case.diagnosis)
    if ranks > 1 and case.diagnosis.finding is None and case.failure is not None and case.failure.ranks:
        yield "Ranks", f"noticed on {text.some_of(case.failure.ranks, 16)}"
    # A divergence of a few steps is too short to count as growth, but it was not sudden either.
    if case.trend is not None and (case.cut is None or case.trend.growing_layer is not None):
        yield "Run-up", wording.trend(case.trend)
    if case.remedy is not None:
        yield from repairs.remedy_lines(case.remedy)
    elif case.cut is not None:
        yield "Action", repairs.cut_line(case.cut, case.lost_steps)
    elif case.plan is not None and case.fault is not None and options is not None:
        yield "Action", wording.action(case.plan, case.fault, case.lost_steps, options)
        if advice := wording.STILL_POISONED if case.is_still_poisoned else wording.next_step(case.plan, case.fault):
            yield "Next", advice
    if case.offer is not None:
        yield "Repair", repairs.offer_line(case.offer)
    yield from (("Note", difference) for difference in case.differences)
    bundle = case.bundle
    if bundle.error:
        yield "Bundle", f"not saved: {bundle.error}"
    if not bundle.has_weights:
        yield "Bundle", "leaves out the weights, since the model is sharded."
    if bundle.left_out:
        yield "Bundle", f"leaves out what can't be stored: {text.some_of(bundle.left_out, 2, '; ')}."
    if bundle.apply_command:
        yield text.APPLY, bundle.apply_command
    yield from ((text.FACTORY, line) for line in bundle.factory)
    if bundle.command:
        yield text.COMMAND, bundle.command
