"""Clearing a dropped step's gradients, and what others have kept of them."""

import inspect
from collections.abc import Collection

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_nanguard._compat.torch import communication_states
from lightning_nanguard.model import parameters_of
from lightning_nanguard.run import Run
from lightning_nanguard.tensors import nonfinite_kind


class Gradients:
    """An optimizer steps a parameter whose gradient is 0, but not one whose gradient is ``None``.

    So a loop that calls ``zero_grad(set_to_none=False)`` must get its zeros back.
    """

    def __init__(self, run: Run) -> None:
        self.run = run
        self._stepped: dict[int, list[Tensor]] = {}
        """By ``id(optimizer)``, the parameters that had a gradient in its last good step."""
        self._kept: dict[int, list[Tensor]] = {}

    def after_good_step(self, optimizer: Optimizer | None, parameters: list[Tensor]) -> None:
        if parameters:
            self._stepped[id(optimizer)] = parameters

    def before_first_backward(self) -> None:
        self._kept = {key: stepped for key, stepped in self._stepped.items() if stepped[0].grad is not None}

    def clear(self, optimizer: Optimizer | None) -> None:
        kept = set(self._kept.get(id(optimizer), ()))
        with torch.no_grad():
            for parameter in parameters_of(optimizer):
                if parameter in kept and parameter.grad is not None:
                    parameter.grad.zero_()
                else:
                    parameter.grad = None
        self._reset_compression()

    def clear_after_rollback(self, had_gradient: Collection[int]) -> None:
        earlier = {key: [p for p in kept if id(p) in had_gradient] for key, kept in self._kept.items()}
        self._stepped = {key: kept for key, kept in earlier.items() if kept}
        self._kept = dict(self._stepped)
        for optimizer in self.run.optimizers:
            self.clear(optimizer)

    def _reset_compression(self) -> None:
        """A DDP hook such as PowerSGD carries its errors to the next step, and starts afresh from empty tables."""
        tables = [
            value
            for wrapper in self.run.model.data_parallel_wrappers()
            for state in communication_states(wrapper)
            for name, value in inspect.getmembers(state)
            if isinstance(value, dict) and not name.startswith("__")
        ]
        tensors = (item for table in tables for item in table.values() if isinstance(item, Tensor))
        if tables and self.run.ranks.any(any(map(nonfinite_kind, tensors))):
            for table in tables:
                if all(isinstance(item, Tensor) for item in table.values()):
                    table.clear()
