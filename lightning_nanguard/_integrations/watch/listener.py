"""The handlers of the patches on torch: which calls belong to a watched loop, and when to trace or explain them."""

import os
import re
import threading
import traceback
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_nanguard._engine.session import Session, standing_in
from lightning_nanguard._engine.variants import WatchEngine
from lightning_nanguard._integrations.loop import split_closure
from lightning_nanguard._integrations.loop.saving import SaveCheck
from lightning_nanguard._integrations.watch.adapter import WatchAdapter, gradient_versions
from lightning_nanguard._integrations.watch.calls import ServedBatches
from lightning_nanguard._integrations.watch.context import LiveObjects, WatchContext, default_folder
from lightning_nanguard._integrations.watch.patches import listeners, outside_graphs
from lightning_nanguard._replay.live import LiveTrace
from lightning_nanguard._replay.sandbox import is_replaying
from lightning_nanguard._replay.tracing.sites import is_own_file, tensors_in_reach
from lightning_nanguard._reporting import console
from lightning_nanguard._reporting.guard_state import GuardState
from lightning_nanguard._reporting.loggers import SummaryWriterSink
from lightning_nanguard._utils.model import ModelLike, parameters_of, with_inner_optimizers
from lightning_nanguard._utils.options import Options
from lightning_nanguard._utils.patching import wrapped_method
from lightning_nanguard._utils.tensors import is_alive, is_capturing, nonfinite_kind
from lightning_nanguard._utils.torch_internals import is_compiled, is_joining, is_plumbing, is_traced_or_transformed
from lightning_nanguard.incident import Incident, NonFiniteError

# Deciding which of a watched loop's steps are traced as they run.

STEPS_PER_TRACE = 100
"""The number of steps that are traced after a failure that no replay explains, in case it happens again."""
MAX_TRACES = 3


class PlannedTrace(LiveTrace):
    """Traces every step, or else some steps after an incident without a culprit."""

    def __init__(self, traces_always: bool, on_error: Callable[[Exception], None]) -> None:
        super().__init__(on_error)
        self.traces_always = traces_always
        self._steps_left = 0
        self._traces = 0
        self._has_culprit = False

    def after_step(self) -> None:
        """Start the next step's trace if that step is to be traced, and otherwise stop tracing."""
        self._steps_left -= 1
        if self.traces_always or self._steps_left >= 0:
            self.start()
        elif self._mode is not None:
            self.stop()

    def plan(self, incident: Incident, is_harmless: bool) -> bool:
        """Decide after an incident whether to trace the next steps. Return whether a new series of traces begins."""
        if incident.culprit is not None:
            self._has_culprit = True
            if self._steps_left > 0 and not incident.reproduced:  # the trace has done its job
                self._steps_left = 0
                self._traces = MAX_TRACES
            return False
        is_repeat = self._has_culprit and incident.reproduced is None  # not every repeat is replayed
        is_wanted = incident.check in ("loss", "gradient") and not (self.traces_always or is_repeat)
        if not (is_wanted and is_harmless and self._steps_left <= 0 and self._traces < MAX_TRACES):
            return False
        self._traces = self._traces + 1
        self._steps_left = STEPS_PER_TRACE
        return True


# Telling whether an error from a loop's own code may be about a NaN, since that code can't be run again.


def nan_in_traceback(error: Exception) -> Tensor | None:
    """Return a tensor with NaN from the variables of the function that raised an error, if there is one."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    raiser = [f for f in frames if not is_own_file(f.f_code.co_filename) and not is_plumbing(f.f_code)][-1:]
    is_script = any(frame.f_locals is frame.f_globals for frame in raiser)  # its variables are all the script's globals
    return None if is_script else next((t for t in tensors_in_reach(raiser) if nonfinite_kind(t) == "NaN"), None)


def speaks_of_nan(error: Exception) -> bool:
    """Say whether an error's message mentions NaN or Inf, or the function that raised it held a NaN."""
    return (
        bool(re.search(r"\b(nan|inf|non-finite)\b", str(error), re.IGNORECASE)) or nan_in_traceback(error) is not None
    )


# Handling the patched calls of a loop: when to begin guarding it, and which calls belong to it.

MAX_ERRORS = 3
"""The largest number of errors that are diagnosed. A loop may catch its errors and go on."""
Original = Callable[..., Any]


class _ThreadState(threading.local):
    """A context manager that marks the current thread as busy."""

    is_busy = False
    """Whether this thread's calls come from the guard, or are nested in a call that it is already handling."""

    def __enter__(self) -> None:
        self.is_busy = True

    def __exit__(self, *error: object) -> None:
        self.is_busy = False


class Listener:
    """Guards some optimizers from their first batch on, when the loop has set up all its parts."""

    def __init__(
        self,
        model: ModelLike | None,
        optimizers: Sequence[Optimizer],
        options: Options,
        guard_state: GuardState,
        on_incident: Callable[[Incident], None],
        traces_always: bool,
        writer: Any = None,
    ) -> None:
        self.model = model
        self.optimizers = optimizers
        self.guard_state = guard_state
        self.on_incident = on_incident
        self.options = replace(options, action="raise") if options.action == "stop" else options
        self.writer = writer
        self.registered: list[Any] = []
        self.adapter: WatchAdapter | None = None
        self.thread = _ThreadState()
        self.is_closed = False
        self._training_thread: int | None = None
        """The training thread's id. Others may use the model meanwhile, as an RL actor does, or train their own."""
        self._served = ServedBatches()
        self._trace = PlannedTrace(traces_always, self._trace_failed)
        self._scaler: Any = None
        self._save_check: SaveCheck | None = None
        self._errors: list[int] = []
        self._counts: dict[str, Any] = {"global_step": 0, "batches": 0}
        self._process = os.getpid()
        self._patches = ExitStack()
        self._begin_compiled_step = torch.compiler.disable(self._begin_step)
        self._end_compiled_step = torch.compiler.disable(self._end_step)
        self._step_outside_graphs = outside_graphs(self._on_step)
        self._patches.enter_context(standing_in(self))
        self._patches.enter_context(listeners.including(weakref.ref(self)))
        for optimizer in optimizers:
            self._patches.enter_context(wrapped_method(optimizer, "step", partial(self.on_step, optimizer)))
        if traces_always:
            self._trace.start()

    def __del__(self) -> None:
        """Close the watch once the script holds no more references to its optimizers."""
        if self._process == os.getpid():
            self.close(has_returned=True)

    def close(self, has_returned: bool, verifies: bool = False) -> None:
        """Undo the patches and print the summary."""
        self._patches.close()
        self._trace.stop()
        self._served.clear()
        adapter = self.adapter
        self.adapter = None
        self._save_check = None
        self.is_closed = True
        if adapter is not None:
            self._counts = adapter.context.counts()
            try:
                if verifies and adapter.context.ranks.size == 1:  # other ranks may be gone by now
                    adapter.engine.before_checkpoint(is_last=True)
            finally:
                adapter.session.close(has_returned)

    def state_dict(self) -> dict[str, Any]:
        return self.guard_state.state_dict() | (self._counts if self.adapter is None else self.adapter.context.counts())

    def resume(self, state: Mapping[str, Any]) -> None:
        self._counts = {name: state.get(name) for name in self._counts}
        if self.adapter is not None:
            self.adapter.context.resume(state, self.guard_state.steps)
            self.adapter.engine.after_loading()

    def verify(self) -> Incident | None:
        with self.thread, self._trace.paused():
            return None if self.adapter is None else self.adapter.engine.before_checkpoint(is_last=True)

    def _between_steps(self, work: Callable[[], Any]) -> None:
        """Do some work of the guard's own, unless the loop is inside its model or its optimizer."""
        if not self.thread.is_busy:
            with self.thread, self._trace.paused():
                work()

    def end_step_for_another_optimizer(self) -> bool:
        """Check the pending backward passes for an optimizer that is not one of ours. Return whether it may step."""
        if self.adapter is None or not self.adapter.context.with_gradients:
            return True
        is_ours, is_allowed = self._begin_step(self.adapter.context.with_gradients[0])
        if is_ours:
            self._end_step()
        return is_allowed

    def stop_trace(self) -> None:
        """Stop tracing until the next optimizer step, since a trace grows for as long as there is none."""
        self._trace.stop()

    def is_listening(self) -> bool:
        """Say whether the current call belongs to the watched loop. Any other call is passed on unchanged."""
        if self.thread.is_busy or self.is_closed or self._training_thread not in (None, get_ident()) or is_replaying():
            return False
        return not self._is_being_captured()

    def _is_being_captured(self) -> bool:
        """Say whether calls are being traced, transformed or captured in a graph."""
        if is_traced_or_transformed():
            self._trace.pause()
            return True
        if self.adapter is not None:
            is_capture = self.adapter.engine.stands_aside()
        elif is_capture := any(is_capturing(p.device) for o in self.optimizers for p in parameters_of(o)[:1]):
            self._give_up("It captures a graph before its first step.")
        if is_capture:
            self._trace.pause()
        return is_capture

    def _attach(self, called: nn.Module | None = None) -> WatchAdapter | None:
        """Find the loop's model, schedulers and writer, and start the engine. Give up if the loop can't be guarded."""
        objects = LiveObjects()
        inner = [inner for outer in self.optimizers for inner in with_inner_optimizers(outer) if inner is not outer]
        self.optimizers = [optimizer for optimizer in self.optimizers if optimizer not in inner]
        model = objects.find_model(self.optimizers, self.model, called)
        try:
            context = WatchContext(model, self.optimizers, objects)
        except ValueError as error:
            self._give_up(str(error))
            return None
        writer = self.writer or objects.writer()
        context.resume(self._counts, self.guard_state.steps)
        context.scaler = self._scaler
        context.registered = self.registered
        sinks = [] if writer is None else [SummaryWriterSink(writer)]
        session = Session(
            self.options, self.guard_state, context, default_folder(writer), sinks, self._on_incident, WatchEngine
        )
        if context.may_reduce_by_hand:
            session.reporter.warn("by hand", _WITHOUT_DDP)
        self._trace.name_modules(context.model.module_names)
        self.adapter = WatchAdapter(context, session, self._served, self._trace)
        self._save_check = SaveCheck(session, self._between_steps)
        self._save_check.turn_on()
        session.patches.callback(self._save_check.turn_off)
        return self.adapter

    def _give_up(self, reason: str) -> None:
        console.say(f"NaNGuard does NOT guard this loop. {reason}")
        self.close(has_returned=True)

    # The handlers of the patches

    def on_call(self, original: Original, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # as in torch.export, which calls the model with fake tensors
            return original(module, *args, **kwargs)
        adapter = self.adapter
        is_own = id(module) in adapter.context.model.module_names if adapter else self._trains(module)
        try:
            return self._own_call(original, module, args, kwargs) if is_own else original(module, *args, **kwargs)
        except Exception as error:
            self.explain(error)
            raise

    def _own_call(self, original: Original, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        adapter = self.adapter
        with self.thread:
            if not torch.is_grad_enabled():
                if module.training and adapter is not None:
                    with self._trace.paused():
                        adapter.before_call_without_gradients()
                elif not module.training and not (adapter and adapter.calls):
                    self._trace.pause()  # for the length of an evaluation
                return original(module, *args, **kwargs)
            self._trace.pause()
            self._training_thread = get_ident()
            adapter = adapter or self._attach(module)
            if adapter is not None and adapter.context.wrapper is not None and is_joining(adapter.context.wrapper):
                self._give_up("Under DDP's `join` the ranks can't check each step together.")
            call = None if self.adapter is None else self.adapter.before_call(module, args, kwargs)
            self._trace.resume()
            output = original(module, *args, **kwargs)
            if call is not None:
                call.follow(output)
            return output

    def explain(self, error: BaseException) -> None:
        """Report the NaN behind an error that is passing through the loop, if there is one."""
        adapter = self.adapter
        is_new = (
            id(error) not in self._errors and len(self._errors) < MAX_ERRORS and not isinstance(error, NonFiniteError)
        )
        if adapter is not None and is_new and isinstance(error, Exception) and adapter.context.can_survive_errors:
            with (
                self.thread,
                self._trace.paused(),
                adapter.reporter.catching_errors("look for the cause of this error"),
            ):
                if (
                    all(map(is_alive, adapter.context.model.devices))
                    and (refused := nan_in_traceback(error)) is not None
                ):
                    self._errors.append(id(error))
                    adapter.explain(error, refused)

    def _trains(self, module: nn.Module) -> bool:
        if not torch.is_grad_enabled():
            return False
        own = {id(parameter) for optimizer in self.optimizers for parameter in parameters_of(optimizer)}
        return any(id(parameter) in own for parameter in module.parameters())

    def on_backward(self, original: Original, tensors: Any, *args: Any, **kwargs: Any) -> None:
        loss = tensors if isinstance(tensors, Tensor) and tensors.numel() == 1 else None
        with self.thread:
            with self._trace.paused():
                adapter = self.adapter
                before = gradient_versions(self.optimizers) if adapter is None else adapter.before_backward()
            states = [] if adapter is None else [call.backward_state for call in adapter.calls]
            for state in states:
                state.is_running = True
            try:
                self._trace.backward(partial(original, tensors, *args, **kwargs))
            finally:
                for state in states:
                    state.is_running = False
            with self._trace.paused():
                if adapter is None and gradient_versions(self.optimizers) != before:
                    by_optimizer = dict(zip(self.optimizers, before, strict=True))
                    adapter = self._attach()
                    before = [by_optimizer[optimizer] for optimizer in self.optimizers]
                if adapter is not None:
                    adapter.after_backward(loss, before)

    def on_step(self, optimizer: Optimizer, original: Original, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling() or args or kwargs:
            return self._step_outside_graphs(optimizer, original, *args, **kwargs)
        # The update stays in the compiled graph, and the guard's calls before and after it don't.
        is_ours, is_allowed = self._begin_compiled_step(optimizer)
        result = original() if is_allowed else None
        if is_ours:
            self._end_compiled_step()
        return result

    def _on_step(self, optimizer: Optimizer, original: Original, *args: Any, **kwargs: Any) -> Any:
        if not self._handles_step():
            return original(*args, **kwargs)
        return self._step(optimizer, *split_closure(original, args, kwargs))

    def _handles_step(self) -> bool:
        if not self.thread.is_busy:
            self._training_thread = get_ident()
        return self.is_listening()

    def _begin_step(self, optimizer: Optimizer) -> tuple[bool, bool]:
        """Return whether a compiled step belongs to the watched loop, and whether it may be made."""
        if not self._handles_step():
            return False, True
        self._trace.pause()
        with self.thread:
            adapter = self.adapter or self._attach()
            if adapter is None or optimizer not in self.optimizers:
                return False, True
            adapter.runs_compiled_code = True
            return True, adapter.begin_step(optimizer)

    def _end_step(self) -> None:
        if self.adapter is not None:
            with self.thread:
                self.adapter.end_step()
            self._trace.after_step()

    def on_scaler_step(self, original: Original, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        run = partial(original, scaler, optimizer, *args, **kwargs)
        own = next((own for own in self.optimizers if own.param_groups is optimizer.param_groups), None)
        return run() if own is None else self._step(own, None, lambda _: run())

    def _step(self, optimizer: Optimizer, closure: Any, do_step: Callable[[Any], Any]) -> Any:
        self._trace.pause()
        with self.thread:
            adapter = self.adapter or self._attach()
            if adapter is None or optimizer not in self.optimizers:
                result = do_step(closure)
            else:
                result = adapter.step(optimizer, do_step, closure and partial(self._listen_to, closure))
        if not self.is_closed:
            self._trace.after_step()
        return result

    def _listen_to(self, closure: Callable[[], Any]) -> Any:
        self.thread.is_busy = False
        self._trace.resume()
        try:
            return closure()
        finally:
            self.thread.is_busy = True
            self._trace.pause()

    def on_clipping(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        if self.adapter is not None:
            self.adapter.before_clipping()
        return original(*args, **kwargs)

    def on_scale(self, original: Original, scaler: Any, outputs: Any) -> Any:
        if scaler.is_enabled():
            self._scaler = scaler
            if self.adapter is not None:
                self.adapter.context.scaler = scaler
        return original(scaler, outputs)

    def on_scaler_update(self, original: Original, scaler: Any, new_scale: Any = None) -> None:
        if self.adapter is None:
            return original(scaler, new_scale)
        with self.thread:
            self.adapter.followers.update_scaler(original, scaler, new_scale)

    def on_scheduler_step(self, original: Original, scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        run = partial(original, scheduler, *args, **kwargs)
        with self.thread:
            return run() if self.adapter is None else self.adapter.followers.step_scheduler(run, scheduler)

    def on_average(self, original: Original, average: Any, model: Any) -> Any:
        run = partial(original, average, model)
        return None if self.adapter is not None and self.adapter.followers.holds_average_of(model) else run()

    def on_iteration(self, original: Original, loader: Any) -> Any:
        with self._trace.paused():  # a forked worker would inherit the trace
            return original(loader)

    def on_batch(self, original: Original, iterator: Any) -> Any:
        batch = original(iterator)
        if self.options.diagnose:
            self._served.add(iterator, batch)
        return batch

    def _on_incident(self, incident: Incident) -> None:
        if self._save_check is not None:
            self._save_check.on_incident(incident)
        if (adapter := self.adapter) is not None and self.options.diagnose:
            model = adapter.context.model
            # A trace runs compiled code uncompiled, which would change the run.
            is_harmless = not (adapter.runs_compiled_code or is_compiled(model.modules) or model.is_sharded)
            if self._trace.plan(incident, is_harmless):
                message = f"traces the next steps until it happens again, {STEPS_PER_TRACE} at most."
                adapter.reporter.announce("trace", message)
        self.on_incident(incident)

    def _trace_failed(self, error: Exception) -> None:
        if self.adapter is not None:
            self.adapter.reporter.failed("trace a live step", error)


_WITHOUT_DDP = (
    "found several processes but no DistributedDataParallel. Each process checks only the gradients that reach its "
    "optimizer, and skips the step if they are not finite. Losses are not checked, and culprits are not named."
)
