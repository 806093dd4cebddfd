"""What a repair did for a step, or would have done."""

from dataclasses import dataclass, field

from lightning_nanguard.checks.growth import Growth
from lightning_nanguard.options import Repair

MAX_CUTS = 6
CUT = 8
"""A diverged run goes on at no more than the rate of that moment divided by this."""


@dataclass
class Remedy:
    """The changes that let one step be run again."""

    rows: int = 0
    """How many were left out."""
    rows_in_batch: int = 0
    batches: list[int] = field(default_factory=list)
    """The ``batch_idx`` of each micro-batch that was left out."""
    modules: dict[str, bool] = field(default_factory=dict)
    """Those that run in float32 from now on."""
    has_half_weights: bool = False
    device_type: str = "cpu"


@dataclass(frozen=True)
class Cut:
    """A return to before a divergence, and the lower rate from there."""

    growth: Growth
    restore: int
    rate: float
    number: int
    """Among the run's cuts, from 1."""


@dataclass(frozen=True)
class Offer:
    """A repair that is off, and fits an incident."""

    repair: Repair
    is_tested: bool
    growth: Growth | None = None
