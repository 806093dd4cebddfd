"""Running a step in float64, to tell rounding from wrong mathematics."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lightning_nanguard._compat.torch import buffers_of, own_parameters, tree_leaves, tree_map
from lightning_nanguard.base.tensors import nonfinite_kind
from lightning_nanguard.rerun.mode import RunOp
from lightning_nanguard.rerun.ops import OpCall, tensors_of
from lightning_nanguard.rerun.scene import Scene

_NARROW = (torch.float16, torch.bfloat16, torch.float32)


def widened(value: Any) -> Any:
    """Return a float tensor in float64, and anything else as it is."""
    return value.double() if isinstance(value, Tensor) and value.dtype in _NARROW else value


@contextmanager
def with_float64_weights(scene: Scene) -> Iterator[None]:
    """Give a model float64 copies of its parameters and buffers. Only for use in a sandbox, which puts them back.

    A module's own parameters stay as they are: one whose dtype changes loses the hook by which DDP reduces it.
    """
    model = scene.model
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


class Widener:
    """An observer that keeps a step's own casts and constants from narrowing anything, and its draws as they were."""

    is_faithful = True
    """False once the replay has drawn other numbers than the step, or has gone non-finite in a narrower dtype."""

    def __call__(self, call: OpCall, run: RunOp) -> Any:
        info, named, written = call.info, call.named, call.written
        if info.is_view or info.is_collective:
            return run(call)
        if info.name == "native_dropout":  # which is what dropout runs on a GPU
            factors, mask = call.op(torch.ones_like(call.args[0], dtype=torch.float32), *call.args[1:])
            return widened(call.args[0]) * factors, mask
        if info.is_random and "is_layer" not in info.facts:
            return _draw_in_float32(call, run)
        if info.is_random:
            self.is_faithful &= not (named.get("dropout") or named.get("dropout_p") or "noise" in named)
        if named.get("dtype") in _NARROW and info.name == "_to_copy" and torch.is_grad_enabled():
            call = call._replace(kwargs=call.kwargs | {"dtype": torch.float64})
        if not written and torch.is_grad_enabled():
            call = call._replace(args=tree_map(widened, call.args))
        was_finite = any(tensor.dtype in _NARROW for tensor in written) and _is_finite(named)
        result = run(call)
        if any(tensor.dtype in _NARROW and nonfinite_kind(tensor) for tensor in call.outputs(result)):
            self.is_faithful &= not (was_finite if written else _is_finite(named))
        return result


def _is_finite(arguments: dict[str, Any]) -> bool:
    return not any(
        nonfinite_kind(value) if isinstance(value, Tensor) else isinstance(value, float) and not math.isfinite(value)
        for value in tree_leaves(arguments)
    )


def _draw_in_float32(call: OpCall, run: RunOp) -> Any:
    """Run an op that only draws. A generator would give other numbers in float64."""

    def narrowed(value: Any) -> Any:
        if isinstance(value, Tensor) and value.dtype == torch.float64:
            return value.float()
        return torch.float32 if value is torch.float64 else value

    result = run(call.with_each(narrowed))
    return call.written[0].copy_(next(tensors_of(result))) if call.written else tree_map(widened, result)
