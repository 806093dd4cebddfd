"""What the guilty op was given, for the report and the hints."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from lightning_nanguard.base.tensors import can_be_overwritten, describe
from lightning_nanguard.rerun.dispatch import storage_of


@dataclass(frozen=True)
class Operand:
    """One operand of the guilty op. Complex numbers are given by their magnitude."""

    description: str = ""
    value: float | None = None
    """At the guilty element, if the op works element by element."""
    low: float = math.nan
    high: float = math.nan
    count: int = 0
    made_by: str | None = None


def operands_of(args: Iterable[Any], index: tuple[int, ...] | None, made_by: Mapping[Any, str]) -> Iterator[Operand]:
    """Describe an op's operands. ``index`` is the guilty element, for an op that works element by element."""
    for arg in args:
        if isinstance(arg, int | float) and not isinstance(arg, bool) and index is not None:
            yield Operand(repr(arg), arg, arg, arg, 1)
        elif isinstance(arg, Tensor) and can_be_overwritten(arg) and not arg.is_quantized:
            values = arg.detach().abs() if arg.is_complex() else arg.detach()
            values = values if values.is_floating_point() and values.element_size() > 1 else values.float()
            low, high = (bound.item() for bound in values.aminmax()) if arg.numel() else (math.nan, math.nan)
            storage = storage_of(arg)
            maker = None if storage is None else made_by.get(storage)
            yield Operand(describe(arg), _broadcast_to(values, index), low, high, arg.numel(), maker)


def _broadcast_to(values: Tensor, index: tuple[int, ...] | None) -> float | None:
    if index is None or values.dim() > len(index):
        return None
    trailing = index[len(index) - values.dim() :]
    return values[tuple(i if size > 1 else 0 for i, size in zip(trailing, values.shape, strict=True))].item()
