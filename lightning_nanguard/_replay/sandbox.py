"""The sandbox of a replay: it saves the tensors and Python objects that a step can change, and restores them.

The replay's dispatch mode undoes in-place writes to tensors, and the sandbox undoes the rest. Classes, global variables
and the frameworks' own objects are not saved.
"""

import argparse
import array
import ast
import inspect
import io
import linecache
import traceback
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cache, partial
from itertools import compress
from operator import is_, ne
from types import BuiltinMethodType, CodeType, FunctionType, MemberDescriptorType, MethodType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import parallel_apply
from torch.utils.data import Dataset

from lightning_nanguard._monitor.buffers import SavedBuffers
from lightning_nanguard._monitor.module_state import MAX_COPIED_BYTES, SavedContents, is_shared, object_state
from lightning_nanguard._monitor.savepoint import SavedMetric
from lightning_nanguard._replay.effects import EffectMonitor, GuardedIterator, needs_guard
from lightning_nanguard._replay.mode import storage_of
from lightning_nanguard._utils.batches import is_array
from lightning_nanguard._utils.frameworks import is_machinery
from lightning_nanguard._utils.model import ModelIndex
from lightning_nanguard._utils.patching import patched
from lightning_nanguard._utils.rng import RandomState, is_generator
from lightning_nanguard._utils.saved import Saved, restore_all
from lightning_nanguard._utils.sharding import reset_afterwards
from lightning_nanguard._utils.tensors import is_large_block, nonfinite_kind
from lightning_nanguard._utils.torch_internals import (
    MODULE_BOOKKEEPING,
    force_eager,
    frames_of_other_threads,
    without_dispatch_modes,
)

# Saving all the Python state that a model can reach, so that a replay's changes to it can be undone.

MAX_OBJECTS = 20_000
"""The containers and objects that are saved. Those inside large containers come last."""
MAX_FOLLOWED = 5_000
"""A longer container is restored shallowly, and the lists inside it are only cut back to their length."""
MAX_ARRAY_BYTES = 64 * 2**20
"""NumPy arrays are copied up to this total. The rest are made read-only for the replay, where NumPy allows that."""

_LARGE = 1000
_CONTAINERS = (OrderedDict, dict, list, set, deque)
_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, Tensor, nn.Parameter})
_CLIENTS = {"queue", "socket", "sqlite3", "multiprocessing", "zipfile", "tarfile", "shelve", "h5py", "zmq", "redis"}
_CLIENTS |= {"concurrent", "http", "httpx", "httpx2", "requests", "urllib3"}
"""The objects of these packages mirror something outside the process, which is not rewound with them."""
_UNSET = object()


class SavedReachable:
    """The containers, objects, closures and arrays under some modules.

    What another thread is working with, and shared memory, is left alone, since a change may not be the replay's.
    """

    def __init__(self, modules: Sequence[object], with_private: bool, tensors: Iterable[Tensor] = ()) -> None:
        """The contents of the ``tensors`` are saved too."""
        self.generators: list[Any] = []
        self._undo: list[Callable[[], object]] = []
        self._tensors = SavedContents(MAX_COPIED_BYTES)
        self._tensors.save(tensors)
        self._arrays = SavedContents(MAX_ARRAY_BYTES)
        self._large_arrays: list[Any] = []
        self._shared: list[Any] = []
        self._may_hold_iterators: list[Any] = []
        self._with_private = with_private
        self._in_other_threads = _held_by_other_threads()
        self._roots = set(map(id, modules))
        seen: dict[int, Any] = {}
        waiting = deque(modules)
        later: deque[Any] = deque()
        while (waiting or later) and len(seen) < MAX_OBJECTS + len(MODULE_BOOKKEEPING) * len(modules):
            value = (waiting or later).popleft()
            if id(value) not in seen:
                seen[id(value)] = value
                held = [item for item in self._save(value) if type(item) not in _ATOMS]
                (later if len(held) > _LARGE else waiting).extend(held)

    @contextmanager
    def watched_by(self, monitor: EffectMonitor) -> Iterator[None]:
        """Tell a monitor when the code in a block uses what ``restore`` could not put back."""
        for container in self._may_hold_iterators:
            base = _base_of(type(container))
            for key, value in list(base.items(container) if issubclass(base, dict) else enumerate(container)):
                if needs_guard(type(value)) or _is_text_being_read(value):
                    base.__setitem__(container, key, GuardedIterator(value, monitor))  # restore takes it out again
        before = list(map(_fingerprint, self._shared))
        with ExitStack() as stack:
            for values in self._large_arrays:
                values.flags.writeable = False
                stack.callback(values.setflags, write=True)
            try:
                yield
            except ValueError as error:
                if self._large_arrays and "read-only" in str(error):
                    monitor.note("writes to a NumPy array that is too large to copy", was_prevented=True)
                raise
            finally:
                if before != list(map(_fingerprint, self._shared)):
                    monitor.note("most likely changes a container or array that another thread or process uses too")

    def restore(self) -> None:
        for undo in self._undo:
            undo()
        self._arrays.restore()
        self._tensors.restore()

    def _save(self, value: Any) -> Iterable[Any]:
        """Save one value's own contents, and return the values that it holds."""
        kind: Any = type(value)
        if issubclass(kind, nn.Module) or id(value) in self._roots:
            return self._save_module(vars(value))
        if id(value) in self._in_other_threads:
            if _base_of(kind) is not None:
                self._shared.append(value)
            return ()
        held: list[Any] = []
        if _base_of(kind) is not None:
            held += self._save_container(value)
        elif issubclass(kind, tuple | frozenset):
            held += _followed(value)
        elif kind is FunctionType:
            return self._save_closure(value)
        elif kind in (MethodType, BuiltinMethodType):
            return [value.__self__]
        elif kind is partial:
            return [value.func, value.args, value.keywords]
        elif is_array(value):
            self._save_array(value)
            return value.flat if value.dtype == object and value.size <= MAX_FOLLOWED else ()
        elif issubclass(kind, bytearray | array.array):
            self._undo.append(partial(value.__setitem__, slice(None), value[:]))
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
        if base is not set and any(needs_guard(kind) or kind is io.TextIOWrapper for kind in kinds):
            self._may_hold_iterators.append(container)
        if len(values) > MAX_FOLLOWED and list in kinds:
            lists = values if len(kinds) == 1 else [value for value in values if type(value) is list]
            self._undo.append(partial(_truncate, lists, list(map(len, lists))))
        return () if kinds <= _ATOMS else _followed(values)

    def _save_attributes(self, owner: Any) -> Iterator[Any]:
        kind: Any = type(owner)
        if not _keeps_users_state(kind):
            return
        if kind.__dictoffset__:
            yield from self._save_container(vars(owner))
        for slot in _slots_of(kind):
            try:
                value = slot.__get__(owner)
            except AttributeError:
                self._undo.append(partial(_empty_slot, slot, owner))
            else:
                self._undo.append(partial(slot.__set__, owner, value))
                yield value

    def _save_closure(self, function: FunctionType) -> Iterator[Any]:
        if is_machinery(function.__module__):
            return
        for cell in function.__closure__ or ():
            try:
                value = cell.cell_contents
            except ValueError:
                self._undo.append(partial(delattr, cell, "cell_contents"))
            else:
                self._undo.append(partial(setattr, cell, "cell_contents", value))
                yield value
        yield from (function.__defaults__, function.__kwdefaults__, vars(function))

    def _save_array(self, values: Any) -> None:
        if not values.flags.writeable:
            return
        if is_shared(values):
            if values.nbytes <= MAX_COPIED_BYTES and type(values).__name__ != "memmap":  # EffectMonitor sees those.
                self._shared.append(values)
            return
        self._arrays.save([values])
        if self._arrays.as_saved(values) is values and values.flags.owndata:  # a view might not unlock again
            self._large_arrays.append(values)


def _empty_slot(slot: Any, owner: object) -> None:
    with suppress(AttributeError):  # it is still empty
        slot.__delete__(owner)


def _followed(values: Collection[Any]) -> Collection[Any]:
    return values if len(values) <= MAX_FOLLOWED else ()


def _truncate(lists: list[list[Any]], lengths: list[int]) -> None:
    for items, length in compress(zip(lists, lengths, strict=True), map(ne, map(len, lists), lengths)):
        del items[length:]


def _fingerprint(shared: Any) -> int:
    """Return a number that changes when an array is written to, or a container grows or shrinks."""
    return hash(shared.tobytes()) if is_array(shared) else len(shared)


def _is_text_being_read(value: object) -> bool:
    """Say whether a value is a file whose ``next`` takes a line from its own buffer, past every wrapper."""
    return type(value) is io.TextIOWrapper and getattr(value, "mode", "") == "r"


def _base_of(kind: type) -> Any:
    if kind in _CONTAINERS:
        return kind
    return next((base for base in _CONTAINERS if issubclass(kind, base)), None)


@cache
def _keeps_users_state(kind: Any) -> bool:
    if issubclass(kind, Tensor | type) or any(base.__module__.partition(".")[0] in _CLIENTS for base in kind.__mro__):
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
        if _are_same(base.keys(container), items) and _are_same(base.values(container), values):
            return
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


def _are_same(now: Collection[Any], before: Sequence[Any]) -> bool:
    return len(now) == len(before) and all(map(is_, now, before))


def _held_by_other_threads() -> set[int]:
    """Return the ``id`` of each local variable of the other threads, and of those objects' attributes.

    Of a module's attributes, only those count that the thread's code names. Any thread may hold the whole model.
    """
    held: set[int] = set()
    for frame in frames_of_other_threads():
        for value in tuple(frame.f_locals.values()):
            held.add(id(value))
            with suppress(Exception):  # it has no attributes, or is a proxy for something that is gone
                attributes = dict(vars(value))
                names = _names_used(frame.f_code, type(value)) if isinstance(value, nn.Module) else attributes
                held.update(id(attributes[name]) for name in names if name in attributes)
    return held


def _names_used(code: CodeType, kind: type) -> set[str]:
    """Return the attribute names in some code, and in the methods of a class that it calls directly or indirectly."""
    names: set[str] = set()
    waiting = [code]
    while waiting:
        code = waiting.pop()
        new = set(code.co_names) - names
        names |= new
        methods = (inspect.getattr_static(kind, name, None) for name in new)
        waiting += [method.__code__ for method in methods if isinstance(method, FunctionType)]
        waiting += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return names


# Running a step again without changing the state of the run.

_depth = 0


def is_replaying() -> bool:
    """Return ``True`` while the guard runs a step again to diagnose it.

    A replay restores what the model holds, and mutes logging. Everything else that the step does really happens again,
    so use this to leave out writes to files, queues, connections and global variables::

        if not is_replaying():
            replay_buffer.add(batch)
    """
    return _depth > 0


@contextmanager
def replaying(model: ModelIndex, generators: Sequence[Any] = ()) -> Iterator[None]:
    """Run the user's code with ``is_replaying()`` true, and put the random state back afterwards."""
    global _depth
    rng = RandomState.capture(model.device, [*model.generators, *generators])
    _depth += 1
    try:
        yield
    finally:
        _depth -= 1
        rng.restore()


@contextmanager
def sandbox(model: ModelIndex, parameters: Sequence[Tensor]) -> Iterator[SavedReachable]:
    """Set the gradients aside, and put them, the buffers, the Python state and the RNG back at the end."""
    parameters = list({id(p): p for p in (*model.parameters.values(), *parameters) if p.is_leaf}.values())
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(replaying(model))
        stack.callback(torch.clear_autocast_cache)
        stack.callback(SavedParameters(parameters, with_data=not model.is_sharded).restore)
        state = stack.enter_context(model_preserved(model))
        for wrapper in model.data_parallel_wrappers():  # so that no gradient is reduced
            stack.enter_context(patched(wrapper, forward=wrapper.module))
        stay_on_this_thread(model, stack)
        stack.enter_context(force_eager())
        stack.enter_context(torch.enable_grad())
        # Node numbers and Python stacks belong to a thread, and an accelerator runs backward on another.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        for parameter in parameters:
            parameter.grad = None
        if model.is_sharded:
            stack.enter_context(reset_afterwards(model.modules))
        torch.clear_autocast_cache()
        yield state


@contextmanager
def model_preserved(model: ModelIndex) -> Iterator[SavedReachable]:
    """Put a model's buffers, metrics and Python state back at the end of a block."""
    buffers = SavedBuffers(model)
    buffers.capture()
    # FSDP tracks which weights are gathered in private attributes, and these must not be restored.
    is_sharded = model.is_sharded
    modules = model.custom_modules + model.metrics if is_sharded else model.modules
    # A replay starts by rewinding the tensors of plain objects, before its dispatch mode can see that.
    rewound = [value for _, value in object_state(model) if isinstance(value, Tensor)]
    state = SavedReachable(modules, with_private=not is_sharded, tensors=rewound)
    parts: list[Saved] = [state, *map(SavedMetric, model.metrics)]
    parts.append(RandomState.capture(model.device, state.generators))
    try:
        yield state
    finally:
        restore_all([*parts, buffers])
        model.reshard()


@contextmanager
def locks_released() -> Iterator[None]:
    """Release the locks that a block leaves held by ending early, between ``x.acquire()`` and ``x.release()``.

    The live step never ends there, so its code has no need of ``finally``. But the next step would wait for ever.
    """
    try:
        yield
    except BaseException as error:
        for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
            if {"acquire", "release"} <= set(frame.f_code.co_names):
                with suppress(Exception):  # there is no source, or the code has released the lock in another way
                    for release in _skipped_releases(frame.f_code, line):
                        eval(release, frame.f_globals, frame.f_locals)
        raise


def _skipped_releases(code: CodeType, line: int) -> Iterator[str]:
    """Yield each statement ``x.release()`` that follows a line, in a block where ``x.acquire()`` has preceded it."""
    for node in ast.walk(ast.parse("".join(linecache.getlines(code.co_filename)))):
        for block in (getattr(node, name, None) for name in ("body", "orelse")):
            if not isinstance(block, list) or not block or block[0].lineno < code.co_firstlineno:
                continue
            ahead = {ast.unparse(statement) for statement in block if statement.lineno > line}
            is_held = {}
            for statement in block:
                lock, _, call = ast.unparse(statement).rpartition(".")
                if statement.end_lineno < line and call in ("acquire()", "release()"):
                    is_held[lock] = call == "acquire()"
            yield from (f"{lock}.release()" for lock in is_held if is_held[lock] and f"{lock}.release()" in ahead)


class SavedParameters:
    """Saves each parameter's ``grad`` and ``data`` references, since no dispatch mode sees ``weight.data = ...``."""

    def __init__(self, parameters: Sequence[Tensor], with_data: bool) -> None:
        self._gradients = [(parameter, parameter.grad, parameter.requires_grad) for parameter in parameters]
        self._data = [(p, p.data) for p in parameters if with_data and not nn.parameter.is_lazy(p)]

    def restore(self) -> None:
        for parameter, data in self._data:
            if type(data) is Tensor and data.layout == torch.strided and _view_of(parameter) != _view_of(data):
                parameter.data = data
        for parameter, gradient, requires_grad in self._gradients:
            parameter.requires_grad_(requires_grad)
            parameter.grad = gradient


def stay_on_this_thread(model: ModelIndex, stack: ExitStack) -> None:
    """Make each ``nn.DataParallel`` run its replicas one after another, until the stack is closed."""
    for wrapper in model.threaded_wrappers:
        if type(wrapper).forward is nn.DataParallel.forward:
            stack.enter_context(patched(wrapper, parallel_apply=partial(_in_turn, wrapper, model.module_names, stack)))
        else:  # there is no telling how a subclass starts its threads
            stack.enter_context(patched(wrapper, forward=wrapper.module))


def _in_turn(
    wrapper: Any, names: dict[int, str], stack: ExitStack, replicas: Sequence[nn.Module], inputs: Any, kwargs: Any
) -> list[Any]:
    """Run each replica on its own device and share of the batch, under the names of the model's own modules."""
    outputs = []
    for replica, args, keywords, device in zip(replicas, inputs, kwargs, wrapper.device_ids, strict=False):
        for copy, module in zip(replica.modules(), wrapper.module.modules(), strict=False):
            names[id(copy)] = names[id(module)]
            stack.callback(_forget, names, copy)
        outputs += parallel_apply([replica], [args], [keywords], [device])  # it starts no thread for only one
    return outputs


def _forget(names: dict[int, str], copy: nn.Module) -> None:
    names.pop(id(copy), None)


def activations_on_cpu(made_in_replay: Container[Any], room: float) -> AbstractContextManager[Any]:
    """Return a context in which up to ``room`` bytes of what autograd saves wait on the CPU until they are needed.

    Non-finite tensors stay where they are, since the tracer identifies them by their storage.
    """

    def pack(tensor: Tensor) -> tuple[Tensor, torch.device]:
        nonlocal room
        with without_dispatch_modes():
            is_activation = not tensor.is_cpu and is_large_block(tensor) and storage_of(tensor) in made_in_replay
            if not is_activation or tensor.nbytes > room or nonfinite_kind(tensor):
                return tensor.detach(), tensor.device
            room -= tensor.nbytes
            return tensor.detach().cpu(), tensor.device

    def unpack(packed: tuple[Tensor, torch.device]) -> Tensor:
        with without_dispatch_modes():
            return packed[0].to(packed[1])

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


def _view_of(tensor: Tensor) -> tuple[Any, ...]:
    """Return what identifies a dense tensor's view of its memory. A transpose or a slice may keep the address."""
    return tensor.data_ptr(), tensor.shape, tensor.stride()
