"""Following one element of a failing op's operand back through earlier ops, to the input or weight behind it."""

import math
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from lightning_nanguard._replay.mode import is_freed
from lightning_nanguard._replay.ops import OpCall, tensors_of
from lightning_nanguard._replay.tracing.origins import Source
from lightning_nanguard._replay.tracing.sites import Site
from lightning_nanguard._replay.tracing.tape import MAX_NAMES, Entry, Index, Named, Place, Tape, Write

# Which elements of an op's operands feed one element of its result, found with no rules for particular ops.

# What torch raises for an op without a CPU kernel, a float64 kernel or a derivative.
CANNOT_RUN = (RuntimeError, NotImplementedError, TypeError, ValueError, IndexError)


class Feed(NamedTuple):
    """The elements of one operand that take part."""

    operand: int
    """Its place among the call's tensors."""
    indices: Tensor
    values: Tensor
    dtype: torch.dtype

    def at(self, number: int | Tensor) -> tuple[Index, float]:
        return tuple(self.indices[number].tolist()), float(self.values[number])


def feeds_of(call: OpCall, position: int, index: Index) -> list[Feed] | None:
    """Return what feeds the element at ``index`` of the output at ``position``, or ``None`` if there's no telling."""
    if any(map(is_freed, tensors_of(call.args))):
        return None
    operands = [tensor.detach().cpu() for tensor in tensors_of(call.args)]
    try:
        if call.info.is_pointwise:
            chosen = [torch.tensor([_broadcast(index, tensor)], dtype=torch.long) for tensor in operands]
        else:
            # The slope is 0 or NaN at just the points that matter here, but not for ordinary values.
            chosen = _with_slope(call, position, index, False) or _with_slope(call, position, index, True)
        return [
            Feed(number, indices, tensor[tuple(indices.T)].double().reshape(-1), tensor.dtype)
            for number, (tensor, indices) in enumerate(zip(operands, chosen, strict=False))
            if len(indices)
        ]
    except CANNOT_RUN:
        return None


def result_with(call: OpCall, feeds: list[Feed], changed: Feed, value: float) -> float | None:
    """Return the element that a pointwise op gives if one of its operands has another value."""
    numbers = count()

    def one_element(tensor: Tensor) -> Tensor:
        feed = feeds[next(numbers)]
        shape = (1,) * min(tensor.dim(), 1)  # a tensor without dimensions has less say in the result's dtype
        return torch.full(shape, value if feed is changed else float(feed.values), dtype=torch.float64).to(feed.dtype)

    try:
        return float(launch_on_cpu(call, one_element)[0])
    except CANNOT_RUN:
        return None


def negative_statistic_in(call: OpCall, position: int, index: Index) -> Feed | None:
    """Return the lowest element of a vector, such as a running variance, whose sign makes an op's result NaN.

    The Jacobian doesn't show it, since torch gives no gradient for a running statistic.
    """
    operands = list(tensors_of(call.args))
    if "norm" not in call.info.name or any(map(is_freed, operands)):
        return None
    for number, vector in enumerate(operands):
        if vector.dim() != 1 or not vector.is_floating_point() or not (vector < 0).any():
            continue

        def with_positive_vector(tensor: Tensor, vector: Tensor = vector) -> Tensor:
            copy = tensor.detach().to("cpu", copy=True)
            return copy.abs() if tensor is vector else copy

        with suppress(*CANNOT_RUN):
            if launch_on_cpu(call, with_positive_vector)[position][index].isfinite():
                values = vector.detach().cpu().double()
                return Feed(number, values.argmin().reshape(1, 1), values.min().reshape(1), vector.dtype)
    return None


def _broadcast(index: Index, tensor: Tensor) -> Index:
    trailing = index[len(index) - tensor.dim() :]
    return tuple(i if size > 1 else 0 for i, size in zip(trailing, tensor.shape, strict=True))


def _with_slope(call: OpCall, position: int, index: Index, at_random: bool) -> list[Tensor]:
    """Return for each operand the indices at which one row of the op's Jacobian is not 0, if there are any."""
    has_floats = any(tensor.is_floating_point() for tensor in tensors_of(call.args))
    integer_data = [] if has_floats else list(tensors_of(call.args[:1]))  # the other integers are indices
    leaves: list[Tensor] = []

    def differentiable(tensor: Tensor) -> Tensor:
        is_data = tensor.is_floating_point() or any(tensor is data for data in integer_data)
        leaves.append(leaf := tensor.detach().to("cpu", torch.float64 if is_data else tensor.dtype, copy=True))
        if is_data and at_random:
            leaf.uniform_(0.5, 1, generator=torch.Generator().manual_seed(len(leaves)))
        is_statistic = "norm" in call.info.name and leaf.dim() == 1  # torch refuses a gradient for a running one
        return leaf.requires_grad_(is_data and not (is_statistic and len(leaves) > 1)).clone()

    with torch.enable_grad():
        element = launch_on_cpu(call, differentiable)[position][index]
        if leaves:
            element.backward()
    chosen = [torch.empty(0) if leaf.grad is None else leaf.grad.nan_to_num(0).nonzero() for leaf in leaves]
    return chosen if any(map(len, chosen)) else []


def launch_on_cpu(call: OpCall, convert: Any) -> list[Tensor]:
    """Run a call on the CPU with ``convert(tensor)`` for each of its tensors, and return its outputs."""

    def converted(values: Any) -> Iterator[Any]:
        for value in values:
            if isinstance(value, list | tuple):
                yield list(converted(value))
            else:
                yield convert(value) if isinstance(value, Tensor) else value

    kwargs = {name: torch.device("cpu") if name == "device" else value for name, value in call.kwargs.items()}
    call = call._replace(args=list(converted(call.args)), kwargs=kwargs)
    return call.outputs(call.launch())


# Telling a difference that was lost to rounding from the difference of two equal values.

_DEPTH = 5
"""How many ops before the subtraction are computed again."""
_NOISE = 1e-14
"""A relative difference below this is the rounding error of float64 itself."""
_SATURATING_OPS = ("sigmoid", "tanh", "erf", "softmax")
"""These never reach 1 in exact arithmetic, although they do in float64."""


class Rounding(NamedTuple):
    """How a difference was lost."""

    saturated_op: str | None
    """The op, such as ``sigmoid``, whose result had been rounded to 1."""


def rounding_in(entry: Entry, index: Index, feeds: list[Feed]) -> Rounding | None:
    """Return how an element that a subtraction made exactly 0 was lost, or ``None`` if it is 0 in any precision.

    The last few ops on the tape are computed again in float64, on the CPU. None of the user's code runs.
    """
    size = abs(float(feeds[0].values[0]))
    exact = _InFloat64(entry)
    try:
        difference = float(exact.outputs_of(entry)[0][index])
    except CANNOT_RUN:
        return None
    if not abs(difference) > _NOISE * size:
        return None
    return Rounding(exact.saturating_op if size == 1 else None)


class _InFloat64:
    """Computes an op and its nearest ancestors in float64. Each is computed once, so that all its users agree."""

    def __init__(self, last: Entry) -> None:
        self.saturating_op: str | None = None
        self._chosen = {last}
        self._outputs: dict[Entry, list[Tensor]] = {}
        for _ in range(_DEPTH):
            writes = [_sole_write(place) for entry in self._chosen for place in entry.places]
            self._chosen |= {write.entry for write in writes if write is not None}

    def outputs_of(self, entry: Entry) -> list[Tensor]:
        assert entry.call is not None
        if entry not in self._outputs:
            call = entry.call
            operands = iter([self._operand(*pair) for pair in zip(tensors_of(call.args), entry.places, strict=True)])
            if call.kwargs.get("dtype") in (torch.float16, torch.bfloat16, torch.float32):
                call = call._replace(kwargs=call.kwargs | {"dtype": torch.float64})
            outputs = self._outputs[entry] = launch_on_cpu(call, lambda _: next(operands))
            op = call.info.name.strip("_")
            if op in _SATURATING_OPS:
                self.saturating_op = op
                outputs[0].clamp_(-1 + 100 * _NOISE, 1 - 100 * _NOISE)
        return self._outputs[entry]

    def _operand(self, recorded: Tensor, place: Place | None) -> Tensor:
        if not recorded.is_floating_point():
            return recorded.detach().to("cpu", copy=True)
        write = _sole_write(place)
        if place is None or write is None or write.entry not in self._chosen:
            return recorded.detach().to("cpu", torch.float64, copy=True)
        # The operand may be any view of that op's output, so the output is laid out in memory as it was in the step.
        size = recorded.element_size()
        output = self.outputs_of(write.entry)[write.position]
        memory = torch.empty_strided(write.view.shape, [s // size for s in write.view.strides], dtype=torch.float64)
        strides = [stride // size for stride in place.view.strides]
        return memory.copy_(output).as_strided(place.view.shape, strides, place.view.start // size)


def _sole_write(place: Place | None) -> Write | None:
    """Return the write that filled all of an operand's memory, if its op can be computed again."""
    write = None if place is None else place.write
    if write is None or write.entry.call is None or write.entry.call.info.is_random or write.view.start:
        return None
    return write if write.earlier is None or write.earlier.view == write.view else None


# Following the failing element back: where did the 0, the negative or the huge value come from?

Symptom = Literal["nonfinite", "zero", "tiny", "negative", "large", "other"]
Event = Literal["underflow", "cancellation", "epsilon", "rounding", "equal", "constant"]
MAX_STEPS = 200
_LARGE = 20.0
TINY = 1e-4
_ROUNDING_ERROR = 1e-2


class End(NamedTuple):
    """An element of the batch, or of a stored tensor, from which the failing one came."""

    name: str
    source: Source
    element: Index
    value: float
    symptom: Symptom


@dataclass
class Trail:
    """The way back from the failing op's bad operand."""

    symptom: Symptom | None = None
    """What is wrong with that operand's ``value``. ``None`` if no one element is to blame."""
    value: float = math.nan
    site: Site | None = None
    """The op that first gave the symptom, unless it was there before the step."""
    is_random_draw: bool = False
    """Whether that op draws random numbers."""
    event: Event | None = None
    """How that op gave it."""
    operands: tuple[float, ...] = ()
    """That op's operands at the element, if it works element by element."""
    saturated_op: str | None = None
    """The op, such as ``sigmoid``, whose result had been rounded to 1 before that op subtracted it."""
    rounding_ops: tuple[str, ...] = ()
    """The ops that gave the operands of a difference that was lost to rounding."""
    ends: list[End] = field(default_factory=list)
    further: list[Named] = field(default_factory=list)
    """Where many elements mix, the tensors behind them."""
    is_complete: bool = True
    """Whether the values of the ``ends`` alone explain it, with constants. That of ``x`` doesn't explain ``x - x``."""
    is_count: bool = False
    """Whether the 0 is a count of flags."""
    alike: int = 1
    """How many elements hold the same value where the way leads through one of them."""

    @property
    def is_far_outside_domain(self) -> bool:
        """Whether the operand is negative by more than a rounding error, so that a clamp would change its meaning."""
        return self.symptom == "negative" and self.value < -_ROUNDING_ERROR and self.event is None

    @property
    def names(self) -> tuple[str, ...]:
        """The names of up to three tensors from which the value came. Among many, only the inputs are named."""
        further = self.further
        if len(further) > MAX_NAMES:
            inputs = [named for named in further if named.source == "input"]
            further = inputs if len(inputs) <= MAX_NAMES else []
        return tuple(dict.fromkeys([end.name for end in self.ends] + [named.name for named in further]))[:MAX_NAMES]


class _Step(NamedTuple):
    """An operand's element that is still to be followed."""

    feed: Feed
    number: int
    symptom: Symptom


def shows(symptom: Symptom, value: float) -> bool:
    """Return whether a value has a symptom."""
    return {
        "nonfinite": not math.isfinite(value),
        "zero": value == 0,
        "tiny": abs(value) < TINY,
        "negative": value < 0,
        "large": not abs(value) <= _LARGE,
        "other": False,
    }[symptom]


def _symptom_of(value: float) -> Symptom:
    symptoms: tuple[Symptom, ...] = ("zero", "tiny", "large")
    return next((symptom for symptom in symptoms if shows(symptom, value)), "other")


def follow_back(tape: Tape) -> Trail | None:
    """Walk from the birth that a tape ends with to the elements that it came from."""
    if tape.birth is None:
        return None
    trail = Trail()
    further = set[Named]()
    waiting: deque[tuple[Entry, int, Index, Symptom, float]] = deque([(*tape.birth, "nonfinite", math.nan)])
    for _ in range(MAX_STEPS):
        if not waiting or len(trail.ends) >= MAX_NAMES:
            break
        entry, position, index, symptom, value = waiting.popleft()
        call = entry.call
        feeds = None if call is None or call.info.is_random else feeds_of(call, position, index)
        event, steps = (None, []) if call is None or not feeds else _explain(call, feeds, symptom, value)
        if call is not None and not steps and trail.symptom is None and not call.info.is_pointwise:
            statistic = negative_statistic_in(call, position, index)
            steps = [] if statistic is None else [_Step(statistic, 0, "negative")]
        if symptom == trail.symptom and not trail.event and (event or all(s.symptom != symptom for s in steps)):
            _note_first_symptom(trail, entry, index, feeds or [], event)
        if not steps and feeds != []:
            trail.is_complete = False
            further |= entry.names
        for step in steps:
            element, operand = step.feed.at(step.number)
            if trail.symptom is None:
                trail.symptom = step.symptom
                trail.value = operand
            if step.symptom == "zero" or event == "constant":
                trail.alike = max(trail.alike, len(step.feed.values))
            trail.is_count |= symptom == step.symptom == "zero" and step.feed.dtype == torch.bool
            found = _locate(entry.places[step.feed.operand], element)
            if found is None:
                trail.is_complete = False
            elif isinstance(found[0], Named):
                trail.ends.append(End(found[0].name, found[0].source, found[2], operand, step.symptom))
            else:
                waiting.append((found[0], found[1], found[2], step.symptom, operand))
    trail.is_complete &= not waiting and len(set(trail.ends)) == len(trail.ends)
    trail.ends = list(dict.fromkeys(trail.ends))
    trail.further = sorted(further, key=lambda n: (n.source != "input", n))
    return trail


def _note_first_symptom(trail: Trail, entry: Entry, index: Index, feeds: list[Feed], event: Event | None) -> None:
    """Record the op that gave the symptom although none of its operands had it."""
    trail.site = entry.site
    trail.is_random_draw = (
        entry.call is not None and entry.call.info.is_random and "is_layer" not in entry.call.info.facts
    )
    trail.event = event
    trail.operands = ()
    if entry.call is not None and entry.call.info.is_pointwise and entry.site.phase == "forward":
        values = (float(feed.values) for feed in feeds)
        arguments = [arg for arg in entry.call.args if isinstance(arg, torch.Tensor) or type(arg) in (int, float)]
        trail.operands = tuple(next(values, math.nan) if isinstance(arg, torch.Tensor) else arg for arg in arguments)
    if event not in ("cancellation", "rounding"):
        return
    if trail.symptom == "zero":
        rounding = rounding_in(entry, index, feeds)
        if rounding is None:
            trail.event = "equal"
            return
        trail.saturated_op = rounding.saturated_op
    trail.rounding_ops = tuple(place.write.entry.site.op for place in entry.places if place and place.write)


def _locate(place: Place | None, index: Index) -> tuple[Entry | Named, int, Index] | None:
    """Return the op and the output that wrote an operand's element, or else the tensor that held it, with its index."""
    assert place is not None
    address = place.view.address_of(index)
    write = place.write
    while write is not None:
        if (found := write.view.index_at(address)) is not None:
            return write.entry, write.position, found
        write = write.earlier
    holders = ((named, 0, found) for named in place.named if (found := named.view.index_at(address)) is not None)
    return next(holders, None)


def _explain(call: OpCall, feeds: list[Feed], symptom: Symptom, value: float) -> tuple[Event | None, list[_Step]]:
    """Return how an op gave an element its symptom, and which of its operands' elements are behind that."""
    is_single = len(feeds) == 1 and len(feeds[0].values) == 1
    event = _event_in(call, feeds, value) if symptom in ("zero", "negative") else None
    if is_single and float(feeds[0].values) == value:  # it was only passed on
        return event, [_Step(feeds[0], 0, symptom)]
    if symptom == "other":
        return None, [_Step(feeds[0], 0, symptom)] if is_single else []
    if event in ("cancellation", "rounding", "constant"):
        return event, [_Step(feed, 0, "other") for feed in feeds]
    if symptom == "negative" and "adds" in call.info.facts and all(float(feed.values) >= 0 for feed in feeds):
        return event, [_Step(feed, 0, "other") for feed in feeds]  # a difference of values in the wrong order
    if call.info.is_pointwise:
        return event, _by_substitution(call, feeds, symptom)
    return event, _by_size(feeds, "large" if event == "underflow" else symptom)


def _by_substitution(call: OpCall, feeds: list[Feed], symptom: Symptom) -> list[_Step]:
    """Choose the operands of a pointwise op with whose replacement the symptom goes away."""

    def is_cured(feed: Feed, value: float) -> bool:
        return (result := result_with(call, feeds, feed, value)) is not None and not shows(symptom, result)

    steps = []
    for feed in feeds:
        value = float(feed.values)
        if is_cured(feed, 0.7 if feed.dtype.is_floating_point else float(value != 1)):
            is_symptom = value < 0 and symptom in ("nonfinite", "negative") and is_cured(feed, -value)
            steps.append(_Step(feed, 0, "negative" if is_symptom else _symptom_of(value)))
    if not steps:  # each is enough by itself, as in 0 * 0
        return [_Step(feed, 0, symptom) for feed in feeds if shows(symptom, float(feed.values))]
    is_switch = [step.feed.dtype == torch.bool for step in steps]
    steps = steps if all(is_switch) else [step for step, flag in zip(steps, is_switch, strict=True) if not flag]
    if symptom == "zero" and (zeros := [step for step in steps if step.symptom == "zero"]):
        return zeros
    return [max(steps, key=lambda step: (step.symptom != "other", _distance_from_one(float(step.feed.values))))]


def _distance_from_one(value: float) -> float:
    return abs(math.log(abs(value))) if value else math.inf


def _by_size(feeds: list[Feed], symptom: Symptom) -> list[_Step]:
    """Choose among the many elements that an op has mixed."""
    if symptom in ("large", "nonfinite"):
        sizes = [feed.values.nan_to_num(0, 0, 0).abs() for feed in feeds]  # a mask is no large value
        feed, size = max(zip(feeds, sizes, strict=True), key=lambda pair: float(pair[1].max()))
        if shows("large", float(size.max())):
            return [_Step(feed, int(size.argmax()), "large")]
    if symptom == "negative":
        is_clear = len(feeds) == 1 and feeds[0].values.min() < 0
        return [_Step(feeds[0], int(feeds[0].values.argmin()), symptom)] if is_clear else []
    wanted: Symptom = "tiny" if symptom == "tiny" else "zero"
    return [_Step(feed, 0, wanted) for feed in feeds if shows(wanted, float(feed.values.abs().max()))]


def _event_in(call: OpCall, feeds: list[Feed], result: float) -> Event | None:
    """Recognise an op that gave a 0 or a wrong sign although none of its operands had one."""
    facts = call.info.facts
    first = feeds[0]
    if not first.dtype.is_floating_point or first.dtype.itemsize == 1:
        return None
    numbers = [arg for arg in call.args[1:2] if type(arg) in (float, int) and call.info.is_pointwise]
    numbers += [float(feed.values) for feed in feeds[1:] if call.info.is_pointwise and not feed.indices.numel()]
    if result == 0 and facts & {"adds", "clamps"} and any(0 < number < 1e-3 for number in numbers):
        return "epsilon"
    if 0 in numbers or not all(bool((feed.values.isfinite() & (feed.values != 0)).all()) for feed in feeds):
        return None
    if "adds" in facts and abs(result) <= 64 * torch.finfo(first.dtype).eps * float(first.values.abs().max()):
        return "cancellation" if len(feeds) > 1 else "rounding"
    if result == 0 and "underflows" in facts:
        return "underflow"
    is_constant = len(feeds) == 1 and len(first.values) > 1 and bool((first.values == first.values[0]).all())
    return "constant" if result == 0 and is_constant else None
