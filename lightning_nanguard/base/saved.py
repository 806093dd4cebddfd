"""The one interface of whatever can be put back, and putting it back in one piece."""

import inspect
import signal
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, Protocol

# These end a run or make it write a checkpoint. Timers are left alone, since they watch for a hang.
_SIGNALS = [signal.Signals[n] for n in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2") if hasattr(signal, n)]


class Saved(Protocol):
    """A part of the run as it was when this object was made."""

    def restore(self) -> None:
        """Put it back. Doing so twice is the same as doing it once."""


class SavedAccumulators(Saved, Protocol):
    """Running metrics, which can also be restored one by one."""

    def restore_nonfinite(self, alone: bool) -> None:
        """Restore those that hold NaN now. Unless ``alone``, every rank must call this."""

    def restore_unused_since(self, start: Any) -> None:
        """Restore those that are finite here, and that nothing has used since ``start`` was restored."""


def restore_all(parts: Iterable[Saved | None]) -> None:
    """Restore each part. A half-restored model is worse than either whole one, so Ctrl-C takes effect afterwards."""
    interrupt = None
    with signals_held():
        for part in parts:
            while part is not None:
                try:
                    part.restore()
                    break
                except KeyboardInterrupt as error:
                    interrupt = error
    if interrupt is not None:
        raise interrupt


@contextmanager
def signals_held() -> Iterator[Callable[[], AbstractContextManager[None]]]:
    """Run Python's signal handlers only after the block. Yields a context in which Ctrl-C works at once."""
    if threading.current_thread() is not threading.main_thread():  # handlers run on the main thread alone
        yield nullcontext
        return
    handlers: dict[int, Any] = {number: h for number in _SIGNALS if callable(h := signal.getsignal(number))}
    waiting: list[int] = []
    is_interruptible = False

    def hold(number: int, frame: Any) -> None:
        nonlocal is_interruptible
        if number == signal.SIGINT and is_interruptible:
            is_interruptible = False  # a second Ctrl-C must not break the clean-up after the first
            handlers[number](number, frame)
        else:
            waiting.append(number)

    @contextmanager
    def interruptible() -> Iterator[None]:
        nonlocal is_interruptible
        is_interruptible = True
        try:
            yield
        finally:
            is_interruptible = False

    for number in handlers:
        signal.signal(number, hold)
    try:
        yield interruptible
    finally:
        for number, handler in reversed(handlers.items()):  # Ctrl-C last, so that it can't stop this loop
            signal.signal(number, handler)
        for number in sorted(set(waiting), reverse=True):
            signal.raise_signal(number)


def is_in_signal_handler() -> bool:
    """Say whether the caller runs inside a signal handler, and so at a different point on each rank."""
    handlers = [handler for number in signal.valid_signals() if callable(handler := signal.getsignal(number))]
    codes = {_code_of(handler) for handler in handlers}
    return any(frame.f_code in codes for frame, _ in traceback.walk_stack(None))


def _code_of(function: Any) -> object:
    while isinstance(function, partial):
        function = function.func
    return getattr(function if inspect.isroutine(function) else type(function).__call__, "__code__", None)
