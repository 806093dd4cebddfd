"""Running a step in float64, to tell rounding from wrong mathematics."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lightning_nanguard._compat.torch import buffers_of, own_parameters, tree_map
from lightning_nanguard.base.model import ModelIndex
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

    def run(self, op: Any, info: OpInfo, args: Any, kwargs: dict[str, Any], written: list[Tensor]) -> Any:
        if info.is_view or info.is_collective:
            return op(*args, **kwargs)
        if info.is_random and "attention" not in info.name:
            refuse_invalid_arguments(op, info.name, args, kwargs)
            return self._draw_in_float32(op, args, kwargs, written)
        if kwargs.get("dtype") in _NARROW and info.name == "_to_copy" and torch.is_grad_enabled():
            kwargs = kwargs | {"dtype": torch.float64}
        if not written and torch.is_grad_enabled():
            args = tree_map(widened, args)
        return super().run(op, info, args, kwargs, written)

    @staticmethod
    def _draw_in_float32(op: Any, args: Any, kwargs: dict[str, Any], written: list[Tensor]) -> Any:
        """A generator gives other numbers in float64."""

        def narrowed(value: Any) -> Any:
            return value.float() if isinstance(value, Tensor) and value.dtype == torch.float64 else value

        is_wide = kwargs.get("dtype") == torch.float64
        result = op(*tree_map(narrowed, args), **(kwargs | {"dtype": torch.float32} if is_wide else kwargs))
        return written[0].copy_(next(tensors_of(result))) if written else tree_map(widened, result)
