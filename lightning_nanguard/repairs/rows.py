"""Running a step again without its guilty rows, or else without its guilty micro-batch."""

from collections import deque
from dataclasses import dataclass
from functools import partial

from lightning_nanguard.base.text import count, some_of
from lightning_nanguard.case import Case, Remedy
from lightning_nanguard.checks.window import MicroBatch
from lightning_nanguard.diagnosis.findings import RowBasis
from lightning_nanguard.diagnosis.rows.finder import RowFinder
from lightning_nanguard.repairs.repair import Repair
from lightning_nanguard.reporting.reporter import DROPS_FOR_A_SHARE, HIGH_SHARE, LOST_DATA_ADVICE
from lightning_nanguard.rerun.replay import Request, Status
from lightning_nanguard.rerun.replayer import Replayer
from lightning_nanguard.run import Run


@dataclass(kw_only=True)
class _LeftOut(Remedy):
    rows: int = 0
    batches: tuple[int, ...] = ()
    """The ``batch_idx`` of each micro-batch."""
    rows_per_step: int = 0


class RowsRepair(Repair):
    """``repair="rows"``."""

    runs_step_again = True

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._recent: deque[tuple[int, int]] = deque(maxlen=DROPS_FOR_A_SHARE)
        """The step and the number of rows of the latest remedies."""

    def propose(self, case: Case, earlier: Remedy | None) -> Remedy | None:
        assert case.replayer is not None
        scene, ranks = case.replayer.scene, self.run.host.ranks.size
        so_far = earlier if isinstance(earlier, _LeftOut) else _LeftOut(words="")
        rows, batches, rows_per_step = so_far.rows, so_far.batches, so_far.rows_per_step
        # An error on one rank would hang the others in a live run, so several ranks always test first.
        needs_test = _has_rows(case) and (self.is_worth_trying(case) or ranks > 1)
        if found := _without_rows(case, case.replayer, Status.BROKEN if needs_test else None):
            smaller, size = found
            window = [smaller if micro is scene.suspect else micro for micro in scene.window]
            rows, rows_per_step = (
                rows + len(case.diagnosis.rows.rows or ()),
                rows_per_step or size * len(window) * ranks,
            )
        elif len(scene.window) > 1 and case.diagnosis.rows.basis is not RowBasis.HEALTHY_ROWS_TOO:
            window = [micro for micro in scene.window if micro is not scene.suspect]
            batches += (scene.suspect.position.batch_idx,)
        else:
            return None
        parts = [f"without {count(rows, 'row')}"] if rows else []
        parts += [f"without the micro-batch {some_of(batches, 8)}"] if batches else []
        keep = partial(self._count_rows, rows, rows_per_step)
        words = ", and ".join(parts)
        return _LeftOut(words=words, window=window, keep=keep, rows=rows, batches=batches, rows_per_step=rows_per_step)

    def offer(self, case: Case, may_replay: bool) -> str | None:
        if not may_replay or case.replayer is None or not case.diagnosis.rows.rows:
            return None
        if len(case.diagnosis.rows.rows) == case.diagnosis.rows.total:
            return None
        is_tested = bool(case.diagnosis.reproduced)  # a step that needed no replay is spared this one too
        if is_tested and not _without_rows(case, case.replayer, Status.BROKEN, Status.FAILED):
            return None
        return self.worded_offer("make this update from the other rows", is_tested)

    def _count_rows(self, rows: int, rows_per_step: int) -> None:
        """Count the rows that were left out, and warn loudly if they have lately been a large share."""
        if not rows:
            return
        ledger = self.run.ledger
        ledger.rows_left_out += rows
        self._recent.append((ledger.steps, rows))
        steps = ledger.steps - self._recent[0][0] + 1
        share = sum(rows for _, rows in self._recent) / (steps * rows_per_step)
        if len(self._recent) == DROPS_FOR_A_SHARE and share > HIGH_SHARE:
            message = f"is leaving out a large share of the rows, {share:.0%} in the last {steps} steps."
            self.run.reporter.shout("rows", f"{message} {LOST_DATA_ADVICE}")


def _has_rows(case: Case) -> bool:
    return bool(case.diagnosis.rows.rows) and case.diagnosis.rows.basis is not RowBasis.BY_DRAW


def _without_rows(case: Case, replayer: Replayer, *refused: Status | None) -> tuple[MicroBatch, int] | None:
    """Return this rank's suspect batch without the guilty rows, and how many rows the guilty batch had.

    There is none if a replay of it has one of the ``refused`` statuses. One that only fails again may show a further
    fault, which then gets a repair of its own.
    """
    own = replayer.scene.suspect

    def search() -> int | None:
        nonlocal own
        finder = RowFinder(replayer.scene)
        smaller = finder.without(case.diagnosis.rows)
        if smaller is None:
            return None
        own = smaller
        results = replayer.run(Request(batch=smaller.batch)).by_rank if any(refused) else []
        return None if any(result.status in refused for result in results) else finder.size

    size = replayer.leads("leave rows out of a batch", search, case.diagnosis.rank) if _has_rows(case) else None
    return None if size is None else (own, size)
