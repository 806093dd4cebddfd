"""Turning what was found into a Culprit, with the evidence in words."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_nanguard import batches
from lightning_nanguard.checks.failure import Poison
from lightning_nanguard.diagnosis.hints import STATE_HINTS, hint_for
from lightning_nanguard.diagnosis.operands import Operand
from lightning_nanguard.diagnosis.origins import Origin
from lightning_nanguard.diagnosis.provenance import nonfinite
from lightning_nanguard.diagnosis.replay import Attempt, Scene
from lightning_nanguard.diagnosis.rows import Rows, rows_of_input
from lightning_nanguard.diagnosis.sites import Line, Site
from lightning_nanguard.incident import Culprit, Phase
from lightning_nanguard.model import ModelIndex
from lightning_nanguard.tensors import Kind, comparable, describe

Evidence = tuple[str, str]
_NOT_COMPUTED = {"uninitialized": "left uninitialised", "constant": "filled in as a constant"}


def of_attempt(attempt: Attempt, scene: Scene) -> Culprit | None:
    model, rank = scene.model, scene.ranks.rank
    if attempt.largest is not None:
        return of_norm(*attempt.largest, rank, model)
    if attempt.origin is None:
        return None
    origin = attempt.origin.root
    if origin.tensor is not None and origin.source == "input":
        culprit = of_input(scene.window[scene.index].batch, origin.tensor, origin.kind, rank)
        # Where good batches hold such values too, most of the rows with one are innocent.
        is_usual = (origin.tensor, origin.kind == "NaN") in scene.usual_inputs
        return with_rows(culprit, Rows()) if is_usual else culprit
    if origin.tensor is not None:
        phase: Phase = "buffer" if origin.source == "buffer" else "parameter"
        why = ("Why", f"it holds {origin.kind} at {list(origin.first_index)}, which reached {attempt.reached}")
        module, hint = model.owner_of(origin.tensor), STATE_HINTS["initial"]
        return Culprit(phase=phase, module=module, tensor=origin.tensor, rank=rank, hint=hint, evidence=(why,))
    site = origin.site
    assert site is not None
    line = site.lines[0] if site.lines else site.library
    return Culprit(
        phase=site.phase,
        module=site.module,
        op=_op_name(origin),
        file=line and line.file,
        line=line and line.number,
        rank=rank,
        hint=hint_for(origin, loss_is_finite=attempt.check == "gradient"),
        evidence=(*_places(site), ("Why", _why(origin)), ("Path", _path(attempt)), *_ignored(attempt)),
    )


def of_input(batch: Any, path: str, kind: Kind, rank: int) -> Culprit:
    tensor = batches.tensors_in(batch).get(path)
    if tensor is None:
        return Culprit(phase="input", tensor=path, rank=rank, hint=STATE_HINTS["input"])
    bad = nonfinite(comparable(tensor.detach()))
    was_cast = kind != "NaN" and tensor.dtype == torch.float16
    culprit = Culprit(
        phase="input",
        tensor=path,
        rank=rank,
        hint=STATE_HINTS["input_cast" if was_cast else "input"],
        evidence=(("Why", f"{int(bad.sum())} of its {bad.numel()} values are {kind} ({describe(tensor)})"),),
    )
    return with_rows(culprit, rows_of_input(batch, path, bad)) if tensor.layout == torch.strided else culprit


def of_norm(norm: float, parameter: str, rank: int, model: ModelIndex) -> Culprit:
    return Culprit(
        phase="grad_norm",
        module=model.owner_of(parameter),
        tensor=parameter,
        rank=rank,
        hint=STATE_HINTS["grad_norm"],
        evidence=(("Why", f"it has the largest gradient, of norm {norm:.3g}"),),
    )


def of_poison(poison: Poison, model: ModelIndex, optimizers: Sequence[Optimizer], has_updated: bool) -> Culprit | None:
    phase: Phase = "optimizer"
    if poison.owner is None:
        hint = "learning_rate"
    elif not has_updated:
        phase, hint = poison.check, "initial"  # type: ignore[assignment]
    elif poison.check != "optimizer" and not _groups_of(model.parameters.get(poison.owner), optimizers):
        return None
    elif _epsilon_underflows(model.parameters.get(poison.owner), optimizers):
        hint = "epsilon"
    else:
        hint = "moment" if poison.check == "optimizer" and poison.kind != "NaN" else "update"
    module = None if poison.owner is None else model.owner_of(poison.owner)
    return Culprit(phase=phase, module=module, tensor=poison.tensor, rank=poison.rank, hint=STATE_HINTS[hint])


def with_rows(culprit: Culprit, rows: Rows) -> Culprit:
    evidence = [line for line in culprit.evidence if line[0] != "Rows"] + [("Rows", rows.remark)] * bool(rows.remark)
    return replace(culprit, rows=rows.rows, evidence=tuple(evidence))


def _groups_of(parameter: Tensor | None, optimizers: Sequence[Optimizer]) -> list[dict[str, Any]]:
    return [g for optimizer in optimizers for g in optimizer.param_groups if any(p is parameter for p in g["params"])]


def _epsilon_underflows(parameter: Tensor | None, optimizers: Sequence[Optimizer]) -> bool:
    epsilons = [
        group["eps"] for group in _groups_of(parameter, optimizers) if isinstance(group.get("eps"), int | float)
    ]
    return parameter is not None and any(torch.tensor(eps, dtype=parameter.dtype) == 0 for eps in epsilons)


def _op_name(origin: Origin) -> str:
    site, op = origin.site, (origin.op or "").strip("_")
    if site is None or site.node is None:
        return "tensor" if op == "lift_fresh" else op
    if site.is_custom_backward:
        return f"{op} in {site.node}"
    return site.op.strip("_") if site.node in ("CopySlices", "AsStridedBackward0") else site.node


def _places(site: Site) -> Iterator[Evidence]:
    if site.lines:
        yield "", site.lines[0].source + _cell_of(site.lines[0])
    if site.library is not None:
        yield "", f"in library code, {site.library}  {site.library.source}"
    if site.lines[1:]:
        yield "", "called from " + ", ".join(map(str, site.lines[1:4]))


def _cell_of(line: Line) -> str:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    name = getattr(getattr(shell, "compile", None), "format_code_name", lambda file: None)(line.file)
    return f"    ({' '.join(name)}, line {line.number})" if name else ""


def _why(origin: Origin) -> str:
    if origin.source != "op":
        return f"{origin.kind} {_NOT_COMPUTED.get(origin.source, 'brought in from outside the step')}"
    operands = ", ".join(map(_operand, origin.operands[:4]))
    where = f" at {list(origin.first_index)} of" if origin.shape else " in"
    result = f"{str(origin.dtype).removeprefix('torch.')}{list(origin.shape)}"
    return f"{(origin.op or '').strip('_')}({operands}) gave {origin.kind}{where} {result}"


def _operand(operand: Operand) -> str:
    if operand.value is not None:
        return f"{operand.value:.9g}" if 0 < abs(abs(operand.value) - 1) < 1e-3 else f"{operand.value:.4g}"
    return operand.description + (f" in [{operand.low:.3g}, {operand.high:.3g}]" if operand.count else "")


def _where(origin: Origin) -> str:
    if origin.tensor is not None:
        return f"in {origin.tensor}"
    line = origin.site and (origin.site.lines[0] if origin.site.lines else origin.site.library)
    return f"in {_op_name(origin)}" + (f" ({line})" if line else "")


def _path(attempt: Attempt) -> str:
    steps = [attempt.reached]
    origin = attempt.origin
    while origin is not None:
        steps.append(f"{'a mask of ' * origin.is_mask}{origin.kind} {_where(origin)}")
        origin = origin.parent
    return " -> ".join(reversed(steps))


def _ignored(attempt: Attempt) -> Iterator[Evidence]:
    misused = attempt.origin and attempt.origin.root.parent
    masks = list(dict.fromkeys(f"{mask.kind} {_where(mask)}" for mask in attempt.masks if mask is not misused))
    if masks:
        yield "Ignored", "deliberate masks: " + "; ".join(masks[:3]) + (f"; {len(masks) - 3} more" * (len(masks) > 3))
