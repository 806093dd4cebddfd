"""The random state that a step can draw from."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from lightning_nanguard._compat.random_state import GlobalGenerators


@dataclass(slots=True)
class RandomState:
    cpu: Tensor
    device: torch.device
    on_device: Tensor | None
    python: tuple[Any, ...]
    numpy: Any
    generators: list[tuple[torch.Generator, Tensor]]

    @classmethod
    def capture(
        cls, device: torch.device, generators: Sequence[torch.Generator] = (), recent: GlobalGenerators | None = None
    ) -> "RandomState":
        """Pass the same ``recent`` on every step to spare exporting states that have not changed."""
        backend, recent = _backend(device), recent or GlobalGenerators()
        return cls(
            torch.get_rng_state(),
            device,
            backend and backend.get_rng_state(device),
            recent.python_state(),
            recent.numpy_state(),
            [(generator, generator.get_state()) for generator in generators],
        )

    def restore(self) -> None:
        torch.set_rng_state(self.cpu)
        if self.on_device is not None:
            _backend(self.device).set_rng_state(self.on_device, self.device)
        random.setstate(self.python)
        if self.numpy is not None:
            import_module("numpy.random").set_state(self.numpy)
        for generator, state in self.generators:
            generator.set_state(state)

    def diverge(self) -> None:
        """Move every generator far enough on for the same code to draw other numbers."""
        for device in {torch.device("cpu"), self.device}:
            torch.rand(997, device=device)
        for generator, _ in self.generators:
            torch.rand(997, generator=generator, device=generator.device)
        random.getrandbits(997 * 32)
        if self.numpy is not None:
            import_module("numpy.random").random(997)


@cache
def _backend(device: torch.device) -> Any:
    """Return the module of this one device's generator. Reading every GPU would open a context on each."""
    backend = None if device.type == "cpu" else getattr(torch, device.type, None)
    return backend if hasattr(backend, "get_rng_state") else None
