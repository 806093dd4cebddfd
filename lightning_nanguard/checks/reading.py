"""A step's numbers, once they are on the host."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from lightning_nanguard.checks.failure import Failure, Poison


@dataclass(slots=True)
class Reading:
    parameters: list[Tensor]
    """Those that have a gradient."""
    norms: list[float]
    """Of this rank's part of each gradient, unscaled."""
    losses: list[float]
    input_norms: list[list[float]]
    """For each micro-batch."""
    scale: float = 1.0
    bad_gradients: Sequence[int] = ()
    overflowed: bool = False
    clipped_overflow: bool = False
    """The norm overflowed, and the user's own clipping has hidden that since."""
    spoiled_buffers: Sequence[str] = ()
    stale_buffers: Sequence[str] = ()
    bad_setting: Poison | None = None

    # These are the same on every rank.
    loss: float = math.nan
    grad_norm: float = math.nan
    failure: Failure | None = None

    @property
    def is_bad(self) -> bool:
        return not all(map(math.isfinite, self.losses)) or bool(
            self.bad_gradients
            or self.overflowed
            or self.clipped_overflow
            or self.spoiled_buffers
            or self.stale_buffers
            or self.bad_setting
        )
