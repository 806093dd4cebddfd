"""Private names of torch's DataLoader, through which the guard learns the indices of each batch."""

import copy
from collections import deque
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from lightning_nanguard._compat.patching import Wrapper, patched

_MAKES_ITERATOR = "_get_iterator"


class _RecordingSampler:
    """Stands in for a batch sampler inside a loader's iterator. The loader itself keeps the real one."""

    def __init__(self, sampler: Any, ahead: int) -> None:
        self.sampler, self.ahead = sampler, ahead

    def __iter__(self) -> "_Recording":
        return _Recording(iter(self.sampler), self.ahead)

    def __len__(self) -> int:
        return len(self.sampler)


class _Recording:
    """One pass over a batch sampler, with the batches that workers may still be loading."""

    def __init__(self, batches: Iterator[Any], ahead: int) -> None:
        self.batches, self.drawn = batches, 0
        self.recent: deque[Any] = deque(maxlen=ahead)

    def __iter__(self) -> "_Recording":
        return self

    def __next__(self) -> Any:
        indices = next(self.batches)
        self.recent.append(copy.copy(indices))
        self.drawn += 1
        return indices


def record_indices(loader: Any) -> bool:
    """Make a loader's future iterators record their indices, if its kind allows. Say whether it was patched."""
    is_stock = isinstance(loader, DataLoader) and type(loader)._get_iterator is DataLoader._get_iterator
    if not is_stock or _MAKES_ITERATOR in vars(loader) or isinstance(loader.dataset, IterableDataset):
        return False
    if loader.batch_sampler is None or not getattr(loader, "in_order", True):  # torch 2.6 added in_order
        return False

    def make_iterator(original: Any) -> Any:
        ahead = loader.num_workers * (loader.prefetch_factor or 0) + 8
        with patched(loader, batch_sampler=_RecordingSampler(loader.batch_sampler, ahead)):
            return original()

    vars(loader)[_MAKES_ITERATOR] = Wrapper(loader, _MAKES_ITERATOR, make_iterator)
    return True


def stop_recording(loader: Any) -> None:
    del vars(loader)[_MAKES_ITERATOR]


def batches_delivered(iterator: object, loader: Any) -> int | None:
    """Return how many batches an iterator has given out, if it is this loader's own and collates samples."""
    is_own = (
        isinstance(iterator, _BaseDataLoaderIter)
        and isinstance(loader, DataLoader)
        and iterator._dataset is loader.dataset
    )
    return iterator._num_yielded if is_own and iterator._auto_collation else None  # type: ignore[attr-defined]


def recorded_indices(iterator: Any, number: int) -> Any:
    """Return the indices of an iterator's batch of this number, or ``None`` if they were not recorded."""
    recording = iterator._sampler_iter
    is_known = isinstance(recording, _Recording) and 0 < recording.drawn - number <= len(recording.recent)
    return recording.recent[number - recording.drawn] if is_known else None


LoaderIterator = _BaseDataLoaderIter
_LOADER = "_nanguard_loader"


def remember_loader(iterator: object, loader: DataLoader[Any]) -> None:
    """Let an iterator lead back to its loader, without a cycle that would keep persistent workers alive."""
    if isinstance(iterator, _BaseDataLoaderIter):
        stand_in = vars(iterator)[_LOADER] = object.__new__(DataLoader)
        vars(stand_in).update(vars(loader), _iterator=None)


def loader_of(iterator: object) -> Any:
    return vars(iterator).get(_LOADER)
