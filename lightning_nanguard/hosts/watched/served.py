"""Telling which of a loader's batches the model was called with, by comparing their values."""

from collections import deque
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from lightning_nanguard._compat.loaders import batches_delivered, loader_of, recorded_indices
from lightning_nanguard.base import batches
from lightning_nanguard.base.draws import Draw

RECENT = 3
"""A loop may load ahead, as Accelerate does."""


class ServedBatches:
    """The latest batches of any DataLoader."""

    def __init__(self) -> None:
        self._recent: deque[tuple[Draw, Any]] = deque(maxlen=RECENT)

    def add(self, iterator: object, batch: Any) -> None:
        loader = loader_of(iterator)
        if delivered := batches_delivered(iterator, loader):
            indices = recorded_indices(iterator, delivered - 1)
            self._recent.append((Draw(loader, delivered - 1, indices, lambda batch: batch, False), batch))

    def clear(self) -> None:
        self._recent.clear()

    def draw_of(self, inputs: Any) -> Draw | None:
        """Return the draw of the one batch that holds all these inputs, but for device, dtype and shape of a row."""
        wanted = {path: tensor for path, tensor in batches.tensors_in(inputs).items() if tensor.dim()}
        found = []
        for draw, batch in self._recent:
            served = batches.tensors_in(batch)
            sources = {path: next((p for p in served if _holds(served[p], t)), None) for path, t in wanted.items()}
            if sources and None not in sources.values():
                found.append(replace(draw, transfer=partial(_as_inputs, inputs, sources, served)))
        return found[0] if len(found) == 1 else None


def _holds(served: Tensor, given: Tensor) -> bool:
    if served.shape[:1] != given.shape[:1] or served.numel() != given.numel():
        return False
    served = served.to(given.device, given.dtype).reshape(given.shape)
    return bool((served.eq(given) | (served.isnan() & given.isnan())).all())


def _as_inputs(inputs: Any, sources: dict[str, Any], first: dict[str, Tensor], batch: Any) -> Any:
    """Do to another batch of the loader what the loop did to the ``first``, on its way to the model."""
    served = batches.tensors_in(batch)

    def convert(path: str, leaf: Any) -> Any:
        if path not in sources:
            return leaf
        tensor = served[sources[path]].to(leaf.device, leaf.dtype)
        return tensor if first[sources[path]].shape == leaf.shape else tensor.reshape(len(tensor), *leaf.shape[1:])

    return batches.map_leaves(inputs, convert)
