"""Stands in for the ``pickle`` module. It rebuilds tensors and containers, and runs nothing that a file names.

torch's own ``weights_only`` refuses a whole file over one unknown class, and most checkpoints hold some.
"""

import pickle
from collections import OrderedDict
from typing import IO, Any

import torch

from lightning_nanguard._compat.checkpoints import REBUILDERS


class Inert(dict[Any, Any]):
    """Takes the place of any other class or function, and keeps what it is given."""

    arguments: tuple[Any, ...] = ()

    def __init__(self, *arguments: Any, **_: Any) -> None:
        self.arguments = arguments

    def __call__(self, *arguments: Any) -> "Inert":
        return Inert(*arguments)

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __setstate__(self, state: Any) -> None:
        self.update(state if isinstance(state, dict) else {"state": state})

    def append(self, item: Any) -> None:
        self[len(self)] = item

    add = append


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module == "torch" and (name == "Size" or isinstance(vars(torch).get(name), torch.dtype)):
            return vars(torch)[name]
        return REBUILDERS.get(f"{module}.{name}", Inert)


def load(file: IO[bytes], **options: Any) -> Any:
    return Unpickler(file, **options).load()
