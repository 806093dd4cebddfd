"""Copies to the host that run beside the training's own kernels."""

from typing import Any

import torch
from torch import Tensor


class SideCopies:
    """Copies on a stream of their own. Nothing may write to a source, or read a target, before ``wait``."""

    def __init__(self) -> None:
        self._streams: dict[torch.device, Any] = {}
        self._sources: list[Tensor] = []
        """Held so that their memory is not used again too early."""

    def copy(self, target: Tensor, source: Tensor) -> Tensor:
        backend = None if source.is_cpu else getattr(torch, source.device.type, None)
        if backend is None or not hasattr(backend, "Stream"):
            return target.copy_(source, non_blocking=True)
        if source.device not in self._streams:
            self._streams[source.device] = backend.Stream(source.device)
            self._streams[source.device].wait_stream(backend.current_stream(source.device))
        self._sources.append(source)
        with backend.stream(self._streams[source.device]):
            return target.copy_(source, non_blocking=True)

    def wait(self) -> None:
        """Make the kernels that are launched from now on wait for the copies. The host does not wait."""
        for device, stream in self._streams.items():
            getattr(torch, device.type).current_stream(device).wait_stream(stream)
        self._streams, self._sources = {}, []
