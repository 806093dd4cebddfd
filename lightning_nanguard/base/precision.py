"""The precision that a step ran under, in a form that a bundle can hold."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import torch


class Precision(NamedTuple):
    """The names of the autocast dtype, if any, and of the default dtype."""

    autocast: str | None
    default_dtype: str

    @classmethod
    def current(cls, device: torch.device) -> "Precision":
        autocast = torch.get_autocast_dtype(device.type) if is_autocasting(device) else None
        return cls(None if autocast is None else dtype_name(autocast), dtype_name(torch.get_default_dtype()))

    @contextmanager
    def applied(self, device: torch.device) -> Iterator[None]:
        """Run a block under this precision."""
        previous = torch.get_default_dtype()
        torch.set_default_dtype(getattr(torch, self.default_dtype))
        try:
            with torch.autocast(device.type, getattr(torch, self.autocast)) if self.autocast else nullcontext():
                yield
        finally:
            torch.set_default_dtype(previous)


def is_autocasting(device: torch.device) -> bool:
    return torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
