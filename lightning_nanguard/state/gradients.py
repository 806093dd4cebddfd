"""Clearing a dropped step's gradients, and what others have kept of them."""

import inspect
from collections.abc import Collection, Iterable

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_nanguard._compat.torch import communication_states, scale_of
from lightning_nanguard.base.host import Host
from lightning_nanguard.base.model import parameters_of
from lightning_nanguard.base.tensors import nonfinite_kind


class Gradients:
    """Clears gradients the way the user's loop does.

    An optimizer steps a parameter whose gradient is 0, but not one whose gradient is ``None``. So a loop that calls
    ``zero_grad(set_to_none=False)`` must get its zeros back.
    """

    def __init__(self, host: Host) -> None:
        self.host = host
        self._stepped: dict[int, list[Tensor]] = {}
        """By ``id(optimizer)``, the parameters that had a gradient in its last good step."""
        self._kept: dict[int, list[Tensor]] = {}

    def after_good_step(self, optimizer: Optimizer | None, parameters: list[Tensor]) -> None:
        if parameters:
            self._stepped[id(optimizer)] = parameters

    def before_first_backward(self) -> None:
        """Note which gradients the loop has kept as zeros."""
        self._kept = {}
        for key, stepped in self._stepped.items():
            if stepped[0].grad is not None:
                self._kept[key] = stepped

    def free(self, parameters: Iterable[Tensor]) -> None:
        """Make room for replays, once a step is sure to be dropped. Tensors that the loop keeps as zeros stay."""
        kept = {parameter for parameters in self._kept.values() for parameter in parameters}
        for parameter in parameters:
            if parameter not in kept:
                parameter.grad = None

    def clear(self, optimizer: Optimizer | None) -> None:
        kept = set(self._kept.get(id(optimizer), ()))
        with torch.no_grad():
            for parameter in parameters_of(optimizer):
                if parameter in kept and parameter.grad is not None:
                    parameter.grad.zero_()
                else:
                    parameter.grad = None
        self._reset_compression()
        scaler = self.host.scaler
        if scaler is not None and scale_of(scaler) is not None:
            scaler.update(scaler.get_scale())  # forgets this step's gradients, and keeps the scale

    def clear_after_rollback(self, had_gradient: Collection[int]) -> None:
        """Clear all gradients, given the ``id`` of each parameter that had one at the snapshot."""
        earlier = {key: [p for p in kept if id(p) in had_gradient] for key, kept in self._kept.items()}
        self._stepped = {key: kept for key, kept in earlier.items() if kept}
        self._kept = dict(self._stepped)
        for optimizer in self.host.optimizers:
            self.clear(optimizer)

    def _reset_compression(self) -> None:
        """Empty the tables in which a DDP hook such as PowerSGD would carry a NaN to the next step."""
        tables = [
            value
            for wrapper in self.host.model.data_parallel_wrappers()
            for state in communication_states(wrapper)
            for name, value in inspect.getmembers(state)
            if isinstance(value, dict) and not name.startswith("__")
        ]
        tensors = (item for table in tables for item in table.values() if isinstance(item, Tensor))
        if tables and self.host.ranks.any(any(map(nonfinite_kind, tensors))):
            for table in tables:
                if all(isinstance(item, Tensor) for item in table.values()):
                    table.clear()
