"""The samples of a batch, fetched again so that the loader's own code can build other batches from them."""

import copy
import re
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from lightning_nanguard.base import batches
from lightning_nanguard.base.draws import Draw
from lightning_nanguard.base.model import ModelIndex
from lightning_nanguard.base.rng import generators_in
from lightning_nanguard.base.tensors import nonfinite_kind
from lightning_nanguard.diagnosis.rows.layout import Layout
from lightning_nanguard.rerun.sandbox import model_preserved, replaying


class Samples:
    """The items behind one batch, by their position in it. Fetching and collating leave the random state alone."""

    def __init__(self, draw: Draw, model: ModelIndex) -> None:
        assert draw.indices is not None
        self.draw, self.model, self.indices = draw, model, draw.indices
        self.size = len(draw.indices)
        self._generators = list(generators_in([draw.loader.dataset, draw.loader.collate_fn], depth=4))
        self._singles: dict[int, dict[str, Any]] = {}

    @cached_property
    def items(self) -> list[Any]:
        return self.fetch(self.indices)

    def fetch(self, indices: Sequence[Any]) -> list[Any]:
        with replaying(self.model, self._generators):
            return self.draw.fetch(indices)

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

    def position_of(self, row: int, batch: Any, layout: Layout) -> int | None:
        """Return which sample a row of the batch holds. A collate function may sort them."""
        found = self._matching(row, layout.leaves(batch), layout)
        if len(found) == 1:
            return found.pop()
        return row if row in found and self._keeps_order(layout) else None

    def _keeps_order(self, layout: Layout) -> bool:
        """Test the collate function on the fetched items, which random augmentation has made unlike the batch's."""
        leaves = layout.leaves(self.collate(self.items))
        matches = [self._matching(row, leaves, layout) for row in range(min(self.size, _ROWS_TO_COMPARE))]
        return all(row in found for row, found in enumerate(matches)) and any(len(found) == 1 for found in matches)

    def _matching(self, row: int, leaves: dict[str, Any], layout: Layout) -> set[int]:
        """Return the samples that look like a row. A leaf that matches none of them is random, and has no say."""
        singles = [layout.leaves(self.single(position)) for position in range(self.size)]
        found = set(range(self.size))
        for path in layout.dims:
            value = layout.row(leaves, path, row)
            found &= {i for i, single in enumerate(singles) if _pads(value, layout.row(single, path, 0))} or found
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


def _pads(row: Any, sample: Any) -> bool:
    """Say whether a row is a sample, with any padding before or after it."""
    if not hasattr(row, "shape"):
        return type(row) is type(sample) and bool(row == sample)
    row, sample = (value if isinstance(value, Tensor) else torch.as_tensor(copy.copy(value)) for value in (row, sample))
    if row.dim() != sample.dim() or any(own > padded for own, padded in zip(sample.shape, row.shape, strict=True)):
        return False
    starts = tuple(slice(length) for length in sample.shape)
    ends = tuple(slice(padded - length, None) for length, padded in zip(sample.shape, row.shape, strict=True))
    return any(bool(((row[part] == sample) | (row[part].isnan() & sample.isnan())).all()) for part in (starts, ends))
