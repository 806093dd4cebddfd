"""Walking a batch, which may be any object."""

import copy
import dataclasses
import enum
import sys
from collections.abc import Callable, Iterator, MutableMapping
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

Converter = Callable[[str, Any], Any]
ATOMS = frozenset({str, bytes, int, float, bool, complex, type(None)})
_MAX_DEPTH = 12
_OBJECT_DEPTH = 4  # an arbitrary object uses up more depth, since it may lead to a whole dataset


def is_array(value: object) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.ndarray)


def item_path(path: str, key: object) -> str:
    return f'{path}["{key}"]' if isinstance(key, str) else f"{path}[{key}]"


def attributes_of(value: Any) -> dict[str, Any]:
    if dataclasses.is_dataclass(value) and not hasattr(value, "__dict__"):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return dict(vars(value))


def is_record(value: object) -> bool:
    """Say whether an object is a bag of data, as opposed to code or a source of more data."""
    opaque = ModuleType | enum.Enum | Iterator | torch.utils.data.Dataset | torch.utils.data.DataLoader
    has_fields = dataclasses.is_dataclass(value) or hasattr(value, "__dict__")
    is_code = isinstance(value, type | torch.nn.Module) or (callable(value) and not hasattr(value, "to"))
    return has_fields and not is_code and not isinstance(value, opaque)


def map_leaves(batch: Any, convert: Converter, leaf_length: int | None = None) -> Any:
    """Rebuild a batch, passing its tensors, arrays and lists of plain values through ``convert(path, leaf)``.

    A nested list or tuple of ``leaf_length`` items counts as a leaf too.
    """
    return _visit(batch, "batch", 0, convert, leaf_length)


def _visit(value: Any, path: str, depth: int, convert: Converter, leaf_length: int | None) -> Any:
    if isinstance(value, Tensor):
        return convert(path, value)
    if type(value) in ATOMS or depth > _MAX_DEPTH:
        return value
    if isinstance(value, list | tuple):
        if hasattr(value, "_fields"):
            named = zip(value._fields, value, strict=True)
            return value._make(_visit(item, f"{path}.{name}", depth + 1, convert, leaf_length) for name, item in named)  # type: ignore[union-attr]
        if ATOMS.issuperset(map(type, value)) or (depth > 0 and len(value) == leaf_length):
            return convert(path, value)
        return type(value)(
            [_visit(item, f"{path}[{i}]", depth + 1, convert, leaf_length) for i, item in enumerate(value)]
        )
    if isinstance(value, MutableMapping):
        mapping = _shallow_copy(value)
        for key, item in value.items():
            mapping[key] = _visit(item, item_path(path, key), depth + 1, convert, leaf_length)
        return mapping
    if is_array(value):
        return convert(path, value)
    if not is_record(value):
        return value
    record = copy.copy(value)
    depth += 1 if dataclasses.is_dataclass(value) else _OBJECT_DEPTH
    for name, item in attributes_of(value).items():
        object.__setattr__(record, name, _visit(item, f"{path}.{name}", depth, convert, leaf_length))
    return record


def _shallow_copy(mapping: MutableMapping[Any, Any]) -> MutableMapping[Any, Any]:
    result = copy.copy(mapping)
    if not isinstance(mapping, dict):  # the copy may still share the dict that holds the items
        vars(result).update({name: held.copy() for name, held in vars(mapping).items() if type(held) is dict})
    return result


def leaves(batch: Any, leaf_length: int | None = None) -> dict[str, Any]:
    found: dict[str, Any] = {}
    map_leaves(batch, found.setdefault, leaf_length)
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
    if type(batch) is Tensor and not batch.requires_grad:
        batch = batch.clone()
        return batch, {"batch": batch}
    tensors: dict[str, Tensor] = {}
    copies: dict[int, Any] = {}  # one tensor under two names stays one tensor

    def clone_leaf(path: str, leaf: Any) -> Any:
        if id(leaf) not in copies:
            if isinstance(leaf, Tensor):
                tensor = leaf.detach().clone().requires_grad_() if leaf.requires_grad else leaf.clone()
                copies[id(leaf)] = tensors[path] = tensor
            else:
                copies[id(leaf)] = copy.copy(leaf)
                if (shared := _as_tensor(copies[id(leaf)])) is not None:
                    tensors[path] = shared
        return copies[id(leaf)]

    return map_leaves(batch, clone_leaf), tensors
