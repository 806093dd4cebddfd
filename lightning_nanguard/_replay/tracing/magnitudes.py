"""Finding the tensors and lines that made a value huge.

An observer records the largest magnitude of each op's result and operands. Going back from the huge value, the
logarithm of its size is then divided up. A product passes it on to all its factors, any other op passes it on to its
largest operand, and what the operands don't explain belongs to the op's line. The walk stops at the batch, at stored
tensors, and at ``exp`` and ``rsqrt``.
"""

import math
import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_nanguard._monitor.module_state import attribute_tensors
from lightning_nanguard._replay.mode import ReplayMode, RunOp, is_freed, storage_of
from lightning_nanguard._replay.ops import OpCall, tensors_of
from lightning_nanguard._replay.recorded_step import RecordedStep
from lightning_nanguard._replay.tracing.sites import Site
from lightning_nanguard._replay.tracing.tracer import Tracer
from lightning_nanguard._utils.tensors import can_be_compared

_PRODUCTS = ("mul", "mm", "bmm", "mv", "dot", "addmm", "baddbmm", "convolution", "convolution_backward")
_AMPLIFIERS = ("exp", "exp2", "expm1", "rsqrt")
_ORDINARY = 10.0
"""An operand up to this size is not followed. Its factor belongs to the line that uses it."""
_SMALLEST_SHARE = 0.25
_FEWEST_PASSES = 4
_BLANK_ROW = 1e-6
"""An embedding is blank if its largest value is below this share of the largest one that the step looks up."""


class Factor(NamedTuple):
    """A tensor or a line that accounts for a large part of a huge value."""

    share: float
    """Of the logarithm of the value."""
    size: float
    """The tensor's largest magnitude, the result of an ``exp`` or ``rsqrt``, or else the line's total gain."""
    tensor: str | None = None
    """The name of the tensor, or of the only one from which the ``argument`` was computed."""
    site: Site | None = None
    argument: float | None = None
    """That of an ``exp`` or ``rsqrt``."""
    passes: int = 1
    """How often the value went through the line."""
    gain: float = 1.0
    """The net factor by which it grew from one pass to the next, as a geometric mean."""

    @property
    def has_overflowed(self) -> bool:
        """Whether the result was infinite, which is measured as the largest number of its dtype."""
        dtypes = (torch.half, torch.bfloat16, torch.float, torch.double)
        return any(math.isclose(self.size, torch.finfo(dtype).max, rel_tol=1e-6) for dtype in dtypes)


@dataclass
class Magnitude:
    """Where a huge value came from."""

    factors: list[Factor] = field(default_factory=list)
    """At most two, the larger first."""
    blank_rows: dict[str, list[int]] = field(default_factory=dict)
    """By the name of an embedding table, the rows that the step looked up and that are all but zero."""


@dataclass(eq=False, slots=True)
class _Node:
    """The result of an op, or a tensor from before the step."""

    peak: float
    names: frozenset[str] = frozenset()
    """Up to two of the named tensors from which it was computed."""
    op: str = ""
    site: Site | None = None
    operands: tuple[tuple["_Node", float], ...] = ()
    """Each with the largest magnitude of the part that the op used."""
    exponent: float = 1.0


@contextmanager
def measuring_magnitude(
    target: tuple[Any, ...] | str, recorded: RecordedStep, mode: ReplayMode, tracer: Tracer, inputs: dict[str, Tensor]
) -> Iterator[Magnitude]:
    """Observe a replay, and fill in the yielded record when it ends.

    ``target`` is the key of the origin that overflows, or the name of the parameter whose gradient is huge.
    """
    model = recorded.model
    recorder = _Recorder(tracer, target, attribute_tensors(model) | model.buffers() | model.parameters | inputs)
    mode.observe(recorder)
    yield recorder.result
    last = recorder.overflow
    if isinstance(target, str) and target in model.parameters and model.parameters[target].grad is not None:
        last = recorder.node_of(model.parameters[target].grad)  # type: ignore[arg-type]
    if last is not None and last.peak > _ORDINARY:
        recorder.result.factors = _factors_of(last, recorder.nodes)


class _Recorder:
    """An observer that builds the graph of a step's ops with their magnitudes. It keeps no tensor."""

    def __init__(self, tracer: Tracer, target: tuple[Any, ...] | str, named: dict[str, Tensor]) -> None:
        self.tracer = tracer
        self.target = target
        self.result = Magnitude()
        self.nodes: list[_Node] = []
        self.overflow: _Node | None = None
        self._writers: weakref.WeakKeyDictionary[torch.UntypedStorage, _Node] = weakref.WeakKeyDictionary()
        self._names: defaultdict[int, list[tuple[int, str]]] = defaultdict(list)
        for name, tensor in named.items():
            if _is_measurable(tensor):
                self._names[id(storage_of(tensor))].append((int(tensor.storage_offset()), name))

    def node_of(self, tensor: Tensor) -> _Node:
        """Return the op that wrote a tensor, or else a node that stands for the tensor itself."""
        storage = storage_of(tensor)
        if storage is not None and storage in self._writers:
            return self._writers[storage]
        # Several named tensors may share one storage, as the weights of a cuDNN RNN do.
        candidates = [pair for pair in self._names.get(id(storage), ()) if pair[0] <= tensor.storage_offset()]
        return _Node(0.0, frozenset([max(candidates)[1]] if candidates else []))

    def __call__(self, call: OpCall, run: RunOp) -> Any:
        if self.overflow is not None or call.info.is_view or call.info.is_collective:
            return run(call)
        op = call.info.name.strip("_")
        tensors = list(filter(_is_measurable, tensors_of(call.args[1:] if op == "copy" else call.args)))
        operands = tuple((self.node_of(tensor), _operand_size(op, tensor)) for tensor in tensors)
        known_origins = len(self.tracer.origins.all)
        result = run(call)

        names = frozenset(sorted({name for node, _ in operands for name in node.names})[:2])
        exponent = call.args[1] if op == "pow" and isinstance(call.args[1], int | float) else 1.0
        has_overflowed = any(origin.key == self.target for origin in self.tracer.origins.all[known_origins:])
        for output in filter(_is_measurable, call.outputs(result)):
            overflows_here = has_overflowed and not bool(output.isfinite().all())
            node = _Node(torch.finfo(output.dtype).max if overflows_here else _peak(output), names, op)
            if node.peak > _ORDINARY:
                node.site = self.tracer.sites.current(op, self.tracer.tick)
                node.operands = operands
                node.exponent = exponent
                self.nodes.append(node)
            if overflows_here:
                self.overflow = node
            self._note_write(output, node)
        if op == "embedding" and operands and operands[0][0].names and not operands[0][0].op:
            self._note_blank_rows(min(operands[0][0].names), call.args[1], result)
        return result

    def _note_write(self, output: Tensor, node: _Node) -> None:
        storage = storage_of(output)
        assert storage is not None
        earlier = self._writers.get(storage)
        if earlier is None or output.nbytes >= storage.nbytes() or node.peak >= earlier.peak:
            self._writers[storage] = node

    def _note_blank_rows(self, table: str, indices: Tensor, embeddings: Tensor) -> None:
        if _is_measurable(embeddings):
            peaks = embeddings.abs().amax(-1).float()
            blank = indices[peaks <= _BLANK_ROW * peaks.max()].unique().tolist()
            if blank:
                self.result.blank_rows[table] = sorted({*blank, *self.result.blank_rows.get(table, ())})


def _is_measurable(tensor: Tensor) -> bool:
    is_float = tensor.is_floating_point() and not tensor.is_nested and can_be_compared(tensor)
    return is_float and tensor.numel() > 0 and storage_of(tensor) is not None and not is_freed(tensor)


def _peak(tensor: Tensor) -> float:
    """Return the largest magnitude, without the infinities and the ``finfo.min`` that serve as masks."""
    limit = torch.finfo(tensor.dtype).max
    low, high = (float(bound) for bound in tensor.detach().aminmax())
    if -limit < low <= high < limit:
        return max(-low, high)
    sizes = tensor.detach().abs()
    return float(sizes.masked_fill_(~(sizes < limit), 0).max())


def _operand_size(op: str, tensor: Tensor) -> float:
    """Return the largest magnitude of an operand or, for ``exp`` and ``rsqrt``, the value with the largest result."""
    if op not in _AMPLIFIERS:
        return _peak(tensor)
    return float(tensor.detach().min() if op == "rsqrt" else tensor.detach().max())


def _factors_of(last: _Node, nodes: list[_Node]) -> list[Factor]:
    """Divide the logarithm of a value's size among tensors and lines, and return those with a large share."""
    weights: defaultdict[_Node, float] = defaultdict(float, {last: 1 / math.log(last.peak)})
    shares: defaultdict[Any, float] = defaultdict(float)
    examples: dict[Any, Factor] = {}
    for node in reversed(nodes):
        weight = weights.get(node)
        if not weight or node.site is None:
            continue
        size = math.log(node.peak)
        if node.op in _AMPLIFIERS and node.operands:
            source, argument = node.operands[0]
            key: Any = (_line_of(node.site), node.op)
            name = min(source.names) if len(source.names) == 1 else None
            shares[key] += weight * size
            examples.setdefault(key, Factor(0, node.peak, name, node.site, argument))
            continue
        followed = _followed_operands(node)
        explained = node.exponent * sum(math.log(peak) for _, peak in followed)
        # A root or a normalisation shrinks its operand, which then explains no more than the result.
        passed_on = weight * node.exponent * min(1.0, size / explained) if followed else 0.0
        for source, peak in followed:
            if source.site is not None:
                weights[source] += passed_on * math.log(peak) / math.log(source.peak)
            elif not source.op and source.names:
                name = min(source.names)
                shares[name] += passed_on * math.log(peak)
                examples.setdefault(name, Factor(0, peak, name))
        key = (_line_of(node.site), None)
        shares[key] += weight * max(size - explained, 0.0)
        examples.setdefault(key, Factor(0, 1.0, site=node.site))

    factors = []
    for key in sorted(shares, key=shares.__getitem__, reverse=True)[:2]:
        if shares[key] >= _SMALLEST_SHARE:
            factor = examples[key]._replace(share=shares[key])
            if factor.site is not None and factor.argument is None:
                factor = factor._replace(size=last.peak ** min(factor.share, 1.0))
            factors.append(_with_passes(factor, last))
    return factors


def _followed_operands(node: _Node) -> list[tuple[_Node, float]]:
    """Return the operands that pass their size on to an op's result."""
    operands = node.operands[:1] if node.op == "div" else node.operands
    large = sorted((pair for pair in operands if pair[1] > _ORDINARY), key=lambda pair: pair[1], reverse=True)
    if node.exponent <= 0:
        return []
    return large[:2] if node.op in _PRODUCTS or "attention" in node.op else large[:1]


def _line_of(site: Site) -> tuple[Any, ...]:
    """Return a key that is equal for all the passes through one line, in whichever layer."""
    return (site.lines[:1], site.library)


def _with_passes(factor: Factor, last: _Node) -> Factor:
    """Add how often the growing value went through a factor's line, and the net gain of each pass."""
    if factor.site is None:
        return factor
    chain = [last]
    while (followed := _followed_operands(chain[-1])) and followed[0][0].site is not None:
        chain.append(followed[0][0])
    line = _line_of(factor.site)
    runs = groupby(chain, key=lambda node: node.site is not None and _line_of(node.site) == line)
    visits = [list(nodes) for is_on_line, nodes in runs if is_on_line]
    passes = [visit[-1] for visit in visits]
    if len(passes) < _FEWEST_PASSES:  # the whole loop may lie on this line, where its rarest op counts the passes
        by_op: defaultdict[str, list[_Node]] = defaultdict(list)
        for visit in visits:
            for node in visit:
                by_op[node.op].append(node)
        passes = min((nodes for nodes in by_op.values() if len(nodes) >= _FEWEST_PASSES), key=len, default=[])
    if not passes:
        return factor
    # The latest pass is left out, since an op that overflowed has no true size.
    gain = (passes[1].peak / passes[-1].peak) ** (1 / (len(passes) - 2))
    return factor._replace(passes=len(passes), gain=gain)
