"""Fetching samples again in a DataLoader worker: first the worker's side, then the training process's side.

A dataset may open a file on first use, move an offset or fill a cache, and a collate function may count its calls. So
their code runs in a DataLoader worker of its own, whose writes go to a scratch folder. Both are then thrown away.
"""

import ctypes
import gc
import io
import mmap
import multiprocessing
import os
import pickle
import shutil
import stat
import warnings
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset, default_collate, get_worker_info

from lightning_nanguard._replay.sandbox import replaying
from lightning_nanguard._replay.scratch_folder import ScratchFolder
from lightning_nanguard._utils import batches
from lightning_nanguard._utils.loaders import single_worker
from lightning_nanguard._utils.model import ModelIndex
from lightning_nanguard._utils.rng import generators_in

# What runs in the DataLoader worker that fetches and collates samples for a diagnosis.

DESCRIPTORS = "/proc/self/fd"
MAX_COPY_BYTES = 2**25
_MAP_FIXED = 0x10
_MAP_NORESERVE = 0x4000
"""Allows a private mapping of a file that is larger than the memory."""


class Workspace:
    """A dataset, its collate function, and the items that have been fetched, which are known by their number."""

    def __init__(self, dataset: Any, collate_fn: Callable[[Any], Any]) -> None:
        self.dataset = dataset
        self.collate_fn = collate_fn
        self.items: list[Any] = []
        self.no_model = ModelIndex([torch.zeros((), device="cpu", requires_grad=True)])
        self._generators = list(generators_in([collate_fn], depth=4))

    def read(self, indices: Sequence[Any]) -> list[Any]:
        """Return the dataset's items as a loader would get them."""
        if not getattr(self.dataset, "__getitems__", None):
            return [self.dataset[index] for index in indices]
        items = self.dataset.__getitems__(list(indices))
        if not (isinstance(items, list) and len(items) == len(indices)):
            raise TypeError("the dataset's __getitems__ returns a whole batch")
        return items

    def fetch(self, indices: Sequence[Any]) -> list[int]:
        first = len(self.items)
        self.items += self.read(indices)
        return list(range(first, len(self.items)))

    def collate(self, groups: Sequence[Sequence[int]]) -> list[Any]:
        """Return a batch for each group of items. Each gets copies of them, and the same random numbers."""
        made = []
        for numbers in groups:
            copies = [batches.map_leaves(self.items[n], lambda _, leaf: batches.clone_leaf(leaf)) for n in numbers]
            with replaying(self.no_model, self._generators):
                made.append(self.collate_fn(copies))
        return made


def serve(
    connection: Connection,
    scratch: ScratchFolder,
    collate_fn: Callable[[Any], Any],
    worker_init_fn: Callable[[int], None] | None,
    is_fork: bool,
    worker_id: int,
) -> NoReturn:
    """Answer each ``(function, arguments)`` with ``function(workspace, *arguments)``, until the process is killed.

    This is the worker's ``worker_init_fn``. torch has seeded the worker by then, and ``get_worker_info`` works.
    """
    try:
        gc.disable()  # a finalizer could delete the run's temporary files
        if is_fork:
            _detach_inherited_files(keep=connection.fileno())
        scratch.deny_other_writes()
        workspace = Workspace(get_worker_info().dataset, collate_fn)  # type: ignore[union-attr]
        with scratch.redirecting(_refuse, MAX_COPY_BYTES, allows_processes=True), replaying(workspace.no_model):
            connection.send_bytes(_dumps((None, None)))
            while True:
                request = connection.recv_bytes()
                try:
                    if worker_init_fn is not None:
                        worker_init_fn(worker_id)
                        worker_init_fn = None
                    function, arguments = pickle.loads(request)
                    answer = _dumps((function(workspace, *arguments), None))
                except Exception as error:
                    answer = _dumps((None, f"{error!r:.200}"))
                connection.send_bytes(answer)
    finally:
        os._exit(0)


def _refuse(action: str) -> NoReturn:
    raise PermissionError(f"the dataset {action} that the guard can't undo")


def _detach_inherited_files(keep: int) -> None:
    """Give a forked process its own offset in each open file, and cut it off from every writer, socket and pipe."""
    import fcntl

    nowhere = os.open(os.devnull, os.O_RDWR)
    by_file = {}
    for descriptor in set(map(int, os.listdir(DESCRIPTORS))) - {keep, nowhere}:
        own = nowhere
        with suppress(OSError):
            status = os.fstat(descriptor)
            path = os.readlink(f"{DESCRIPTORS}/{descriptor}")
            if stat.S_ISDIR(status.st_mode) or path == "/dev/urandom":
                continue
            is_write_only = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_WRONLY
            if stat.S_ISREG(status.st_mode) and not is_write_only and descriptor > 2:
                own = os.open(f"{DESCRIPTORS}/{descriptor}", os.O_RDONLY)
                os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
                by_file[status.st_ino, path] = descriptor
        os.dup2(own, descriptor)
        if own not in (nowhere, descriptor):
            os.close(own)
    _make_mappings_private(by_file)


def _make_mappings_private(descriptors: dict[tuple[int, str], int]) -> None:
    """Map shared memory and memory-mapped files again as copy-on-write, since a dataset may keep its cache there."""
    libc = ctypes.CDLL(None)
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    flags = mmap.MAP_PRIVATE | _MAP_FIXED | _MAP_NORESERVE
    for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines():
        addresses, permissions, offset, _, inode, *path = line.split(maxsplit=5)
        if permissions != "rw-s" or not path:
            continue
        descriptor = descriptors.get((int(inode), path[0]))  # two file systems may use the same inode
        if descriptor is None and os.path.isfile(path[0]):
            descriptor = os.open(path[0], os.O_RDONLY)
        if descriptor is not None:
            start, end = (int(address, 16) for address in addresses.split("-"))
            libc.mmap(start, end - start, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, int(offset, 16))


def _dumps(value: Any) -> bytes:
    data = io.BytesIO()
    _Pickler(data).dump(value)
    return data.getvalue()


class _Pickler(pickle.Pickler):
    """Sends a view without the tensor that it was cut from, and a class that was defined inside a function."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) and "<locals>" in value.__qualname__:
            return _class_from_before_the_fork, (id(value), value.__qualname__)
        if type(value) is not Tensor or value.layout != torch.strided or value.is_nested or value.is_quantized:
            return NotImplemented
        is_plain = value.is_cpu and not (value.requires_grad or value.is_conj() or value.is_neg() or vars(value))
        if is_plain and value.is_contiguous() and value.numel():  # ten times quicker than torch's own pickling
            return _tensor_from, (ctypes.string_at(value.data_ptr(), value.nbytes), value.dtype, tuple(value.shape))
        if value.untyped_storage().nbytes() > value.nbytes:
            return value.detach().clone().__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        return NotImplemented


def _tensor_from(data: bytes, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    ctypes.memmove(tensor.data_ptr(), data, tensor.nbytes)
    return tensor


def _class_from_before_the_fork(address: int, name: str) -> type:
    waiting: list[type] = [object]
    while waiting:
        kind = waiting.pop()
        if id(kind) == address and kind.__qualname__ == name:
            return kind
        waiting += type.__subclasses__(kind)
    raise pickle.UnpicklingError(f"the class {name} exists only in the worker")


# Fetching and collating samples again without touching the dataset that the run goes on with.

TIMEOUT_SECONDS = 10
SPAWN_SECONDS = 60
"""A worker that is no fork has to import the script first."""
T = TypeVar("T")


@dataclass
class LoaderNotes:
    """What earlier incidents have shown of a dataset and its collate function."""

    has_timed_out: bool = False
    collate_fn: int | None = None
    """The ``id`` of the collate function that the remaining fields describe."""
    dims: dict[str, int] | None = None
    """The batch dimension of each of its tensors."""
    odds_of_order: float = 1
    """The evidence, as odds, that it keeps the samples in order. After one mismatch it stays at 0."""


_notes: dict[int, LoaderNotes] = {}


def notes_on(loader: DataLoader[Any]) -> LoaderNotes:
    """Return the notes on a loader's dataset, which last as long as that does."""
    for owner in (loader.dataset, loader.collate_fn):  # a list takes no weak reference
        with suppress(TypeError):
            if id(owner) not in _notes:
                weakref.finalize(owner, _notes.pop, id(owner), None)
            notes = _notes.setdefault(id(owner), LoaderNotes())
            if notes.collate_fn != id(loader.collate_fn):
                notes = _notes[id(owner)] = LoaderNotes(notes.has_timed_out, id(loader.collate_fn))
            return notes
    return LoaderNotes()


def runs_no_user_code(loader: DataLoader[Any]) -> bool:
    """Say whether a loader's batches can be made by torch's own code alone, and so need no other process."""
    return loader.collate_fn is default_collate and _is_plain_data(loader.dataset)


def _is_plain_data(dataset: Any) -> bool:
    if type(dataset) is Subset:
        return _is_plain_data(dataset.dataset)
    if type(dataset) is ConcatDataset:
        return all(map(_is_plain_data, dataset.datasets))
    return type(dataset) in (list, tuple, range, Tensor, TensorDataset)


class Fetcher:
    """Runs functions on a loader's dataset. Its worker lives from the first call until it is closed or freed."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = loader
        self._workspace = Workspace(loader.dataset, loader.collate_fn) if runs_no_user_code(loader) else None
        self._connection: Connection | None = None
        self._failure = ""
        self._resources = ExitStack()
        self.close = weakref.finalize(self, _close_in_process, self._resources, os.getpid())

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Return ``function(workspace, *arguments)``. Raise ``OSError`` if the worker fails or takes too long."""
        if self._workspace is not None:
            return function(self._workspace, *arguments)
        if self._failure or notes_on(self._loader).has_timed_out:
            raise OSError(self._failure or _TIMED_OUT)
        try:
            if self._connection is None:
                self._connection = self._start()
            self._connection.send_bytes(pickle.dumps((function, arguments)))
            result, error = self._receive(self._connection, TIMEOUT_SECONDS)
        except BaseException as failure:
            self.close()
            if not isinstance(failure, Exception):
                raise
            self._failure = f"{failure!s:.200}" or "the worker that was to fetch the samples has ended"
            raise OSError(self._failure) from None
        if error is not None:
            raise OSError(error)
        return result

    def _start(self) -> Connection:
        loader = self._loader
        context = _context_for(loader)
        is_fork = context.get_start_method() == "fork"
        if is_fork and not os.path.isdir(DESCRIPTORS):
            raise OSError("only Linux can give a forked worker file offsets of its own")
        scratch = ScratchFolder()
        self._resources.callback(shutil.rmtree, scratch.path, ignore_errors=True)
        ours, theirs = context.Pipe()
        self._resources.enter_context(ours)
        worker_init_fn = loader.worker_init_fn if loader.num_workers else None
        start = partial(serve, theirs, scratch, loader.collate_fn, worker_init_fn, is_fork)
        with theirs, warnings.catch_warnings(), torch.device("cpu"):
            warnings.simplefilter("ignore")  # about forking with threads; the timeout ends a deadlock
            self._resources.enter_context(single_worker(loader.dataset, start, context))
        self._receive(ours, TIMEOUT_SECONDS if is_fork else SPAWN_SECONDS)
        return ours

    def _receive(self, connection: Connection, seconds: float) -> tuple[Any, str | None]:
        if not connection.poll(seconds):
            notes_on(self._loader).has_timed_out = True
            raise OSError(_TIMED_OUT)
        return pickle.loads(connection.recv_bytes())


_TIMED_OUT = f"the dataset gave no samples in a worker within {TIMEOUT_SECONDS} seconds, and is not asked again"


def _context_for(loader: DataLoader[Any]) -> Any:
    """Return how to start a worker. A script without workers may lack the ``__main__`` guard that spawning needs."""
    if not loader.num_workers:
        return multiprocessing.get_context("fork")
    default = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    return loader.multiprocessing_context or multiprocessing.get_context(default)


def _close_in_process(resources: ExitStack, process: int) -> None:
    if os.getpid() == process:  # a later fork has a copy of this finalizer
        resources.close()
