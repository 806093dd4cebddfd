"""Looking behind a new culprit: the cause of its bad operand, and which fixes pass a replay."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from torch.nn.attention import SDPBackend, sdpa_kernel

from lightning_nanguard.base import batches
from lightning_nanguard.base.precision import in_float32
from lightning_nanguard.diagnosis.findings import Cause, Diagnosis, RowBasis, TracedFinding
from lightning_nanguard.diagnosis.patches.trials import find_patch
from lightning_nanguard.diagnosis.rows.finder import RowFinder
from lightning_nanguard.rerun.replay import Request
from lightning_nanguard.rerun.replayer import Replayer
from lightning_nanguard.rerun.scene import Scene
from lightning_nanguard.rerun.tracing.lineage import Ancestor, symptom_of, trace_back
from lightning_nanguard.rerun.tracing.origins import Origin


def with_insight(diagnosis: Diagnosis, replayer: Replayer, is_diverging: bool = False) -> Diagnosis:
    """Add what further replays show of an op. ``is_diverging`` says that the loss or the gradients grew before."""
    finding, scene = diagnosis.finding, replayer.scene
    if not isinstance(finding, TracedFinding) or finding.origin.root.site is None or scene.model.is_sharded:
        return diagnosis
    origin, has_loss = finding.origin.root, scene.suspect.extent.has_loss  # else no replay shows that a step is finite
    is_diverging |= scene.has_trained and diagnosis.rows.basis is RowBasis.EVERY_ROW
    wide = replayer.run(Request(in_float64=True))
    fails_in_float64 = wide.failed if all(attempt.is_faithful for attempt in wide.by_rank) else None
    cause = _cause_of(origin, replayer, fails_in_float64)
    is_hidden_by_edit = cause is not None and (
        cause.kind in ("cancellation", "weights") or (is_diverging and cause.symptom == "large")
    )
    good = _good_batch(scene, diagnosis) if has_loss and not is_hidden_by_edit else None
    return replace(
        diagnosis,
        has_insight=True,
        cause=cause,
        fails_in_float64=fails_in_float64,
        patch=None if good is None else find_patch(origin, replayer, good),
        cures=tuple(_cures(diagnosis, origin, replayer)) if has_loss else (),
        is_diverging=is_diverging and cause is not None and cause.symptom == "large" and cause.kind != "data",
    )


def _cause_of(origin: Origin, replayer: Replayer, fails_in_float64: bool | None) -> Cause | None:
    found = symptom_of(origin)
    if found is None:
        return None
    position, symptom = found
    operands = replayer.run(Request(trace=True, history_of=origin.key, with_earlier_batches=True)).own.operands
    operand = operands[position] if position < len(operands) else None
    if operand is None:
        return None
    source = trace_back(operand, symptom)
    if source.tensor is not None:
        has_grown = source.source == "parameter" and symptom == "large"
        is_data = source.source == "input" and (symptom != "large" or _is_unusual(source, replayer.scene))
        kind: Any = "data" if is_data else "weights" if has_grown else "op"
        return Cause(symptom, kind, tensor=source.tensor, peak=source.peak)
    if source.site is None:
        return None
    event = None if symptom == "large" else source.event
    # Equal values cancel in any precision, and that is no fault of rounding.
    if event in ("cancellation", "rounding") and symptom == "zero" and fails_in_float64 is not False:
        event = None
    return Cause(symptom, event or "op", source.site, peak=source.peak)


def _is_unusual(source: Ancestor, scene: Scene) -> bool:
    """Say whether an input is far larger than it was in a good batch."""
    usual = batches.tensors_in(scene.good and scene.good.batch).get(source.tensor or "")
    return usual is not None and usual.numel() > 0 and source.peak > 10 * float(usual.detach().abs().max())


def _good_batch(scene: Scene, diagnosis: Diagnosis) -> Request | None:
    """Return the request for a good batch. Before there is one, the bad one without its guilty rows stands in."""
    if scene.good is not None:
        return Request(on_good_batch=True)
    rest = RowFinder(scene).without(diagnosis.rows) if diagnosis.rows.rows else None
    return None if rest is None else Request(batch=rest.batch)


def _cures(diagnosis: Diagnosis, origin: Origin, replayer: Replayer) -> Iterator[Any]:
    if diagnosis.uses_half and passes_in_float32(replayer):
        yield "float32"
    if "scaled_dot_product" in (origin.op or "") and replayer.run(Request(change=_with_plain_attention)).passed:
        yield "math_attention"


def passes_in_float32(replayer: Replayer) -> bool:
    """Say whether the step is finite with the whole model in float32."""
    return replayer.scene.model.root is not None and replayer.run(Request(change=_all_in_float32)).passed


def _all_in_float32(scene: Scene) -> AbstractContextManager[Any]:
    # The root's children too, for a step that calls them itself.
    return in_float32(scene.model, {name: True for name in scene.model.module_names.values() if "." not in name})


def _with_plain_attention(scene: Scene) -> AbstractContextManager[Any]:
    return sdpa_kernel(SDPBackend.MATH)
