"""Tracing steps while they run, for a loop whose code can't be run again."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from threading import get_ident
from typing import Any

import torch
from torch import Tensor

from lightning_nanguard._replay.mode import Observer, ReplayMode
from lightning_nanguard._replay.ops import OpCall
from lightning_nanguard._replay.replay import Reach, ReplayResult
from lightning_nanguard._replay.tracing.sites import SiteFinder
from lightning_nanguard._replay.tracing.tracer import Tracer
from lightning_nanguard._utils.patching import do_nothing
from lightning_nanguard._utils.tensors import nonfinite_kind
from lightning_nanguard._utils.torch_internals import (
    force_eager,
    is_compiler_running,
    modes_across_inference,
    outermost_mode,
    subclassing_under_modes,
)

_NOT_RUNNING = nullcontext()


class _LiveMode(ReplayMode):
    """Runs each op unchanged. An error of an observer never reaches the step."""

    error: Exception | None = None
    is_stopped = False
    results: list[Any]
    """Holds the running op's result while the observers look at it."""

    def launch(self, call: OpCall) -> Any:
        self.results.append(call.launch())
        return self.results[0]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results: list[Any] = []
        self.results = results
        try:
            # Before torch 2.6 the compiler can't be held back during a trace, and reading a value would break it.
            if self.error is None and not self.is_stopped and not is_compiler_running():
                return super().__torch_dispatch__(op, types, args, kwargs)
        except Exception as error:
            results = results or [op(*args, **(kwargs or {}))]  # an error of the op itself is raised again here
            self.error = error
        finally:
            self.results = []
        return results[0] if results else op(*args, **(kwargs or {}))


class LiveTrace:
    """Traces ops from ``start`` to ``stop``. ``on_error`` gets the error of a trace that had to give up.

    It traces only the thread that made it, since no other can take a dispatch mode off that thread's stack.
    """

    def __init__(self, on_error: Callable[[Exception], None]) -> None:
        self.on_error = on_error
        self._thread = get_ident()
        self._mode: _LiveMode | None = None
        self._tracer: Tracer | None = None
        self._running: ExitStack | None = None
        self._patches = ExitStack()
        self._names: dict[int, str] = {}

    @property
    def tracer(self) -> Tracer | None:
        """The running tracer, unless it has had to give up or belongs to another thread."""
        return self._tracer if self._mode and self._mode.error is None and get_ident() == self._thread else None

    def observe(self, observer: Observer) -> None:
        """Add an observer to the running trace."""
        if self._mode is not None:
            self._mode.observe(observer)

    def name_modules(self, names: Mapping[int, str]) -> None:
        self._names.update(names)

    def start(self) -> None:
        """Begin a new trace, and forget the last."""
        if get_ident() != self._thread:
            return
        self.stop()
        self._patches.enter_context(modes_across_inference())
        self._patches.enter_context(subclassing_under_modes())
        self._mode = _LiveMode(undo_writes=False)
        self._tracer = Tracer(self._mode, SiteFinder(self._names, do_nothing, None))
        self.resume()

    def stop(self) -> None:
        self.pause()
        self._patches.close()
        mode = self._mode
        self._mode = None
        self._tracer = None
        if mode is not None:
            mode.is_stopped = True
            if mode.error is not None:
                self.on_error(mode.error)

    def pause(self) -> bool:
        """Stop tracing until ``resume``. Return whether the trace was running."""
        if self._running is None or get_ident() != self._thread:
            return False
        running = self._running
        self._running = None
        running.close()
        return True

    def resume(self) -> None:
        if self._mode is not None and self._running is None and get_ident() == self._thread:
            self._running = ExitStack()
            self._running.enter_context(force_eager())
            self._running.enter_context(outermost_mode(self._mode))

    def paused(self) -> AbstractContextManager[None]:
        """Return a context in which no op is traced."""
        return _NOT_RUNNING if self._running is None else self._paused()

    @contextmanager
    def _paused(self) -> Iterator[None]:
        was_running = self.pause()
        try:
            yield
        finally:
            if was_running:
                self.resume()

    def backward(self, run: Callable[[], None]) -> None:
        """Run a backward pass on this thread while it is traced. An accelerator would use another."""
        if self._running is None:
            return run()
        with torch.autograd.set_multithreading_enabled(False):
            run()

    def explain(self, loss: Tensor | None, gradients: Sequence[Tensor], total: int) -> ReplayResult | None:
        """Return where a non-finite loss came from, or else these bad gradients. The trace must be paused."""
        if self.tracer is None:
            return None
        result = ReplayResult()
        if loss is not None and nonfinite_kind(loss):
            result.blame("loss", Reach("loss"), [loss], self._tracer)
        elif bad := [gradient for gradient in gradients if nonfinite_kind(gradient)]:
            result.blame("gradient", Reach("gradients", "", len(bad), total), bad, self._tracer)
        return result if result.origin is not None else None
