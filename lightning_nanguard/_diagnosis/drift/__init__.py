"""Finding what had been growing before a step failed, and which parameters drove it.

This module runs the replays and judges them. ``recording`` measures the ops of a replay, ``quantity`` compares two
recordings, and ``cures`` recognizes the known mechanisms.
"""

import math
import statistics
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch

from lightning_nanguard._diagnosis.drift.cures import cure_for
from lightning_nanguard._diagnosis.drift.quantity import Comparison, Quantity, layer_of
from lightning_nanguard._diagnosis.drift.recording import RESULT, Goal, Op, Range, Recording, record
from lightning_nanguard._diagnosis.findings import (
    Diagnosis,
    Drift,
    InputFinding,
    NormFinding,
    Rows,
    Ruling,
    TracedFinding,
)
from lightning_nanguard._monitor.snapshot import Snapshot
from lightning_nanguard._monitor.snapshots import EARLY_STEPS
from lightning_nanguard._replay.recorded_step import RecordedStep
from lightning_nanguard._replay.replay import ReplayConfig, Status
from lightning_nanguard._replay.replayer import Replayer
from lightning_nanguard._utils.text import Line
from lightning_nanguard._utils.torch_internals import TORCH_FOLDER

# The replays that tell a drift from a sudden failure, and that find the parameters behind a drift.

MIN_STEPS = 20
"""A change that took fewer steps than this is sudden."""
MIN_GROWTH = 1.25
"""A smaller growth counts only if it shows from each snapshot to the next."""
MIN_DECLINE = 4
"""The value nearest to 0 varies far more by chance than the largest value does."""
UNUSUAL = 3
OUTLIER = 10
"""A batch is unusual, or an outlier, if it gives this many times the value of good batches with any weights."""
_GOOD_BATCHES = 3
_ENOUGH_UNDONE = 0.8
_LEAST_UNDONE = 0.2


class Outcome(NamedTuple):
    """What the replays with earlier weights have shown."""

    drift: Drift
    oldest_step: int
    drivers: tuple[str, ...] = ()
    ruling: Ruling | None = None
    allows_patch: bool = False
    """Whether an eps or a clamp at the culprit is a cure, and does not merely hide the drift."""


class _Point(NamedTuple):
    step: int
    value: float


class _Control(NamedTuple):
    """The quantity's range for good batches, with the oldest and with the present weights."""

    then: Range
    now: Range | None
    """``None`` if a good batch now fails too."""


def earlier_snapshots(recorded: RecordedStep) -> list[Snapshot]:
    """Return the copies of the weights from before the bad step, oldest first."""
    now = recorded.suspect.position.global_step
    snapshots = {snapshot.step: snapshot for snapshot in (recorded.early_weights, *recorded.snapshots) if snapshot}
    return [snapshots[step] for step in sorted(snapshots) if step < now]


def _with_weights_of(step: int, names: Collection[str] | None, recorded: RecordedStep) -> AbstractContextManager[None]:
    return next(snapshot for snapshot in earlier_snapshots(recorded) if snapshot.step == step).swapped_in(names)


def look_back(replayer: Replayer, finding: TracedFinding | NormFinding) -> Outcome | None:
    """Replay a bad batch with earlier weights. Return ``None`` if that shows neither a drift nor a sudden failure."""
    oldest = earlier_snapshots(replayer.recorded)[0].step
    old_weights = partial(_with_weights_of, oldest, None)
    answer = replayer.run(ReplayConfig(change=old_weights))
    if not answer.passed:
        return Outcome(Drift(), oldest) if answer.own.status is Status.FAILED else None
    if isinstance(finding, NormFinding):
        goal = Goal(gradient_of=finding.largest.parameter)
    else:
        goal = Goal(origin=finding.origin.root.key)
    present = _record(replayer, goal, ReplayConfig())
    if present.culprit is None:
        return None
    is_forward_only = all(op.site.phase == "forward" for op in present.ops)
    earlier = _record(replayer, Goal(is_forward_only=is_forward_only), ReplayConfig(change=old_weights))
    comparison = Comparison(present, earlier)
    quantity = comparison.quantity()
    if quantity is None:
        return None
    return _Search(replayer, comparison, quantity, oldest, isinstance(finding, TracedFinding)).run()


def _record(replayer: Replayer, goal: Goal, config: ReplayConfig) -> Recording:
    observed = replayer.run(replace(config, trace=True, observer=partial(record, goal))).own.observed
    return observed if isinstance(observed, Recording) else Recording()


@dataclass
class _Search:
    """Measures one quantity with other weights and other batches."""

    replayer: Replayer
    comparison: Comparison
    quantity: Quantity
    oldest_step: int
    is_traced: bool

    def run(self) -> Outcome | None:
        quantity = self.quantity
        sudden = Outcome(Drift(), self.oldest_step)
        then = self.comparison.before(quantity.op, quantity.position)
        now = self._present_range()
        if then is None or now is None or (quantity.measure == "gap" and then.low <= 0):
            return None
        control = self._control(then, now)
        if control is None:
            return None
        excess = self._excess(then, now, control)
        if excess >= OUTLIER:
            return sudden
        first = _Point(self.oldest_step, quantity.value(then))
        last = _Point(self.replayer.recorded.suspect.position.global_step, quantity.value(now))
        growth = self._factor(first.value, last.value)
        # The first batch to fail is always one of the more extreme, so a modest excess is no reason for doubt.
        if excess >= UNUSUAL or growth <= math.sqrt(max(excess, 1.0)):
            return None
        series = [first, *self._points_between(), last]
        sizes = [quantity.size(point.value) for point in series]
        is_steady = len(sizes) > 3 and all(earlier < later for earlier, later in pairwise(sizes))
        if growth < MIN_GROWTH and not is_steady:
            return None
        good_growth = self._factor(quantity.value(control.then), quantity.value(control.now or now))
        is_gradual = self._is_gradual(series, good_growth)
        if is_gradual is None:
            return None
        if is_gradual:
            return self._outcome(series, then.dtype, control)
        if good_growth < MIN_DECLINE or quantity.measure == "gap":
            return sudden
        # This is no drift, but good batches have changed as much, so the cause lies in the latest updates.
        lines = (("Tested", self._describe(series, then.dtype, control)),)
        ruling = Ruling("weights", "The latest updates have changed them abruptly, for good batches too")
        return Outcome(Drift(lines=lines), self.oldest_step, ruling=ruling)

    def _present_range(self) -> Range | None:
        """Return the quantity's range in the bad step. If it overflowed by an unknown amount, return the limit."""
        quantity = self.quantity
        if not self._has_overflowed:
            return quantity.op.range_at(quantity.position)
        then = self.comparison.before(quantity.op, RESULT)
        if self.comparison.present.overflow is not None or then is None:
            return self.comparison.present.overflow
        return Range(0.0, torch.finfo(then.dtype).max, then.dtype) if quantity.op.has_overflowed else None

    @property
    def _has_overflowed(self) -> bool:
        return self.is_traced and self.quantity.position == RESULT and len(self.quantity.path) == 1

    def _find_op(self, config: ReplayConfig) -> Op | None:
        """Replay up to the quantity's op. With another batch, which may be shorter, its last call stands in."""
        op = self.quantity.op
        goal = Goal(only=op.key, is_forward_only=op.site.phase == "forward")
        calls = _record(self.replayer, goal, config).ops
        is_other_batch = config.on_good_batch or config.batch is not None
        return calls[-1] if calls and (is_other_batch or calls[-1].key == op.key) else None

    def _range_in(self, op: Op | None) -> Range | None:
        """Return the quantity's range, unless values that are not finite have made it meaningless."""
        if op is None or op.has_bad_operand or (op.has_overflowed and self.quantity.position == RESULT):
            return None
        return op.range_at(self.quantity.position)

    def _value_with(self, step: int, names: Collection[str] | None = None) -> float | None:
        found = self._range_in(self._find_op(ReplayConfig(change=partial(_with_weights_of, step, names))))
        return None if found is None else self.quantity.value(found)

    def _points_between(self) -> Iterator[_Point]:
        for snapshot in earlier_snapshots(self.replayer.recorded)[1:]:
            value = self._value_with(snapshot.step)
            if value is not None:
                yield _Point(snapshot.step, value)

    def _control(self, then: Range, now: Range) -> _Control | None:
        """Measure a good batch. While the bad batch stands out from it, try more, and keep the most extreme values."""
        recorded = self.replayer.recorded
        if recorded.good is None:
            return None
        others = [micro for micro in reversed(recorded.recent_good) if micro is not recorded.good and not micro.missing]
        requests = [ReplayConfig(on_good_batch=True), *(ReplayConfig(batch=micro.batch) for micro in others)]
        old_weights = partial(_with_weights_of, self.oldest_step, None)
        control = None
        for config in requests[:_GOOD_BATCHES]:
            good_then = self._range_in(self._find_op(replace(config, change=old_weights)))
            op = None if good_then is None else self._find_op(config)
            if good_then is None or op is None:
                break
            good_now = self._range_in(op)
            if control is not None and control.now is not None and good_now is not None:
                good_then = max(good_then, control.then, key=self.quantity.scale)
                good_now = max(good_now, control.now, key=self.quantity.scale)
            control = _Control(good_then, good_now)
            if not UNUSUAL <= self._excess(then, now, control) < OUTLIER**2:
                break
        return control

    def _excess(self, then: Range, now: Range, control: _Control) -> float:
        """Return the factor by which the bad batch exceeds good ones, with the old and the present weights alike."""
        scale = self.quantity.scale
        excess_then = scale(then) / scale(control.then)
        excess_now = scale(now) / scale(control.now or now)
        if self.quantity.measure == "gap":
            return min(excess_then, excess_now)
        # A long sequence stands out with any weights, but only a growing gain multiplies its lead.
        if self.quantity.measure == "peak" and excess_now > 1e6 * excess_then * excess_then:
            return 1.0
        # With small early weights, the biases hide a part of the difference between two batches.
        return min(excess_then * excess_then, excess_now)

    def _factor(self, start: float, end: float) -> float:
        return self.quantity.size(end) / self.quantity.size(start)

    def _progress(self, value: float, series: list[_Point]) -> float:
        """Return the share of the way from the first value to the last, on a linear or a log scale if that is more."""
        first = series[0].value
        last = series[-1].value
        linear = (value - first) / (last - first)
        if self.quantity.measure != "peak":
            return linear
        return max(linear, math.log(self._factor(first, value)) / math.log(self._factor(first, last)))

    def _is_gradual(self, series: list[_Point], good_growth: float) -> bool | None:
        """Say whether the change was under way well before the bad step. ``None`` if the measurements don't tell."""
        first = series[0]
        last = series[-1]
        # The weights of the last few steps may already be part of a sudden failure.
        latest = [point for point in series if point.step <= last.step - MIN_STEPS][-1]
        progress = self._progress(latest.value, series)
        is_flat = latest is not first and progress < 0.1 and self._factor(first.value, latest.value) < 2
        operand = self.quantity.operand
        if self.quantity.measure == "gap" and (operand is None or operand.is_from_batch):
            # Any batch may come near 0 by chance, so good batches and earlier steps must show the decline too.
            if good_growth < MIN_DECLINE:
                return False if is_flat else None
            if good_growth < MIN_DECLINE**3 and progress < 0.25:
                return None
        # A steady change has gone about as far as the time that has passed.
        elapsed = (latest.step - first.step) / (last.step - first.step)
        if progress >= max(elapsed / 2, 0.25) or self._has_grown_for_long(series, latest):
            return True
        if _has_jumped(self.replayer.recorded):
            return False if is_flat or latest is first else None
        # Little of the change lies between snapshots, so a good batch must show that the weights have made it.
        growth = self._factor(first.value, last.value)
        if good_growth >= min(max(growth**0.25, math.sqrt(MIN_GROWTH)), OUTLIER):
            return True
        return False if is_flat else None

    def _has_grown_for_long(self, series: list[_Point], latest: _Point) -> bool:
        """Recognize a growth that speeds up, so that most of it comes in the last steps."""
        recorded = self.replayer.recorded
        if self.quantity.measure == "gap" or self._factor(series[0].value, latest.value) < OUTLIER:
            return False
        # A run whose learning rate is nearly too high swings for a while before it diverges.
        if _is_warming_up(recorded):
            return False
        # Every run moves far from its initial values, so the first steps don't count.
        settled = next((point for point in series if point.step >= EARLY_STEPS), latest)
        if settled.step >= latest.step:
            return _has_loss_risen(recorded)
        growth = self._factor(settled.value, latest.value)
        return growth >= OUTLIER or (growth >= 2 and _has_loss_risen(recorded))

    def _drivers(self, series: list[_Point]) -> tuple[tuple[str, ...], float]:
        """Return the parameters whose oldest values undo most of the change, and the value that they give."""
        best: tuple[tuple[str, ...], float] = ((), series[-1].value)
        needed = _LEAST_UNDONE
        for names in self.comparison.suspects(self.quantity):
            value = self._value_with(self.oldest_step, names)
            undone = 0.0 if value is None else self._undone(value, series)
            if value is not None and undone > needed:
                best = (names, value)
                needed = undone + 0.1
            if undone >= _ENOUGH_UNDONE:
                break
        return best

    def _undone(self, value: float, series: list[_Point]) -> float:
        first = series[0].value
        last = series[-1].value
        if self.quantity.measure == "gap" and last <= 0:  # a log scale has no end there
            return 1.0 if value > first / OUTLIER**2 else 0.0
        if self.quantity.measure in ("high", "low"):
            return (last - value) / (last - first)
        return math.log(self._factor(value, last)) / math.log(self._factor(first, last))

    def _outcome(self, series: list[_Point], dtype: torch.dtype, control: _Control) -> Outcome:
        names, value = self._drivers(series)
        # One name for each layer, which is its weight rather than its bias.
        drivers = dict.fromkeys(map(layer_of, names), "")
        for name in sorted(names, key=lambda name: "bias" in name.rpartition(".")[2]):
            drivers[layer_of(name)] = drivers[layer_of(name)] or name
        lines: list[Line] = [("Drift", self._describe(series, dtype, control))]
        cause = "They have drifted"
        if drivers:
            cause = f"The drift comes from {_layer_list(list(drivers))}"
            swapped = f"With only {_layer_list(list(drivers))} put back to step {self.oldest_step}"
            lines.append(("Tested", f"{swapped}, that value is {_number(value)}."))
        because = f"{cause}, and the step is finite with the weights of step {self.oldest_step}"
        is_undone = self._undone(value, series) >= _ENOUGH_UNDONE
        cure = cure_for(self.quantity, self.comparison, self.replayer.recorded, names if is_undone else ())
        limit = self._limit(series[-1].value, dtype)
        drift = Drift(tuple((step, value) for step, value in series), limit, tuple(lines), cure)
        ruling = Ruling("weights", because)
        return Outcome(drift, self.oldest_step, tuple(drivers.values()), ruling, self.quantity.reaches_pole)

    def _limit(self, value: float, dtype: torch.dtype) -> float | None:
        """Return the limit that the dtype sets for the quantity, if the bad step has reached it."""
        largest = torch.finfo(dtype).max
        if self.quantity.op.name == "exp" and self.quantity.measure == "high":
            largest = math.log(largest)
        elif not self._has_overflowed:
            return None
        return largest if value >= largest else None

    def _describe(self, series: list[_Point], dtype: torch.dtype, control: _Control) -> str:
        *earlier, last = series
        limit = self._limit(last.value, dtype)
        values = _listed([_number(point.value) for point in earlier])
        steps = _listed([str(point.step) for point in earlier])
        text = (
            f"On the batch of step {last.step}, {_name_of(self.quantity)} was {values} with the weights of "
            f"{'steps' if len(earlier) > 1 else 'step'} {steps}. It has "
            f"{'sunk' if self.quantity.measure in ('low', 'gap') else 'grown'} "
        )
        dtype_name = str(dtype).removeprefix("torch.")
        if limit is None:
            text += f"to {_number(last.value)}."
        elif last.value == limit:
            text += f"past {_number(limit, exact=True)}, where {dtype_name} overflows."
        else:
            text += f"to {_number(last.value, exact=True)}, and {dtype_name} overflows at {_number(limit, exact=True)}."
        if control.now is None:
            return f"{text} A recent good batch now fails too."
        return f"{text} A recent good batch now gives {_number(self.quantity.value(control.now))}."


def _has_jumped(recorded: RecordedStep) -> bool:
    """Say whether the gradient norm was steady until the last few steps, and then rose steeply."""
    records = () if recorded.history is None else recorded.history.records
    norms = [math.hypot(*record.norms) for record in records if record.norms]
    if len(norms) < 2 * MIN_STEPS:
        return False
    steady = norms[:-MIN_STEPS]
    start = max(steady[: len(steady) // 2])
    return max(steady) < OUTLIER * start and max(norms[-MIN_STEPS:]) > OUTLIER * max(steady)


def _is_warming_up(recorded: RecordedStep) -> bool:
    if recorded.history is None or len(recorded.history.records) < MIN_STEPS:
        return False
    return recorded.history.records[-1].learning_rate > recorded.history.records[-MIN_STEPS].learning_rate


def _has_loss_risen(recorded: RecordedStep) -> bool:
    """Say whether the loss had risen far above its best level before the last few steps."""
    records = () if recorded.history is None else recorded.history.records
    losses = [record.loss for record in records if record.has_loss][:-MIN_STEPS]
    medians = [statistics.median(losses[max(end - MIN_STEPS, 0) : end]) for end in range(len(losses), 0, -MIN_STEPS)]
    return bool(medians) and medians[0] > OUTLIER * min(medians) > 0


def _name_of(quantity: Quantity) -> str:
    """Name a quantity, as in "the largest input of exp in head (model.py:20)"."""
    op = quantity.op
    extreme = {"peak": "largest", "high": "highest", "low": "lowest", "gap": "lowest"}[quantity.measure]
    role = "result" if quantity.position == RESULT else "divisor" if op.name == "div" else "input"
    if quantity.measure == "peak":
        role = "absolute result"
    name = f"the {extreme} {role} of {op.name}"
    if op.site.node:
        name += f" in {op.site.node}"
    if op.site.module:
        name += f" in {op.site.module}"
    line = op.site.library
    if op.site.lines and (line is None or line.file.startswith(TORCH_FOLDER)):
        line = op.site.lines[0]
    return f"{name} ({line})" if line else name


def _number(value: float, exact: bool = False) -> str:
    if 1000 <= abs(value) < 1e6:
        return f"{value if exact else float(f'{value:.3g}'):,.0f}"
    return f"{value:.4g}" if exact else f"{value:.3g}"


def _layer_list(names: list[str]) -> str:
    """List some layers, and give a long prefix that they share only once."""
    prefix = names[0].rpartition(".")[0]
    while prefix and not all(name.startswith(f"{prefix}.") for name in names):
        prefix = prefix.rpartition(".")[0]
    if len(names) == 1 or "." not in prefix:
        return _listed(names)
    return f"{_listed([name.removeprefix(f'{prefix}.') for name in names])} in {prefix}"


def _listed(words: Collection[str]) -> str:
    *others, last = words
    return f"{', '.join(others)} and {last}" if others else last


# Replaying a bad batch with earlier weights, to see what had been growing before the step failed.

_MIN_STEPS_BETWEEN_SEARCHES = 100


class _Known(NamedTuple):
    step: int
    outcome: Outcome | None


class DriftFinder:
    """Looks back at the first failure of each culprit. Every rank makes the same calls, and gets the same answers."""

    def __init__(self) -> None:
        self._known: dict[str, _Known] = {}

    def review(self, replayer: Replayer, diagnosis: Diagnosis) -> Diagnosis:
        """Return a bad step's diagnosis with its drift, if it has one."""
        finding = diagnosis.finding
        if isinstance(finding, InputFinding) and not finding.is_carried:
            return replace(diagnosis, drift=Drift())
        if not isinstance(finding, TracedFinding | NormFinding):
            return diagnosis
        step = replayer.recorded.suspect.position.global_step
        known = self._known.get(finding.key)
        if diagnosis.reproduced and self._is_due(replayer, known):
            search = partial(look_back, replayer, finding)
            outcome = replayer.run_search("look for a drift", search, diagnosis.rank)
            known = self._known[finding.key] = _Known(step, _newer(known and known.outcome, outcome))
        if known is None or known.outcome is None:
            return diagnosis
        if known.outcome.drift.series:
            return _as_drift(diagnosis, known.outcome)
        if known.step != step:  # another batch may have failed for another reason
            return diagnosis
        if known.outcome.ruling is not None and diagnosis.blame == "precision":  # float32 would only hide the jump
            diagnosis = replace(diagnosis, ruling=known.outcome.ruling, advice="")
        return replace(diagnosis, drift=known.outcome.drift)

    def _is_due(self, replayer: Replayer, known: _Known | None) -> bool:
        """Say whether to look back. One line can fail for a bad sample early in a run, and for a drift later."""
        step = replayer.recorded.suspect.position.global_step
        snapshots = earlier_snapshots(replayer.recorded)
        if not snapshots or step - snapshots[0].step < MIN_STEPS:
            return False
        return known is None or step - known.step >= max(_MIN_STEPS_BETWEEN_SEARCHES, known.step // 4)


def _newer(old: Outcome | None, new: Outcome | None) -> Outcome | None:
    """Keep a known drift, unless a search that goes back as far has shown something else."""
    if old is None or not old.drift.series:
        return new
    return new if new is not None and new.oldest_step <= old.oldest_step else old


def _as_drift(diagnosis: Diagnosis, outcome: Outcome) -> Diagnosis:
    """Blame the weights. The rows that fail first are ordinary, and float32 would only hide the drift."""
    if diagnosis.advice and diagnosis.blame != "kernel":
        # The cause of the drift is known, such as a negative learning rate or damaged optimizer state.
        sources = outcome.drivers if diagnosis.blame == "weights" and outcome.drivers else diagnosis.sources
        return replace(diagnosis, drift=outcome.drift, sources=sources, rows=Rows())
    trail = diagnosis.trail
    return replace(
        diagnosis,
        drift=outcome.drift,
        ruling=outcome.ruling,
        sources=outcome.drivers or diagnosis.sources,
        trail=trail if trail is not None and trail.event else None,  # otherwise it only leads to some ordinary row
        rows=Rows(),
        measurements=tuple(line for line in diagnosis.measurements if line[0] == "Update"),
        definition=None,
        advice="",
        patch=diagnosis.patch if outcome.allows_patch else None,
    )
