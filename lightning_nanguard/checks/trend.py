"""The run-up to a failure, from the norms that the check reads anyway."""

import math
import statistics
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from lightning_nanguard.base.model import ModelIndex

STEPS = 64
GROWTH = 10
_LEAST_STEPS = 5


@dataclass(slots=True)
class Record:
    """The figures of one optimizer step."""

    step: int
    loss: float
    learning_rate: float
    parameters: list[Tensor]
    norms: list[float]


class Trend(NamedTuple):
    """How the gradient norm moved before a failure."""

    growing_layer: str | None
    """The layer in which it grew first, or ``None`` if the failure was sudden."""
    steps: int
    norms: tuple[float, float]
    """Before and after the growth, or else the lowest and the highest."""
    losses: tuple[float, float]
    learning_rate: float


@dataclass(frozen=True)
class RunUp:
    """The figures of the last good steps, and then of the bad one."""

    steps: list[int]
    losses: list[float]
    learning_rates: list[float]
    layers: dict[str, list[float]]
    """The gradient norm of each layer at each step; 0 where it had no gradient."""

    @classmethod
    def of(cls, records: Iterable[Record], model: ModelIndex) -> "RunUp":
        records = list(records)
        layers: dict[str, list[float]] = {}
        rows: dict[int, list[float]] = {}
        for column, record in enumerate(records):
            for parameter, norm in zip(record.parameters, record.norms, strict=True):
                if id(parameter) not in rows:
                    name = model.name_of(parameter)
                    rows[id(parameter)] = layers.setdefault(model.owner_of(name) or name, [0.0] * len(records))
                row = rows[id(parameter)]
                row[column] = math.hypot(row[column], norm)
        return cls([r.step for r in records], [r.loss for r in records], [r.learning_rate for r in records], layers)

    def trend(self) -> Trend | None:
        """Sum the good steps up, if there are enough of them."""
        good = len(self.steps) - 1
        if good < _LEAST_STEPS or not self.layers:
            return None
        losses, rate = (self.losses[0], self.losses[-2]), self.learning_rates[-2]
        onsets = {name: onset for name, norms in self.layers.items() if (onset := _onset(norms[:good])) is not None}
        if not onsets:
            totals = [math.hypot(*column) for column in zip(*self.layers.values(), strict=True)][:good]
            return Trend(None, good, (min(totals), max(totals)), losses, rate)
        first = min(onsets, key=lambda name: (onsets[name], -self.layers[name][good - 1]))
        norms = self.layers[first][:good]
        return Trend(first, good - onsets[first], (_baseline(norms), norms[-1]), losses, rate)


class History:
    """The latest good steps of each optimizer."""

    def __init__(self) -> None:
        self._records: dict[int, deque[Record]] = {}

    def add(self, optimizer: int, record: Record) -> None:
        if optimizer not in self._records:
            self._records[optimizer] = deque(maxlen=STEPS)
        self._records[optimizer].append(record)

    def run_up(self, optimizer: int, bad: Record, model: ModelIndex) -> RunUp:
        return RunUp.of([*self._records.get(optimizer, ()), bad], model)

    def rewind(self, step: int) -> None:
        """Forget the steps that a rollback to ``step`` has undone."""
        for records in self._records.values():
            while records and records[-1].step >= step:
                records.pop()


def _baseline(norms: list[float]) -> float:
    return statistics.median(norms[: max(3, len(norms) // 3)])


def _onset(norms: list[float]) -> int | None:
    """Return the position from which the norms stayed far above where they began."""
    threshold, onset = GROWTH * _baseline(norms), len(norms)
    while onset > 0 and norms[onset - 1] > threshold > 0:
        onset -= 1
    return onset if onset < len(norms) - 1 else None
