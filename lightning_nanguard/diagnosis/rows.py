"""Which rows of the batch set a failure off.

A probe keeps the batch's shape and some of its rows, fills the rest with healthy ones, and looks for the same origin.
"""

from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_nanguard.base.tensors import comparable, nonfinite
from lightning_nanguard.diagnosis.attempts import Attempt, Variation
from lightning_nanguard.diagnosis.findings import RowBasis, Rows
from lightning_nanguard.diagnosis.layout import Layout, layout_of
from lightning_nanguard.diagnosis.tracing.origins import Origin

MAX_PROBES = 24
_ONE_BY_ONE = 6


def rows_of_input(batch: Any, path: str, tensor: Tensor) -> Rows:
    """Return the rows in which one of the batch's tensors is non-finite."""
    layout = layout_of(batch)
    if layout is None or path not in layout.dims:
        return Rows()
    bad = nonfinite(comparable(tensor.detach()))
    flags = bad.movedim(layout.dims[path], 0).reshape(layout.size, -1).any(1).tolist()
    return Rows(RowBasis.IN_INPUT, tuple(row for row, flag in enumerate(flags) if flag))


class _NoAnswer(Exception):
    pass


class RowSearch:
    def __init__(self, batch: Any, good_batch: Any, failure: Attempt, replay: Callable[[Variation], Attempt]) -> None:
        self.batch, self.good_batch, self.failure, self.replay = batch, good_batch, failure, replay
        self.layout = layout_of(batch) or Layout(0, {})
        self.everything = frozenset(range(self.layout.size))
        self.probes = 0
        self._has_healthy_rows = False
        self._filler: Callable[[str, int], Any]
        self._seen: dict[frozenset[int], Attempt] = {}

    def find(self) -> Rows:
        if self.layout.size < 2:
            return Rows()
        proposed = self._rows_at(self.failure.origin)
        try:
            tried = False
            for filler in self._fillers(proposed):
                tried, self._filler, self._seen = True, filler, {self.everything: self.failure}
                if not self._recurs(()):
                    return self._narrow_down(proposed)
            return self._regardless_of_data() if tried else Rows()
        except _NoAnswer:
            return Rows()

    def _narrow_down(self, proposed: frozenset[int]) -> Rows:
        is_complete = bool(proposed) and proposed != self.everything and not self._recurs(self.everything - proposed)
        if is_complete and len(proposed) <= _ONE_BY_ONE:
            guilty = [row for row in sorted(proposed) if self._recurs([row])]
            if not guilty and self._recurs(proposed) and not any(self._recurs(proposed - {row}) for row in proposed):
                return Rows(RowBasis.TOGETHER, tuple(sorted(proposed)))
        else:
            guilty = self._bisect(sorted(proposed if is_complete else self.everything))
        if not guilty or self._recurs(self.everything - set(guilty)):
            return Rows(RowBasis.NO_SINGLE_ROW)
        return Rows(RowBasis.CONFIRMED, tuple(guilty))

    def _bisect(self, rows: list[int]) -> list[int]:
        """Return the rows that fail alone, of some that are thought to fail together."""
        if len(rows) == 1:
            return rows if self._recurs(rows) else []
        left, right = rows[: len(rows) // 2], rows[len(rows) // 2 :]
        if not self._recurs(left):
            return self._bisect(right)
        return self._bisect(left) + (self._bisect(right) if self._recurs(right) else [])

    def _regardless_of_data(self) -> Rows:
        """It fails on healthy rows too: by the position of a random draw, or because of the model."""
        origin = self.failure.origin
        rows = self._rows_at(origin)
        other_draws = self._probe(Variation(other_draws=True))
        if other_draws.fails_like(self.failure) and self._rows_at(other_draws.origin) == rows:
            leaves = self.layout.leaves(self.batch)
            is_all_replaced = all(path in self.layout.dims for path, leaf in leaves.items() if hasattr(leaf, "shape"))
            if not is_all_replaced:
                return Rows()
            follows_data = self._has_healthy_rows and rows != self._rows_at(self._seen[frozenset()].origin)
            if follows_data or rows in (self.everything, frozenset()):
                return Rows(RowBasis.EVERY_ROW)
            if self._has_healthy_rows:
                return Rows(RowBasis.HEALTHY_ROWS_TOO)
            return Rows()
        is_by_row = origin is not None and origin.root.shape[:1] == (self.layout.size,) and rows < self.everything
        if is_by_row and rows == self._rows_at(self._seen[frozenset()].origin):
            return Rows(RowBasis.BY_DRAW, tuple(sorted(rows)))
        return Rows(RowBasis.DEPENDS_ON_DRAW)

    def _rows_at(self, origin: Origin | None) -> frozenset[int]:
        """Propose rows from where the bad elements lie. Heads or tokens may be folded into the same dimension."""
        if origin is not None:
            dims = list(zip(origin.root.shape, origin.root.bad_along, strict=False))
            for length, indices in sorted(dims, key=lambda dim: dim[0] != self.layout.size):
                if length % self.layout.size == 0:
                    return frozenset(index // (length // self.layout.size) for index in indices)
        return frozenset()

    def _fillers(self, proposed: frozenset[int]) -> Iterator[Callable[[str, int], Any]]:
        """Yield sources of healthy rows. A good batch is best, since copies of a row can fail by being equal."""
        own, good = self.layout.leaves(self.batch), self.layout.leaves(self.good_batch)
        dims = self.layout.dims
        # Indices that refer to rows would go out of range, which kills a CUDA context.
        indices = [p for p, leaf in own.items() if p not in dims and _is_index(leaf)]
        if not all(_same_shape(own[p], good.get(p)) and torch.equal(own[p], good[p]) for p in indices):
            return
        if all(_same_shape(own[path], good.get(path)) for path in dims):
            self._has_healthy_rows = True
            yield partial(self.layout.row, good)
            return

        def from_donors(donors: list[int], path: str, row: int) -> Any:
            return self.layout.row(own, path, row if row in donors else donors[row % len(donors)])

        rows, middle = sorted(self.everything), self.layout.size // 2
        choices = (sorted(self.everything - proposed), rows[:middle], rows[middle:], rows[:1], rows[-1:])
        for donors in dict.fromkeys(tuple(choice) for choice in choices if 0 < len(choice) < len(rows)):
            yield partial(from_donors, list(donors))

    def _recurs(self, keep: Collection[int]) -> bool:
        keep = frozenset(keep)
        if keep not in self._seen:
            batch = self.layout.replace_rows(self.batch, self.everything - keep, self._filler)
            self._seen[keep] = self._probe(Variation(batch=batch))
        return self._seen[keep].fails_like(self.failure)

    def _probe(self, variation: Variation) -> Attempt:
        self.probes += 1
        if self.probes > MAX_PROBES:
            raise _NoAnswer
        variation.trace = self.failure.origin is not None
        result = self.replay(variation)
        if result.error is not None and not result.fails_like(self.failure):
            raise _NoAnswer
        return result


def _is_index(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.numel() > 1 and leaf.dtype in (torch.int32, torch.int64)


def _same_shape(leaf: Any, other: Any) -> bool:
    if type(leaf) is not type(other):
        return False
    return len(leaf) == len(other) if isinstance(leaf, list | tuple) else leaf.shape == other.shape
