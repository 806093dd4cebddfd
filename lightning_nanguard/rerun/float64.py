"""Running a step in float64, to tell rounding from wrong mathematics."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lightning_nanguard._compat.torch import buffers_of, own_parameters, tree_leaves, tree_map
from lightning_nanguard.base.model import ModelIndex
from lightning_nanguard.base.tensors import nonfinite_kind
from lightning_nanguard.rerun.asserts import refuse_invalid_arguments
from lightning_nanguard.rerun.dispatch import OpInfo, ReplayMode, tensors_of

_NARROW = (torch.float16, torch.bfloat16, torch.float32)


def widened(value: Any) -> Any:
    """Return a float tensor in float64, and anything else as it is."""
    return value.double() if isinstance(value, Tensor) and value.dtype in _NARROW else value


@contextmanager
def with_float64_weights(model: ModelIndex) -> Iterator[None]:
    """Give a model float64 copies of its parameters and buffers. Only for use in a sandbox, which puts them back.

    A module's own parameters stay as they are: one whose dtype changes loses the hook by which DDP reduces it.
    """
    copies: dict[int, nn.Parameter] = {}
    for table in map(own_parameters, model.modules):
        for key, parameter in table.items():
            if parameter is not None and parameter.dtype in _NARROW:
                if id(parameter) not in copies:
                    copies[id(parameter)] = nn.Parameter(widened(parameter.data), parameter.requires_grad)
                table[key] = copies[id(parameter)]
    for tensor in model.parameters.values() if model.root is None else ():
        tensor.data = widened(tensor.data)
    for module, key, buffer in model.buffer_slots():
        buffers_of(module)[key] = widened(buffer)
    yield


class Float64Mode(ReplayMode):
    """Keeps the step's own casts and constants from narrowing anything, and its random draws as they were."""

    is_faithful = True
    """False once the replay has drawn other numbers than the step, or has gone non-finite in a narrower dtype."""

    def run(self, op: Any, info: OpInfo, args: Any, kwargs: dict[str, Any], written: list[Tensor]) -> Any:
        if info.is_view or info.is_collective:
            return op(*args, **kwargs)
        named = dict(zip(info.arguments, args, strict=False)) | kwargs
        if info.name == "native_dropout":
            return _dropout(op, *args)
        if info.is_random and _computes_as_it_draws(info):
            self.is_faithful &= not (named.get("dropout") or named.get("dropout_p") or "rrelu" in info.name)
        elif info.is_random:
            refuse_invalid_arguments(op, info.name, args, kwargs)
            return _draw_in_float32(op, args, kwargs, written)
        if kwargs.get("dtype") in _NARROW and info.name == "_to_copy" and torch.is_grad_enabled():
            kwargs = kwargs | {"dtype": torch.float64}
        if not written and torch.is_grad_enabled():
            args = tree_map(widened, args)
        was_finite = any(tensor.dtype in _NARROW for tensor in written) and _is_finite(named)
        result = super().run(op, info, args, kwargs, written)
        if any(tensor.dtype in _NARROW and nonfinite_kind(tensor) for tensor in tensors_of([result, written])):
            self.is_faithful &= not (was_finite if written else _is_finite(named))
        return result


def _computes_as_it_draws(info: OpInfo) -> bool:
    """Recognise a whole layer that torch counts as a random op for its dropout's sake, such as cuDNN's RNNs."""
    return any(word in info.name for word in ("attention", "rnn", "lstm", "gru", "rrelu"))


def _is_finite(arguments: dict[str, Any]) -> bool:
    return not any(
        nonfinite_kind(value) if isinstance(value, Tensor) else isinstance(value, float) and not math.isfinite(value)
        for value in tree_leaves(arguments)
    )


def _dropout(op: Any, values: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    """Draw the mask as in float32, and apply it in float64. This op is what dropout runs on a GPU."""
    factors, mask = op(torch.ones_like(values, dtype=torch.float32), *args)
    return widened(values) * factors, mask


def _draw_in_float32(op: Any, args: Any, kwargs: dict[str, Any], written: list[Tensor]) -> Any:
    """Run an op that only draws. A generator would give other numbers in float64."""

    def narrowed(value: Any) -> Any:
        return value.float() if isinstance(value, Tensor) and value.dtype == torch.float64 else value

    is_wide = kwargs.get("dtype") == torch.float64
    result = op(*tree_map(narrowed, args), **(kwargs | {"dtype": torch.float32} if is_wide else kwargs))
    return written[0].copy_(next(tensors_of(result))) if written else tree_map(widened, result)
