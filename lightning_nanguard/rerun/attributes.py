"""Putting back the attributes and containers that a replay changed, and touching no others."""

import copy
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from operator import is_
from typing import Any

from lightning_nanguard._compat.torch import MODULE_BOOKKEEPING, frames_of_other_threads

_CONTAINERS = (list, dict, set, deque, defaultdict, OrderedDict, Counter)  # a subclass may redefine how it is filled
_DEPTH = 3


class SavedContainers:
    """The attributes of some modules, and the contents of the lists, dicts, sets and deques among them.

    Refilling a container breaks its iterators, so only one that has changed is refilled. One that another thread is
    working with is left alone, since the change may be that thread's.
    """

    def __init__(self, modules: Sequence[object], with_private: bool) -> None:
        self._contents: dict[int, tuple[Any, Any]] = {}
        self._attributes = [(vars(module), dict(vars(module))) for module in modules]
        in_other_threads = _held_by_other_threads()
        for _, attributes in self._attributes:
            self._save(
                value
                for name, value in attributes.items()
                if (with_private or not name.startswith("_"))
                and (name in MODULE_BOOKKEEPING or id(value) not in in_other_threads)
            )

    def _save(self, values: Iterable[Any], depth: int = 0) -> None:
        for value in values:
            if type(value) in _CONTAINERS and id(value) not in self._contents:
                contents = copy.copy(value) if value else ()
                self._contents[id(value)] = (value, contents)
                if contents and depth < _DEPTH:
                    self._save(contents.values() if isinstance(contents, dict) else contents, depth + 1)

    def restore(self) -> None:
        for container, contents in (*self._attributes, *self._contents.values()):
            if (container or contents) and not _is_unchanged(container, contents):
                _refill(container, contents)


def _is_unchanged(container: Any, contents: Any) -> bool:
    if len(container) != len(contents):
        return False
    if isinstance(container, set):
        return container == contents
    has_same_values = not isinstance(container, dict) or all(map(is_, container.values(), contents.values()))
    return has_same_values and all(map(is_, container, contents))


def _refill(container: Any, contents: Any) -> None:
    if isinstance(container, dict):
        for key in [key for key in container if key not in contents]:
            del container[key]
        if list(container) != list(contents)[: len(container)]:  # an update would not restore the order
            container.clear()
        for key in contents:
            container[key] = contents[key]
    elif isinstance(container, list):
        container[:] = contents
    else:
        container.clear()
        add_all = container.update if isinstance(container, set) else container.extend
        add_all(contents)


def _held_by_other_threads() -> set[int]:
    """Return the ``id`` of each local variable of the other threads, and of those objects' attributes."""
    values = [value for frame in frames_of_other_threads() for value in tuple(frame.f_locals.values())]
    held = set(map(id, values))
    for value in values:
        with suppress(Exception):  # it has no attributes, or is a proxy for something that is gone
            held.update(map(id, tuple(vars(value).values())))
    return held
