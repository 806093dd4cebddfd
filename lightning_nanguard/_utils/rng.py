"""Save and restore the state of the random number generators that a step can use."""

import pickle
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from lightning_nanguard._utils.tensors import device_module

_MAX_SEARCHED_ITEMS = 16
QUIET_STEPS = 16
POLL_STEPS = 64


class _RecentState:
    """A global generator's last exported state, and the number of steps for which it has not changed."""

    def __init__(self, export: Callable[[], Any], position_of: Callable[[Any], Any]) -> None:
        self.export = export
        self.position_of = position_of
        self.state: Any = None
        self.unchanged_for = 0

    def refresh(self) -> None:
        previous = self.state
        self.state = self.export()
        if previous is not None and self.position_of(previous) != self.position_of(self.state):
            self.unchanged_for = 0


class GlobalGenerators:
    """Caches the states of Python's and NumPy's global generators, which cost more to read than a small step's check.

    Most runs use neither generator. A state that has not changed for ``QUIET_STEPS`` steps is read only once every
    ``POLL_STEPS`` steps, until it changes again. In between, the cached state is exact up to and including the first
    step that uses the generator.
    """

    def __init__(self) -> None:
        self._python = _RecentState(random.getstate, tuple)
        self._numpy = _RecentState(_numpy_state, _numpy_position)

    def get(self) -> tuple[Any, Any]:
        """Return the states of Python's and of NumPy's generator."""
        for recent in (self._python, self._numpy):
            if recent.unchanged_for < QUIET_STEPS or recent.unchanged_for % POLL_STEPS == 0:
                recent.refresh()
            recent.unchanged_for += 1
        return self._python.state, self._numpy.state


def _numpy_state() -> Any:
    module = sys.modules.get("numpy.random")
    return None if module is None else module.get_state(legacy=False)


def _numpy_position(state: dict[str, Any]) -> list[Any]:
    values = [*state["state"].values(), state["has_gauss"]]
    return [value.tobytes() if hasattr(value, "tobytes") else value for value in values]


@dataclass(slots=True)
class RandomState:
    """The state of every random number generator that a step can use."""

    cpu: Tensor
    device: torch.device
    on_device: Tensor | None
    python: tuple[Any, ...]
    numpy: Any
    generators: list[tuple[Any, Any]]

    @classmethod
    def capture(
        cls, device: torch.device, generators: Sequence[Any] = (), recent: GlobalGenerators | None = None
    ) -> "RandomState":
        """Save the generators' states. Pass the same ``recent`` on every step to avoid reading unused generators."""
        backend = _backend(device)
        recent = recent or GlobalGenerators()
        return cls(
            torch.default_generator.get_state(),
            device,
            backend and backend.get_rng_state(device),
            *recent.get(),
            [(generator, _get_state(generator)) for generator in generators] if generators else [],
        )

    def restore(self) -> None:
        torch.set_rng_state(self.cpu)
        if self.on_device is not None:
            _set_device_state(self.device, self.on_device)
        random.setstate(self.python)
        if self.numpy is not None:
            import_module("numpy.random").set_state(self.numpy)
        for generator, state in self.generators:
            _set_state(generator, state)

    def is_current(self) -> bool:
        """Return whether every generator is still in this saved state."""
        now = RandomState.capture(self.device, [generator for generator, _ in self.generators])
        return now._fingerprint() == self._fingerprint()

    def _fingerprint(self) -> bytes:
        states = [self.cpu, self.on_device, *(state for _, state in self.generators)]
        plain = [state.tolist() if isinstance(state, Tensor) else state for state in states]
        return pickle.dumps((plain, self.python, self.numpy and _numpy_position(self.numpy)))

    def diverge(self) -> None:
        """Change every generator, so that the same code gets different random numbers."""
        _reseed(torch.default_generator)
        if self.device.type != "cpu":
            _reseed(DeviceGenerator(self.device))
        for generator, _ in self.generators:
            _reseed(generator)
        _reseed(random)
        if self.numpy is not None:
            _reseed(import_module("numpy.random"))

    def diverged(self) -> "RandomState":
        """Return a state that gives other random numbers than this one. It becomes the current state too."""
        self.restore()
        self.diverge()
        return RandomState.capture(self.device, [generator for generator, _ in self.generators])


@dataclass(frozen=True)
class DeviceGenerator:
    """The default generator of an additional device, for a model that spans several devices."""

    device: torch.device

    def get_state(self) -> Tensor:
        return _backend(self.device).get_rng_state(self.device)

    def set_state(self, state: Tensor) -> None:
        _set_device_state(self.device, state)


def generators_of(devices: Iterable[torch.device]) -> list[DeviceGenerator]:
    """Return the default generator of each of these devices that has one."""
    return [DeviceGenerator(device) for device in sorted(devices, key=str) if _backend(device) is not None]


def generators_in(values: Iterable[object], depth: int = 0) -> Iterator[Any]:
    """Yield the generators among these values and in small containers, searching ``depth`` levels of attributes."""
    for value in values:
        items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
        if len(items) > _MAX_SEARCHED_ITEMS:
            continue
        for item in items:
            if is_generator(item):
                yield item
            elif depth and not isinstance(item, type | ModuleType):
                yield from generators_in(getattr(item, "__dict__", {}).values(), depth - 1)


def is_generator(value: object) -> bool:
    """Return whether a value is a random number generator of torch, NumPy or Python."""
    numpy_random = sys.modules.get("numpy.random")
    is_numpys = numpy_random is not None and isinstance(value, numpy_random.Generator | numpy_random.RandomState)
    return is_numpys or isinstance(value, torch.Generator) or type(value) is random.Random


def _get_state(generator: Any) -> Any:
    if hasattr(generator, "bit_generator"):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    if hasattr(generator, "bit_generator"):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def _reseed(generator: Any) -> None:
    """Seed a generator from its own next number. Merely skipping some numbers would only move a rare one."""
    if isinstance(generator, DeviceGenerator):
        # These count their calls, so one more call changes every number. A new seed would make cuDNN's RNNs reseed.
        torch.rand(997, device=generator.device)
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(int(torch.randint(2**31, (), generator=generator, device=generator.device)))
    elif hasattr(generator, "integers"):  # NumPy's Generator has no `seed`
        generator.bit_generator.state = type(generator.bit_generator)(generator.integers(2**31)).state
    else:
        generator.seed(int(generator.random() * 2**31))


def _set_device_state(device: torch.device, state: Tensor) -> None:
    backend = _backend(device)
    if device.type in ("xpu", "npu") or not getattr(backend, "default_generators", ()):
        backend.set_rng_state(state, device)
    else:
        # Set the state through a second handle, since setting it on the generator makes cuDNN's RNNs reseed.
        backend.default_generators[device.index or 0].graphsafe_get_state().set_state(state)


@cache
def _backend(device: torch.device) -> Any:
    """Return the device module that reads one device's RNG state. Reading all GPUs would create a context on each."""
    backend = device_module(device)
    return backend if hasattr(backend, "get_rng_state") else None
