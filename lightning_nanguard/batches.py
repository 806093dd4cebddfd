"""Walking a batch, which may be any object."""

import copy
import dataclasses
import enum
import json
import sys
from collections.abc import Callable, Iterator, MutableMapping
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

ATOMS = frozenset({str, bytes, int, float, bool, complex, type(None)})
_MAX_DEPTH = 12
_OBJECT_DEPTH = 4  # an arbitrary object uses up more depth, since it may lead to a whole dataset


def is_array(value: object) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.ndarray)


def item_path(path: str, key: object) -> str:
    return f"{path}[{json.dumps(key, ensure_ascii=False) if isinstance(key, str) else key}]"


def attributes_of(value: Any) -> dict[str, Any]:
    if dataclasses.is_dataclass(value) and not hasattr(value, "__dict__"):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return dict(vars(value))


def is_record(value: object) -> bool:
    """Say whether an object is a bag of data, as opposed to code or a source of more data."""
    opaque = ModuleType | enum.Enum | Iterator | torch.utils.data.Dataset | torch.utils.data.DataLoader
    has_fields = dataclasses.is_dataclass(value) or hasattr(value, "__dict__")
    return has_fields and not isinstance(value, opaque) and not isinstance(value, type | torch.nn.Module)


def map_leaves(value: Any, convert: Callable[[str, Any], Any], path: str = "batch", depth: int = 0) -> Any:
    """Rebuild a batch, passing its tensors, arrays and lists of plain values through ``convert(path, leaf)``."""
    if isinstance(value, Tensor):
        return convert(path, value)
    if type(value) in ATOMS or depth > _MAX_DEPTH:
        return value
    if isinstance(value, list | tuple):
        return _map_sequence(value, convert, path, depth + 1)
    if is_array(value):
        return convert(path, value)
    if isinstance(value, MutableMapping):
        mapping = copy.copy(value)
        if not isinstance(value, dict):  # else a shallow copy may share its storage with the original
            vars(mapping).update({key: copy.copy(held) for key, held in vars(value).items() if type(held) is dict})
        for key, item in value.items():
            mapping[key] = map_leaves(item, convert, item_path(path, key), depth + 1)
        return mapping
    if not is_record(value) or (callable(value) and not hasattr(value, "to")):
        return value
    record = copy.copy(value)
    depth += 1 if dataclasses.is_dataclass(value) else _OBJECT_DEPTH
    for name, item in attributes_of(value).items():
        object.__setattr__(record, name, map_leaves(item, convert, f"{path}.{name}", depth))
    return record


def _map_sequence(value: Any, convert: Callable[[str, Any], Any], path: str, depth: int) -> Any:
    if hasattr(value, "_fields"):
        named = zip(value._fields, value, strict=True)
        return value._make(map_leaves(item, convert, f"{path}.{name}", depth) for name, item in named)
    if ATOMS.issuperset(map(type, value)):
        return convert(path, value)
    return type(value)([map_leaves(item, convert, f"{path}[{i}]", depth) for i, item in enumerate(value)])


def leaves(batch: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    map_leaves(batch, lambda path, leaf: found.setdefault(path, leaf))
    return found


def tensors_in(batch: Any) -> dict[str, Tensor]:
    """Return a batch's tensors by path, with its float arrays as tensors that share their memory."""
    return {path: tensor for path, leaf in leaves(batch).items() if (tensor := _as_tensor(leaf)) is not None}


def _as_tensor(leaf: Any) -> Tensor | None:
    if isinstance(leaf, Tensor):
        return leaf
    shareable = is_array(leaf) and leaf.dtype.char in "efd" and leaf.dtype.isnative and leaf.flags.writeable
    return torch.from_numpy(leaf) if shareable else None


def clone(batch: Any) -> tuple[Any, dict[str, Tensor]]:
    """Copy a batch where it lives. Return the copy and its tensors by path."""
    tensors: dict[str, Tensor] = {}
    copies: dict[int, Any] = {}  # one tensor under two names stays one tensor

    def clone_leaf(path: str, leaf: Any) -> Any:
        if id(leaf) not in copies:
            if not isinstance(leaf, Tensor):
                copies[id(leaf)] = copy.copy(leaf)
            else:
                copies[id(leaf)] = leaf.detach().clone().requires_grad_() if leaf.requires_grad else leaf.clone()
            if (tensor := _as_tensor(copies[id(leaf)])) is not None:
                tensors[path] = tensor
        return copies[id(leaf)]

    return map_leaves(batch, clone_leaf), tensors
