"""The dispatch mode that labels every non-finite element of a replay with its origin."""

import math
import weakref
from collections.abc import Callable, Iterator
from functools import partial, wraps
from typing import Any, get_args

import torch
from torch import Tensor

from lightning_nanguard._compat.frames import custom_function_of
from lightning_nanguard._compat.torch import running_node, tree_map
from lightning_nanguard.base.rng import RandomState
from lightning_nanguard.base.tensors import (
    Kind,
    can_be_nonfinite,
    comparable,
    kind_of,
    nonfinite,
    nonfinite_kind,
    real_values,
)
from lightning_nanguard.diagnosis.tracing.kernels import BLANKS, Allocation, launcher_frames, tensors_in_reach
from lightning_nanguard.diagnosis.tracing.operands import operands_of
from lightning_nanguard.diagnosis.tracing.origins import Label, Origin, Origins, Source
from lightning_nanguard.diagnosis.tracing.provenance import Attribution, Taint, only_passes_on, outputs_of
from lightning_nanguard.diagnosis.tracing.sites import SiteFinder
from lightning_nanguard.rerun.dispatch import Lockstep, OpInfo, ReplayMode, generators_given, storage_of, tensors_of

_NO_OP = OpInfo("", [], frozenset())
_NOT_VALUES = ("p", "ord", "norm_type")  # an infinite one chooses a norm


class Tracer(ReplayMode):
    """Labels each op's non-finite outputs, as born there or as descending from an earlier origin."""

    def __init__(self, lockstep: Lockstep, undo_writes: bool, fill: float, sites: SiteFinder) -> None:
        super().__init__(lockstep, undo_writes, fill)
        self.sites = sites
        self.origins = Origins()
        self.is_tracing = True
        self.tick = 0
        self.on_tick: Callable[[Tracer], None] | None = None
        self.last_read: list[Tensor] = []
        """The float operands of the latest op that had any, if it raised or may have been a test of them."""
        self._received: Origin | None = None
        """After a collective, what unlabelled values descend from: back ends work in buffers of their own."""
        self._escaped: dict[str, int] = {}
        """The origin of the last NaN, Inf and -Inf that left as a Python float."""
        self._allocations: weakref.WeakKeyDictionary[torch.UntypedStorage, Allocation] = weakref.WeakKeyDictionary()

    def seed(self, tensor: Tensor, source: Source, name: str, masks: tuple[str, ...]) -> None:
        """Label what is non-finite before the step. Infinities of the kinds in ``masks`` are deliberate."""
        if nonfinite_kind(tensor) is not None:
            values = comparable(tensor.detach())
            shares = []
            for kind, elements in _by_kind(values, nonfinite(values)):
                origin = self.origins.add(Origin(source, kind, tensor=name, is_mask=kind in masks))
                origin.locate(elements, tensor.dtype)
                shares.append((origin, elements))
            self.origins.set_label(real_values(tensor.detach()), _merge(shares))

    def origins_of(self, tensor: Tensor) -> list[Origin]:
        """Return the origins of a tensor's non-finite elements."""
        values = real_values(tensor.detach())
        if storage_of(values) in self.made_by:  # a kernel may have written to it since the last op
            self._tensor_taint(_NO_OP, values, values)
        label = self.origins.label_of(values)
        numbers = self.origins.numbers_in(label, None if isinstance(label, int) else nonfinite(comparable(values)))
        return [self.origins[number] for number in numbers if number]

    def run(self, op: Any, info: OpInfo, args: Any, kwargs: dict[str, Any], written: list[Tensor]) -> Any:
        if not self.is_tracing:
            return super().run(op, info, args, kwargs, written)
        self.tick += 1
        if self.on_tick is not None:
            self.on_tick(self)
        makes_node = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_of(args))
        self.sites.note_nodes(info.name, self.tick, makes_node)
        if info.name == "lift_fresh":  # torch.tensor(...)
            self._taints(info, args, kwargs)
        if info.is_view:
            return op(*args, **kwargs)
        if info.is_collective:
            return self._run_collective(op, info, args, kwargs)

        self.last_read = list(filter(can_be_nonfinite, tensors_of(args))) or self.last_read
        before = {id(tensor): tensor.clone() for tensor in written if can_be_nonfinite(tensor)}
        again = self._repeatable(op, args, kwargs) if info.is_random else op
        # Asked before the op runs, so that its two results never need memory at the same time.
        faulty = [] if written or info.is_random or info.allocates else self._faulty_operands(args)
        makes_none = bool(faulty) and only_passes_on(op, info, args, kwargs, faulty)
        result = super().run(op, info, args, kwargs, written)
        if isinstance(result, float) and not math.isfinite(result):
            self._escaped[kind_of(result)] = next((t.numbers[0] for t in self._taints(info, args, kwargs)), 0)
        if (info.allocates or info.name in BLANKS) and can_be_nonfinite(result):
            self._note_allocation(result)
        outputs = outputs_of(result, written)
        if outputs and all(output.is_floating_point() for output in outputs):
            self.last_read = []
        bad = [(position, output) for position, output in enumerate(outputs) if nonfinite_kind(output)]
        if bad:
            taints = [] if info.allocates else self._taints(info, args, kwargs, before)
            if before:
                args, kwargs = tree_map(lambda value: before.get(id(value), value), (args, kwargs))
            call = Attribution(again, info, args, kwargs, taints, self.origins)
            if makes_none:
                call.rule_out_births()
            labels = [self._label(call, position, output) for position, output in bad]
            for (_, output), label in zip(bad, labels, strict=True):
                self.origins.set_label(real_values(output), label)
        return result

    def _faulty_operands(self, args: Any) -> list[Tensor]:
        """Return the operands that this replay has made, and that are known to hold a fault."""
        if not self.undo_writes or not self.origins.all:  # a live or sharded step may be using them elsewhere
            return []
        labelled = (t for t in tensors_of(args) if self.origins.has_label(t) and storage_of(t) in self.made_by)
        return [t for t in labelled if t.layout == torch.strided and self.origins.may_hold_fault(real_values(t))]

    def _run_collective(self, op: Any, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        """A collective can't be repeated and may finish later, so its tensors are labelled unseen."""
        floats = [tensor for tensor in tensors_of(args) if can_be_nonfinite(tensor)]
        own = [origin for tensor in floats if nonfinite_kind(tensor) for origin in self.origins_of(tensor)]
        faults = [origin for origin in own if not origin.is_mask and origin.source != "remote"]
        result = op(*args, **kwargs)
        origin = faults[0] if faults else self.origins.add(Origin("remote", "NaN"))
        if self._received is None or self._received.source == "remote":
            self._received = origin
        for tensor in (*floats, *filter(can_be_nonfinite, tensors_of(result))):
            self.origins.set_label(real_values(tensor), origin.number)
        return result

    def _repeatable(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Callable[..., Any]:
        """Return a random op that draws the same numbers again, and leaves the generator alone."""
        device = torch.device(kwargs.get("device") or next((tensor.device for tensor in tensors_of(args)), "cpu"))
        capture = partial(RandomState.capture, device, generators_given(args, kwargs))
        start = capture()

        @wraps(op, assigned=(), updated=())
        def again(*args: Any, **kwargs: Any) -> Any:
            now = capture()
            start.restore()
            try:
                return op(*args, **kwargs)
            finally:
                now.restore()

        return again

    def _taints(self, info: OpInfo, args: Any, kwargs: Any, before: dict[int, Tensor] | None = None) -> list[Taint]:
        taints = []
        for tensor in {id(tensor): tensor for tensor in tensors_of((*args, *kwargs.values()))}.values():
            operand = (before or {}).get(id(tensor), tensor)
            if nonfinite_kind(operand):
                taints.append(self._tensor_taint(info, operand, real_values(tensor)))
        for name, value in (*zip(info.arguments, args, strict=False), *kwargs.items()):
            if isinstance(value, float) and not math.isfinite(value) and name not in _NOT_VALUES:
                kind = kind_of(value)
                number = self._escaped.get(kind) or self._outside(info, "constant", kind).number
                taints.append(Taint(value, number, [number]))
        return taints

    def _tensor_taint(self, info: OpInfo, operand: Tensor, live: Tensor) -> Taint:
        label = self.origins.label_of(live)
        taint = Taint(operand, label, [])
        taint.numbers = self.origins.numbers_in(label, None if isinstance(label, int) else taint.bad)  # type: ignore[arg-type]
        if 0 in taint.numbers:  # made before the step or outside torch
            bad: Any = taint.bad
            shares = []
            for kind, elements in _by_kind(comparable(operand), bad & (label == 0)):
                origin = self._origin_of_unlabelled(info, kind, storage_of(live), operand.grad_fn is not None)
                if not origin.shape:
                    origin.locate(elements, operand.dtype)
                shares.append((origin, elements))
            fresh = _merge(shares)
            taint.label = fresh if isinstance(label, int) else torch.where(label == 0, fresh, label)
            taint.numbers = self.origins.numbers_in(taint.label, bad)
            self.origins.set_label(live, taint.label)
        return taint

    def _origin_of_unlabelled(self, info: OpInfo, kind: Kind, storage: Any, has_history: bool) -> Origin:
        if info.name == "lift_fresh":
            if escaped := self._escaped.get(kind):
                return self.origins[escaped]
        elif self._received is not None and kind != "-Inf":
            return self._received
        elif storage is not None and storage in self._allocations:
            return self._origin_in_kernel(self._allocations[storage], kind)
        elif storage is not None and (storage in self.made_by or has_history) and kind != "-Inf":
            # A tensor with a history was computed by ops, and if the replay saw none they ran on another thread.
            return self._outside(info, "unseen", kind)
        return self._outside(info, "external", kind)

    def _note_allocation(self, tensor: Tensor) -> None:
        """Remember where memory was allocated, and which faults a kernel that fills it could pass on."""
        storage, frames = storage_of(tensor), list(self.sites.frames())
        launcher = launcher_frames(frames)
        if storage is None or not launcher:
            return
        near = [t for t in tensors_in_reach(launcher) if self.origins.has_label(t) or self._may_be_unlabelled(t)]
        inputs = [origin for tensor in near if nonfinite_kind(tensor) for origin in self.origins_of(tensor)]
        name = custom_function_of(launcher[-1]) or launcher[-1].f_code.co_name
        self._allocations[storage] = Allocation(
            self.sites.of_kernel(name, self.tick, frames, len(launcher)), name, inputs
        )

    def _may_be_unlabelled(self, tensor: Tensor) -> bool:
        return (storage := storage_of(tensor)) is not None and storage in self._allocations

    def _origin_in_kernel(self, allocation: Allocation, kind: Kind) -> Origin:
        """Return a fault among a kernel's inputs, or else the kernel itself."""
        parent = min(allocation.inputs, key=lambda origin: (origin.is_mask, origin.root.number), default=None)
        if parent is not None and (parent.kind == "NaN" or kind != "NaN"):
            return parent
        return self.origins.add(Origin("kernel", kind, allocation.site, allocation.name, parent=parent))

    def _outside(self, info: OpInfo, source: Source, kind: Kind) -> Origin:
        site = self.sites.current(info.name, self.tick)
        return self.origins.add(Origin(source, kind, site, info.name, is_mask=kind != "NaN" and source != "unseen"))

    def _label(self, call: Attribution, position: int, output: Tensor) -> Label:
        if (sole := call.sole_origin(output)) is not None and (sole.site or sole.first_use):
            if sole.kind != "NaN" and nonfinite_kind(output) == "NaN":
                site = self.sites.current(call.info.name, self.tick)
                sole = self.origins.add(Origin("op", "NaN", site, call.info.name, parent=sole))
            return sole.number
        values = comparable(output)
        shares = []
        for origin, elements in call.split(position, values):
            if origin is not None and origin.site is None and origin.first_use is None:
                origin.first_use = self.sites.current(call.info.name, self.tick)
            if origin is not None and origin.kind == "NaN":
                shares.append((origin, elements))
                continue
            for kind, part in _by_kind(values, elements):
                shares.append((self._descendant(call, origin, kind, part, output), part))
        return _merge(shares)

    def _descendant(self, call: Attribution, parent: Origin | None, kind: Kind, part: Tensor, output: Tensor) -> Origin:
        """Return the origin of elements that this op made, or inherited from an infinity."""
        if parent is not None and kind != "NaN" and not (parent.is_mask and self._misuses_mask(call, output)):
            return parent
        name = call.info.name
        source: Source = "uninitialized" if call.info.allocates else "op"
        new = Origin(source, kind, self.sites.current(name, self.tick), name, parent=parent)
        origin = self.origins.add(new)
        if origin is new and origin.root is origin:
            origin.locate(part, output.dtype)
            index = origin.first_index if call.info.is_pointwise else None
            origin.operands = tuple(operands_of(call.args, index, self.made_by))
        elif origin.root is origin and origin.shape == output.shape:  # another turn of a loop, perhaps other rows
            new.locate(part, output.dtype)
            origin.bad_along = [tuple(sorted({*a, *b})) for a, b in zip(origin.bad_along, new.bad_along, strict=True)]
        return origin

    def _misuses_mask(self, call: Attribution, output: Tensor) -> bool:
        """A mask that stays infinite does harm only by entering a loss or a gradient."""
        operands = [taint.operand for taint in call.taints.values()]
        if output.numel() == 1 and any(isinstance(operand, Tensor) and operand.numel() > 1 for operand in operands):
            return True
        return running_node() is not None and self.sites.current(call.info.name, self.tick).phase == "backward"


def _by_kind(values: Tensor, elements: Tensor) -> Iterator[tuple[Kind, Tensor]]:
    for kind, found in zip(get_args(Kind), (values.isnan, values.isposinf, values.isneginf), strict=True):
        if (part := found().logical_and_(elements)).any():
            yield kind, part


def _merge(shares: list[tuple[Origin, Tensor]]) -> Label:
    if len({origin.number for origin, _ in shares}) == 1:
        return shares[0][0].number
    label = torch.zeros_like(shares[0][1], dtype=torch.int16)
    for origin, elements in shares:
        label.masked_fill_(elements, origin.number)
    return label
