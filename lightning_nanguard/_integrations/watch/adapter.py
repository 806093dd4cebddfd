"""The adapter for a watched loop, and its queue of batches whose checks have not been read back yet.

Only the optimizer's step marks the end of an accumulation window, and by then the loop has clipped the gradients. So
the gradient norms are computed after each backward pass, and copied to the CPU then or later. Whether to skip is
decided at the optimizer's step.

Reading them after each backward pass would synchronize the device each time. A loop doesn't say which pass ends its
accumulation window, but a window is usually as long as the previous one.
"""

import math
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_nanguard._engine.session import Session
from lightning_nanguard._engine.variants import MAX_WINDOW, WatchEngine
from lightning_nanguard._integrations.watch.calls import Call, RecordedCalls, ServedBatches, batch_of
from lightning_nanguard._integrations.watch.context import SchedulersAndScalers, WatchContext
from lightning_nanguard._monitor.step_statistics import StepStatistics
from lightning_nanguard._monitor.window import MicroBatch
from lightning_nanguard._replay.live import LiveTrace
from lightning_nanguard._utils.batches import COPIED_BYTES, BatchCopy
from lightning_nanguard._utils.model import parameters_of
from lightning_nanguard._utils.rng import GlobalGenerators, RandomState
from lightning_nanguard._utils.tensors import nodes_behind, nonfinite_kind
from lightning_nanguard._utils.torch_internals import clipping_would_raise, is_from_compiled_code, version_of

# The batches of a watched loop whose losses and gradient norms are still on the accelerator.


class Unread(NamedTuple):
    """A batch with all that its report would need."""

    micro: MicroBatch
    step: RecordedCalls
    served: ServedBatches
    """The loaders' latest batches at the time of the backward pass."""


class UnreadBatches(list[Unread]):
    """Holds the unread batches, and decides which batches may be read later."""

    def __init__(self, context: WatchContext) -> None:
        super().__init__()
        self.context = context
        self.last_window = 1
        """The number of batches in the last optimizer step."""

    def may_join(self, step: RecordedCalls, earlier_in_window: int) -> bool:
        """Say whether a batch may stay unread after its backward pass."""
        # On a CPU nothing is gained. With a scaler, the loop may unscale the gradients at any moment.
        if self.context.model.device.type == "cpu" or self.context.scaler is not None or step.has_raised:
            return False
        held = sum(batch.step.gradient_bytes for batch in self)
        if earlier_in_window + 1 < self.last_window:
            return held + step.gradient_bytes <= COPIED_BYTES
        # Several ranks synchronize for an all-reduce at the optimizer's step anyway, which reads these numbers too.
        return self.context.ranks.size > 1 and held <= COPIED_BYTES


# Translates what the patches see of a loop into calls of the engine.

MAX_CALLS = 8
"""The largest number of model calls that are recorded for one backward pass."""
MAX_NODES = 1000
"""The largest number of nodes in a bad loss's autograd graph that are searched for compiled code."""
_GradientVersions = list[tuple[int, int]]


class WatchAdapter:
    """Connects the engine to the steps of one model and its optimizers."""

    def __init__(self, context: WatchContext, session: Session, served: ServedBatches, trace: LiveTrace) -> None:
        self.context = context
        self.session = session
        self.reporter = session.reporter
        self.engine = cast(WatchEngine, session.engine)
        self.served = served
        self.trace = trace
        self.followers = SchedulersAndScalers(context, session.engine)
        self.calls: list[Call] = []
        self._call_count = 0
        self._is_in_batch = False
        self._has_call_in_training_mode = False
        """Whether the running batch has had such a call, which may have changed buffers."""
        self._window: list[RecordedCalls] = []
        self._stats: StepStatistics | None = None
        self._unread = UnreadBatches(context)
        self._loss: Tensor | None = None
        """The loss of the last batch, until that batch's statistics have been read."""
        self.engine.send_stats_to(self._on_statistics)
        self._versions: list[_GradientVersions] = []
        """The versions of the gradients after the last backward pass, for the optimizers that have got any."""
        self._earlier_calls: list[Call] = []
        self._is_clipped = False
        self._is_saved_early = False
        self._has_let_cleaned_through = False
        self.runs_compiled_code = False
        """Whether a compiled loss or optimizer step has been seen."""
        self._already_checked: list[Optimizer] = []
        """The optimizers that the last check has covered too, and that have yet to step."""
        self._inside_ddp = {
            id(m) for wrapper in context.model.data_parallel_wrappers() for m in wrapper.module.modules()
        }
        self._generators = GlobalGenerators()

    # The forward pass

    def before_call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
        """Record a call of the model from outside it."""
        context = self.context
        if context.may_reduce_by_hand:
            return None
        if not self._is_in_batch:
            if id(module) in self._inside_ddp:
                return None  # one rank may call the bare model by itself, as for a sample to log
            self._begin_batch(is_on_all_ranks=True)
        if any(call.module is module and call.was_training != module.training for call in self.calls):
            self.calls = []  # those calls were an evaluation without no_grad
            self._call_count = 0
            if not self._has_call_in_training_mode and not self._window:
                self.engine.begin_forward()  # the state was saved in evaluation mode, which a replay must not get
        self._has_call_in_training_mode |= module.training
        self._call_count += 1
        if self._call_count > MAX_CALLS:
            return None
        micro = MicroBatch.capture(
            batch_of(args, kwargs), context.position, self._random_state(), self.session.run.recorder.copier
        )
        self.calls.append(Call(module, args, kwargs, micro))
        return self.calls[-1]

    def before_call_without_gradients(self) -> None:
        """Begin the batch, since a forward pass in training mode changes buffers.

        This is left out with several ranks, which may not all make the call.
        """
        if not self._is_in_batch and self.context.ranks.size == 1 and self.context.model.buffer_slots():
            with torch.inference_mode(False):
                self._begin_batch(is_on_all_ranks=True)
        self._has_call_in_training_mode = True

    def _random_state(self) -> RandomState:
        return RandomState.capture(self.context.model.device, self.context.model.generators, self._generators)

    def _begin_batch(self, is_on_all_ranks: bool) -> None:
        self._loss = None
        self._has_call_in_training_mode = False
        if self._window and not self.engine.is_in_closure and self._are_gradients_cleared():
            self._end_window_without_step(may_check=self.context.ranks.size == 1)
        if self._window and not self.engine.is_in_closure:
            self.engine.end_batch()
        if is_on_all_ranks and not self.engine.is_in_closure:
            self.engine.before_forward()
        self.engine.begin_forward()
        self.served.begin_step()
        self._is_in_batch = True

    def _are_gradients_cleared(self) -> bool:
        """Say whether the loop has cleared the accumulated gradients without an optimizer step."""
        if len(self._window) >= MAX_WINDOW:
            self.reporter.no_optimizer_step(MAX_WINDOW)
            return True
        if [versions[:1] for versions in self._versions] == list(map(_first_version, self.context.with_gradients)):
            return False
        return not any(
            p.grad is not None and p.grad.any() for o in self.context.with_gradients for p in parameters_of(o)
        )

    def _end_window_without_step(self, may_check: bool) -> None:
        """End an accumulation window that the loop has skipped. With ``may_check``, report and undo a bad one."""
        if may_check and self._unread:
            self.engine.read_window(self.context.with_gradients[0])
        if may_check and self.engine.must_drop and not self.engine.check(self.context.with_gradients[0]).is_allowed:
            return self.end_step()
        self.engine.forget_window()
        self._forget_window()

    def _forget_window(self) -> None:
        self._window = []
        self._stats = None
        self._loss = None
        self.context.with_gradients = []
        self._unread.clear()

    # The backward pass

    def before_backward(self) -> list[Any]:
        """Return what ``after_backward`` needs to tell which optimizers got gradients."""
        if self._window and not self.engine.is_in_closure and self._are_gradients_cleared():
            self._end_window_without_step(may_check=False)
        self.engine.before_backward()
        is_plain = len(self.context.optimizers) == 1 and self.calls
        return [] if is_plain else gradient_versions(self.context.optimizers)

    def after_backward(self, loss: Tensor | None, before: list[Any]) -> None:
        context = self.context
        used = [call for call in self.calls if call.gradients]
        versions = gradient_versions(context.optimizers)
        if before:
            with_gradients = [
                optimizer
                for optimizer, new, old in zip(context.optimizers, versions, before, strict=True)
                if new != old
            ]
        else:  # an output in which no tensor was found has no hook, so compare the gradients too
            with_gradients = (
                list(context.optimizers) if used or versions != (self._versions if self._window else [[]]) else []
            )
        if with_gradients and not context.may_reduce_by_hand:
            self._record_batch(RecordedCalls(used, self._call_count <= MAX_CALLS, loss), loss, with_gradients)
            if self._stats is not None and self._stats.is_bad:  # the guard may have zeroed the gradients
                self._versions = gradient_versions(context.with_gradients)
            else:
                pairs = zip(context.optimizers, versions, strict=True)
                self._versions = [own for optimizer, own in pairs if optimizer in context.with_gradients]

    def explain(self, error: Exception, refused: Tensor) -> None:
        """Report a batch whose code raised an error while it held a NaN, and undo the batch's changes to the model."""
        step = RecordedCalls(self.calls, self._call_count <= MAX_CALLS)
        step.has_raised = True
        self._record_batch(step, torch.tensor(math.nan, device="cpu"), list(self.context.optimizers), refused)
        try:
            self.engine.report_error(error, self.context.with_gradients[0])
        finally:
            self._forget_window()

    def _record_batch(
        self, step: RecordedCalls, loss: Tensor | None, with_gradients: list[Optimizer], refused: Tensor | None = None
    ) -> None:
        context = self.context
        # Calls inside a compiled function are not seen. If they made a buffer non-finite, keep the earlier savepoint.
        if not self._is_in_batch and not (
            self._is_saved_early and self.session.run.recorder.buffers.turned_nonfinite()
        ):
            self._begin_batch(is_on_all_ranks=context.ranks.size == 1 or context.model.is_sharded)
        self._is_saved_early = False
        self._is_clipped = False
        context.with_gradients = [
            optimizer for optimizer in context.optimizers if optimizer in (*context.with_gradients, *with_gradients)
        ]
        context.note_shared_pass()
        if step.calls:  # a copy, since the call's own batch would form a reference cycle with the step
            micro = step.calls[0].micro.with_step(step, step.extent, context.position)
        else:
            micro = MicroBatch(context.position, self._random_state(), BatchCopy((), {}), step, step.extent)
        self.engine.record_backward(micro, loss)
        context.step = step
        self._already_checked = []
        context.batches += 1
        self._loss = loss if refused is None else refused
        if self._is_read_later(step):
            self._stats = None
            self._unread.append(Unread(micro, step, self.served.as_of_now()))
            self._note_carried_inputs(micro, step)
            self.engine.read_window_later(context.with_gradients[0])
        else:
            self._unread.append(Unread(micro, step, self.served))
            if (stats := self.engine.read_window(context.with_gradients[0])).is_bad:
                self._note_carried_inputs(micro, step)
                if not stats.has_only_bad_gradients:  # the step will certainly be skipped
                    self.engine.hide_bad_gradients(stats)
        self._window.append(step)
        for call in self.calls:
            call.release()
        self._earlier_calls = self.calls
        self.calls = []
        self._call_count = 0
        self._is_in_batch = False

    def _is_read_later(self, step: RecordedCalls) -> bool:
        return (
            self._unread.may_join(step, len(self._window))
            and not self.engine.is_in_closure
            and self.trace.tracer is None
            and not (self._stats is not None and self._stats.is_bad)
        )

    def _note_carried_inputs(self, micro: MicroBatch, step: RecordedCalls) -> None:
        with self.reporter.catching_errors("find the samples of a batch"):
            micro.carried = step.calls[0].inputs_made_by(self._earlier_calls) if step.calls else frozenset()

    def _on_statistics(self, stats: StepStatistics) -> None:
        """Keep the data for a diagnosis if the batches that have just been read are bad, and otherwise free it."""
        self._stats = stats
        if stats.is_bad:
            self._keep_evidence(stats, self._loss)
        else:
            for batch in self._unread:
                batch.step.forget_gradients()
            self.served.last_good = self.served.current
        self._unread.clear()
        self._loss = None

    def _keep_evidence(self, stats: StepStatistics, loss: Tensor | None) -> None:
        for micro, step, served in self._unread:
            micro.has_raised = step.has_raised
            step.scale = stats.scale
            step.has_bad_loss = any(map(nonfinite_kind, micro.losses))
            with self.reporter.catching_errors("find the samples of a batch"):
                served.match(micro)
        bad = [gradient for index in stats.bad_gradients if (gradient := stats.parameters[index].grad) is not None]
        is_on_one_thread = all(len(wrapper.device_ids) < 2 for wrapper in self.context.model.threaded_wrappers)
        if self._unread and is_on_one_thread:  # a trace doesn't see other threads
            with self.reporter.catching_errors("trace a live step"):
                self._unread[-1].micro.live_trace = self.trace.explain(loss, bad, len(stats.parameters))
        nodes = () if loss is None else islice(nodes_behind(loss), MAX_NODES)
        self.runs_compiled_code |= any(map(is_from_compiled_code, nodes))

    def before_clipping(self) -> None:
        """Zero bad gradients before torch clips them, so that clipping neither raises nor counts as the loop's fix."""
        if self._unread and clipping_would_raise():
            self.engine.read_window(self.context.with_gradients[0])
        stats = self._stats
        was_clipped = self._is_clipped
        self._is_clipped = True
        if stats is not None and stats.has_bad_gradients and not was_clipped:
            with self.trace.paused():
                self._measure_again(self.context.with_gradients[0])
                if self._stats is not None and not self._stats.is_cleaned:
                    self.engine.hide_bad_gradients(self._stats)

    def _measure_again(self, optimizer: Optimizer) -> None:
        """Measure the gradients again, since the loop's own code may have made them finite or non-finite."""
        if self.context.scaler is None and self._stats is not None and not self.engine.has_hidden_gradients:
            self._stats = self.engine.measure_again(optimizer, is_news=not self._has_let_cleaned_through)

    # The optimizer's step

    def step(self, optimizer: Optimizer, do_step: Callable[[Any], Any], closure: Callable[[], Any] | None) -> Any:
        """Make or skip an update. With a closure the optimizer runs the backward pass itself, perhaps many times."""
        if closure is not None:
            self._end_window_without_step(may_check=False)
            self.engine.before_forward()
            self.followers.after_step(optimizer)
            self._already_checked = []
        elif not self._needs_check(optimizer):
            return None if self.engine.step_was_skipped else self.engine.step(optimizer, do_step)

        def checked_step(watched: Any) -> Any:
            if watched is None:
                self.engine.skip_if_bad(optimizer)
            return do_step(watched)

        def checked_closure() -> Any:
            assert closure is not None
            batches = self.context.batches
            loss = closure()
            if self.context.batches > batches:  # check only now, since the loop may need all that its closure stores
                self._review_gradients(self.context.with_gradients[0])
                self.engine.skip_if_bad(self.context.with_gradients[0])
            return loss

        try:
            result = self.engine.step(optimizer, checked_step, closure and checked_closure)
        finally:
            self.end_step()
        return torch.tensor(math.nan) if closure is not None and self.engine.step_was_skipped else result

    def begin_step(self, optimizer: Optimizer) -> bool:
        """Say whether an update that runs outside the guard's code may be made. ``end_step`` must be called next."""
        if self._needs_check(optimizer):
            return self.engine.check(optimizer).is_allowed
        return not self.engine.step_was_skipped

    def _needs_check(self, optimizer: Optimizer) -> bool:
        """Prepare for a step without a closure. It needs no check if the last check has covered its gradients."""
        self.followers.after_step(optimizer)
        if optimizer in self._already_checked:
            self._already_checked.remove(optimizer)
            return False
        if optimizer not in self.context.with_gradients:  # its gradients were set by hand, or are not there
            self._record_batch(RecordedCalls([], False), None, [optimizer])
        else:
            self._review_gradients(optimizer)
        self._already_checked = [other for other in self.context.with_gradients if other is not optimizer]
        return True

    def _review_gradients(self, optimizer: Optimizer) -> None:
        if self._stats is None or self._is_clipped:
            return
        # A write to `.data` doesn't change a tensor's version, so bad gradients are always measured again.
        if self._stats.has_bad_gradients or gradient_versions(self.context.with_gradients) != self._versions:
            self._measure_again(optimizer)

    def end_step(self) -> None:
        """Finish the step, whether it was made or skipped, and forget its batches."""
        has_seen_calls = any(step.calls for step in self._window)
        self._unread.last_window = len(self._window)
        self._unread.clear()
        stats = self._stats
        self._window = []
        self._stats = None
        self._is_in_batch = False
        self.calls = []
        self._call_count = 0
        try:
            self.engine.finish_step()
        finally:
            self.context.with_gradients = []
            self._has_let_cleaned_through |= stats is not None and stats.is_cleaned and not self.engine.step_was_skipped
        self.engine.end_batch()
        if (
            stats is not None
            and not has_seen_calls
            and self.context.ranks.size == 1
            and self.context.model.buffer_slots()
        ):
            self.engine.begin_forward()
            self._is_saved_early = True


def gradient_versions(optimizers: Sequence[Optimizer]) -> list[_GradientVersions]:
    """Return the id and version of each optimizer's gradients, which change when one is replaced or written to."""
    all_versions = []
    for optimizer in optimizers:  # plain loops, since this runs twice in each step
        versions = []
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if (gradient := parameter.grad) is not None:
                    versions.append((id(gradient), version_of(gradient)))
        all_versions.append(versions)
    return all_versions


def _first_version(optimizer: Optimizer) -> _GradientVersions:
    gradients = (parameter.grad for group in optimizer.param_groups for parameter in group["params"])
    return next(([(id(gradient), version_of(gradient))] for gradient in gradients if gradient is not None), [])
