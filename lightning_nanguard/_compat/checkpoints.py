"""The private names that stand in torch's checkpoint files."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch


def _subclass_as_tensor(rebuild: Callable[..., Any], kind: Any, arguments: tuple[Any, ...], state: Any) -> Any:
    """A wrapper, such as a DTensor, has no values of its own. They are in its state."""
    tensor = rebuild(*arguments)
    return tensor if isinstance(tensor, torch.Tensor) else state


REBUILDERS: dict[str, Callable[..., Any]] = {
    "torch._utils._rebuild_tensor_v2": lambda *arguments: torch._utils._rebuild_tensor(*arguments[:4]),
    "torch._utils._rebuild_tensor_v3": lambda *arguments: torch._utils._rebuild_tensor_v3(*arguments),
    "torch._utils._rebuild_parameter": lambda values, *_: values,
    "torch._utils._rebuild_parameter_with_state": lambda values, *_: values,
    "torch._utils._rebuild_sparse_tensor": lambda *arguments: arguments[1],
    "torch.storage.UntypedStorage": torch.UntypedStorage,
    "torch._tensor._rebuild_from_type_v2": _subclass_as_tensor,
}
MODULE_TABLES = ("_modules", "_parameters", "_buffers")
"""Of a model that was pickled whole."""


class Piece(NamedTuple):
    """A part of a tensor in a ``torch.distributed.checkpoint`` folder."""

    corner: tuple[int, ...]
    file: str
    start: int
    length: int


def tensors_in_metadata(metadata: Any) -> Iterator[tuple[str, torch.Size, list[Piece]]]:
    """Yield the name, shape and pieces of each tensor. ``metadata`` has a dict in the place of each object."""
    pieces: dict[str, list[Piece]] = {}
    for index, place in metadata["storage_data"].items():
        piece = Piece(tuple(index.get("offset") or ()), place["relative_path"], place["offset"], place["length"])
        pieces.setdefault(index["fqn"], []).append(piece)
    for name, about in metadata["state_dict_metadata"].items():
        if "size" in about:
            yield name, about["size"], pieces[name]
