"""Finding the culprit of a bad step: when to replay, and how the ranks do so together."""

import re
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from lightning_nanguard._compat.torch import is_compiled
from lightning_nanguard.base import batches
from lightning_nanguard.base.host import Extent
from lightning_nanguard.base.ranks import Ranks
from lightning_nanguard.base.tensors import Kind
from lightning_nanguard.checks.failure import BadInput, Failure
from lightning_nanguard.checks.window import NotKept
from lightning_nanguard.diagnosis.attempts import Attempt, Variation, attempt, reproduce
from lightning_nanguard.diagnosis.findings import (
    Diagnosis,
    InputFinding,
    Insight,
    NormFinding,
    RowBasis,
    Rows,
    TracedFinding,
    Unknown,
)
from lightning_nanguard.diagnosis.insights import with_insight
from lightning_nanguard.diagnosis.offenders import Offenders, Searches
from lightning_nanguard.diagnosis.rows.finder import RowFinder, plain_index
from lightning_nanguard.rerun.scene import Scene

ALWAYS_REPLAYED = 3
"""Repeats of a symptom after these are replayed at the 4th, 8th, 16th and so on, and for new samples."""
T = TypeVar("T")


class Investigator:
    """Diagnoses a run's bad steps. ``on_error(task, error)`` hears of any part of that which fails."""

    def __init__(
        self, why_no_replay: Unknown | None, on_error: Callable[[str, Exception], None], searches: Searches = "some"
    ) -> None:
        self.why_no_replay, self.on_error = why_no_replay, on_error
        self.may_replay = why_no_replay is None
        self._symptoms: Counter[tuple[Any, ...]] = Counter()
        self._known: set[Any] = set()
        self._insights: dict[str, Insight] = {}
        self.offenders = Offenders(searches)
        self.explained: Collection[str] = ()
        """The keys of the culprits that had their full report before a resume."""
        self.is_diverging: Callable[[], bool] = lambda: False
        """Says whether the figures of the latest steps point to the learning rate."""

    def fault_at_scale_one(self, scene: Scene, failure: Failure, scale: float) -> Failure | None:
        """Tell a fault from a GradScaler's calibration, for which this returns ``None``."""
        for index in range(len(scene.window)) if self.may_replay else ():
            result = attempt(replace(scene, index=index), Variation(trace=False))
            live = scene.window[index].live_trace
            is_beyond_scale = live is not None and live.origin.root.dtype not in (None, torch.float16)
            if scene.ranks.any(result.check is not None or is_beyond_scale):
                return replace(failure, index=index)
            if result.error is not None:
                self.on_error("tell an overflow of the loss scale from a fault", result.error)
        return failure if scale <= 1 else None

    def diagnose(self, scene: Scene, failure: Failure, reproduced: Attempt | None = None) -> Diagnosis:
        """Return the same diagnosis on every rank. ``reproduced`` is a traced replay that has been made already."""
        diagnosis = self._from_record(scene, failure, reproduced)
        return diagnosis if scene.suspect.extent is Extent.WHOLE_STEP else self._with_live_trace(scene, diagnosis)

    def _with_live_trace(self, scene: Scene, replayed: Diagnosis) -> Diagnosis:
        """Prefer the op that the live step was seen to fail at, where a replay of the model's calls has missed it."""
        traces = (micro.live_trace for micro in scene.window[scene.index :] if micro.live_trace is not None)
        own = next((self._safely(partial(diagnosis_of, trace, scene)) for trace in traces), None)
        live = min(filter(None, scene.ranks.gather(own)), key=_precedence, default=None)
        if live is None or not isinstance(live.finding, TracedFinding):
            return replayed
        is_news = replayed.finding is None or (
            live.finding.origin.root.source == "op" and live.finding.key != replayed.finding.key
        )
        draw = scene.suspect.draw
        drawn = () if draw is None or draw.indices is None else tuple(map(plain_index, draw.indices))
        rows = Rows(RowBasis.OUTSIDE_CALL, drawn=scene.ranks.gather(drawn)[live.rank])
        rows = replayed.rows if isinstance(replayed.finding, InputFinding) else rows
        return replace(live, rows=rows, reproduced=None, is_from_live_trace=True) if is_news else replayed

    def _from_record(self, scene: Scene, failure: Failure, reproduced: Attempt | None) -> Diagnosis:
        suspects = [found for found in failure.inputs if found.index == failure.index and found.is_suspect]
        # A first -inf may be a padding mask, and before the first good batch anything may be deliberate.
        certain = [found for found in suspects if found.kind != "-Inf" and scene.has_trained and not reproduced]
        if not certain and self.may_replay:
            symptom = (failure.sign, hash(failure.parameters) if scene.ranks.size == 1 else 0)
            diagnosis = self._from_replay_or_memory(scene, symptom, reproduced)
            if diagnosis is not None and (diagnosis.finding or diagnosis.reproduced is not None):
                return diagnosis
            if diagnosis is not None and not (suspects or failure.largest):
                return diagnosis
        named = [found for found in certain or suspects if scene.has_trained or found.kind == "NaN"]
        if named:
            return self.name_input(scene, named[0])
        if failure.check == "grad_norm" and failure.largest is not None:
            return Diagnosis(NormFinding(failure.largest), failure.largest.rank)
        return Diagnosis(unknown=self.why_no_replay or Unknown.REPEAT)

    def _from_replay_or_memory(self, scene: Scene, symptom: Any, reproduced: Attempt | None) -> Diagnosis | None:
        """Diagnose a step unless it is a repeat that is not worth the time."""
        self._symptoms[symptom] += 1
        count = self._symptoms[symptom]
        is_early = count <= ALWAYS_REPLAYED
        if not is_early and not reproduced:
            own = self._safely(lambda: self.offenders.recall(scene, symptom))
            if recalled := next(filter(None, scene.ranks.gather(own)), None):
                return recalled
        with_rows = is_early or (scene.ranks.any(self.offenders.wants_search(scene, symptom, count)))
        if not (reproduced or with_rows or count.bit_count() == 1):
            return None
        diagnosis = self._replay(scene, reproduced or reproduce(scene), with_rows)
        if with_rows:
            self.offenders.note(diagnosis, symptom, is_own=diagnosis.rank == scene.ranks.rank, scene=scene)
        if diagnosis.finding is not None and diagnosis.finding.key not in self._known:
            self._known.add(diagnosis.finding.key)
            self._symptoms[symptom] = 1
            if (key := diagnosis.finding.key) not in self.explained:
                diagnosis = self._safely(partial(with_insight, diagnosis, scene, self.is_diverging())) or diagnosis
                self._insights[key] = diagnosis.insight
        return diagnosis

    def for_last_report(self, diagnosis: Diagnosis, scene: Scene) -> Diagnosis:
        """Complete the diagnosis of the step that ends a run, which must not be a bare repeat."""
        if diagnosis.unknown is Unknown.REPEAT:
            result = reproduce(scene)
            diagnosis = self._replay(scene, result, with_rows=False)
        known = diagnosis.finding and self._insights.get(diagnosis.finding.key)
        if not known or known is diagnosis.insight:
            return diagnosis
        # The first report's cause and patch were found with other weights and another batch.
        return (
            self._safely(partial(with_insight, diagnosis, scene, known.is_diverging or self.is_diverging()))
            or diagnosis
        )

    def name_input(self, scene: Scene, found: BadInput) -> Diagnosis:
        """Blame a non-finite input without a replay."""
        own = None
        if found.rank == scene.ranks.rank:
            scene, asks_loader = replace(scene, index=found.index), self.why_no_replay is not Unknown.NOT_ASKED
            own = self._safely(lambda: _of_input(scene, found.path, found.kind, asks_loader))
        return scene.ranks.gather(own)[found.rank] or Diagnosis(unknown=Unknown.FAILED)

    def _replay(self, scene: Scene, result: Attempt, with_rows: bool) -> Diagnosis:
        ranks = scene.ranks
        if result.check is None and result.error is not None and not isinstance(result.error, NotKept):
            self.on_error("replay a bad step", result.error)
        by_rank = ranks.gather(self._safely(lambda: diagnosis_of(result, scene)) or Diagnosis(unknown=Unknown.FAILED))
        diagnosis = replace(min(by_rank, key=_precedence), uses_half=ranks.any(result.uses_half))
        if diagnosis.finding is None or not with_rows:
            return diagnosis
        searched = None
        if ranks.rank == diagnosis.rank:
            searched = self._safely(lambda: with_rows_found(diagnosis, scene, result))
            _ask_for_probe(ranks, False)
        else:
            while _is_probe_wanted(ranks):  # the guilty rank's step may hold a collective
                attempt(scene, Variation(trace=False))
        return ranks.gather(searched)[diagnosis.rank] or diagnosis

    def _safely(self, work: Callable[[], T]) -> T | None:
        try:
            return work()
        except Exception as error:
            self.on_error("finish a diagnosis", error)
            return None


def diagnosis_of(result: Attempt, scene: Scene) -> Diagnosis:
    """Return what one traced replay shows on this rank, without searching for rows."""
    rank = scene.ranks.rank
    if result.check is None and isinstance(result.error, NotKept):
        return Diagnosis(unknown=Unknown.REPLAY_RAISED, not_kept=result.error)
    if result.check is None and result.error is not None:
        return Diagnosis(unknown=Unknown.REPLAY_RAISED, error=f"{result.error!r:.300}")
    if result.check is None:
        unknown = Unknown.ONLY_COMPILED if is_compiled(scene.model.modules) else Unknown.NOT_REPRODUCED
        is_whole = scene.suspect.extent is Extent.WHOLE_STEP
        return Diagnosis(reproduced=False, unknown=unknown if is_whole else Unknown.OUTSIDE_MODEL)
    if result.largest is not None:
        return Diagnosis(NormFinding(result.largest), rank, reproduced=True)
    if result.origin is None or result.reach is None:
        return Diagnosis(reproduced=True, unknown=Unknown.NOT_TRACED)
    root = result.origin.root
    if root.source == "unseen":
        return Diagnosis(reproduced=True, unknown=Unknown.UNSEEN_WRITE)
    if root.source != "input" or root.tensor is None:
        return Diagnosis(TracedFinding(result.origin, result.reach, result.masks), rank, reproduced=True)
    return replace(_of_input(scene, root.tensor, root.kind), reproduced=True)


def with_rows_found(diagnosis: Diagnosis, scene: Scene, failure: Attempt) -> Diagnosis:
    """Search for the guilty rows by replay. The other ranks must answer each request for a probe."""

    def probe(variation: Variation) -> Attempt:
        _ask_for_probe(scene.ranks, True)
        return attempt(scene, replace(variation, fill=failure.fill))

    if diagnosis.finding is None or diagnosis.finding.phase in ("parameter", "buffer"):
        return diagnosis
    if scene.suspect.extent is Extent.SOME_CALLS:
        return diagnosis if diagnosis.rows.rows else replace(diagnosis, rows=Rows(RowBasis.OUTSIDE_CALL))
    rows = RowFinder(scene).search(failure, probe)
    return diagnosis if diagnosis.rows.rows and not rows.rows else replace(diagnosis, rows=rows)


def _of_input(scene: Scene, path: str, kind: Kind, asks_loader: bool = True) -> Diagnosis:
    tensors = batches.tensors_in(scene.suspect.batch)
    tensor = tensors.get(path)
    if (path, kind == "NaN") in scene.usual_inputs:  # then most of the rows with such a value are innocent
        rows = Rows(RowBasis.USUAL_INPUT)
    else:
        rows = Rows() if tensor is None else RowFinder(scene, asks_loader).holding(path, tensor)
    finding = replace(InputFinding.of(path, kind, tensor), family=_without_list_position(path, tensors))
    return Diagnosis(finding, scene.ranks.rank, rows)


def _without_list_position(path: str, tensors: dict[str, Tensor]) -> str:
    """Leave out each index of a path whose list holds the same kind of tensor again and again, one for each sample."""
    for index in reversed(list(re.finditer(r"\[\d+\]", path))) if path in tensors else ():
        before, after = path[: index.start()], re.sub(r"\[\]", "[0]", path[index.end() :])
        siblings = [tensors.get(f"{before}[{number}]{after}") for number in range(3)]
        kinds = {None if tensor is None else (tensor.dtype, tensor.dim()) for tensor in siblings}
        is_nested_pair = before != "batch" and siblings[2] is None and len(kinds) == 2
        is_tuple_of_fields = before == "batch" and f"batch[7]{after}" not in tensors
        if (len(kinds) == 1 or is_nested_pair) and siblings[1] is not None and not is_tuple_of_fields:
            path = f"{before}[]{path[index.end() :]}"
    return path


def _ask_for_probe(ranks: Ranks, is_wanted: bool) -> None:
    ranks.any(is_wanted)


def _is_probe_wanted(ranks: Ranks) -> bool:
    return ranks.any(False)


def _precedence(diagnosis: Diagnosis) -> tuple[float, float]:
    """Order the ranks' diagnoses: the earliest NaN, then the largest finite norm, then a rank that can't tell."""
    finding = diagnosis.finding
    if finding is None:
        return (3, (True, None, False).index(diagnosis.reproduced))
    if isinstance(finding, NormFinding):
        return (2, -finding.largest.norm)
    return (1 if finding.phase == "backward" else 0, 0)
