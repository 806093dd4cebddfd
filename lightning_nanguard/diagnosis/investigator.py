"""Finding the culprit of a bad step, and deciding which steps are worth replays."""

import re
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from lightning_nanguard._compat.torch import is_compiled
from lightning_nanguard.base import batches
from lightning_nanguard.base.step import Extent
from lightning_nanguard.base.tensors import Kind
from lightning_nanguard.checks.failure import BadInput, Failure
from lightning_nanguard.checks.window import MicroBatch, NotKept
from lightning_nanguard.diagnosis.book import ALWAYS_REPLAYED, FaultBook, Offenders, Searches, is_worth_a_replay
from lightning_nanguard.diagnosis.findings import (
    Diagnosis,
    InputFinding,
    NormFinding,
    RowBasis,
    Rows,
    TracedFinding,
    Unknown,
)
from lightning_nanguard.diagnosis.insights import with_insight
from lightning_nanguard.diagnosis.rows.finder import RowFinder, plain_index
from lightning_nanguard.rerun.replay import Attempt
from lightning_nanguard.rerun.replayer import Replayer
from lightning_nanguard.rerun.scene import Scene

_TASK = "finish a diagnosis"


class Investigator:
    """Diagnoses a run's bad steps. Every rank makes the same calls, and gets the same answers."""

    def __init__(self, why_no_replay: Unknown | None, book: FaultBook, searches: Searches) -> None:
        self.why_no_replay, self.book = why_no_replay, book
        self.may_replay = why_no_replay is None
        self.offenders = Offenders(searches)
        self._had_insight: dict[str, bool] = {}
        """By the key of each culprit that this run has looked behind, whether the run was diverging then."""

    def diagnose(
        self, replayer: Replayer, failure: Failure, reproduced: Attempt | None = None, is_diverging: bool = False
    ) -> Diagnosis:
        """Return what caused a failure. ``reproduced`` is a traced replay that has been made already."""
        scene = replayer.scene
        diagnosis = self._from_record(replayer, failure, reproduced)
        finding = diagnosis.finding
        if finding is not None and diagnosis.reproduced and self.book.is_first("insight", finding.key):
            diagnosis = self._with_insight(replayer, diagnosis, is_diverging)
        return diagnosis if scene.suspect.extent is Extent.WHOLE_STEP else _with_live_trace(replayer, diagnosis)

    def for_last_report(self, replayer: Replayer, diagnosis: Diagnosis, is_diverging: bool) -> Diagnosis:
        """Complete the diagnosis of the step that ends a run, which must not be a bare repeat."""
        if diagnosis.unknown is Unknown.REPEAT:
            diagnosis = _from_replay(replayer, replayer.reproduce().own, with_rows=False)
        if diagnosis.finding is None or diagnosis.has_insight or diagnosis.finding.key not in self._had_insight:
            return diagnosis
        # The first report's cause and patch were found with other weights and another batch.
        return self._with_insight(replayer, diagnosis, is_diverging or self._had_insight[diagnosis.finding.key])

    def name_input(self, replayer: Replayer, found: BadInput) -> Diagnosis:
        """Blame a non-finite input without a replay."""
        scene, asks_loader = replace(replayer.scene, index=found.index), self.why_no_replay is not Unknown.NOT_ASKED
        search = partial(_of_input, scene, found.rank, found.path, found.kind, asks_loader)
        return replayer.leads(_TASK, search, found.rank) or Diagnosis(unknown=Unknown.FAILED)

    def _from_record(self, replayer: Replayer, failure: Failure, reproduced: Attempt | None) -> Diagnosis:
        has_trained = replayer.scene.has_trained
        suspects = [found for found in failure.inputs if found.index == failure.index and found.is_suspect]
        # A first -inf may be a padding mask, and before the first good batch anything may be deliberate.
        certain = [found for found in suspects if found.kind != "-Inf" and has_trained and not reproduced]
        if not certain and self.may_replay:
            diagnosis = self._from_replay_or_memory(replayer, (failure.sign, hash(failure.parameters)), reproduced)
            is_answer = diagnosis is not None and (diagnosis.finding or diagnosis.reproduced is not None)
            if diagnosis is not None and (is_answer or not (suspects or failure.largest)):
                return diagnosis
        named = [found for found in certain or suspects if has_trained or found.kind == "NaN"]
        if named:
            return self.name_input(replayer, named[0])
        if failure.check == "grad_norm" and failure.largest is not None:
            return Diagnosis(NormFinding(failure.largest), failure.largest.rank)
        return Diagnosis(unknown=self.why_no_replay or Unknown.REPEAT)

    def _from_replay_or_memory(self, replayer: Replayer, symptom: Any, reproduced: Attempt | None) -> Diagnosis | None:
        """Diagnose a step unless it is a repeat that is not worth the time."""
        scene, count = replayer.scene, self.book.count("symptom", symptom)
        with_rows = count <= ALWAYS_REPLAYED
        if not with_rows and not reproduced:
            recalled = replayer.ask_each(_TASK, partial(self.offenders.recall, scene, symptom))
            if any(recalled):
                return next(filter(None, recalled))
        with_rows = with_rows or any(
            replayer.ask_each(_TASK, partial(self.offenders.wants_search, scene, symptom, count))
        )
        if not (reproduced or with_rows or is_worth_a_replay(count)):
            return None
        diagnosis = _from_replay(replayer, reproduced or replayer.reproduce().own, with_rows)
        if with_rows:
            self.offenders.note(diagnosis, symptom, is_own=diagnosis.rank == replayer.rank, scene=scene)
        if diagnosis.finding is not None and self.book.is_first("finding", diagnosis.finding.key):
            self.book.counts["symptom", symptom] = 1
        return diagnosis

    def _with_insight(self, replayer: Replayer, diagnosis: Diagnosis, is_diverging: bool) -> Diagnosis:
        assert diagnosis.finding is not None
        found = replayer.leads(_TASK, partial(with_insight, diagnosis, replayer, is_diverging), diagnosis.rank)
        self._had_insight[diagnosis.finding.key] = found is not None and found.is_diverging
        return found or diagnosis


def _from_replay(replayer: Replayer, result: Attempt, with_rows: bool) -> Diagnosis:
    """Choose among the ranks' results of a traced replay, and have the guilty rank search for the rows."""
    if result.check is None and result.error is not None and not isinstance(result.error, NotKept):
        replayer.on_error("replay a bad step", result.error)
    by_rank = [
        own or Diagnosis(unknown=Unknown.FAILED)
        for own in replayer.ask_each(_TASK, partial(diagnosis_of, result, replayer))
    ]
    diagnosis = replace(min(by_rank, key=_precedence), uses_half=any(own.uses_half for own in by_rank))
    if diagnosis.finding is None or not with_rows:
        return diagnosis
    return replayer.leads(_TASK, partial(with_rows_found, diagnosis, replayer, result), diagnosis.rank) or diagnosis


def _with_live_trace(replayer: Replayer, replayed: Diagnosis) -> Diagnosis:
    """Prefer the op that the live step was seen to fail at, where a replay of the model's calls has missed it."""
    scene = replayer.scene

    def from_trace() -> Diagnosis | None:
        trace = next((micro.live_trace for micro in scene.window[scene.index :] if micro.live_trace is not None), None)
        draw = scene.suspect.draw
        drawn = () if draw is None or draw.indices is None else tuple(map(plain_index, draw.indices))
        return trace and replace(diagnosis_of(trace, replayer), rows=Rows(RowBasis.OUTSIDE_CALL, drawn=drawn))

    live = min(filter(None, replayer.ask_each(_TASK, from_trace)), key=_precedence, default=None)
    if live is None or not isinstance(live.finding, TracedFinding):
        return replayed
    is_other_op = (
        replayed.finding and live.finding.origin.root.source == "op" and live.finding.key != replayed.finding.key
    )
    rows = replayed.rows if isinstance(replayed.finding, InputFinding) else live.rows
    is_news = replayed.finding is None or is_other_op
    return replace(live, rows=rows, reproduced=None, is_from_live_trace=True) if is_news else replayed


def diagnosis_of(result: Attempt, replayer: Replayer) -> Diagnosis:
    """Return what one traced replay shows on this rank, without searching for rows."""
    return replace(_read_replay(result, replayer.scene, replayer.rank), uses_half=result.uses_half)


def _read_replay(result: Attempt, scene: Scene, rank: int) -> Diagnosis:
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
    return replace(_of_input(scene, rank, root.tensor, root.kind), reproduced=True)


def with_rows_found(diagnosis: Diagnosis, replayer: Replayer, failure: Attempt) -> Diagnosis:
    """Search for the guilty rows by replay."""
    scene = replayer.scene
    if diagnosis.finding is None or diagnosis.finding.phase in ("parameter", "buffer"):
        return diagnosis
    if scene.suspect.extent is Extent.SOME_CALLS:
        return diagnosis if diagnosis.rows.rows else replace(diagnosis, rows=Rows(RowBasis.OUTSIDE_CALL))
    rows = RowFinder(scene).search(failure, replayer)
    return diagnosis if diagnosis.rows.rows and not rows.rows else replace(diagnosis, rows=rows)


def _of_input(scene: Scene, rank: int, path: str, kind: Kind, asks_loader: bool = True) -> Diagnosis:
    tensors = batches.tensors_in(scene.suspect.batch)
    tensor = tensors.get(path)
    if (path, kind == "NaN") in scene.usual_inputs:  # then most of the rows with such a value are innocent
        rows = Rows(RowBasis.USUAL_INPUT)
    else:
        rows = Rows() if tensor is None else RowFinder(scene, asks_loader).holding(path, tensor)
    family = _without_list_position(path, tensors, _is_list_of_samples(scene.suspect))
    finding = replace(InputFinding.of(path, kind, tensor), family=family)
    return Diagnosis(finding, rank, rows)


def _is_list_of_samples(micro: MicroBatch) -> bool:
    """Tell a batch with one item for each sample from one with an item for each field, such as ``(x, y)``."""
    batch, draw = micro.batch, micro.draw
    if not isinstance(batch, list | tuple):
        return False
    if draw is not None and draw.indices is not None:
        return not draw.is_stacked and len(batch) == len(draw.indices)
    # Without a loader to ask, go by shapes: fields all have one row for each sample.
    return len({tensor.shape[:1] for tensor in batches.tensors_in(batch).values() if tensor.dim()}) > 1


def _without_list_position(path: str, tensors: dict[str, Tensor], is_list_of_samples: bool) -> str:
    """Leave out each index of a path whose list holds the same kind of tensor again and again, one for each sample."""
    for index in reversed(list(re.finditer(r"\[\d+\]", path))) if path in tensors else ():
        before, after = path[: index.start()], re.sub(r"\[\]", "[0]", path[index.end() :])
        siblings = [tensors.get(f"{before}[{number}]{after}") for number in range(3)]
        kinds = {None if tensor is None else (tensor.dtype, tensor.dim()) for tensor in siblings}
        is_nested_pair = before != "batch" and siblings[2] is None and len(kinds) == 2
        is_tuple_of_fields = before == "batch" and not is_list_of_samples
        if (len(kinds) == 1 or is_nested_pair) and siblings[1] is not None and not is_tuple_of_fields:
            path = f"{before}[]{path[index.end() :]}"
    return path


def _precedence(diagnosis: Diagnosis) -> tuple[float, float]:
    """Order the ranks' diagnoses: the earliest NaN, then the largest finite norm, then a rank that can't tell."""
    finding = diagnosis.finding
    if finding is None:
        return (3, (True, None, False).index(diagnosis.reproduced))
    if isinstance(finding, NormFinding):
        return (2, -finding.largest.norm)
    return (1 if finding.phase == "backward" else 0, 0)
