"""Saving all the Python state that a model can reach, so that a replay's changes to it can be taken back.

Tensors are left to the replay's dispatch mode. Classes, global variables and the frameworks' own objects are not
followed.
"""

import argparse
import array
import copy
import io
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import cache, partial
from operator import is_
from types import BuiltinMethodType, FunctionType, MemberDescriptorType, MethodType, SimpleNamespace
from typing import Any

from torch import Tensor, nn
from torch.utils.data import Dataset

from lightning_nanguard._compat.frameworks import is_machinery
from lightning_nanguard._compat.torch import MODULE_BOOKKEEPING, frames_of_other_threads
from lightning_nanguard.base.batches import is_array
from lightning_nanguard.base.rng import is_generator
from lightning_nanguard.rerun.fence import Fence, cannot_be_undone

MAX_OBJECTS = 100_000
"""The containers and objects that are saved. Those inside large containers come last."""
MAX_ARRAY_BYTES = 64 * 2**20
"""NumPy arrays are copied up to this total. The rest are made read-only for the replay, where NumPy allows that."""

_LARGE = 1000
_CONTAINERS = (OrderedDict, dict, list, set, deque)
_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, Tensor, nn.Parameter})
_UNSET = object()


class SavedReachable:
    """The containers, objects, closures and arrays under some modules.

    What another thread is working with is left alone, since a change to it may be that thread's.
    """

    def __init__(self, modules: Sequence[object], with_private: bool) -> None:
        self.files: list[io.IOBase] = []
        self.generators: list[Any] = []
        self._undo: list[Callable[[], object]] = []
        self._large_arrays: list[Any] = []
        self._to_fence: list[tuple[Any, Any, Any]] = []
        self._with_private, self._room = with_private, MAX_ARRAY_BYTES
        self._seen: dict[int, Any] = {}
        self._in_other_threads = _held_by_other_threads()
        self._roots = set(map(id, modules))
        waiting, later = deque(modules), deque[Any]()
        while (waiting or later) and len(self._seen) < MAX_OBJECTS + len(MODULE_BOOKKEEPING) * len(modules):
            value = (waiting or later).popleft()
            if id(value) not in self._seen:
                self._seen[id(value)] = value
                held = [item for item in self._save(value) if type(item) not in _ATOMS]
                (later if len(held) > _LARGE else waiting).extend(held)

    def fence_off(self, stack: ExitStack) -> None:
        """Keep a replay from what ``restore`` could not put back."""
        for container, key, value in self._to_fence:
            _base_of(type(container)).__setitem__(container, key, Fence(value))  # restore takes it out again
        for values in self._large_arrays:
            if type(values.base) is type(values):  # a slice of a memmap unlocks only while the whole is unlocked
                continue
            values.flags.writeable = False
            stack.callback(values.setflags, write=True)

    def restore(self) -> None:
        for undo in self._undo:
            undo()

    def _save(self, value: Any) -> Iterable[Any]:
        """Save one value's own contents, and return the values that it holds."""
        kind: Any = type(value)
        if issubclass(kind, nn.Module) or id(value) in self._roots:
            return self._save_module(vars(value))
        if id(value) in self._in_other_threads:
            return ()
        held: list[Any] = []
        if _base_of(kind) is not None:
            held += self._save_container(value)
        elif issubclass(kind, tuple | frozenset):
            held += value
        elif kind is FunctionType:
            return self._save_closure(value)
        elif kind in (MethodType, BuiltinMethodType):
            return [value.__self__]
        elif kind is partial:
            return [value.func, value.args, value.keywords]
        elif is_array(value):
            self._save_array(value)
            return value.flat if value.dtype == object else ()
        elif issubclass(kind, bytearray | array.array):
            self._undo.append(partial(value.__setitem__, slice(None), value[:]))
        elif issubclass(kind, io.IOBase):
            self.files.append(value)
        elif is_generator(value):
            self.generators.append(value)
        return [*held, *self._save_attributes(value)]

    def _save_module(self, attributes: dict[str, Any]) -> Iterator[Any]:
        self._save_container(attributes)
        for name, value in attributes.items():
            if self._with_private or not name.startswith("_"):
                if name in MODULE_BOOKKEEPING:  # even if another thread runs the module
                    self._in_other_threads.discard(id(value))
                yield value

    def _save_container(self, container: Any) -> Collection[Any]:
        base = _base_of(type(container))  # a subclass may redefine how it is read and filled
        if not base.__len__(container):
            self._undo.append(partial(_refill, base, container, (), ()))
            return ()
        items = list(base.__iter__(container))
        values = list(base.values(container)) if issubclass(base, dict) else items
        self._undo.append(partial(_refill, base, container, items, values))
        kinds: set[Any] = set(map(type, values))
        if base is not set and (to_fence := set(filter(cannot_be_undone, kinds))):
            slots = zip(items if issubclass(base, dict) else range(len(items)), values, strict=True)
            self._to_fence += [(container, key, value) for key, value in slots if type(value) in to_fence]
        return values

    def _save_attributes(self, owner: Any) -> Iterator[Any]:
        kind: Any = type(owner)
        if not _keeps_users_state(kind):
            return
        if kind.__dictoffset__:
            yield from self._save_container(vars(owner))
        for slot in _slots_of(kind):
            with suppress(AttributeError):  # it is empty
                self._undo.append(partial(slot.__set__, owner, value := slot.__get__(owner)))
                yield value

    def _save_closure(self, function: FunctionType) -> Iterator[Any]:
        if is_machinery(function.__module__):
            return
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # it is empty
                self._undo.append(partial(setattr, cell, "cell_contents", cell.cell_contents))
                yield cell.cell_contents
        yield from (function.__defaults__, function.__kwdefaults__, vars(function))

    def _save_array(self, values: Any) -> None:
        if not values.flags.writeable:
            return
        if values.nbytes <= self._room:
            self._room -= values.nbytes
            self._undo.append(partial(_write_back, values, copy.copy(values)))
        elif values.flags.owndata or type(values).__name__ == "memmap":  # a view might not unlock again
            self._large_arrays.append(values)


def _write_back(values: Any, before: Any) -> None:
    if values.tobytes() != before.tobytes():  # it may be a file, or another process's memory too
        values[...] = before


def _base_of(kind: type) -> Any:
    if kind in _CONTAINERS:
        return kind
    return next((base for base in _CONTAINERS if issubclass(kind, base)), None)


@cache
def _keeps_users_state(kind: Any) -> bool:
    if cannot_be_undone(kind) or issubclass(kind, Tensor | type):
        return False
    if any(base.__module__.startswith("lightning_nanguard") for base in kind.__mro__):
        return False
    is_wrapped_container = kind.__module__ == "collections"  # UserDict and its like
    is_plain = is_wrapped_container or issubclass(kind, Dataset | SimpleNamespace | argparse.Namespace)
    return is_plain or not is_machinery(kind.__module__)


@cache
def _slots_of(kind: type) -> list[Any]:
    declared = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    return [slot for names in declared for slot in names.values() if isinstance(slot, MemberDescriptorType)]


def _refill(base: Any, container: Any, items: Sequence[Any], values: Sequence[Any]) -> None:
    """Put a container's contents back. Emptying it would break its iterators, so do no more than is needed."""
    if issubclass(base, dict):
        for key in set(base.keys(container)).difference(items):
            base.__delitem__(container, key)
        if not all(map(is_, base.keys(container), items)):  # only a fresh start restores the order
            base.clear(container)
        for key, value in zip(items, values, strict=True):
            if dict.get(container, key, _UNSET) is not value:
                base.__setitem__(container, key, value)
    elif base is set:
        set.intersection_update(container, items)
        set.update(container, items)
    elif base.__len__(container) != len(items) or not all(map(is_, base.__iter__(container), items)):
        base.clear(container)
        base.extend(container, items)


def _held_by_other_threads() -> set[int]:
    """Return the ``id`` of each local variable of the other threads, and of those objects' attributes."""
    values = [value for frame in frames_of_other_threads() for value in tuple(frame.f_locals.values())]
    held = set(map(id, values))
    for value in values:
        with suppress(Exception):  # it has no attributes, or is a proxy for something that is gone
            held.update(map(id, tuple(vars(value).values())))
    return held
