"""One guard for each optimizer: a watch gives way to any guard that is made for its optimizers later."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from torch.optim import Optimizer

_watches: dict[Callable[[], None], Sequence[Optimizer]] = {}
guards_made = 0
"""In this process, of any kind."""


@contextmanager
def standing_in(optimizers: Sequence[Optimizer], give_way: Callable[[], None]) -> Iterator[None]:
    """Watch these optimizers during a block. ``give_way`` is called if another guard takes them over."""
    claim(optimizers)  # from an earlier watch, as when a notebook's cell runs again
    _watches[give_way] = optimizers
    try:
        yield
    finally:
        del _watches[give_way]


def claim(optimizers: Sequence[Optimizer]) -> None:
    """Take these optimizers over from any watch."""
    global guards_made
    guards_made += 1
    for give_way, watched in list(_watches.items()):
        if not _parameter_ids(watched).isdisjoint(_parameter_ids(optimizers)):
            give_way()


def _parameter_ids(optimizers: Sequence[Optimizer]) -> set[int]:
    return {id(p) for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]}
