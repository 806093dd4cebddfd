"""Detecting a replay's outside effects: a table of the functions that have one, and the monitor that patches them.

Nothing is faked. An effect either really happens, or the replay ends before it. Only logging is muted.

No single method sees every effect, so there are four:

- An audit hook sees files being opened, renamed and removed, new connections and new processes.
- Wrappers see the use of open files, sockets, queues and pools that are older than the replay.
- Counters that are compared afterwards show writes to open files and SQLite databases.
- The thread's count of ``write`` system calls shows native writers such as safetensors. Only Linux has it.
"""

import gc
import io
import os
import stat
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import compress
from queue import SimpleQueue
from types import FrameType
from typing import Any, NamedTuple

import torch

from lightning_nanguard._replay.tracing.sites import SourceLine
from lightning_nanguard._utils.frameworks import is_machinery
from lightning_nanguard._utils.patching import wrapped, wrapped_everywhere
from lightning_nanguard._utils.text import Line

# The functions of Python and of other libraries through which a step logs or has an outside effect.

Names = dict[str, str]
"""By the name of a module, the names of its functions or methods, with spaces between them."""

LOGGERS: Names = {
    "logging": "Logger.handle",
    "torch.utils.tensorboard": "FileWriter.add_event FileWriter.flush",
    "tensorboardX": "FileWriter.add_event FileWriter.flush",
    "wandb": "log Run.log",
    "mlflow": "log_metric log_metrics",
    "mlflow.tracking.client": "MlflowClient.log_metric MlflowClient.log_batch",
}
BYTECODE_WRITERS: Names = {"importlib.machinery": "SourceFileLoader.set_data"}
THREAD_STARTS: Names = {"threading": "Thread.start"}
PROCESS_STARTS: Names = {"multiprocessing.process": "BaseProcess.start", "subprocess": "Popen.__init__"}
TORCH_SAVE: Names = {"torch": "save"}
ARRAY_WRITES: Names = {"numpy": "memmap.__setitem__", "h5py": "Dataset.__setitem__"}
HTTP_REQUESTS: Names = {"http.client": "HTTPConnection.putrequest"}
SENDS: Names = {
    "socket": "socket.send socket.sendall socket.sendto",
    "ssl": "SSLSocket.send",
    "multiprocessing.connection": "Connection.send Connection.send_bytes",
}
RECEIVES: Names = {
    "socket": "socket.recv socket.recv_into socket.recvfrom",
    "ssl": "SSLSocket.read",
    "multiprocessing.connection": "Connection.recv Connection.recv_bytes",
}
QUEUE_PUTS: Names = {"queue": "Queue.put", "multiprocessing.queues": "Queue.put JoinableQueue.put SimpleQueue.put"}
QUEUE_GETS: Names = {"queue": "Queue.get", "multiprocessing.queues": "Queue.get SimpleQueue.get"}
POOL_SUBMITS: Names = {
    "concurrent.futures.thread": "ThreadPoolExecutor.submit",
    "concurrent.futures.process": "ProcessPoolExecutor.submit",
    "multiprocessing.pool": "Pool.apply_async Pool._map_async Pool.imap Pool.imap_unordered",
}
# The coalescing manager has no `finally`. If a replay ended inside it, every later collective would only be queued.
BATCHED_SENDS: Names = {
    "torch.distributed": "batch_isend_irecv _coalescing_manager",
    "torch.distributed.distributed_c10d": "_coalescing_manager",
}
QUEUE_CONSTRUCTORS: Names = {
    "queue": "Queue.__init__",
    "multiprocessing.queues": "Queue.__init__ SimpleQueue.__init__",
    "concurrent.futures.thread": "ThreadPoolExecutor.__init__",
    "multiprocessing.pool": "Pool.__init__",
}
"""A queue or pool that the replay has made itself is no outside effect."""
RESOURCES: Names = {"sqlite3": "Connection", "queue": "Queue", "multiprocessing.queues": "Queue SimpleQueue"}
"""The classes, other than files, whose instances are looked at before a replay."""

FILE_EVENTS = {
    **dict.fromkeys(("os.remove", "os.rmdir"), "removes a file"),
    **dict.fromkeys(("os.mkdir", "os.link", "os.symlink", "os.truncate"), "writes to a file"),
    "os.rename": "renames a file",
}
"""Python's audit events, with the words that a report uses for each."""
CONTACT_EVENTS = {
    **dict.fromkeys(("socket.connect", "socket.getaddrinfo"), "opens a connection"),
    "sqlite3.connect": "opens a database",
    **dict.fromkeys(("os.system", "os.fork", "os.posix_spawn", "subprocess.Popen"), "starts a process"),
}

CACHE_WRITERS = (
    "importlib._bootstrap.",
    "triton.",
    "numba.",
    "torch._inductor.",
    "torch.utils.cpp_extension.",
)
"""The modules that import or compile code."""


def attributes(names: Names) -> Iterator[tuple[Any, str]]:
    """Yield the owner and the name of each of these attributes that is loaded. Nothing is imported."""
    for module, paths in names.items():
        loaded = getattr(sys.modules.get(module), "__dict__", {})
        for path in paths.split():
            kind, _, name = path.rpartition(".")
            if kind in loaded and hasattr(loaded[kind], name):
                yield loaded[kind], name
            elif not kind and name in loaded:
                yield sys.modules[module], name


# Noticing what a replay does outside the model: writing a file, using a connection, feeding a queue.

WRITES_FILE = "writes to a file"
_SENDS = "sends on a connection"
_FEEDS_QUEUE = "puts an item on a queue"
_FILES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedReader, io.BufferedRandom, io.FileIO)
_WAKE_UP_BYTES = 8


class ReplayAborted(BaseException):
    """Ends a replay early. It is no ``Exception``, so that the user's own handlers let it through."""


class Effect(NamedTuple):
    """Something that a step does outside the model. It holds no path or address, since those may identify a sample."""

    action: str
    """Continues the sentence "The step ..."."""
    line: SourceLine | None = None
    was_prevented: bool = False
    """Whether the replay ended before it."""

    def note(self, ends_replays: bool) -> Line:
        """Return the line of the report that names this effect."""
        place = "" if self.line is None else f", at {self.line}"
        result = "The replay ended before that" if self.was_prevented else "A replay did that again"
        if ends_replays:
            result += ", and the guard now stops replaying steps to diagnose them"
        advice = "Put that code under `if not lightning_nanguard.is_replaying():`"
        if ends_replays or self.was_prevented:
            advice += " to get the full diagnosis"
        return "Effect", f"The step {self.action}{place}. {result}. {advice}."


@dataclass
class SeenEffects:
    """The first outside effect that the replays of a run have had. Training and evaluation share this record."""

    on_this_rank: Effect | None = None
    """From an evaluation step, which a rank replays alone. The next replay of a training step tells the others."""
    on_all_ranks: Effect | None = None
    last_trace: tuple[Any, list[Any]] | None = None
    """The position of the batch and the ranks' results, if it was a traced replay that saw the effect."""
    resources: "OpenResources | None" = None

    def open_resources(self) -> "OpenResources":
        """Return the open resources. A search of the heap is slow, so the last one is reused while it is current."""
        resources = self.resources if self.resources is not None and self.resources.is_current() else OpenResources()
        self.resources = resources if resources.can_be_kept else None
        return resources


class OpenResources:
    """The open files, databases and queues of the process. It takes a search of the heap to find them."""

    def __init__(self) -> None:
        self._descriptors = _open_files()
        objects = gc.get_objects()
        kinds = list(map(type, objects))
        bases = (*_FILES, *(getattr(owner, name) for owner, name in attributes(RESOURCES)))
        wanted = {kind for kind in set(kinds) if issubclass(kind, bases)}
        self._references: list[weakref.ref[Any]] = []
        self._databases: list[Any] = []
        for resource in compress(objects, map(wanted.__contains__, kinds)):
            try:
                self._references.append(weakref.ref(resource))
            except TypeError:
                self._databases.append(resource)
        objects.clear()  # the list may hold this frame, and that cycle would keep the whole heap alive

    @property
    def can_be_kept(self) -> bool:
        """Whether this object may outlive a diagnosis. It would keep a database open, with its locks."""
        return not self._databases

    def is_current(self) -> bool:
        """Say whether no file has been opened since the search."""
        now = _open_files()
        return now is not None and self._descriptors is not None and now <= self._descriptors

    def alive(self) -> list[Any]:
        return [*self._databases, *(item for reference in self._references if (item := reference()) is not None)]


def _open_files() -> set[tuple[str, int]] | None:
    """Return the descriptor and the inode of each open file on a disk, or ``None`` where there is no list of them."""
    try:
        descriptors = os.listdir("/dev/fd")
    except OSError:
        return None
    found = set()
    for descriptor in descriptors:
        with suppress(OSError):  # it has been closed since
            status = os.fstat(int(descriptor))
            if stat.S_ISREG(status.st_mode) and status.st_nlink:
                found.add((descriptor, status.st_ino))
    return found


class EffectMonitor:
    """Notes the first outside effect of one replay, and ends the replay before those that must not happen."""

    def __init__(self, resources: OpenResources, allows_writes: bool, allows_contacts: bool) -> None:
        """A contact is a new connection or process. A read that consumes something is never allowed."""
        self.effect: Effect | None = None
        self._resources = resources
        self._allows_writes = allows_writes
        self._allows_contacts = allows_contacts
        self._process = os.getpid()
        self._thread = threading.get_ident()
        self._own_threads = {threading.current_thread()}
        self._is_paused = False
        self._is_collecting = False
        self._has_sent = False
        self._has_compiled = False
        self._positioned_files: set[int] = set()
        self._made_in_replay: set[int] = set()
        self._empty_queues: set[int] = set()
        self._counters: dict[int, tuple[Any, tuple[str, int]]] = {}
        self._console_writes = (0, 0)

    def note(self, action: str, was_prevented: bool = False) -> None:
        """Record an effect afterwards, when its line is no longer known."""
        self.effect = self.effect or Effect(action, None, was_prevented)

    def before(self, action: str, must_stop: bool = False) -> None:
        """Record an effect that the running code is about to have, and end the replay if it must not happen."""
        if self._is_paused or threading.current_thread() not in self._own_threads or os.getpid() != self._process:
            return
        if self._is_collecting:  # The finalizers of older objects, such as a DataLoader's, are not part of the step.
            return
        frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
        if _is_import_or_compiler(frames):
            self._has_compiled = True
            return
        # An exception in a thread that the step has started could leave the step waiting for it.
        stops = (must_stop or not self._allows_writes) and threading.get_ident() == self._thread
        if self.effect is None or (stops and self._allows_writes):
            self.effect = Effect(action, _users_line(frames), stops)
        if stops:
            raise ReplayAborted(f"the step {action}")

    def _before_contact(self, action: str) -> None:
        self.before(action, must_stop=not self._allows_contacts)
        self._has_sent |= self._allows_contacts and threading.current_thread() in self._own_threads

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Watch the code in a block, and mute its logging."""
        _install_audit_hook()
        with ExitStack() as stack:
            # This comes first and ends last, since a collection can start while the patches are made or undone.
            gc.callbacks.append(self._on_collection)
            stack.callback(gc.callbacks.remove, self._on_collection)
            self._watch_resources(stack)
            self._wrap_functions(stack)
            stack.callback(self._compare_counters, _write_counts())
            _monitors.append(self)
            stack.callback(_monitors.remove, self)
            yield

    def _on_collection(self, phase: str, info: dict[str, int]) -> None:
        if threading.get_ident() == self._thread:
            self._is_collecting = phase == "start"

    def _watch_resources(self, stack: ExitStack) -> None:
        streams = (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
        console = {id(layer): layer for stream in streams for layer in _layers_of(stream)}
        for stream in console.values():
            for name in ("write", "flush"):
                with suppress(AttributeError, TypeError):  # an object that stands in for the console may take no patch
                    stack.enter_context(wrapped(stream, name, self._unwatched))
        console_files = set(map(_inode_of, streams)) - {None}
        resources = [item for item in self._resources.alive() if id(item) not in console]
        resources = [item for item in resources if _inode_of(item) not in console_files]
        for resource in resources:
            with suppress(Exception):  # it has been closed
                if isinstance(resource, _FILES):
                    self._watch_file(resource, stack)
                elif hasattr(type(resource), "empty") and resource.empty():
                    self._empty_queues.add(id(resource))
            _counter_of(resource)  # this flushes a text file, which moves the files under it
        self._counters = {id(item): (item, counter) for item in resources if (counter := _counter_of(item))}

    def _watch_file(self, file: Any, stack: ExitStack) -> None:
        wrappers: dict[str, Callable[..., Any]] = {}
        if file.writable():
            wrappers |= dict.fromkeys(("write", "writelines", "truncate"), self._write_to_file)
        if file.readable():
            wrappers |= dict.fromkeys(("read", "read1", "readinto", "readline", "readlines"), self._read_from_file)
            wrappers["seek"] = self._seek
        for name, wrapper in wrappers.items():
            if hasattr(file, name):
                stack.enter_context(wrapped(file, name, partial(wrapper, file)))

    def _wrap_functions(self, stack: ExitStack) -> None:
        wrappers: list[tuple[Names, Callable[..., Any]]] = [
            (LOGGERS, self._mute),
            (BYTECODE_WRITERS, self._unwatched),
            (THREAD_STARTS, self._start_thread),
            (QUEUE_CONSTRUCTORS, self._construct),
            (TORCH_SAVE, self._save),
            (ARRAY_WRITES, self._write_to_array),
            (HTTP_REQUESTS, self._http_request),
            (SENDS, partial(self._send, _SENDS)),
            (RECEIVES, self._receive),
            (QUEUE_PUTS, partial(self._submit, _FEEDS_QUEUE)),
            (QUEUE_GETS, self._get),
            (POOL_SUBMITS, partial(self._submit, "gives work to a pool")),
            (PROCESS_STARTS, self._start_process),
            (BATCHED_SENDS, partial(self._stop, "exchanges a batch of tensors with other ranks")),
        ]
        for names, wrapper in wrappers:
            for owner, name in attributes(names):
                stack.enter_context(wrapped_everywhere(owner, name, wrapper))

    def _compare_counters(self, writes_before: tuple[int, int]) -> None:
        calls, size = (
            now - before - console
            for now, before, console in zip(_write_counts(), writes_before, self._console_writes, strict=True)
        )
        for resource, counter in list(self._counters.values()):
            if _counter_of(resource) not in (counter, None):
                self.note(counter[0])
        # A GPU's driver wakes its own threads by writing a few bytes to a pipe.
        harmless = _WAKE_UP_BYTES * calls if torch.cuda.is_initialized() else 0
        if size > harmless and not self._has_compiled:
            self.note("writes to a file or a pipe")
        self._console_writes = (0, 0)

    def on_audit_event(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "open":
            path, _, flags = args
            if flags & (os.O_WRONLY | os.O_RDWR) and not isinstance(path, int) and path != os.devnull:
                self.before(WRITES_FILE)
        elif event in CONTACT_EVENTS:
            self._before_contact(CONTACT_EVENTS[event])
        elif event != "os.mkdir" or not os.path.isdir(args[0]):
            self.before(FILE_EVENTS[event])

    def _mute(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return None if threading.current_thread() in self._own_threads else original(*args, **kwargs)

    def _unwatched(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Make a call whose writes are no effect, such as ``print``."""
        if self._is_paused or threading.get_ident() != self._thread:
            return original(*args, **kwargs)
        self._is_paused = True
        calls_before, size_before = _write_counts()
        try:
            return original(*args, **kwargs)
        finally:
            calls, size = _write_counts()
            earlier_calls, earlier_size = self._console_writes
            self._console_writes = (earlier_calls + calls - calls_before, earlier_size + size - size_before)
            self._is_paused = False

    def _start_thread(self, original: Callable[..., Any], thread: threading.Thread) -> Any:
        if threading.current_thread() in self._own_threads:
            self._own_threads.add(thread)
        return original(thread)

    def _construct(self, original: Callable[..., None], instance: Any, /, *args: Any, **kwargs: Any) -> None:
        self._made_in_replay.add(id(instance))
        original(instance, *args, **kwargs)

    def _start_process(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._before_contact("starts a process")
        return original(*args, **kwargs)

    def _stop(self, action: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.before(action, must_stop=True)
        return original(*args, **kwargs)

    def _write_to_file(self, file: Any, original: Callable[..., Any], /, *args: Any) -> Any:
        self.before(WRITES_FILE)
        for layer in _layers_of(file):  # Stop comparing its offset, since this may be another thread's write.
            self._counters.pop(id(layer), None)
        return original(*args)

    def _seek(self, file: Any, original: Callable[..., int], /, offset: int, whence: int = os.SEEK_SET) -> int:
        for layer in _layers_of(file):
            self._counters.pop(id(layer), None)
            if whence != os.SEEK_CUR and threading.current_thread() in self._own_threads:
                self._positioned_files.add(id(layer))
        return original(offset, whence)

    def _read_from_file(self, file: Any, original: Callable[..., Any], /, *args: Any) -> Any:
        # Code that seeks first, as in an archive or a font, consumes nothing.
        if id(file) not in self._positioned_files:
            self.before("reads the next part of an open file", must_stop=True)
        return original(*args)

    def _save(self, original: Callable[..., Any], /, obj: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(f, str | os.PathLike):
            self.before(WRITES_FILE)
        return original(obj, f, *args, **kwargs)

    def _write_to_array(self, original: Callable[..., Any], array: Any, /, *args: Any) -> Any:
        if getattr(array, "filename", "") is not None:  # the copy of a memmap has the class, but no file
            self.before(WRITES_FILE)
        return original(array, *args)

    def _http_request(self, original: Callable[..., Any], connection: Any, /, *args: Any, **kwargs: Any) -> Any:
        # If the replay ended in the middle of a request, the connection would refuse the next one.
        if connection.sock is None:
            self._before_contact("opens a connection")
        else:
            self.before(_SENDS)
        return original(connection, *args, **kwargs)

    def _send(self, action: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.before(action)
        self._has_sent |= threading.current_thread() in self._own_threads and not self._is_paused
        return original(*args, **kwargs)

    def _receive(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # The reply to what this replay has sent must be read, or the next live step would take it for its own.
        self.before("reads from a connection", must_stop=not self._has_sent)
        return original(*args, **kwargs)

    def _submit(self, action: str, original: Callable[..., Any], target: Any, /, *args: Any, **kwargs: Any) -> Any:
        if id(target) not in self._made_in_replay:
            return self._send(action, original, target, *args, **kwargs)
        return original(target, *args, **kwargs)

    def _get(self, original: Callable[..., Any], queue: Any, /, *args: Any, **kwargs: Any) -> Any:
        if id(queue) not in self._made_in_replay:
            is_reply = self._has_sent and id(queue) in self._empty_queues
            self.before("takes an item from a queue", must_stop=not is_reply)
        return original(queue, *args, **kwargs)


_monitors: list[EffectMonitor] = []


@cache
def _install_audit_hook() -> None:
    """Add the hook at the first replay. Python can't remove it again, so it does nothing between replays."""

    def hook(event: str, args: tuple[Any, ...]) -> None:
        if _monitors and (event == "open" or event in FILE_EVENTS or event in CONTACT_EVENTS):
            for monitor in tuple(_monitors):
                monitor.on_audit_event(event, args)

    sys.addaudithook(hook)


def _write_counts() -> tuple[int, int]:
    """Return the number of this thread's ``write`` system calls and of their bytes, or zeros if there is no telling."""
    try:
        with open("/proc/thread-self/io", "rb", buffering=0) as file:
            counts = dict(line.split(b": ") for line in file.readall().splitlines())
        return int(counts[b"syscw"]), int(counts[b"wchar"])
    except (OSError, KeyError, ValueError):
        return 0, 0


def _counter_of(resource: Any) -> tuple[str, int] | None:
    """Return a number that changes when a resource is used, after the words for that use."""
    with suppress(Exception):  # it has been closed, or is a pipe
        if isinstance(resource, _FILES):
            *_, raw = _layers_of(resource)  # flushing a compressed or remote file would be an effect itself
            return (WRITES_FILE, resource.tell()) if isinstance(raw, io.FileIO) and resource.writable() else None
        if hasattr(type(resource), "total_changes"):
            return "runs while an SQLite database changes, and most likely writes to it", resource.total_changes
    return None


def _inode_of(file: Any) -> tuple[int, int] | None:
    with suppress(Exception):  # it is no file, or has been closed
        status = os.fstat(file.fileno())
        return status.st_dev, status.st_ino
    return None


def _layers_of(file: Any) -> Iterator[Any]:
    """Yield a text file, its buffer and its raw file."""
    for name in ("buffer", "raw", ""):
        if file is not None:
            yield file
        with suppress(ValueError):  # it has been detached
            file = getattr(file, name, file)


def _is_import_or_compiler(frames: list[FrameType]) -> bool:
    """Say whether an import or a compiler is at work inside the replay. Their caches are no effect of the step."""
    for frame in frames:
        module = frame.f_globals.get("__name__") or ""
        if module == f"{__package__}.replay":
            return False
        if f"{module}.".startswith(CACHE_WRITERS):
            return True
    return False


def _users_line(frames: list[FrameType]) -> SourceLine | None:
    """Return the innermost line of the step that is not in an installed library or, failing that, in a framework."""
    lines = []
    for frame in frames:
        module = frame.f_globals.get("__name__")
        if module == f"{__package__}.replay":
            break
        if not is_machinery(module):
            lines.append(SourceLine(frame.f_code.co_filename, frame.f_lineno))
    return min(lines, key=lambda line: f"-packages{os.sep}" in line.file, default=None)


class GuardedIterator:
    """Takes the place of an iterator that the model holds, since nothing else can see a call of ``next``.

    It ends the replay before an item is consumed. All other uses, and all other threads, reach the iterator itself.
    """

    def __init__(self, iterator: Any, monitor: EffectMonitor) -> None:
        self._iterator = iterator
        self._monitor = monitor

    def __iter__(self) -> "GuardedIterator":
        return self

    def __next__(self) -> Any:
        self._monitor.before("takes an item from an iterator", must_stop=True)
        return next(self._iterator)

    def __getattr__(self, name: str) -> Any:
        if name in ("send", "get", "get_nowait"):
            self._monitor.before("takes an item from an iterator or a queue", must_stop=True)
        elif name in ("put", "put_nowait"):
            self._monitor.before(_FEEDS_QUEUE)
        return getattr(self._iterator, name)

    def __len__(self) -> int:
        return len(self._iterator)

    def __bool__(self) -> bool:
        return bool(self._iterator)


def needs_guard(kind: type) -> bool:
    """Say whether reading from an object of this type consumes something in a way that no wrapper can see."""
    if issubclass(kind, SimpleQueue):
        return True
    return hasattr(kind, "__next__") and is_machinery(kind.__module__) and not issubclass(kind, io.IOBase)
