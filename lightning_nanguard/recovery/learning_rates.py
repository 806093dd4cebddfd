"""Lowering the learning rates after a rollback, under any scheduler."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch.optim import Optimizer

from lightning_nanguard.state.schedulers import groups_with_rate, set_rate


class RateFactor:
    """Multiplies the learning rates, and steps aside for schedulers, which would overwrite or compound it."""

    def __init__(self) -> None:
        self.value = 1.0
        self._applied: dict[int, tuple[dict[str, Any], float, float]] = {}

    def apply(self, optimizers: Sequence[Optimizer]) -> None:
        """Lower the rates until ``lift``."""
        if self.value == 1.0:
            return
        self.lift()
        for group in groups_with_rate(optimizers):
            base = float(group["lr"])
            set_rate(group, base * self.value)
            self._applied[id(group)] = (group, base, float(group["lr"]))

    def lift(self) -> None:
        """Give the optimizers their own rates back."""
        for group, base, scaled in self._applied.values():
            if float(group["lr"]) == scaled:  # else someone has set a rate of their own
                set_rate(group, base)
        self._applied.clear()

    @contextmanager
    def lifted(self, optimizers: Sequence[Optimizer]) -> Iterator[None]:
        """Show the optimizers' own rates during a block."""
        was_applied = bool(self._applied)
        self.lift()
        try:
            yield
        finally:
            if was_applied:
                self.apply(optimizers)
