"""Where the rows of a batch lie, and building a batch from the rows of others."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_nanguard.base import batches
from lightning_nanguard.base.tensors import can_be_overwritten


@dataclass(frozen=True)
class Layout:
    """The number of rows in a batch, and the dimension along which each leaf holds them."""

    size: int
    dims: dict[str, int]
    """The batch dimension of each leaf that has one."""
    has_sample_lists: bool = False
    """Whether a nested list of ``size`` items holds one sample each, as in object detection."""

    def leaves(self, batch: Any) -> dict[str, Any]:
        return batches.leaves(batch, self.size if self.has_sample_lists else None)

    def row(self, leaves: dict[str, Any], path: str, row: int) -> Any:
        return leaves[path][self._at(path, row)]

    def replace_rows(self, batch: Any, rows: Collection[int], filler: Callable[[str, int], Any]) -> Any:
        def convert(path: str, leaf: Any) -> Any:
            if path not in self.dims:
                return leaf
            if isinstance(leaf, list | tuple):
                return type(leaf)(filler(path, row) if row in rows else item for row, item in enumerate(leaf))
            result = batches.clone_leaf(leaf)
            with torch.no_grad():
                for row in rows:
                    result[self._at(path, row)] = filler(path, row)
            return result

        return batches.map_leaves(batch, convert, leaf_length=self.size if self.has_sample_lists else None)

    def _at(self, path: str, row: int) -> Any:
        return row if self.dims[path] == 0 else (slice(None), row)


def layout_of(batch: Any) -> Layout | None:
    """Prefer a size that every tensor has, then one list item for each sample, then a size that most tensors have."""
    leaves = batches.leaves(batch)
    if any(isinstance(leaf, Tensor) and not can_be_overwritten(leaf) for leaf in leaves.values()):
        return None
    shapes = _shapes(leaves)
    if not shapes or any(path.endswith(".batch_sizes") for path in shapes):  # a PackedSequence interleaves its rows
        return None
    leading = Counter(shape[0] for shape in shapes.values()).most_common()
    for size, _ in leading:
        if all(size in shape[:2] for shape in shapes.values()):  # the second, in a sequence-first tensor
            return Layout(size, {path: shape.index(size) for path, shape in shapes.items()} | _lists(leaves, size))
    for size in _nested_lengths(batch):
        samples = batches.leaves(batch, size)
        # A pair such as [x, y] from each of several loaders is no list of samples, so it takes more than its length.
        is_certain = _shapes(samples) or any(_holds_samples(samples[path]) for path in _lists(samples, size))
        if is_certain and all(shape[0] == size for shape in _shapes(samples).values()):
            return Layout(size, dict.fromkeys(_shapes(samples), 0) | _lists(samples, size), has_sample_lists=True)
    size, count = leading[0]
    dims = {path: 0 for path, shape in shapes.items() if shape[0] == size}
    return Layout(size, dims | _lists(leaves, size)) if 2 * count > len(shapes) else None


def _holds_samples(items: Sequence[Any]) -> bool:
    """Say whether the items are records, or tensors of one kind that differ only in length."""
    if all(isinstance(item, Tensor) and item.dim() for item in items):
        return len({(item.dtype, item.shape[1:]) for item in items}) == 1 and len(set(map(len, items))) > 1
    return all(isinstance(item, Mapping) for item in items)


def _shapes(leaves: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    shapes = {path: tuple(leaf.shape) for path, leaf in leaves.items() if hasattr(leaf, "shape") and leaf.ndim}
    return {path: shape for path, shape in shapes.items() if shape != (1,)} or shapes


def _lists(leaves: dict[str, Any], size: int) -> dict[str, int]:
    return {path: 0 for path, leaf in leaves.items() if isinstance(leaf, list | tuple) and len(leaf) == size}


def _nested_lengths(batch: Any) -> list[int]:
    fields = batch.values() if isinstance(batch, dict) else batch if isinstance(batch, list | tuple) else ()
    return [len(field) for field in fields if type(field) in (list, tuple) and len(field) > 1]
