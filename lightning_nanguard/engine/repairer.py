"""Choosing a repair for a bad step, and saying which one would have helped where they are off."""

import math
from collections import Counter
from dataclasses import replace
from typing import Any

from lightning_nanguard.base.float32 import HALF
from lightning_nanguard.base.host import Host
from lightning_nanguard.checks.growth import Growth, LossWatch
from lightning_nanguard.checks.window import MicroBatch
from lightning_nanguard.diagnosis import repairs
from lightning_nanguard.diagnosis.findings import InputFinding, RowBasis
from lightning_nanguard.diagnosis.rows.finder import RowFinder
from lightning_nanguard.engine.keeper import Keeper
from lightning_nanguard.ledger import Ledger
from lightning_nanguard.options import Options, Repair
from lightning_nanguard.recovery.remedies import CUT, MAX_CUTS, Cut, Offer, Remedy
from lightning_nanguard.reporting.cases import Case
from lightning_nanguard.reporting.reporter import Reporter
from lightning_nanguard.rerun.scene import Scene

ALWAYS_TESTED = 3
"""After a fault has been repaired this often, the second live run is its only test."""


class Repairer:
    """Proposes repairs. Every rank gets the same answers."""

    def __init__(
        self, options: Options, host: Host, ledger: Ledger, reporter: Reporter, keeper: Keeper, may_replay: bool
    ) -> None:
        self.options, self.host, self.ledger, self.reporter, self.keeper = options, host, ledger, reporter, keeper
        self.may_replay = may_replay and host.sees_whole_step
        lacking: dict[Repair, str] = {}
        if not self.may_replay or host.model.is_sharded or not host.can_roll_back:
            why = "they replay the step" if not options.diagnose else "this strategy can't run a step again"
            why = why if host.sees_whole_step else "a loop that is only watched can't run a step again"
            lacking |= {"rows": why, "precision": why}
        if not host.can_roll_back:
            lacking["learning_rate"] = "this strategy can't roll back"
        self.possible = {name for name in ("rows", "precision", "learning_rate") if name not in lacking}
        self.enabled = self.possible & set(options.repairs)
        self.reruns_steps = bool(self.enabled - {"learning_rate"})
        reporter.logs_repairs = bool(options.repairs)
        for name in sorted(set(options.repairs) & lacking.keys()):
            reporter.announce(f"repair {name}", f'goes on without the repair "{name}", since {lacking[name]}.')
        self._tries: Counter[tuple[Repair, Any]] = Counter()
        self._offers: dict[Any, Offer | None] = {}
        self.apply()

    def apply(self) -> None:
        """Put the modules that were chosen earlier, or before a resume, in float32."""
        if "precision" in self.enabled:
            self.ledger.float32.apply(self.host.model)

    def propose(self, case: Case, scene: Scene, remedy: Remedy) -> list[MicroBatch] | None:
        """Return the batches to run again, if a repair saves them, and add that repair to ``remedy``."""
        if "precision" in self.enabled and self._may_be_precision(case) and self._is_worth_trying("precision", case):
            is_curable = "float32" in case.diagnosis.insight.cures or repairs.passes_in_float32(scene)
            modules = repairs.find_float32_modules(scene) if is_curable else None
            if modules is not None:
                self._tries["precision", _key_of(case)] = 0
                remedy.modules |= modules
                remedy.device_type = scene.model.device.type
                remedy.has_half_weights = any(p.dtype in HALF for p in scene.model.parameters.values())
                self.ledger.float32.chosen |= modules
                self.apply()
                return list(scene.window)
        if "rows" not in self.enabled:
            return None
        if (smaller := self._without_rows(case, scene, remedy)) is not None:
            return [smaller if micro is scene.suspect else micro for micro in scene.window]
        if len(scene.window) > 1 and case.diagnosis.rows.basis is not RowBasis.HEALTHY_ROWS_TOO:
            remedy.batches.append(scene.suspect.position.batch_idx)
            return [micro for micro in scene.window if micro is not scene.suspect]
        return None

    def withdraw(self, remedy: Remedy, chosen_before: dict[str, bool]) -> None:
        """Take back a repair whose step has failed all the same."""
        if remedy.modules:
            self.ledger.float32.chosen = chosen_before
            self.apply()

    def _may_be_precision(self, case: Case) -> bool:
        diagnosis = case.diagnosis
        return diagnosis.uses_half and bool(diagnosis.reproduced) and not isinstance(diagnosis.finding, InputFinding)

    def _is_worth_trying(self, repair: Repair, case: Case) -> bool:
        """Say yes for a fault's first few steps, and then ever more rarely."""
        self._tries[repair, _key_of(case)] += 1
        tries = self._tries[repair, _key_of(case)]
        return tries <= ALWAYS_TESTED or tries.bit_count() == 1

    def _without_rows(self, case: Case, scene: Scene, remedy: Remedy, must_test: bool = False) -> MicroBatch | None:
        """Return this rank's suspect batch without the guilty rows, if the step is finite so."""
        rows, ranks = case.diagnosis.rows, scene.ranks
        if not rows.rows or rows.basis is RowBasis.BY_DRAW:
            return None
        smaller: MicroBatch | None = scene.suspect
        size = 0
        if ranks.rank == case.diagnosis.rank:
            smaller = None
            with self.reporter.shielded("leave rows out of a batch"):
                finder = RowFinder(scene)
                smaller, size = finder.without(rows), finder.size
        if ranks.any(smaller is None) or smaller is None:
            return None
        # An error on one rank would hang the others in a live run, so several ranks always test first.
        needs_test = self._is_worth_trying("rows", case) or must_test or ranks.size > 1
        if needs_test and not repairs.passes_with_batch(scene, smaller, must_be_finite=must_test):
            return None
        remedy.rows += len(rows.rows)
        remedy.rows_in_batch = remedy.rows_in_batch or max(ranks.gather(size))
        return smaller

    def find_cut(self, watch: LossWatch, loss: float, scene: Scene | None, is_poisoned: bool) -> Cut | None:
        """Return the cut for a step with this loss, if the learning rate has made the run diverge."""
        growth, snapshots = watch.growth(loss), self.keeper.snapshots.kept
        if "learning_rate" not in self.enabled or self.ledger.cuts >= MAX_CUTS or not snapshots:
            return None
        if growth is None or watch.is_from_data(growth) or not growth.rate > 0:
            return None
        restore = max((s.step for s in snapshots if s.step <= growth.onset), default=snapshots[0].step)
        if is_poisoned or scene is None or not self.may_replay:
            has_grown_for_a_while = self.host.global_step - growth.onset > 2
            is_shown = watch.points_to_rate(growth) and (has_grown_for_a_while or is_poisoned)
            return self._cut(growth, restore) if is_shown else None
        if not math.isfinite(loss) or loss <= watch.high:  # the step failed; see whether a good batch has blown up too
            good = None if scene.ranks.any(scene.good is None) else scene.good
            now = None if good is None else repairs.loss_in_replay(replace(scene, window=[good], index=0))
            if now is None or now <= watch.high:
                return None
            loss = math.inf
        found = repairs.snapshot_before_growth(scene, growth, watch.high, loss, snapshots)
        if found is None and math.isfinite(loss):  # a step that fails makes no update, so it explains no later rise
            watch.data_fault = self.host.global_step
        return None if found is None else self._cut(growth, found)

    def _cut(self, growth: Growth, restore: int) -> Cut:
        factor = self.options.rollback_lr_factor
        return Cut(growth, restore, growth.rate * (1 / CUT if factor == 1 else factor), self.ledger.cuts + 1)

    def offer(self, case: Case, watch: LossWatch | None, loss: float) -> Offer | None:
        """Return the repair that is off and fits a case. Only a culprit's first steps are worth a replay."""
        off, diagnosis, scene = self.possible - self.enabled, case.diagnosis, case.scene
        growth = None if watch is None else watch.growth(loss)
        cause = diagnosis.insight.cause
        is_bad_input = isinstance(diagnosis.finding, InputFinding) or (cause is not None and cause.kind == "data")
        before = None if watch is None else watch.growth(math.nan)  # this step's own loss may be an outlier's
        if "learning_rate" in off and watch and growth and before and watch.points_to_rate(before) and not is_bad_input:
            return Offer("learning_rate", False, growth)
        # A first update that is far too large leaves no trend, only a good batch that fails now.
        is_new = scene is not None and diagnosis.finding is not None and _key_of(case) not in self._offers
        if "learning_rate" in off and is_new and scene and growth and self._has_blown_up(case, scene):
            self._offers[_key_of(case)] = Offer("learning_rate", False, growth)
            return self._offers[_key_of(case)]
        if scene is not None and diagnosis.finding is not None and _key_of(case) not in self._offers:
            self._offers[_key_of(case)] = self._tested_offer(case, scene, off)
            return self._offers[_key_of(case)]
        is_final = case.plan is not None and case.plan.outcome == "raised"
        return next(filter(None, reversed(self._offers.values())), None) if is_final else None

    def _has_blown_up(self, case: Case, scene: Scene) -> bool:
        """Say whether the step fails by large values on any rows, although earlier steps were good."""
        cause = case.diagnosis.insight.cause
        is_large = cause is not None and cause.symptom == "large" and cause.kind != "data"
        return is_large and scene.has_trained and case.diagnosis.rows.basis is RowBasis.EVERY_ROW

    def _tested_offer(self, case: Case, scene: Scene, off: set[str]) -> Offer | None:
        if "precision" in off and "float32" in case.diagnosis.insight.cures:
            return Offer("precision", True)
        if "rows" not in off or not case.diagnosis.rows.rows:
            return None
        if not case.diagnosis.reproduced:  # a step that needed no replay is spared this one too
            return Offer("rows", False)
        return Offer("rows", True) if self._without_rows(case, scene, Remedy(), must_test=True) else None


def _key_of(case: Case) -> Any:
    return case.diagnosis.finding and case.diagnosis.finding.key
