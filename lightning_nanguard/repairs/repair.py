"""The interface of a repair, and the repairs of one run.

To add one, write ``repairs/NAME.py`` with a subclass of :class:`Repair`, and add ``NAME`` to ``options.RepairName``.
"""

from collections.abc import Callable
from importlib import import_module
from typing import ClassVar, get_args

from lightning_nanguard.case import Case, Remedy
from lightning_nanguard.checks.failure import Sign
from lightning_nanguard.checks.reading import Reading
from lightning_nanguard.diagnosis.book import is_worth_a_replay
from lightning_nanguard.options import RepairName
from lightning_nanguard.rerun.replayer import Replayer
from lightning_nanguard.run import Run


class Repair:
    """One way to save a step. Every rank makes the same calls, and must get the same answers."""

    by_name: ClassVar[dict[str, type["Repair"]]] = {}
    name: ClassVar[str]
    runs_step_again: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        cls.name = cls.__module__.rpartition(".")[2]
        Repair.by_name[cls.name] = cls

    def __init__(self, run: Run) -> None:
        self.run = run

    def why_not(self) -> str | None:
        """Return why this run can't have the repair, or ``None`` if it can."""
        run = self.run
        if not self.runs_step_again:
            return None
        if not run.options.diagnose:
            return "they replay the step"
        if run.why_no_replay is not None:
            return "this sharded model is not replayed"
        return run.host.why_no_second_run

    def apply(self) -> None:
        """Put in force what the ledger holds of earlier remedies, at the start and after a resume."""

    def lift(self) -> None:
        """Undo that, at the end of the run."""

    def detect(self, number: int, reading: Reading, replayer: Callable[[], Replayer]) -> Sign | None:
        """Return what is wrong with a finite step of the optimizer of this number. It runs on every such step."""
        return None

    def propose(self, case: Case, earlier: Remedy | None) -> Remedy | None:
        """Return a tested remedy for a case. It takes the place of this repair's ``earlier`` one for the same step."""
        return None

    def offer(self, case: Case, may_replay: bool) -> str | None:
        """Say what the repair, which is off, would do for a case. Only a culprit's first case ``may_replay``."""
        return None

    def worded_offer(self, benefit: str, is_tested: bool) -> str:
        return f'repair=["{self.name}"] would {benefit}. {"A" if is_tested else "No"} replay tested that.'

    def is_worth_trying(self, case: Case) -> bool:
        """Say yes for a fault's first few steps, and then ever more rarely."""
        return is_worth_a_replay(self.run.ledger.book.count("repair", (self.name, case.key)))


class Repairs:
    """A run's repairs. Of those that ``RepairName`` lists, the last has the first say."""

    def __init__(self, run: Run) -> None:
        self.book = run.ledger.book
        self.enabled: list[Repair] = []
        self._off: list[Repair] = []
        self._latest_offer: str | None = None
        for name in reversed(get_args(RepairName)):
            import_module(f"{__package__}.{name}")
            repair = Repair.by_name[name](run)
            if (reason := repair.why_not()) is None:
                (self.enabled if name in run.options.repairs else self._off).append(repair)
            elif name in run.options.repairs:
                run.reporter.announce(f"repair {name}", f'goes on without the repair "{name}", since {reason}.')
        self.run_steps_again = any(repair.runs_step_again for repair in self.enabled)

    def propose(self, case: Case, earlier: dict[str, Remedy]) -> tuple[str, Remedy] | None:
        """Return the first remedy that a repair has for a case, with that repair's name."""
        for repair in self.enabled:
            is_possible = case.can_run_again or not repair.runs_step_again
            if is_possible and (remedy := repair.propose(case, earlier.get(repair.name))):
                return repair.name, remedy
        return None

    def offer(self, case: Case) -> str | None:
        """Name a repair that is off and fits a case. A run that is given up gets the latest such offer again."""
        is_new = case.replayer is not None and case.key is not None and self.book.is_first("offer", case.key)
        offer = next(filter(None, (repair.offer(case, is_new) for repair in self._off)), None)
        self._latest_offer = (is_new and offer) or self._latest_offer
        is_final = not is_new and case.plan is not None and case.plan.outcome == "raised"
        return offer or (self._latest_offer if is_final else None)
