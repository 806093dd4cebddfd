"""How a DataLoader made a batch, and making others like it."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader, Subset, default_collate


@dataclass(slots=True)
class Draw:
    """One batch of a loader that collates samples."""

    loader: DataLoader[Any]
    number: int
    """Its place among the batches of this pass over the loader."""
    indices: Sequence[Any] | None
    """Into the loader's dataset. An iterable dataset has none."""
    transfer: Callable[[Any], Any]
    """Does what the framework does to a batch between the loader and the step."""
    has_transfer_hooks: bool
    """Whether the user's own code takes part in that."""

    @property
    def is_stacked(self) -> bool:
        """Whether each tensor of the batch surely has one row for each sample, in the loader's order."""
        return self.loader.collate_fn is default_collate and not self.has_transfer_hooks

    def fetch(self, indices: Sequence[Any]) -> list[Any]:
        """Return the dataset's items, as the loader would get them."""
        dataset = _stand_in(self.loader.dataset)
        items = dataset.__getitems__(list(indices)) if getattr(dataset, "__getitems__", None) else None
        if items is not None and not (isinstance(items, list) and len(items) == len(indices)):
            raise TypeError("the dataset's __getitems__ returns a whole batch")
        return [dataset[index] for index in indices] if items is None else items

    def collate(self, items: Sequence[Any]) -> Any:
        return self.transfer(self.loader.collate_fn(list(items)))

    def index_under_subsets(self, index: Any) -> Any:
        """Return where a sample lies in the dataset that ``random_split`` or ``Subset`` was given."""
        dataset: Any = self.loader.dataset
        while isinstance(dataset, Subset):
            index = dataset.indices[index]
            dataset = dataset.dataset
        return index


def _stand_in(dataset: Any) -> Any:
    """Return a shallow copy. A file that a dataset opens on first use must not reach the workers of later epochs."""
    if isinstance(dataset, Sequence):
        return dataset
    stand_in = copy.copy(dataset)
    if isinstance(dataset, Subset):
        stand_in.dataset = _stand_in(dataset.dataset)
    return stand_in
