"""Naming the culprit that a traced replay, a live trace or a spike shows."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from lightning_nanguard._diagnosis.findings import (
    Diagnosis,
    InputFinding,
    NormFinding,
    RowBasis,
    Rows,
    SpikeFinding,
    TracedFinding,
    Unknown,
)
from lightning_nanguard._diagnosis.inputs import UNCONFIRMED_INPUT, diagnose_input, with_loader_examined
from lightning_nanguard._diagnosis.rows import plain_index
from lightning_nanguard._monitor.failure import Spike
from lightning_nanguard._monitor.history import GRADIENT_NORM, LOSS, RunUp
from lightning_nanguard._monitor.window import MicroBatch, NotKept
from lightning_nanguard._replay.recorded_step import RecordedStep
from lightning_nanguard._replay.replay import ReplayConfig, ReplayResult, Status
from lightning_nanguard._replay.replayer import Replayer
from lightning_nanguard._utils import batches
from lightning_nanguard._utils.step import Extent
from lightning_nanguard._utils.tensors import nonfinite_kind

# What one traced replay shows, and which rank's finding counts.


def diagnosis_of(result: ReplayResult, replayer: Replayer) -> Diagnosis:
    """Return what one traced replay shows on this rank, without searching for rows."""
    diagnosis = _read_replay(result, replayer.recorded, replayer.rank)
    return replace(
        diagnosis, uses_half=result.uses_half, has_drawn=result.has_drawn, draws=result.draws, op_names=result.op_names
    )


def _read_replay(result: ReplayResult, recorded: RecordedStep, rank: int) -> Diagnosis:
    if result.is_cut_short:
        return Diagnosis(unknown=Unknown.EFFECT)
    if result.check is None and isinstance(result.error, NotKept):
        return Diagnosis(unknown=Unknown.REPLAY_RAISED, not_kept=result.error)
    if result.check is None and result.error is not None:
        return Diagnosis(unknown=Unknown.REPLAY_RAISED, error=f"{result.error!r:.300}")
    if result.check is None:
        is_whole = recorded.suspect.extent is Extent.WHOLE_STEP
        return Diagnosis(reproduced=False, unknown=Unknown.NOT_REPRODUCED if is_whole else Unknown.OUTSIDE_MODEL)
    if result.largest is not None:
        return Diagnosis(NormFinding(result.largest), rank, reproduced=True)
    if result.origin is None or result.reach is None:
        return Diagnosis(reproduced=True, unknown=Unknown.NOT_TRACED)
    root = result.origin.root
    if root.source == "unseen":
        return Diagnosis(reproduced=True, unknown=Unknown.UNSEEN_WRITE)
    if root.source != "input" or root.tensor is None:
        return Diagnosis(TracedFinding(result.origin, result.reach, result.masks), rank, reproduced=True)
    return replace(diagnose_input(recorded, rank, root.tensor, root.kind), reproduced=True)


def precedence(diagnosis: Diagnosis) -> tuple[float, float]:
    """Order the ranks' diagnoses: the earliest NaN, then the largest finite norm, then a rank that can't tell."""
    finding = diagnosis.finding
    if finding is None:
        return (3, (True, None, False).index(diagnosis.reproduced))
    if isinstance(finding, NormFinding):
        return (2, -finding.largest.norm)
    return (1 if finding.phase == "backward" else 0, 0)


# Faults that a replay of the model's calls misses: what a live trace saw, and what the loader's batch holds.

_TASK = "finish a diagnosis"


def drawn_for(micro: MicroBatch) -> tuple[int | str, ...]:
    """Return the dataset's index of every sample in a batch, if they were recorded."""
    batch_indices = micro.source_batch.batch_indices
    return (
        () if batch_indices is None or batch_indices.indices is None else tuple(map(plain_index, batch_indices.indices))
    )


def with_live_trace(replayer: Replayer, replayed: Diagnosis) -> Diagnosis:
    """Prefer the op that the live step was seen to fail at, where a replay of the model's calls has missed it."""
    recorded = replayer.recorded

    def from_trace() -> Diagnosis | None:
        trace = next(
            (micro.live_trace for micro in recorded.window[recorded.index :] if micro.live_trace is not None), None
        )
        rows = Rows(RowBasis.OUTSIDE_CALL, drawn=drawn_for(recorded.suspect))
        return trace and replace(diagnosis_of(trace, replayer), rows=rows)

    live = min(filter(None, replayer.ask_each(_TASK, from_trace)), key=precedence, default=None)
    if live is None or not isinstance(live.finding, TracedFinding):
        return replayed
    is_other_op = (
        replayed.finding and live.finding.origin.root.source == "op" and live.finding.key != replayed.finding.key
    )
    rows = replayed.rows if isinstance(replayed.finding, InputFinding) else live.rows
    is_news = replayed.finding is None or is_other_op
    return replace(live, rows=rows, reproduced=None, is_from_live_trace=True) if is_news else replayed


def in_loaded_batch(replayer: Replayer, diagnosis: Diagnosis) -> Diagnosis:
    """Blame a non-finite field that the model never got, such as a label, where nothing else explains a step."""
    finding = diagnosis.finding
    recorded = replayer.recorded
    is_from_outside = isinstance(finding, TracedFinding) and (
        finding.origin.root.source == "external" or (finding.origin.root.parent or finding.origin).source == "external"
    )
    if finding is not None and not is_from_outside:
        return diagnosis

    def own() -> Diagnosis | None:
        loaded = recorded.suspect.loaded
        if loaded is None or not loaded.nonfinite:
            return None
        path = loaded.nonfinite[0]
        its_recorded = replace(recorded, window=[loaded.micro], index=0, good=None, usual_inputs=())
        kind = nonfinite_kind(batches.tensors_in(loaded.micro.batch)[path]) or "NaN"
        found = with_loader_examined(diagnose_input(its_recorded, replayer.rank, path, kind), its_recorded)
        return found if is_from_outside else replace(found, notes=(UNCONFIRMED_INPUT,))

    return next(filter(None, replayer.ask_each(_TASK, own)), diagnosis)


# Finding the batch behind a spike.

_SPIKE_TASK = "find the batch behind a spike"
Ranking = list[tuple[float, int, int]]
"""A figure, a rank and the index of a micro-batch."""


def locate_spike(
    replayer: Replayer, spike: Spike, losses: Sequence[tuple[float, int]], run_up: RunUp, may_replay: bool
) -> tuple[Diagnosis, int]:
    """Return a spike's diagnosis and its micro-batch. ``losses`` has this rank's, each with its micro-batch."""
    recorded = replayer.recorded
    figure = LOSS
    may_replay = may_replay and all(replayer.ask_each(_SPIKE_TASK, lambda: recorded.suspect.extent.has_loss))
    by_rank = replayer.ask_each(_SPIKE_TASK, lambda: losses)
    ranking = [(loss, rank, index) for rank, own in enumerate(by_rank) for loss, index in own or ()]
    # Under sharding a replay gives each rank a part of the sum, and not its own batch's gradient.
    is_by_norm = spike.name == GRADIENT_NORM and len(ranking) > 1 and may_replay and not recorded.model.is_sharded
    if is_by_norm and (norms := replayer.run_search(_SPIKE_TASK, partial(_gradient_norms, replayer))):
        ranking = norms
        figure = GRADIENT_NORM
    (value, rank, index), *others = sorted(ranking, reverse=True)
    own = replayer.ask_each(_SPIKE_TASK, lambda: (drawn_for(recorded.window[index]), run_up.grown_most()))
    drawn, block = own[rank] or ((), None)
    finding = SpikeFinding(spike, figure, value, others[0][0] if others else None, block)
    if may_replay and (spike.name == LOSS or not recorded.model.is_sharded):
        answer = replayer.run_search(_SPIKE_TASK, lambda: replayer.run(ReplayConfig(index=index)).by_rank[rank])
        if answer is not None and answer.status is Status.PASSED:
            finding = replace(finding, replayed=figure_of(answer, spike.name))
    return Diagnosis(finding, rank, Rows(drawn=drawn if finding.is_sure else ())), index


def figure_of(replay_result: ReplayResult, name: str) -> float:
    return replay_result.loss if name == LOSS else replay_result.grad_norm


def _gradient_norms(replayer: Replayer) -> Ranking:
    """Return the norm that each batch gives by itself, if every replay can tell."""
    ranking: Ranking = []
    for index in range(len(replayer.recorded.window)):
        answer = replayer.run(ReplayConfig(index=index))
        if not answer.passed or not all(replay_result.grad_norm for replay_result in answer.by_rank):
            return []
        ranking += [(replay_result.grad_norm, rank, index) for rank, replay_result in enumerate(answer.by_rank)]
    return ranking
