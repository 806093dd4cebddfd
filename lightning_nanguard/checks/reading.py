"""A step's numbers once they are on the host, and what makes them bad. Live steps and replays share this."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from lightning_nanguard.base.tensors import kind_of, nonfinite_kind
from lightning_nanguard.checks.failure import Poison, Sign
from lightning_nanguard.checks.norms import exact_norm, norm_limit

FITS_EVERY_DTYPE = 6e4


@dataclass(slots=True)
class Reading:
    """The losses and norms of one optimizer step, and what a closer look at them has shown."""

    parameters: list[Tensor]
    """Those that have a gradient."""
    norms: list[float]
    """Of this rank's part of each gradient, unscaled."""
    losses: Sequence[float] = ()
    input_norms: Sequence[list[float]] = ()
    """For each micro-batch."""
    scale: float = 1.0
    bad_gradients: Sequence[int] = ()
    overflowed: bool = False
    clipped_overflow: bool = False
    """The norm overflowed, and the user's own clipping has hidden that since."""
    spoiled_buffers: Sequence[str] = ()
    stale_buffers: Sequence[str] = ()
    """Those that were NaN before the step."""
    stale_weight: Sign | None = None
    learning_rate: float = math.nan
    """The highest of those that can be read without a stall."""
    bad_setting: Poison | None = None
    device_norms: Tensor | None = None
    """The gradients' norms, if clipping can use them."""
    vote: Sequence[float] = ()
    """The sums over all ranks of their doubts, squared norms and losses."""

    # These are the same on every rank.
    loss: float = math.nan
    grad_norm: float = math.nan

    def inspect_gradients(self, gradients: Sequence[Tensor], scale: float = 1.0) -> None:
        """Work out the total norm, and find the gradients that are non-finite or too large. They hold ``scale``."""
        self.grad_norm = math.hypot(*self.norms)
        if not math.isfinite(self.grad_norm):
            bad = self.bad_gradients = []
            for i, norm in enumerate(self.norms):
                if math.isnan(norm) or (math.isinf(norm) and nonfinite_kind(gradients[i])):
                    bad.append(i)
                elif math.isinf(norm):  # only its squares overflowed
                    self.norms[i] = exact_norm(gradients[i])
            self.grad_norm = math.hypot(*self.norms)
        if scale != 1:
            self.norms = [norm / scale for norm in self.norms]
            self.grad_norm /= scale
        is_large = self.grad_norm > FITS_EVERY_DTYPE and not self.bad_gradients
        self.overflowed = is_large and overflows(self.grad_norm, self.parameters, self.norms)

    @property
    def has_bad_gradients(self) -> bool:
        return bool(self.bad_gradients) or self.overflowed

    @property
    def is_bad(self) -> bool:
        return next(self.signs(), None) is not None

    def keep_gradients_of(self, earlier: "Reading") -> None:
        """Take over the bad gradients of an earlier reading in the window, which may have been hidden since."""
        self.parameters, self.norms, self.grad_norm = earlier.parameters, earlier.norms, earlier.grad_norm
        self.bad_gradients, self.overflowed = earlier.bad_gradients, earlier.overflowed

    def signs(self) -> Iterator[Sign]:
        """Yield all that is wrong, in the order in which a step shows it. A good step yields nothing."""
        for loss in self.losses:
            if not math.isfinite(loss):
                yield Sign("loss", kind_of(loss))
                break
        if self.bad_gradients:
            yield Sign("gradient", "NaN" if any(math.isnan(self.norms[i]) for i in self.bad_gradients) else "Inf")
        if self.overflowed or self.clipped_overflow:
            yield Sign("grad_norm")
        if self.spoiled_buffers:
            yield Sign("buffer", tensor=self.spoiled_buffers[0])
        if self.stale_buffers:
            yield Sign("buffer", "NaN", self.stale_buffers[0], was_there_before=True)
        if self.stale_weight:
            yield self.stale_weight
        if self.bad_setting:
            yield Sign("optimizer", self.bad_setting.kind, self.bad_setting.tensor, was_there_before=True)

    def largest_gradient(self) -> tuple[float, Tensor]:
        norm = max(self.norms)
        return norm, self.parameters[self.norms.index(norm)]


def overflows(total: float, parameters: Sequence[Tensor], norms: Sequence[float] = ()) -> bool:
    """Say whether clipping would compute Inf, for the total or for one tensor in its own dtype."""
    if total <= FITS_EVERY_DTYPE or not parameters:
        return False
    limits = [norm_limit(parameter.dtype) for parameter in parameters]
    return total > max(limits) or any(norm > limit for norm, limit in zip(norms, limits, strict=False))
