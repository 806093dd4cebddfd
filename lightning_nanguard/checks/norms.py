"""One fused pass over many tensors, and one read-back for all of them."""

import math
from collections.abc import Sequence
from functools import cache
from itertools import islice
from operator import attrgetter

import torch
from torch import Tensor

from lightning_nanguard._compat.torch import foreach_norm, group_by_device_and_dtype, local_shard
from lightning_nanguard.base.tensors import PLAIN_TYPES, comparable

_STRIDED = frozenset({torch.strided})
_layout, _is_nested = attrgetter("layout"), attrgetter("is_nested")


# On the CPU a small tensor's norm is nearly all overhead, so many of one shape are stacked and measured at once.
_SMALL = 2048
_MANY = 16
_STACK_ELEMENTS = 2**16


class Plan:
    """How to measure a list that is the same on every step, worked out once."""

    def __init__(self, tensors: list[Tensor]) -> None:
        kinds = {(type(tensor), tensor.layout, tensor.dtype, tensor.device) for tensor in tensors}
        is_uniform = len(kinds) == 1 and type(tensors[0]) is Tensor and tensors[0].layout == torch.strided
        self.count = len(tensors) if is_uniform else 0
        """The leading tensors that are dense and of one device and dtype, and so need no sorting."""
        by_shape: dict[torch.Size, list[int]] = {}
        if is_uniform and tensors[0].is_cpu and tensors[0].dtype in (torch.float32, torch.float64, torch.bfloat16):
            for index, tensor in enumerate(tensors):
                by_shape.setdefault(tensor.shape, []).append(index)
        self.stacks: list[list[int]] = []
        for shape, indices in by_shape.items():
            if len(indices) >= _MANY and 0 < shape.numel() <= _SMALL:
                height = _STACK_ELEMENTS // shape.numel()
                self.stacks += [indices[start : start + height] for start in range(0, len(indices), height)]
        self.stacked = [index for stack in self.stacks for index in stack]
        self.unstacked = sorted(set(range(self.count)).difference(self.stacked))


NO_PLAN = Plan([])


class Norms:
    """The L2 norm of each float tensor, left on its device until :func:`read`.

    A finite norm proves a finite tensor. An infinite one may only have overflowed.
    """

    __slots__ = ("order", "vectors")

    def __init__(self, tensors: list[Tensor], plan: Plan = NO_PLAN) -> None:
        self.vectors = [
            torch.linalg.vector_norm(torch.stack([tensors[i] for i in stack]).reshape(len(stack), -1), dim=1)
            for stack in plan.stacks
        ]
        known = [tensors[i] for i in plan.unstacked] if plan.stacks else tensors[: plan.count]
        rest = known[-1:] + tensors[plan.count :]  # one known tensor finds the group for all of them
        is_plain = PLAIN_TYPES.issuperset(map(type, rest)) and _STRIDED.issuperset(map(_layout, rest))
        if not is_plain or any(map(_is_nested, rest)):
            rest = [_dense(tensor) for tensor in rest]
        groups = list(group_by_device_and_dtype(rest))
        self.order = plan.stacked.copy()
        """Where each norm of the vectors belongs; empty if they are in order."""
        for dtype, group, indices in groups:
            leads = bool(known) and indices[0] == 0
            self.vectors.append(torch.stack(_norms(known[:-1] + group if leads else group, dtype)))
            if plan.stacks or len(groups) > 1:
                first_of_rest = plan.count - 1 if known else plan.count
                self.order += plan.unstacked if leads else []
                self.order += [first_of_rest + i for i in (indices[1:] if leads else indices)]


def _dense(tensor: Tensor) -> Tensor:
    tensor = local_shard(tensor)
    if tensor.layout == torch.strided and not tensor.is_nested:
        return tensor
    return comparable(tensor.coalesce() if tensor.is_sparse else tensor)


def _norms(group: list[Tensor], dtype: torch.dtype) -> tuple[Tensor, ...] | list[Tensor]:
    if dtype in (torch.float32, torch.float64):
        return foreach_norm(group)
    if dtype is torch.bfloat16 and group[0].is_cpu:  # has float32's range, and the CPU would copy to widen it
        return foreach_norm(group)
    if dtype in (torch.float16, torch.bfloat16):
        return foreach_norm(group, 2, dtype=torch.float32)
    return [torch.linalg.vector_norm(comparable(tensor).float()) for tensor in group]


def read(*items: Norms | Sequence[Tensor]) -> list[list[float]]:
    """Bring norms and lists of one-element tensors to the host, stalling once for each accelerator."""
    results: list[list[float]] = []
    shuffled: list[tuple[list[int], list[float]]] = []
    waiting: dict[torch.device, list[tuple[Tensor, list[float], int]]] = {}
    for item in items:
        values: list[float] = []
        results.append(values)
        if isinstance(item, Norms):
            if item.order:
                shuffled.append((item.order, values))
            item = item.vectors
        for tensor in item:
            if not tensor.is_cpu:
                waiting.setdefault(tensor.device, []).append((tensor.reshape(-1), values, len(values)))
                values += [math.nan] * tensor.numel()
            else:
                values += tensor.tolist() if tensor.dim() == 1 else [tensor.item()]
    for entries in waiting.values():
        arrived = iter(torch.cat([vector for vector, _, _ in entries]).tolist())
        for vector, values, start in entries:
            values[start : start + len(vector)] = islice(arrived, len(vector))
    for order, values in shuffled:
        for position, value in zip(order, values.copy(), strict=True):
            values[position] = value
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
