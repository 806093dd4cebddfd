"""A step's numbers, once they are on the host."""

import math
from dataclasses import dataclass, field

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
    bad_gradients: list[int] = field(default_factory=list)
    overflowed: bool = False
    clipped_overflow: bool = False
    """The norm overflowed, and the user's own clipping has hidden that since."""
    spoiled_buffers: list[str] = field(default_factory=list)
    stale_buffers: list[str] = field(default_factory=list)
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
