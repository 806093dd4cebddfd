"""Following a run's loss, to notice when it has grown far above where it started."""

import math
import statistics
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

GROWTH = 10
"""A loss is high at this many times its starting value."""
_FIRST_STEPS = 5
_STEPS = 2000
_RATE_JUMP = 3
_AFTERSHOCK = 5  # the steps for which an outlier's update can go on moving the weights, through momentum


@dataclass(slots=True)
class _Point:
    step: int
    loss: float
    rate: float


class Growth(NamedTuple):
    """The latest rise of the loss."""

    onset: int
    """The last step before it."""
    usual_loss: float
    peak_loss: float
    earlier_rate: float
    rate: float
    """The highest learning rate since the onset."""


class LossWatch:
    """The losses and learning rates of one optimizer's latest steps, and the level at which its loss started."""

    def __init__(self, first: list[float] | None = None) -> None:
        self.first = first or []
        self.high = math.inf
        self.data_fault: int | None = None
        """The latest step whose loss was high with earlier weights too."""
        self._points: deque[_Point] = deque(maxlen=_STEPS)
        self._is_signed = False
        self._set_level()

    def add(self, step: int, loss: float, rate: float) -> None:
        self._points.append(_Point(step, loss, rate))
        if (len(self.first) < _FIRST_STEPS and loss <= self.high) or (loss <= 0 and not self._is_signed):
            self.first = [*self.first, loss][:_FIRST_STEPS]
            self._is_signed |= loss <= 0
            self._set_level()

    @property
    def start(self) -> float:
        """The first loss, unless the next few show that it was unusually low."""
        return max(self.first[0], statistics.median_low(self.first))

    def _set_level(self) -> None:
        if self.first:
            start = self.start
            # A loss that can be 0 or negative has no natural scale.
            scale = max(abs(start), 1.0) if self._is_signed or start <= 0 else start
            self.high = start + (GROWTH - 1) * scale

    def rewind(self, step: int) -> None:
        while self._points and self._points[-1].step >= step:
            self._points.pop()
        self.data_fault = None

    def growth(self, loss: float) -> Growth | None:
        """Describe the rise that ends in a step with this loss."""
        if not self._points or not self.first:
            return None
        points, start = list(self._points), self.start
        blocks = (points[i : i + _FIRST_STEPS] for i in range(0, len(points), _FIRST_STEPS))
        best = min(start, *(statistics.median_low(point.loss for point in block) for block in blocks))
        calm = best + max(abs(best), 0.1 * (start - best))
        last = next((i for i in reversed(range(len(points))) if points[i].loss <= calm), 0)
        since = points[last:]
        peak = max([point.loss for point in since] + ([loss] if math.isfinite(loss) else []))
        earlier = points[max(last - _FIRST_STEPS, 0)].rate
        return Growth(since[0].step, since[0].loss, peak, earlier, max(point.rate for point in since))

    def is_from_data(self, growth: Growth) -> bool:
        """Say whether a rise began with a batch that was an outlier whatever the weights."""
        return self.data_fault is not None and self.data_fault >= growth.onset - _AFTERSHOCK

    def points_to_rate(self, growth: Growth) -> bool:
        """Say whether the figures alone suggest a learning rate that is too high."""
        is_jump = growth.rate > _RATE_JUMP * growth.earlier_rate > 0
        return (growth.peak_loss > self.high or is_jump) and not self.is_from_data(growth)
