"""What the guard asks of an accelerator, through the module that torch has for its kind, such as ``torch.cuda``."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch


@cache
def device_module(device: torch.device) -> Any:
    """Return torch's module for an accelerator, and ``None`` for the CPU."""
    return None if device.type == "cpu" else getattr(torch, device.type, None)


def wait_for(device: torch.device) -> None:
    """Return once all that was queued on a device's current stream is done. Any blocking copy waits for that."""
    torch.empty(1, device=device).cpu()


def is_alive(device: torch.device) -> bool:
    """Say whether a device still works. After a failed kernel every call raises, with one of many messages."""
    try:
        wait_for(device)
    except RuntimeError as error:
        return isinstance(error, torch.cuda.OutOfMemoryError)
    return True


def is_capturing(device: torch.device) -> bool:
    """Say whether a graph is being captured on a device. Nothing runs then, and waiting for the device is an error."""
    ask: Callable[[], bool] | None = getattr(device_module(device), "is_current_stream_capturing", None)
    return ask is not None and ask()


def free_memory(device: torch.device) -> float:
    """Return the bytes of an accelerator that no step has needed so far, or infinity where it doesn't tell."""
    module = device_module(device)
    if not hasattr(module, "mem_get_info"):
        return math.inf
    free = module.mem_get_info(device)[0]
    if hasattr(module, "max_memory_allocated"):  # torch's cache may have taken far more than was ever in use
        free += max(module.memory_reserved(device) - module.max_memory_allocated(device), 0)
    return free
