"""One fused pass over many tensors, and one read-back for all of them."""

import math
from collections.abc import Sequence
from functools import cache
from operator import attrgetter

import torch
from torch import Tensor

from lightning_nanguard._compat.torch import foreach_norm, group_by_device_and_dtype, local_shard
from lightning_nanguard.tensors import comparable

_PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter})
_STRIDED = frozenset({torch.strided})
_layout = attrgetter("layout")


class Norms:
    """The L2 norm of each float tensor, left on its device until :func:`read`.

    A finite norm proves a finite tensor. An infinite one may only have overflowed.
    """

    __slots__ = ("order", "vectors")

    def __init__(self, tensors: list[Tensor]) -> None:
        if not (_PLAIN_TYPES.issuperset(map(type, tensors)) and _STRIDED.issuperset(map(_layout, tensors))):
            tensors = [_dense(tensor) for tensor in tensors]
        self.vectors: list[Tensor] = []
        self.order: list[int] = []
        with torch.no_grad():
            for dtype, group, indices in group_by_device_and_dtype(tensors):
                self.vectors.append(torch.stack(tuple(_norms(group, dtype))))
                self.order += indices


def _dense(tensor: Tensor) -> Tensor:
    tensor = local_shard(tensor)
    if tensor.layout == torch.strided:
        return tensor
    return comparable(tensor.coalesce() if tensor.is_sparse else tensor)


def _norms(group: list[Tensor], dtype: torch.dtype) -> Sequence[Tensor]:
    if dtype in (torch.float32, torch.float64):
        return foreach_norm(group)
    if dtype is torch.bfloat16 and group[0].is_cpu:  # has float32's range, and the CPU would copy to widen it
        return foreach_norm(group)
    if dtype in (torch.float16, torch.bfloat16):
        return foreach_norm(group, 2, dtype=torch.float32)
    return [torch.linalg.vector_norm(comparable(tensor).float()) for tensor in group]


def read(*items: Norms | Sequence[Tensor]) -> list[list[float]]:
    """Bring norms and lists of one-element tensors to the host, stalling once for each accelerator."""
    parts = [item.vectors if isinstance(item, Norms) else item for item in items]
    waiting: dict[torch.device, list[Tensor]] = {}
    for part in parts:
        for tensor in part:
            if not tensor.is_cpu:
                waiting.setdefault(tensor.device, []).append(tensor.reshape(-1))
    arrived = {device: iter(torch.cat(vectors).tolist()) for device, vectors in waiting.items()}

    results = []
    for item, part in zip(items, parts, strict=True):
        values: list[float] = []
        for tensor in part:
            if not tensor.is_cpu:
                source = arrived[tensor.device]
                values += [next(source) for _ in range(tensor.numel())]
            elif tensor.dim() == 1:
                values += tensor.tolist()
            else:
                values.append(tensor.item())
        if isinstance(item, Norms) and len(part) > 1:
            values = [value for _, value in sorted(zip(item.order, values, strict=True))]
        results.append(values)
    return results


def exact_norm(tensor: Tensor) -> float:
    """Return the norm of a finite tensor whose squares overflow."""
    values = comparable(_dense(tensor))
    peak = values.abs().max()
    return peak.item() * torch.linalg.vector_norm((values / peak).float()).item()


@cache
def norm_limit(dtype: torch.dtype) -> float:
    """Return the largest norm that gradient clipping can compute in this dtype."""
    accumulator = torch.promote_types(dtype, torch.float32)
    return min(torch.finfo(dtype).max, math.sqrt(torch.finfo(accumulator).max))
