"""Telling the buffers that a step spoiled from those that hold a deliberate infinity."""

import math
from collections.abc import Collection

from torch import Tensor

from lightning_nanguard.base.tensors import can_be_nonfinite, kind_of, nonfinite_kind
from lightning_nanguard.state.buffers import SavedBuffers


class BufferCheck:
    """Reads the buffers' norms, and looks closer only when they change between finite, Inf and NaN."""

    def __init__(self, saved: SavedBuffers, placeholders: Collection[str]) -> None:
        self.saved = saved
        self.placeholders = placeholders
        self.healed: list[str] = []
        """Spoiled in the open window, and restored before its end for a checkpoint or a validation."""
        self._usual: list[str | None] = []

    def tensors(self) -> list[Tensor]:
        """Return the live buffers that can hold NaN."""
        slots = self.saved.model.buffer_slots()
        return [buffer for _, _, buffer in slots if buffer is not None and can_be_nonfinite(buffer)] if slots else []

    def judge(self, norms: list[float]) -> tuple[list[str], list[str]]:
        """Return the buffers that this window spoiled, and those that were NaN before it."""
        healed, self.healed = self.healed, []
        pattern: list[str | None] = []
        if not math.isfinite(sum(norms)):
            pattern = [None if math.isfinite(norm) else kind_of(norm) for norm in norms]
        if not pattern or pattern == self._usual:
            self._usual = pattern
            return healed, []
        spoiled = self.saved.spoiled()
        stale = [
            name
            for name, buffer in self.saved.values().items()
            if name not in self.placeholders and nonfinite_kind(buffer) == "NaN"
        ]
        if not spoiled and not stale:
            self._usual = pattern
        return healed + spoiled, stale
