"""Following the guilty op's bad operand back: where did the 0, the negative or the huge value come from?"""

import math
import weakref
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from lightning_nanguard.base.tensors import can_be_overwritten, magnitudes
from lightning_nanguard.rerun.mode import ReplayMode, RunOp, storage_of
from lightning_nanguard.rerun.ops import OpCall, facts_of, tensors_of
from lightning_nanguard.rerun.tracing.origins import Origin, Source
from lightning_nanguard.rerun.tracing.sites import Site
from lightning_nanguard.rerun.tracing.tracer import Tracer

Symptom = Literal["zero", "negative", "large"]
Event = Literal["underflow", "cancellation", "epsilon", "rounding"]
_LARGE = 20.0


@dataclass(eq=False)
class Ancestor:
    """What a tensor held when an op wrote it, or before the step."""

    low: float
    high: float
    has_zero: bool
    site: Site | None = None
    tensor: str | None = None
    source: Source | None = None
    event: Event | None = None
    parents: list["Ancestor"] = field(default_factory=list)

    @property
    def peak(self) -> float:
        return max(abs(self.low), abs(self.high))

    def shows(self, symptom: Symptom) -> bool:
        return {"zero": self.has_zero, "negative": self.low < 0, "large": self.peak > _LARGE}[symptom]


class Historian:
    """An observer that notes the range of every tensor and what made it, up to the birth of the origin of one key."""

    def __init__(self, mode: ReplayMode, tracer: Tracer, target: tuple[Any, ...]) -> None:
        mode.observe(self)
        self.tracer, self.target = tracer, target
        self.operands: list[Ancestor | None] | None = None
        """Those of the guilty op, in the order of the origin's, once it has run."""
        self._ancestors: weakref.WeakKeyDictionary[torch.UntypedStorage, Ancestor] = weakref.WeakKeyDictionary()
        self._names: dict[int, tuple[str, Source]] = {}

    def name(self, tensors: dict[str, Tensor], source: Source) -> None:
        """Give names to tensors from before the step."""
        self._names |= {id(storage_of(tensor.detach())): (name, source) for name, tensor in tensors.items()}

    def __call__(self, call: OpCall, run: RunOp) -> Any:
        tracer, info, args = self.tracer, call.info, call.args
        if self.operands is not None or info.is_view or info.is_collective:
            return run(call)
        parents = {id(tensor): self._ancestor_of(tensor) for tensor in tensors_of(args)}
        before = [arg.clone() if any(arg is tensor for tensor in call.written) else arg for arg in args]
        known = len(tracer.origins.all)
        result = run(call)
        if any(origin.key == self.target for origin in tracer.origins.all[known:]):
            numbers = (int, float) if info.is_pointwise else ()
            self.operands = [parents.get(id(a)) for a in args if isinstance(a, Tensor) or type(a) in numbers]
            tracer.is_tracing = False  # what follows the birth says nothing of its cause
            return result
        for output in call.outputs(result):
            if (ancestor := _measure(output)) is not None and (storage := storage_of(output)) is not None:
                ancestor.site = tracer.sites.current(info.name, tracer.tick)
                ancestor.parents = [parent for parent in parents.values() if parent is not None]
                ancestor.event = _event(info.name.strip("_"), before, output) if ancestor.low <= 0 else None
                self._ancestors[storage] = ancestor
        return result

    def _ancestor_of(self, tensor: Tensor) -> Ancestor | None:
        storage = storage_of(tensor)
        if storage is not None and storage in self._ancestors:
            return self._ancestors[storage]
        ancestor = _measure(tensor)
        if ancestor is not None and id(storage) in self._names:
            ancestor.tensor, ancestor.source = self._names[id(storage)]
        return ancestor


def _measure(tensor: Tensor) -> Ancestor | None:
    if not can_be_overwritten(tensor) or tensor.is_quantized or not tensor.numel():
        return None
    values = magnitudes(tensor)
    low, high = (float(bound) for bound in values.aminmax())
    if not math.isfinite(low + high):  # masks say nothing of the values beside them
        low, high = (float(bound) for bound in values.nan_to_num(1, 1, 1).aminmax())
    return Ancestor(low, high, low <= 0 <= high and not bool(values.all()))


def _event(op: str, args: list[Any], output: Tensor) -> Event | None:
    """Recognise an op in which rounding, and not the mathematics, gave a 0 or a wrong sign."""
    tensors = [arg for arg in args if isinstance(arg, Tensor) and arg.is_floating_point()]
    if not output.is_floating_point() or not tensors or output.element_size() == 1:
        return None
    numbers = [arg for arg in args[1:2] if type(arg) is float] + [t.item() for t in tensors[1:] if t.dim() == 0]
    if (
        (op == "add" or "clamps" in facts_of(op))
        and any(0 < number < 1e-3 for number in numbers)
        and bool((output == 0).any())
    ):
        return "epsilon"
    if "adds" in facts_of(op):
        is_lost = (output <= 0) & (output.abs() <= 64 * torch.finfo(output.dtype).eps * tensors[0].abs())
        if bool((is_lost & (tensors[0] != 0)).any()):
            return "cancellation" if len(tensors) > 1 and tensors[1].dim() else "rounding"
    if "underflows" in facts_of(op) and all(tensor.dim() <= output.dim() for tensor in tensors):
        is_lost = output == 0
        for arg in (arg for arg in args[:2] if isinstance(arg, Tensor)):
            is_lost = is_lost & (arg != 0) & arg.isfinite()
        has_zero_factor = op == "mul" and not isinstance(args[1], Tensor) and args[1] == 0
        return "underflow" if bool(is_lost.any()) and not has_zero_factor else None
    return None


def symptom_of(origin: Origin) -> tuple[int, Symptom] | None:
    """Return which operand of the guilty op was bad, and in what way."""
    operands, op = list(enumerate(origin.operands)), (origin.op or "").strip("_")
    if not operands or origin.parent is not None:
        return None
    position = operands[-1][0] if op in ("div", "xlogy") else 0
    value = origin.operands[position].value
    if value is not None and "has_pole" in facts_of(op):
        if value == 0:
            return position, "zero"
        if value < 0 and origin.kind == "NaN":
            return position, "negative"
    peaks = [(max(abs(operand.low), abs(operand.high)), number) for number, operand in operands]
    peak, position = max((pair for pair in peaks if math.isfinite(pair[0])), default=(0, 0))
    return (position, "large") if peak > _LARGE and (origin.kind != "NaN" or peak > 1e15) else None


def trace_back(ancestor: Ancestor, symptom: Symptom) -> Ancestor:
    """Return the earliest tensor that the symptom can be followed to without guessing between two."""
    while symptom == "large" or ancestor.event is None:
        parents = list({id(parent): parent for parent in ancestor.parents if parent.shows(symptom)}.values())
        if symptom == "large" and parents:
            parents = [max(parents, key=lambda parent: parent.peak)]
        if len(parents) != 1 or ancestor.site is None or not _passes_on(ancestor.site, symptom):
            break
        ancestor = parents[0]
    return ancestor


def _passes_on(site: Site, symptom: Symptom) -> bool:
    """Say whether an op shows a symptom only if an operand does."""
    fact = "keeps_zero" if symptom == "zero" else "keeps_sign"
    return symptom == "large" or site.phase == "backward" or fact in facts_of(site.op)
