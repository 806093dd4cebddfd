"""Listening to a loop: when to begin guarding it, which calls are its own, and when to trace."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_nanguard._compat.loaders import record_indices, remember_loader, stop_recording
from lightning_nanguard._compat.torch import is_compiled, is_in_function_transform, is_joining
from lightning_nanguard.adapters.loop.adapter import split_closure
from lightning_nanguard.adapters.watch.adapter import WatchAdapter
from lightning_nanguard.adapters.watch.calls import ServedBatches
from lightning_nanguard.adapters.watch.discovery import LiveObjects
from lightning_nanguard.adapters.watch.host import WatchHost
from lightning_nanguard.adapters.watch.patches import listening, listening_to_step
from lightning_nanguard.base.devices import is_capturing
from lightning_nanguard.base.model import ModelLike, parameters_of, with_inner_optimizers
from lightning_nanguard.engine.engine import Barrier
from lightning_nanguard.engine.session import Session, standing_in
from lightning_nanguard.engine.variants import WatchEngine
from lightning_nanguard.incident import Incident
from lightning_nanguard.ledger import Ledger
from lightning_nanguard.options import Options
from lightning_nanguard.reporting import console
from lightning_nanguard.reporting.loggers import SummaryWriterSink
from lightning_nanguard.rerun.live import LiveTrace
from lightning_nanguard.rerun.sandbox import is_replaying

STEPS_PER_TRACE = 100
"""After a fault that no replay explains, the live steps that are traced in the hope that it comes again."""
MAX_TRACES = 3
Original = Callable[..., Any]


class Listener:
    """Guards some optimizers from their first batch on, when the loop has set up all its parts."""

    def __init__(
        self,
        model: ModelLike | None,
        optimizers: Sequence[Optimizer],
        options: Options,
        ledger: Ledger,
        on_incident: Callable[[Incident], None],
        traces_always: bool,
        writer: Any = None,
    ) -> None:
        self.model, self.optimizers, self.ledger, self.on_incident = model, optimizers, ledger, on_incident
        self.options = replace(options, action="raise") if options.action == "stop" else options
        self.traces_always, self.writer = traces_always, writer
        self.adapter: WatchAdapter | None = None
        self.is_busy = self.is_closed = False
        self._thread: int | None = None
        """The one that made the last backward pass. Others may use the model meanwhile, as an RL actor does."""
        self._served, self._trace = ServedBatches(), LiveTrace(self._trace_failed)
        self._steps_to_trace = self._traces = 0
        self._counts: dict[str, Any] = {"global_step": 0, "batches": 0}
        self._patches = ExitStack()
        self._patches.enter_context(standing_in(optimizers, partial(self.close, has_returned=True)))
        self._patches.enter_context(listening(self))
        for optimizer in optimizers:
            self._patches.enter_context(listening_to_step(self, optimizer, partial(self.on_step, optimizer)))
        if traces_always:
            self._trace.start()

    def close(self, has_returned: bool, verifies: bool = False) -> None:
        """Undo the patches and print the summary."""
        self._patches.close()
        self._trace.stop()
        self._served.clear()
        adapter, self.adapter, self.is_busy, self.is_closed = self.adapter, None, True, True
        if adapter is not None:
            self._counts = adapter.host.counts()
            try:
                if verifies and adapter.host.ranks.size == 1:  # other ranks may be gone by now
                    adapter.engine.barrier(Barrier.CHECKPOINT)
            finally:
                adapter.session.close(has_returned)

    def state_dict(self) -> dict[str, Any]:
        return self.ledger.state_dict() | (self._counts if self.adapter is None else self.adapter.host.counts())

    def resume(self, state: Mapping[str, Any]) -> None:
        self._counts = {name: state.get(name) for name in self._counts}
        if self.adapter is not None:
            self.adapter.host.resume(state, self.ledger.steps)
            self.adapter.engine.barrier(Barrier.RELOAD)

    def verify(self) -> Incident | None:
        with self._busy(), self._trace.paused():
            return None if self.adapter is None else self.adapter.engine.barrier(Barrier.CHECKPOINT)

    def stands_aside(self) -> bool:
        """Say whether calls are being traced, transformed or captured in a graph, and must only be passed on."""
        if torch.jit.is_tracing() or is_in_function_transform():
            self._trace.pause()
            return True
        if self.adapter is not None:
            is_capture = self.adapter.engine.stands_aside()
        elif is_capture := any(is_capturing(p.device) for o in self.optimizers for p in parameters_of(o)[:1]):
            self._give_up("It captures a graph before its first step.")
        if is_capture:
            self._trace.pause()
        return is_capture

    @contextmanager
    def _busy(self) -> Iterator[None]:
        """Let the calls inside a block through, since they are the guard's own or a part of one that it has seen."""
        self.is_busy = True
        try:
            yield
        finally:
            self.is_busy = self.is_closed

    def _attach(self) -> WatchAdapter | None:
        """Find the loop's other parts, and start the engine. A loop that can't be guarded is left alone."""
        objects = LiveObjects()
        inner = [inner for outer in self.optimizers for inner in with_inner_optimizers(outer) if inner is not outer]
        self.optimizers = [optimizer for optimizer in self.optimizers if optimizer not in inner]
        model = objects.model_of(self.optimizers) if self.model is None else objects.with_wrappers(self.model)
        try:
            host = WatchHost(model, self.optimizers, objects)
        except ValueError as error:
            self._give_up(str(error))
            return None
        writer = self.writer or objects.writer()
        folder = os.path.join(getattr(writer, "log_dir", ""), "nanguard")
        host.resume(self._counts, self.ledger.steps)
        sinks = [] if writer is None else [SummaryWriterSink(writer)]
        session = Session(self.options, self.ledger, host, folder, sinks, self._on_incident, WatchEngine)
        if host.may_reduce_by_hand:
            session.reporter.warn("by hand", _WITHOUT_DDP)
        self._trace.name_modules(host.model.module_names)
        self.adapter = WatchAdapter(host, session, self._served, self._trace)
        return self.adapter

    def _give_up(self, reason: str) -> None:
        console.say(f"NaNGuard does NOT guard this loop. {reason}")
        self.close(has_returned=True)

    # The handlers of the patches

    def on_call(self, original: Original, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        adapter = self.adapter
        if self._thread not in (None, get_ident()):
            return original(module, *args, **kwargs)
        if is_replaying() or not (id(module) in adapter.host.model.module_names if adapter else self._trains(module)):
            return original(module, *args, **kwargs)
        self.is_busy = True  # without `_busy`, which would cost as much as the rest of this
        try:
            if not torch.is_grad_enabled():
                if module.training and adapter is not None:
                    with self._trace.paused():
                        adapter.before_call_without_gradients()
                elif not module.training and not (adapter and adapter.calls):
                    self._trace.pause()  # for the length of an evaluation
                return original(module, *args, **kwargs)
            self._trace.pause()
            adapter = adapter or self._attach()
            if adapter is not None and adapter.host.wrapper is not None and is_joining(adapter.host.wrapper):
                self._give_up("Under DDP's `join` the ranks can't judge each step together.")
            call = None if self.adapter is None else self.adapter.before_call(module, args, kwargs)
            self._trace.resume()
            output = original(module, *args, **kwargs)
            if call is not None:
                call.follow(output)
            return output
        finally:
            self.is_busy = self.is_closed

    def _trains(self, module: nn.Module) -> bool:
        if not torch.is_grad_enabled():
            return False
        own = {id(parameter) for optimizer in self.optimizers for parameter in parameters_of(optimizer)}
        return any(id(parameter) in own for parameter in module.parameters())

    def on_backward(self, original: Original, tensors: Any, *args: Any, **kwargs: Any) -> None:
        if is_replaying():
            return original(tensors, *args, **kwargs)
        self._thread = get_ident()
        with self._busy():
            with self._trace.paused():
                adapter = self.adapter or self._attach()
                before = [] if adapter is None else adapter.before_backward()
            self._trace.backward(partial(original, tensors, *args, **kwargs))
            if adapter is not None:
                with self._trace.paused():
                    adapter.after_backward(
                        tensors if isinstance(tensors, Tensor) and tensors.numel() == 1 else None, before
                    )

    def on_step(self, optimizer: Optimizer, original: Original, *args: Any, **kwargs: Any) -> Any:
        return self._step(optimizer, *split_closure(original, args, kwargs))

    def on_scaler_step(self, original: Original, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        run = partial(original, scaler, optimizer, *args, **kwargs)
        own = next((own for own in self.optimizers if own.param_groups is optimizer.param_groups), None)
        return run() if own is None else self._step(own, None, lambda _: run())

    def _step(self, optimizer: Optimizer, closure: Any, do_step: Callable[[Any], Any]) -> Any:
        if is_replaying():
            return do_step(closure)
        self._trace.pause()
        with self._busy():
            adapter = self.adapter or self._attach()
            if adapter is None or optimizer not in self.optimizers:
                result = do_step(closure)
            else:
                result = adapter.step(optimizer, do_step, closure and partial(self._listen_to, closure))
        self._steps_to_trace -= 1
        if (self.traces_always or self._steps_to_trace >= 0) and not self.is_closed:
            self._trace.start()
        else:
            self._trace.stop()
        return result

    def _listen_to(self, closure: Callable[[], Any]) -> Any:
        self.is_busy = False
        self._trace.resume()
        try:
            return closure()
        finally:
            self.is_busy = True
            self._trace.pause()

    def on_scale(self, original: Original, scaler: Any, outputs: Any) -> Any:
        adapter = self.adapter
        if adapter is None and scaler.is_enabled() and not is_replaying():
            with self._busy(), self._trace.paused():
                adapter = self._attach()
        if adapter is not None and scaler.is_enabled():
            adapter.host.scaler = scaler
        return original(scaler, outputs)

    def on_scaler_update(self, original: Original, scaler: Any, new_scale: Any = None) -> None:
        if self.adapter is None:
            return original(scaler, new_scale)
        with self._busy():
            self.adapter.followers.update_scaler(original, scaler, new_scale)

    def on_scheduler_step(self, original: Original, scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        run = partial(original, scheduler, *args, **kwargs)
        with self._busy():
            return run() if self.adapter is None else self.adapter.followers.step_scheduler(run, scheduler)

    def on_average(self, original: Original, average: Any, model: Any) -> Any:
        run = partial(original, average, model)
        return None if self.adapter is not None and self.adapter.followers.holds_average_of(model) else run()

    def on_iteration(self, original: Original, loader: Any) -> Any:
        is_recording = record_indices(loader)
        try:
            with self._trace.paused():  # a forked worker would inherit the trace
                iterator = original(loader)
        finally:
            if is_recording:
                stop_recording(loader)
        remember_loader(iterator, loader)
        return iterator

    def on_batch(self, original: Original, iterator: Any) -> Any:
        batch = original(iterator)
        if self.options.diagnose:
            self._served.add(iterator, batch)
        return batch

    # Tracing after a fault that no replay explains

    def _on_incident(self, incident: Incident) -> None:
        if self.adapter is not None:
            self._plan_trace(self.adapter, incident)
        self.on_incident(incident)

    def _plan_trace(self, adapter: WatchAdapter, incident: Incident) -> None:
        if incident.culprit is not None:
            if self._steps_to_trace > 0 and not incident.reproduced:  # the trace has done its job
                self._steps_to_trace, self._traces = 0, MAX_TRACES
            return
        is_wanted = incident.check in ("loss", "gradient") and self.options.diagnose and not self.traces_always
        # A trace runs compiled code uncompiled, which would change the run.
        is_harmless = not is_compiled(adapter.host.model.modules) and not adapter.host.model.is_sharded
        if is_wanted and is_harmless and self._steps_to_trace <= 0 and self._traces < MAX_TRACES:
            self._traces, self._steps_to_trace = self._traces + 1, STEPS_PER_TRACE
            adapter.reporter.announce(
                "trace", f"traces the next steps until it happens again, {STEPS_PER_TRACE} at most."
            )

    def _trace_failed(self, error: Exception) -> None:
        if self.adapter is not None:
            self.adapter.reporter.failed("trace a live step", error)


_WITHOUT_DDP = (
    "found several processes but no DistributedDataParallel. Each process checks only the gradients that reach its "
    "optimizer, and skips the step if they are not finite. Losses are not checked, and culprits are not named."
)
