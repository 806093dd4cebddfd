"""Keeping a replay from the world outside. Its writes go nowhere, and an effect that can't be held back ends it."""

import io
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from typing import Any, NoReturn

from lightning_nanguard._compat.frameworks import is_machinery
from lightning_nanguard._compat.patching import do_nothing, wrapped, wrapped_everywhere


class ReplayAborted(BaseException):
    """Ends a replay early. It is no ``Exception``, so that the user's own handlers let it through."""


_IRREVERSIBLE = {"queue", "_queue", "socket", "sqlite3", "multiprocessing", "zipfile", "tarfile", "shelve", "_csv"}
_IRREVERSIBLE |= {"h5py", "lmdb", "zmq", "redis"}


@cache
def cannot_be_undone(kind: Any) -> bool:
    """Say whether using an object of this type moves on an iterator, a queue, a connection or an archive."""
    if issubclass(kind, io.IOBase):
        return False
    is_opaque_iterator = hasattr(kind, "__next__") and is_machinery(kind.__module__)
    return is_opaque_iterator or any(base.__module__.partition(".")[0] in _IRREVERSIBLE for base in kind.__mro__)


class Fence:
    """Stands in for an object that a replay must not use. Other threads get through to it."""

    def __init__(self, fenced: Any) -> None:
        self._fenced, self._thread = fenced, threading.get_ident()

    def _target(self) -> Any:
        if threading.get_ident() == self._thread:
            _abort(f"uses a {type(self._fenced).__name__}")
        return self._fenced

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # a question about its kind, as isinstance asks
            raise AttributeError(name)
        return getattr(self._target(), name)

    def __iter__(self) -> Any:
        return iter(self._target())

    def __next__(self) -> Any:
        return next(self._target())

    def __getitem__(self, key: Any) -> Any:
        return self._target()[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._target()[key] = value


def _abort(effect: str, *args: Any, **kwargs: Any) -> NoReturn:
    raise ReplayAborted(f"the step {effect}, which can't be undone")


def _open(original: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    if isinstance(file, int) or not set(mode) & set("wax+"):
        return original(file, mode, *args, **kwargs)
    if "+" in mode and "w" not in mode:  # what it goes on to read would be wrong
        _abort("edits a file")
    return original(os.devnull, mode.replace("x", "w"), *args, **kwargs)


def _open_descriptor(original: Callable[..., int], path: Any, flags: int, *args: Any, **kwargs: Any) -> int:
    if flags & (os.O_WRONLY | os.O_RDWR):
        return original(os.devnull, os.O_RDWR)
    return original(path, flags, *args, **kwargs)


def _save(original: Callable[..., None], value: Any, file: Any, *args: Any, **kwargs: Any) -> None:
    if not isinstance(file, str | os.PathLike):
        original(value, file, *args, **kwargs)


def _write(original: Callable[[Any], int], data: Any) -> int:
    return len(data)


_WRITES: dict[tuple[str, str], Callable[..., Any]] = {
    ("builtins", "open"): _open,
    ("io", "open"): _open,
    ("os", "open"): _open_descriptor,
    **{("os", name): do_nothing for name in ("remove", "unlink", "rename", "replace", "mkdir", "rmdir")},
    ("logging", "Logger.handle"): do_nothing,
    ("torch", "save"): _save,
    ("torch.utils.tensorboard", "FileWriter.add_event"): do_nothing,
    ("tensorboardX", "FileWriter.add_event"): do_nothing,
}
_CONTACTS: dict[tuple[str, str], Callable[..., Any]] = {
    ("subprocess", "Popen.__init__"): partial(_abort, "starts a process"),
    ("os", "system"): partial(_abort, "starts a process"),
    ("http.client", "HTTPConnection.putrequest"): partial(_abort, "sends a request"),
    ("sqlite3", "connect"): partial(_abort, "opens a database"),
    ("h5py", "File.__init__"): partial(_abort, "opens an HDF5 file"),
}
# Seeking back would be no cure for a read, since a loader's workers may share the file's offset.
_FILE_METHODS: dict[str, Callable[..., Any]] = {
    "write": _write,
    "writelines": do_nothing,
    **dict.fromkeys(("read", "readinto", "readline", "seek", "truncate"), partial(_abort, "moves in an open file")),
}


@contextmanager
def fenced(files: Iterable[io.IOBase] = (), allows_contacts: bool = False) -> Iterator[None]:
    """Discard what this thread writes to new files, logs, TensorBoard and these open ``files`` during a block."""
    thread = threading.get_ident()

    def on_this_thread(stand_in: Callable[..., Any], original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread:
            return stand_in(original, *args, **kwargs)
        return original(*args, **kwargs)

    with ExitStack() as stack:
        for (module, path), stand_in in (_WRITES if allows_contacts else _WRITES | _CONTACTS).items():
            if (owner := sys.modules.get(module)) is not None:
                kind, _, name = path.rpartition(".")
                owner = getattr(owner, kind) if kind else owner
                stack.enter_context(wrapped_everywhere(owner, name, partial(on_this_thread, stand_in)))
        for file in {id(file): file for file in files if file not in (sys.stdin, sys.stdout, sys.stderr)}.values():
            for name, stand_in in _FILE_METHODS.items():
                if hasattr(file, name):
                    stack.enter_context(wrapped(file, name, partial(on_this_thread, stand_in)))
        yield


def files_named_by(function: Callable[..., Any]) -> list[io.IOBase]:
    """Return the open files in a function's closure and among its module's globals."""
    values = list(getattr(function, "__globals__", {}).values())
    for cell in getattr(function, "__closure__", None) or ():
        with suppress(ValueError):  # it is empty
            values.append(cell.cell_contents)
    return [value for value in values if issubclass(type(value), io.IOBase)]
