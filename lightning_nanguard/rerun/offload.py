"""Moving a replay's activations to the host, for a device that has no room for them beside the tracer's work."""

from collections.abc import Container
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from lightning_nanguard._compat.torch import without_dispatch_modes
from lightning_nanguard.base.tensors import is_large_block, nonfinite_kind
from lightning_nanguard.rerun.dispatch import storage_of


def activations_on_host(made_in_replay: Container[Any], room: float) -> AbstractContextManager[Any]:
    """Return a context in which up to ``room`` bytes of what autograd saves wait on the host until they are needed.

    Non-finite tensors stay where they are, since the tracer knows them by their memory.
    """

    def pack(tensor: Tensor) -> tuple[Tensor, torch.device]:
        nonlocal room
        with without_dispatch_modes():
            is_activation = not tensor.is_cpu and is_large_block(tensor) and storage_of(tensor) in made_in_replay
            if not is_activation or tensor.nbytes > room or nonfinite_kind(tensor):
                return tensor.detach(), tensor.device
            room -= tensor.nbytes
            return tensor.detach().cpu(), tensor.device

    def unpack(packed: tuple[Tensor, torch.device]) -> Tensor:
        with without_dispatch_modes():
            return packed[0].to(packed[1])

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)
