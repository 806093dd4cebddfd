"""Running chosen modules in float32 inside a model that runs in half precision, without changing their weights."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_nanguard._compat.frameworks import STEP_METHODS
from lightning_nanguard._compat.patching import wrapped
from lightning_nanguard._compat.torch import buffers_of, own_parameters, tree_leaves, tree_map
from lightning_nanguard.base.model import ModelIndex
from lightning_nanguard.base.tensors import nonfinite_kind

HALF = (torch.float16, torch.bfloat16)


class Float32Modules:
    """The modules that the precision repair has chosen, and its patches on them."""

    def __init__(self) -> None:
        self.chosen: dict[str, bool] = {}
        """By name, whether the module's output stays in float32. Under autocast it always can."""
        self._patches = ExitStack()

    def apply(self, model: ModelIndex) -> None:
        self.lift()
        self._patches.enter_context(in_float32(model, self.chosen))

    def lift(self) -> None:
        self._patches.close()


@contextmanager
def in_float32(model: ModelIndex, chosen: Mapping[str, bool], overflowed: set[str] | None = None) -> Iterator[None]:
    """Run these modules in float32 during a block. ``overflowed`` gets each whose output didn't fit when cast back."""
    modules = {model.module_names[id(module)]: module for module in model.modules}
    with ExitStack() as stack:
        for name in chosen.keys() & modules.keys():
            note = None if overflowed is None else partial(overflowed.add, name)
            run = partial(_run_in_float32, modules[name], model.device.type, chosen[name], note)
            for method in ("forward",) if name else STEP_METHODS:
                if hasattr(modules[name], method):
                    stack.enter_context(wrapped(modules[name], method, run))
        yield


def _run_in_float32(
    module: nn.Module,
    device_type: str,
    stays_wide: bool,
    on_overflow: Callable[[], None] | None,
    method: Callable[..., Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    half = next((tensor.dtype for tensor in (*module.parameters(), *inputs) if tensor.dtype in HALF), None)
    args, kwargs = _cast((args, kwargs), HALF, torch.float32)
    with torch.autocast(device_type, enabled=False), _with_float32_weights(module):
        output = method(*args, **kwargs)
    if stays_wide or half is None:
        return output
    narrow = _cast(output, (torch.float32,), half)
    if on_overflow is not None and _has_nonfinite(narrow) and not _has_nonfinite(output):
        on_overflow()
    return narrow


@contextmanager
def _with_float32_weights(module: nn.Module) -> Iterator[None]:
    """Lend a module float32 copies of its half-precision tensors. Gradients flow back through the cast."""
    tables: list[Any] = [table for part in module.modules() for table in (own_parameters(part), buffers_of(part))]
    halves = [(table, key, t) for table in tables for key, t in table.items() if t is not None and t.dtype in HALF]
    for table, key, tensor in halves:
        table[key] = tensor.float()
    try:
        yield
    finally:
        for table, key, tensor in halves:
            if not isinstance(tensor, nn.Parameter):  # the forward pass may have updated a buffer
                tensor.data = table[key].detach().to(tensor.dtype)
            table[key] = tensor


def _cast(tree: Any, dtypes: tuple[torch.dtype, ...], target: torch.dtype) -> Any:
    def needs_cast(leaf: Any) -> bool:
        return isinstance(leaf, Tensor) and leaf.dtype in dtypes

    def cast(value: Any) -> Any:
        if not any(map(needs_cast, tree_leaves(value))):
            return value  # the very object, since the module may fill it, as with a cache
        return tree_map(lambda leaf: leaf.to(target) if needs_cast(leaf) else leaf, value)

    if type(tree) is tuple:
        return tuple(_cast(item, dtypes, target) for item in tree)
    return {key: cast(item) for key, item in tree.items()} if type(tree) is dict else cast(tree)


def _has_nonfinite(tree: Any) -> bool:
    return any(isinstance(leaf, Tensor) and nonfinite_kind(leaf) for leaf in tree_leaves(tree))
