"""Looking behind a new culprit: the cause of its bad operand, and which fixes pass a replay.

Every rank must make the same calls.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from torch.nn.attention import SDPBackend, sdpa_kernel

from lightning_nanguard.base import batches
from lightning_nanguard.diagnosis.attempts import Variation, attempt
from lightning_nanguard.diagnosis.findings import Cause, Diagnosis, Insight, RowBasis, TracedFinding
from lightning_nanguard.diagnosis.patches.trials import find_patch
from lightning_nanguard.diagnosis.repairs import passes, passes_in_float32
from lightning_nanguard.diagnosis.rows.finder import RowFinder
from lightning_nanguard.diagnosis.tracing.lineage import symptom_of, trace_back
from lightning_nanguard.diagnosis.tracing.origins import Origin
from lightning_nanguard.rerun.float64 import with_float64_weights
from lightning_nanguard.rerun.scene import Scene


def with_insight(diagnosis: Diagnosis, scene: Scene, is_diverging: bool = False) -> Diagnosis:
    """Add what further replays show of an op. ``is_diverging`` says that the loss or the gradients grew before."""
    finding = diagnosis.finding
    if not isinstance(finding, TracedFinding) or finding.origin.root.site is None or scene.model.is_sharded:
        return diagnosis
    origin = finding.origin.root
    is_diverging |= scene.has_trained and diagnosis.rows.basis is RowBasis.EVERY_ROW
    has_loss = not scene.ranks.any(not scene.suspect.extent.has_loss)  # else no replay shows that a step is finite
    fails_in_float64 = _fails_in_float64(scene)
    cause = scene.ranks.gather(_cause_of(origin, scene, fails_in_float64))[diagnosis.rank]
    # An edit would only hide these.
    is_hidden_by_edit = cause is not None and (
        cause.kind in ("cancellation", "weights") or (is_diverging and cause.symptom == "large")
    )
    may_edit = has_loss and not is_hidden_by_edit
    patch = find_patch(origin, _with_good_batch(scene, diagnosis), diagnosis.rank) if may_edit else None
    cures = tuple(_cures(diagnosis, origin, scene)) if has_loss else ()
    is_diverging &= cause is not None and cause.symptom == "large" and cause.kind != "data"
    return replace(diagnosis, insight=Insight(cause, fails_in_float64, patch, cures, is_diverging))


def _fails_in_float64(scene: Scene) -> bool | None:
    widen = partial(with_float64_weights, scene.model)
    result = attempt(scene, Variation(in_float64=True, other_weights=widen))
    has_failed = result.check is not None or type(result.error) is scene.raised
    failed, broken, unfaithful = scene.ranks.sum([has_failed, result.error is not None, not result.is_faithful])
    return None if unfaithful else True if failed else None if broken else False


def _cause_of(origin: Origin, scene: Scene, fails_in_float64: bool | None) -> Cause | None:
    found = symptom_of(origin)
    if found is None:
        return None
    position, symptom = found
    operands = attempt(scene, Variation(history_of=origin, with_earlier_batches=True)).operands
    operand = operands[position] if position < len(operands) else None
    if operand is None:
        return None
    source = trace_back(operand, symptom)
    if source.tensor is not None:
        has_grown = source.source == "parameter" and symptom == "large"
        is_data = source.source == "input" and (symptom != "large" or _is_unusual(source.tensor, source.peak, scene))
        kind: Any = "data" if is_data else "weights" if has_grown else "op"
        return Cause(symptom, kind, tensor=source.tensor, peak=source.peak)
    if source.site is None:
        return None
    event = None if symptom == "large" else source.event
    # Equal values cancel in any precision, and that is no fault of rounding.
    if event in ("cancellation", "rounding") and symptom == "zero" and fails_in_float64 is not False:
        event = None
    return Cause(symptom, event or "op", source.site, peak=source.peak)


def _is_unusual(path: str, peak: float, scene: Scene) -> bool:
    """Say whether an input is far larger than it was in a good batch."""
    usual = batches.tensors_in(scene.good and scene.good.batch).get(path)
    return usual is not None and usual.numel() > 0 and peak > 10 * float(usual.detach().abs().max())


def _with_good_batch(scene: Scene, diagnosis: Diagnosis) -> Scene:
    """Where no batch has been good yet, let the bad one without its guilty rows stand for one."""
    if scene.good is not None or not diagnosis.rows.rows or scene.ranks.size > 1:
        return scene
    return replace(scene, good=RowFinder(scene).without(diagnosis.rows))


def _cures(diagnosis: Diagnosis, origin: Origin, scene: Scene) -> Iterator[Any]:
    if diagnosis.uses_half and passes_in_float32(scene):
        yield "float32"
    if "scaled_dot_product" in (origin.op or ""):
        plain_attention = partial(sdpa_kernel, SDPBackend.MATH)
        if passes(scene, Variation(trace=False, with_edit=plain_attention)):
            yield "math_attention"
