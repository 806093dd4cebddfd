"""Agreeing among the ranks on the device, so that a healthy step waits for it only once."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_nanguard.base.ranks import Ranks
from lightning_nanguard.checks.reading import FITS_EVERY_DTYPE


class Ballot(NamedTuple):
    """A step's measurements, still on the device."""

    gradient_norms: Sequence[Tensor]
    shards: float
    """The number of pieces into which the ranks have split each gradient."""
    losses: Sequence[Tensor]
    scale: Tensor | None
    are_gradients_scaled: bool
    other_norms: Sequence[Tensor]
    """Of what must be finite, and small enough to clip."""
    buffer_norms: Sequence[Tensor]
    has_doubts: bool
    """Whether the host knows of a reason to look closer."""


class Vote:
    """Sums each rank's doubt, squared gradient norm and loss. Only a step that some rank doubts needs a closer look."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self._device = torch.empty(0, device=ranks.device).device  # with its index
        self._usual: Tensor | None = None
        """Which buffers were NaN or Inf in the last good step."""
        self._latest: Tensor | None = None

    def cast(self, ballot: Ballot) -> Tensor:
        """Return the three sums. Every rank must call this."""
        groups = (ballot.gradient_norms, ballot.losses, ballot.other_norms, ballot.buffer_norms)
        tensors = [tensor for group in groups for tensor in group] + ([] if ballot.scale is None else [ballot.scale])
        if ballot.has_doubts or any(tensor.device != self._device and not tensor.is_cpu for tensor in tensors):
            self._latest = None
            return self.ranks.sum_on_device(torch.ones(3, dtype=torch.float64, device=self._device))
        norms, losses, others, buffers = map(self._joined, groups)
        square, loss = norms.square().sum(), losses.sum()
        if ballot.scale is not None:
            scale = ballot.scale.reshape(())
            loss, square = loss / scale, square / scale.square() if ballot.are_gradients_scaled else square
        is_fine = (square + others.square().sum() + 0 * loss) <= FITS_EVERY_DTYPE**2  # which NaN is not
        self._latest = latest = buffers.nan_to_num(-1.0, -2.0, -2.0).clamp(max=0)
        if self._usual is None or self._usual.shape != latest.shape:
            self._usual = torch.zeros_like(latest)
        is_fine &= (latest == self._usual).all()
        return self.ranks.sum_on_device(torch.stack([(~is_fine).double(), square * ballot.shards, loss]))

    def accept(self) -> None:
        """Take the latest step's buffers as usual, since a closer look has found their infinities harmless."""
        self._usual = self._latest

    def _joined(self, tensors: Sequence[Tensor]) -> Tensor:
        vectors = [tensor.reshape(-1) for tensor in tensors]
        if any(vector.device != self._device for vector in vectors):
            # Such as the norm of a buffer on the CPU. Its copy belongs to this upload alone, which so needs no wait.
            vectors = [v.clone().to(self._device, non_blocking=True) for v in vectors]
        return (torch.cat(vectors) if vectors else torch.zeros(0, device=self._device)).double()
