"""The Python state of a model: the attributes of the user's modules, and of the plain objects that those hold.

| What gets its value back | Skip | Retry and replay | Rollback |
|---|---|---|---|
| A tensor, array or number in a plain object, such as a running normaliser | yes | yes | yes |
| A module's own NumPy array | yes | yes | no |
| Any other attribute of a module | if it turned NaN | yes | no |
| The length of a module's list | no | retry | no |

Counters move on after a skip, but an RNN's carried state would fail every later step. The containers and iterators of
plain objects are never touched: those are queues, caches and sources of data.
"""

import copy
from collections.abc import Iterable, Iterator
from contextlib import suppress
from numbers import Number
from typing import Any

import torch
from torch import Tensor, nn

from lightning_nanguard._compat.torch import MODULE_BOOKKEEPING, tree_leaves
from lightning_nanguard.base.batches import is_array
from lightning_nanguard.base.model import ModelIndex
from lightning_nanguard.base.tensors import can_be_overwritten, nonfinite_kind, overwrite

MAX_COPIED_BYTES = 16 * 2**20
"""Beyond this, an attribute gets back the tensor that it had, but writes into that tensor stay."""


class ModuleState:
    """A model's Python state at one moment. Each method restores one column of the table above."""

    def __init__(self, model: ModelIndex, with_lists: bool = False) -> None:
        self.attributes = [(module, module.__dict__.copy()) for module in model.custom_modules]
        self.lists: list[tuple[list[Any], int]] = []
        if with_lists:
            held = (value for _, values in self.attributes for value in values.values())
            self.lists = [(value, len(value)) for value in held if type(value) is list]
        self._objects: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._room = MAX_COPIED_BYTES
        self._arrays = self._copies_of(model.held_arrays()) if model.may_hold_arrays else []
        self._contents: list[tuple[Any, Any]] = []
        for _, owner in model.held_objects() if model.may_hold_objects else ():
            attributes = vars(owner)
            self._objects.append((attributes, attributes.copy()))
            self._contents += self._copies_of(attributes.values())

    def _copies_of(self, values: Iterable[Any]) -> list[tuple[Any, Any]]:
        copies = []
        for value in values:
            if _can_copy(value) and value.nbytes <= self._room:
                self._room -= value.nbytes
                with suppress(RuntimeError):  # the output of a CUDA graph that has run again since
                    copies.append((value, value.clone() if isinstance(value, Tensor) else copy.copy(value)))
        return copies

    def restore(self) -> None:
        """Restore what a skip does."""
        for module, before in self.attributes:
            for name, value in before.items():
                now = vars(module).get(name)
                if now is not value and (is_array(value) or (holds_nan(now) and not holds_nan(value, True))):
                    vars(module)[name] = value
        _write_back(self._arrays)
        self.roll_back()

    def rewind(self) -> None:
        """Restore what a step needs in order to run again."""
        for module, before in self.attributes:
            vars(module).update(before)
        _write_back(self._arrays)
        self.roll_back()

    def roll_back(self) -> None:
        """Restore the plain objects."""
        for attributes, before in self._objects:
            for name, value in list(attributes.items()):
                if name not in before and is_state(value):
                    del attributes[name]
                elif name in before and _is_state_or_none(value) and _is_state_or_none(before[name]):
                    attributes[name] = before[name]
        _write_back(self._contents)


def _write_back(copies: list[tuple[Any, Any]]) -> None:
    for value, contents in copies:
        with suppress(RuntimeError):
            if isinstance(value, Tensor):
                overwrite(value, contents)
            elif value.shape == contents.shape:
                value[...] = contents


def is_state(value: object) -> bool:
    """Say whether a value is a tensor, an array or a number."""
    return isinstance(value, Tensor | Number) or is_array(value)


def _is_state_or_none(value: object) -> bool:
    return value is None or is_state(value)


def _can_copy(value: Any) -> bool:
    if type(value) is Tensor:
        return not value.requires_grad and can_be_overwritten(value)
    return is_array(value) and type(value).__name__ == "ndarray" and value.flags.writeable and not value.dtype.hasobject


def object_state(model: ModelIndex) -> Iterator[tuple[str, Any]]:
    """Yield the path and value of each tensor, array and number in a model's plain objects."""
    for path, owner in model.held_objects():
        yield from ((f"{path}.{name}", value) for name, value in vars(owner).items() if is_state(value))


def attribute_tensors(model: ModelIndex) -> dict[str, Tensor]:
    """Return the readable tensors that are plain attributes of the user's modules or of their objects."""
    of_modules = (
        (model.path(module, name), value)
        for module in model.custom_modules
        for name, value in vars(module).items()
        if name not in MODULE_BOOKKEEPING
    )
    return {path: value for path, value in (*of_modules, *object_state(model)) if _is_readable(value)}


def _is_readable(value: object) -> bool:
    if not isinstance(value, Tensor) or isinstance(value, nn.Parameter):
        return False
    try:
        with torch.no_grad():
            value.detach()
    except RuntimeError:  # the output of a CUDA graph that has run again since
        return False
    return True


def holds_nan(value: object, if_unreadable: bool = False) -> bool:
    """Say whether a tensor, or a container of them, holds NaN."""
    try:
        return any(isinstance(item, Tensor) and nonfinite_kind(item) == "NaN" for item in tree_leaves(value))
    except RuntimeError:  # the output of a CUDA graph that has run again since
        return if_unreadable
