"""Listening to a loop: when to begin guarding it, which calls are its own, and when to trace."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_nanguard._compat.loaders import record_indices, remember_loader, stop_recording
from lightning_nanguard._compat.torch import is_compiled, is_joining
from lightning_nanguard.base.devices import is_capturing
from lightning_nanguard.base.model import ModelLike, parameters_of, with_inner_optimizers
from lightning_nanguard.diagnosis.live import LiveTrace
from lightning_nanguard.engine.claims import standing_in
from lightning_nanguard.engine.engine import Barrier, Engine
from lightning_nanguard.hosts.watched.discovery import LiveObjects
from lightning_nanguard.hosts.watched.patches import listening, listening_to_step
from lightning_nanguard.hosts.watched.served import ServedBatches
from lightning_nanguard.hosts.watched.watch_driver import WatchDriver
from lightning_nanguard.hosts.watched.watch_host import WatchHost
from lightning_nanguard.incident import Incident
from lightning_nanguard.ledger import Ledger
from lightning_nanguard.options import Options
from lightning_nanguard.reporting import console
from lightning_nanguard.reporting.files import Folder
from lightning_nanguard.reporting.loggers import SummaryWriterSink
from lightning_nanguard.reporting.reporter import Reporter
from lightning_nanguard.rerun.sandbox import is_replaying

STEPS_PER_TRACE = 100
"""After a fault that no replay explains, the live steps that are traced in the hope that it comes again."""
MAX_TRACES = 3
Original = Callable[..., Any]


class Watcher:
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
        self.driver: WatchDriver | None = None
        self.is_busy = self.is_closed = False
        self._served, self._trace = ServedBatches(), LiveTrace(self._trace_failed)
        self._steps_to_trace = self._traces = 0
        self._counts: dict[str, Any] = {"global_step": 0, "batches": 0}
        self._patches = ExitStack()
        self._patches.enter_context(standing_in(optimizers, partial(self.close, has_returned=True)))
        self._patches.enter_context(listening(self))
        for optimizer in optimizers:
            self._patches.enter_context(listening_to_step(self, optimizer, self.on_step))
        if traces_always:
            self._trace.start()

    def close(self, has_returned: bool, verifies: bool = False) -> None:
        """Undo the patches and print the summary."""
        self._patches.close()
        self._trace.stop()
        self._served.clear()
        driver, self.driver, self.is_busy, self.is_closed = self.driver, None, True, True
        if driver is not None:
            self._counts = driver.host.counts()
            try:
                if verifies and driver.host.ranks.size == 1:  # other ranks may be gone by now
                    driver.engine.barrier(Barrier.CHECKPOINT)
            finally:
                driver.engine.close()
                driver.reporter.summary(has_returned)

    def state_dict(self) -> dict[str, Any]:
        return self.ledger.state_dict() | (self._counts if self.driver is None else self.driver.host.counts())

    def resume(self, state: Mapping[str, Any]) -> None:
        self._counts = {name: state.get(name) for name in self._counts}
        if self.driver is not None:
            self.driver.host.resume(state, self.ledger.steps)
            self.driver.engine.barrier(Barrier.RELOAD)

    def verify(self) -> Incident | None:
        with self._busy(), self._trace.paused():
            return None if self.driver is None else self.driver.engine.barrier(Barrier.CHECKPOINT)

    def stands_aside(self) -> bool:
        """Say whether a graph is being captured, during which the loop's calls must only be passed on."""
        if self.driver is not None:
            is_capture = self.driver.engine.stands_aside()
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

    def _attach(self) -> WatchDriver | None:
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
        ledger, writer = self.ledger, self.writer or objects.writer()
        default_folder = host.ranks.gather(os.path.join(getattr(writer, "log_dir", ""), "nanguard"))[0]
        host.resume(self._counts, ledger.steps)
        sinks = [] if writer is None else [SummaryWriterSink(writer)]
        folder = Folder(self.options.dirpath or default_folder)
        reporter = Reporter(ledger, folder, sinks, lambda: ledger.steps, host.ranks.rank)
        engine = Engine(self.options, host, ledger, reporter, self._on_incident)
        if host.may_reduce_by_hand:
            reporter.warn("by hand", _WITHOUT_DDP)
        self._trace.name_modules(host.model.module_names)
        drops_steps = self.options.action != "warn"
        self.driver = WatchDriver(host, engine, ledger.rate_factor, reporter, self._served, self._trace, drops_steps)
        return self.driver

    def _give_up(self, reason: str) -> None:
        console.say(f"NaNGuard does NOT guard this loop. {reason}")
        self.close(has_returned=True)

    # The handlers of the patches

    def on_call(self, original: Original, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        driver = self.driver
        if is_replaying() or not (id(module) in driver.host.model.module_names if driver else self._trains(module)):
            return original(module, *args, **kwargs)
        self.is_busy = True  # without `_busy`, which would cost as much as the rest of this
        try:
            if not torch.is_grad_enabled():
                if not module.training and not (driver and driver.calls):
                    self._trace.pause()  # for the length of an evaluation
                return original(module, *args, **kwargs)
            self._trace.pause()
            driver = driver or self._attach()
            if driver is not None and driver.host.wrapper is not None and is_joining(driver.host.wrapper):
                self._give_up("Under DDP's `join` the ranks can't judge each step together.")
            call = None if self.driver is None else self.driver.before_call(module, args, kwargs)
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
        with self._busy():
            with self._trace.paused():
                driver = self.driver or self._attach()
                before = [] if driver is None else driver.before_backward()
            self._trace.backward(partial(original, tensors, *args, **kwargs))
            if driver is not None:
                with self._trace.paused():
                    driver.after_backward(
                        tensors if isinstance(tensors, Tensor) and tensors.numel() == 1 else None, before
                    )

    def on_step(self, original: Original, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        closure = args[0] if args else kwargs.pop("closure", None)
        if not callable(closure):
            return self._step(optimizer, partial(original, optimizer, *args, **kwargs))

        def evaluate() -> Any:
            self.is_busy = False
            self._trace.resume()
            try:
                return closure()
            finally:
                self.is_busy = True
                self._trace.pause()

        def run(watched: Callable[[], Any]) -> Any:
            return (
                original(optimizer, watched, *args[1:], **kwargs)
                if args
                else original(optimizer, closure=watched, **kwargs)
            )

        with self._stepping() as driver:
            return run(closure) if driver is None else driver.step_with_closure(optimizer, run, evaluate)

    def on_scaler_step(self, original: Original, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        run = partial(original, scaler, optimizer, *args, **kwargs)
        own = next((own for own in self.optimizers if own.param_groups is optimizer.param_groups), None)
        return run() if own is None else self._step(own, run)

    def _step(self, optimizer: Optimizer, run: Callable[[], Any]) -> Any:
        with self._stepping() as driver:
            if driver is None or optimizer not in self.optimizers:
                return run()
            return driver.step(run) if driver.allows_step(optimizer) else None

    @contextmanager
    def _stepping(self) -> Iterator[WatchDriver | None]:
        if is_replaying():
            yield None
            return
        self._trace.pause()
        with self._busy():
            yield self.driver or self._attach()
        self._steps_to_trace -= 1
        if (self.traces_always or self._steps_to_trace >= 0) and not self.is_closed:
            self._trace.start()
        else:
            self._trace.stop()

    def on_scale(self, original: Original, scaler: Any, outputs: Any) -> Any:
        driver = self.driver
        if driver is None and scaler.is_enabled() and not is_replaying():
            with self._busy(), self._trace.paused():
                driver = self._attach()
        if driver is not None and scaler.is_enabled():
            driver.host.scaler = scaler
        return original(scaler, outputs)

    def on_scaler_update(self, original: Original, scaler: Any, new_scale: Any = None) -> None:
        if self.driver is None:
            return original(scaler, new_scale)
        with self._busy():
            self.driver.followers.update_scaler(original, scaler, new_scale)

    def on_scheduler_step(self, original: Original, scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        run = partial(original, scheduler, *args, **kwargs)
        with self._busy():
            return run() if self.driver is None else self.driver.followers.step_scheduler(run, scheduler)

    def on_average(self, original: Original, average: Any, model: Any) -> Any:
        run = partial(original, average, model)
        return None if self.driver is not None and self.driver.followers.holds_average_of(model) else run()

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
        if self.driver is not None:
            self._plan_trace(self.driver, incident)
        self.on_incident(incident)

    def _plan_trace(self, driver: WatchDriver, incident: Incident) -> None:
        if incident.culprit is not None:
            if self._steps_to_trace > 0 and not incident.reproduced:  # the trace has done its job
                self._steps_to_trace, self._traces = 0, MAX_TRACES
            return
        is_wanted = incident.check in ("loss", "gradient") and self.options.diagnose and not self.traces_always
        # A trace runs compiled code uncompiled, which would change the run.
        is_harmless = not is_compiled(driver.host.model.modules) and not driver.host.model.is_sharded
        if is_wanted and is_harmless and self._steps_to_trace <= 0 and self._traces < MAX_TRACES:
            self._traces, self._steps_to_trace = self._traces + 1, STEPS_PER_TRACE
            driver.reporter.announce(
                "trace", f"traces the next steps until it happens again, {STEPS_PER_TRACE} at most."
            )

    def _trace_failed(self, error: Exception) -> None:
        if self.driver is not None:
            self.driver.reporter.failed("trace a live step", error)


_WITHOUT_DDP = (
    "found several processes but no DistributedDataParallel. Each process checks only the gradients that reach its "
    "optimizer, and skips the step if they are not finite. Losses are not checked, and culprits are not named."
)
