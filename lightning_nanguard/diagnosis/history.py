"""The run-up to a failure, from the norms that the check reads anyway."""

import math
import statistics
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from lightning_nanguard.model import ModelIndex

STEPS = 64
GROWTH = 10
_LEAST_STEPS = 5


class Record(NamedTuple):
    step: int
    loss: float
    learning_rate: float
    parameters: list[Tensor]
    norms: list[float]


@dataclass(frozen=True)
class RunUp:
    """The last good steps, and then the bad one."""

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

    def describe(self) -> str | None:
        good = len(self.steps) - 1
        if good < _LEAST_STEPS or not self.layers:
            return None
        totals = [math.hypot(*column) for column in zip(*self.layers.values(), strict=True)][:good]
        context = f"loss {self.losses[0]:.3g} to {self.losses[-2]:.3g}, learning rate {self.learning_rates[-2]:.3g}"
        onsets = {name: onset for name, norms in self.layers.items() if (onset := _onset(norms[:good])) is not None}
        if not onsets:
            return f"sudden: the gradient norm was {min(totals):.3g} to {max(totals):.3g} for {good} steps ({context})"
        first = min(onsets, key=lambda name: (onsets[name], -self.layers[name][good - 1]))
        norms = self.layers[first]
        return (
            f"grew over {good - onsets[first]} steps, first in {first}: its gradient norm went from "
            f"{_baseline(norms[:good]):.3g} to {norms[good - 1]:.3g} ({context})"
        )


class History:
    def __init__(self) -> None:
        self._records: dict[int, deque[Record]] = {}

    def add(self, optimizer: int, record: Record) -> None:
        if optimizer not in self._records:
            self._records[optimizer] = deque(maxlen=STEPS)
        self._records[optimizer].append(record)

    def run_up(self, optimizer: int, bad: Record, model: ModelIndex) -> RunUp:
        return RunUp.of([*self._records.get(optimizer, ()), bad], model)

    def rewind(self, step: int) -> None:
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
