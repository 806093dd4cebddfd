"""The samples of a batch, fetched again so that the loader's own code can build other batches from them."""

import copy
import ctypes
import hashlib
import math
import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from lightning_nanguard.base import batches
from lightning_nanguard.base.draws import Draw
from lightning_nanguard.base.model import ModelIndex
from lightning_nanguard.base.rng import generators_in
from lightning_nanguard.base.tensors import comparable, nonfinite_kind
from lightning_nanguard.diagnosis.rows import fetching
from lightning_nanguard.diagnosis.rows.layout import Layout
from lightning_nanguard.rerun.sandbox import model_preserved, replaying


class Samples:
    """The items behind one batch, by their position in it. Fetching and collating leave the random state alone."""

    def __init__(self, draw: Draw, model: ModelIndex) -> None:
        assert draw.indices is not None
        self.draw, self.model, self.indices = draw, model, draw.indices
        self.size = len(draw.indices)
        self._generators = list(generators_in([draw.loader.collate_fn], depth=4))
        self._singles: dict[int, dict[str, Any]] = {}

    @cached_property
    def items(self) -> list[Any]:
        return self.fetch(self.indices)

    def fetch(self, indices: Sequence[Any]) -> list[Any]:
        with replaying(self.model):
            return fetching.fetch(self.draw.loader.dataset, indices)

    def collate(self, items: Iterable[Any]) -> Any:
        copies = [batches.map_leaves(item, lambda _, leaf: batches.clone_leaf(leaf)) for item in items]
        with replaying(self.model, self._generators), ExitStack() as stack:
            if self.draw.has_transfer_hooks:
                stack.enter_context(model_preserved(self.model))
            return self.draw.collate(copies)

    def single(self, position: int) -> Any:
        """Return a batch of one sample."""
        if position not in self._singles:
            self._singles[position] = self.collate([self.items[position]])
        return self._singles[position]

    def holding_nonfinite(self, path: str) -> list[int]:
        """Return the samples that bring NaN or Inf into the batch's tensor at ``path``, if that can be shown."""
        everything = range(self.size)
        guilty = [position for position in everything if _is_nonfinite(self.single(position), path)]
        if len(guilty) == self.size:  # a statistic of one sample may be NaN by itself
            guilty = [i for i in everything if any(map(nonfinite_kind, batches.tensors_in(self.items[i]).values()))]
        others = [self.items[position] for position in sorted(set(everything) - set(guilty))]
        return [] if others and _is_nonfinite(self.collate(others), path) else guilty


class RowMatcher:
    """Tells which sample each row of a batch holds, since a collate function may sort them."""

    def __init__(self, samples: Samples, batch: Any, layout: Layout) -> None:
        self._samples, self._layout, self._leaves = samples, layout, layout.leaves(batch)
        self._positions: dict[str, dict[Any, set[int]]] = {path: {} for path in layout.dims}
        """For each leaf, the samples that have each value there."""
        self._shapes: dict[str, set[tuple[int, ...]]] = {path: set() for path in layout.dims}
        for position in range(samples.size):
            single = layout.leaves(samples.single(position))
            for path in layout.dims:
                value = layout.row(single, path, 0)
                self._positions[path].setdefault(_digest(value), set()).add(position)
                self._shapes[path].add(tuple(getattr(value, "shape", ())))

    def position_of(self, row: int) -> int | None:
        found = self._matching(row, self._leaves)
        if len(found) == 1:
            return next(iter(found))
        return row if (not found or row in found) and self._keeps_order else None

    @cached_property
    def _keeps_order(self) -> bool:
        """Test the collate function on the fetched items, which random augmentation has made unlike the batch's."""
        samples = self._samples
        leaves = self._layout.leaves(samples.collate(samples.items))
        matches = [self._matching(row, leaves) for row in range(min(samples.size, _ROWS_TO_COMPARE))]
        is_possible = all(not found or row in found for row, found in enumerate(matches))
        return is_possible and any(len(found) == 1 for found in matches)

    def _matching(self, row: int, leaves: dict[str, Any]) -> set[int]:
        """Return the samples that look like a row. A leaf that matches none of them is random, and has no say."""
        found = {0} if self._samples.size == 1 else set()
        for path, positions in self._positions.items():
            parts = _without_padding(self._layout.row(leaves, path, row), self._shapes[path])
            matches = [positions[digest] for digest in set(map(_digest, parts)) if digest in positions]
            alike = matches[0] if len(matches) == 1 else set().union(*matches)
            found = (found & alike or found) if found else alike
        return found


_ROWS_TO_COMPARE = 8


def _is_nonfinite(batch: Any, path: str) -> bool:
    """Look at the tensor at a path or, where a list has one item for each sample, at the same tensor of any item."""
    tensors = batches.tensors_in(batch)
    for index in re.finditer(r"\[\d+\]", "" if path in tensors else path):
        pattern = re.escape(path[: index.start()]) + r"\[\d+\]" + re.escape(path[index.end() :])
        if found := [tensor for name, tensor in tensors.items() if re.fullmatch(pattern, name)]:
            return any(map(nonfinite_kind, found))
    return path in tensors and nonfinite_kind(tensors[path]) is not None


def _without_padding(row: Any, shapes: Iterable[tuple[int, ...]]) -> Iterator[Any]:
    """Yield each part of a row that could be a sample of one of these shapes, with padding before or after it."""
    for shape in shapes:
        if not shape:
            yield row
        elif len(shape) == row.ndim and all(own <= padded for own, padded in zip(shape, row.shape, strict=True)):
            yield row[tuple(slice(own) for own in shape)]
            yield row[tuple(slice(padded - own, None) for own, padded in zip(shape, row.shape, strict=True))]


def _digest(value: Any) -> Hashable:
    """Return a key that is the same for equal values, with NaN equal to itself."""
    if not hasattr(value, "shape"):
        return value if isinstance(value, Hashable) else repr(value)
    values = (value if isinstance(value, Tensor) else torch.as_tensor(copy.copy(value))).detach().cpu()
    values = comparable(values).double().nan_to_num(math.pi).contiguous()
    return tuple(values.shape), hashlib.sha256(ctypes.string_at(values.data_ptr(), values.nbytes)).digest()
