"""Translates what the patches see of a loop into calls of the gate.

Nothing marks the end of an accumulation window but the optimizer's step, and by then the loop has clipped. So the
gradients are measured after each backward pass, and the verdict is given at the step.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_nanguard._compat.torch import version_of
from lightning_nanguard.adapters.watch.calls import Call, RecordedCalls, ServedBatches, batch_of
from lightning_nanguard.adapters.watch.host import Followers, WatchHost
from lightning_nanguard.base.batch_copies import BatchCopy
from lightning_nanguard.base.model import parameters_of
from lightning_nanguard.base.rng import GlobalGenerators, RandomState
from lightning_nanguard.checks.reading import Reading
from lightning_nanguard.checks.window import MicroBatch
from lightning_nanguard.engine.engine import Barrier
from lightning_nanguard.engine.session import Session
from lightning_nanguard.engine.variants import MAX_WINDOW, WatchEngine
from lightning_nanguard.rerun.live import LiveTrace

MAX_CALLS = 8
"""The calls that are recorded for one backward pass."""


class WatchAdapter:
    """Takes a session through the steps of one model and its optimizers."""

    def __init__(self, host: WatchHost, session: Session, served: ServedBatches, trace: LiveTrace) -> None:
        self.host, self.session, self.gate, self.reporter = host, session, session.gate, session.reporter
        self.engine, self.served, self.trace = cast(WatchEngine, session.engine), served, trace
        self.followers = Followers(host, session.gate)
        self.calls: list[Call] = []
        self._call_count = 0
        self._is_in_batch = False
        self._window: list[RecordedCalls] = []
        self._reading: Reading | None = None
        self._versions: list[tuple[int, int] | None] = []
        """Of each fed optimizer's first gradient, after the last backward pass."""
        self._partners: list[Optimizer] = []
        """The optimizers that share the last verdict, and have yet to step."""
        self._sparse: set[Tensor] = set()
        """The parameters whose gradients were sparse in the last bad step."""
        self._inside_ddp = {id(m) for wrapper in host.model.data_parallel_wrappers() for m in wrapper.module.modules()}
        self._generators = GlobalGenerators()

    # The forward pass

    def before_call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
        """Record a call of the model from outside it."""
        host = self.host
        if host.may_reduce_by_hand:
            return None
        if not self._is_in_batch:
            if id(module) in self._inside_ddp:
                return None  # one rank may call the bare model by itself, as for a sample to log
            self._begin_batch(is_together=True)
        if any(call.module is module and call.was_training != module.training for call in self.calls):
            self.calls, self._call_count = [], 0  # those were an evaluation without no_grad
        self._call_count += 1
        if self._call_count > MAX_CALLS:
            return None
        micro = MicroBatch.capture(
            batch_of(args, kwargs), host.position, self._random_state(), self.session.run.recorder.copier
        )
        self.calls.append(Call(module, len(args), bool(kwargs), micro))
        return self.calls[-1]

    def before_call_without_gradients(self) -> None:
        """Begin the batch, since a pass in training mode changes buffers. Several ranks may not all make this one."""
        if not self._is_in_batch and self.host.ranks.size == 1 and self.host.model.buffer_slots():
            with torch.inference_mode(False):
                self._begin_batch(is_together=True)

    def _random_state(self) -> RandomState:
        return RandomState.capture(self.host.model.device, self.host.model.generators, self._generators)

    def _begin_batch(self, is_together: bool) -> None:
        if self._window and not self.gate.is_in_closure and self._are_gradients_cleared():
            self._leave_window(may_judge=self.host.ranks.size == 1)
        if self._window and not self.gate.is_in_closure:
            self.engine.end_batch()
        if is_together and not self.gate.is_in_closure:
            self.engine.barrier(Barrier.BATCH)
        self.engine.begin_forward()
        self._is_in_batch = True

    def _are_gradients_cleared(self) -> bool:
        """Say whether the loop has thrown the open window's gradients away, without a step."""
        if len(self._window) >= MAX_WINDOW:
            self.reporter.no_optimizer_step(MAX_WINDOW)
            return True
        if self._versions == list(map(_first_gradient, self.host.fed)):
            return False
        return not any(p.grad is not None and p.grad.any() for o in self.host.fed for p in parameters_of(o))

    def _leave_window(self, may_judge: bool) -> None:
        """End a window that the loop has skipped by itself. A bad one is still reported, and its buffers restored."""
        if may_judge and self.engine.must_drop and not self.gate.judge(self.host.fed[0]).is_allowed:
            return self._end_step()
        self.engine.forget_window()
        self._window, self._reading, self.host.fed = [], None, []

    # The backward pass

    def before_backward(self) -> list[Any]:
        """Return what ``after_backward`` needs to tell which optimizers got gradients."""
        if self._window and not self.gate.is_in_closure and self._are_gradients_cleared():
            self._leave_window(may_judge=False)
        is_plain = len(self.host.optimizers) == 1 and self.calls
        return [] if is_plain else list(map(_all_gradients, self.host.optimizers))

    def after_backward(self, loss: Tensor | None, before: list[Any]) -> None:
        host, used = self.host, [call for call in self.calls if call.gradients]
        if before:
            fed = [o for o, old in zip(host.optimizers, before, strict=True) if _all_gradients(o) != old]
        else:  # an output that is no tensor, or that has none within reach, leaves no sign of the backward pass
            is_new = list(map(_first_gradient, host.optimizers)) != (self._versions if self._window else [None])
            fed = list(host.optimizers) if used or is_new else []
        if fed and not host.may_reduce_by_hand:
            self._record_batch(RecordedCalls(used, self._call_count <= MAX_CALLS), loss, fed)

    def _record_batch(self, step: RecordedCalls, loss: Tensor | None, fed: list[Optimizer]) -> None:
        host = self.host
        if not self._is_in_batch:
            self._begin_batch(is_together=host.ranks.size == 1 or host.model.is_sharded)
        host.fed = [optimizer for optimizer in host.optimizers if optimizer in (*host.fed, *fed)]
        first = (
            step.calls[0].micro if step.calls else MicroBatch(host.position, self._random_state(), BatchCopy((), {}))
        )
        micro = replace(first, position=host.position, step=step, extent=step.extent, losses=[])
        self._reading = reading = self.engine.record_backward(micro, loss, host.fed[0])
        host.step, self._partners, self.gate.step_was_skipped = step, [], False
        host.batches += 1
        self._window.append(step)
        self.calls, self._call_count, self._is_in_batch = [], 0, False
        if reading.is_bad:
            self._sparse = {p for p in reading.parameters if p.grad is not None and p.grad.is_sparse}
            self._keep_evidence(micro, step, loss, reading)
        else:
            step.forget_gradients()
        self._versions = list(map(_first_gradient, host.fed))

    def _keep_evidence(self, micro: MicroBatch, step: RecordedCalls, loss: Tensor | None, reading: Reading) -> None:
        """Note what is about to be lost of a bad batch, and keep its gradients from the loop's own code."""
        step.scale, step.has_bad_loss = reading.scale, loss is not None and not math.isfinite(reading.losses[-1])
        bad = [reading.parameters[index].grad for index in reading.bad_gradients]
        if not any(
            len(wrapper.device_ids) > 1 for wrapper in self.host.model.threaded_wrappers
        ):  # a trace sees one thread
            with self.reporter.shielded("trace a live step"):
                micro.live_trace = self.trace.explain(loss, [g for g in bad if g is not None], len(reading.parameters))
        with self.reporter.shielded("find the samples of a batch"):
            micro.draw = self.served.draw_of(micro.batch)
        self.engine.hide_bad_gradients(reading)

    # The optimizer's step

    def step(self, optimizer: Optimizer, do_step: Callable[[Any], Any], closure: Callable[[], Any] | None) -> Any:
        """Make or drop an update. With a closure the optimizer runs the backward pass itself, perhaps many times."""
        if closure is not None:
            self._leave_window(may_judge=False)
            self.engine.barrier(Barrier.BATCH)
        self.followers.after_step(optimizer)
        if closure is None and optimizer in self._partners:
            self._partners.remove(optimizer)
            return None if self.gate.step_was_skipped else self.gate.step(optimizer, do_step)
        if closure is None and optimizer not in self.host.fed:  # its gradients were set by hand, or are not there
            self._record_batch(RecordedCalls([], False), None, [optimizer])
        self._partners = [other for other in self.host.fed if other is not optimizer]

        def judged_step(watched: Any) -> Any:
            if watched is None:
                self.gate.veto_if_bad(optimizer)
            return do_step(watched)

        def judged_closure() -> Any:
            assert closure is not None
            batches, loss = self.host.batches, closure()
            if self.host.batches > batches:  # only now, since the loop may need all that its closure stores
                self.gate.veto_if_bad(self.host.fed[0])
            return loss

        try:
            result = self.gate.step(optimizer, judged_step, closure and judged_closure)
        finally:
            self._end_step()
        return torch.tensor(math.nan) if closure is not None and self.gate.step_was_skipped else result

    def _end_step(self) -> None:
        reading, self._window, self._reading, self._is_in_batch = self._reading, [], None, False
        self.calls, self._call_count = [], 0
        try:
            self.gate.finish()
        finally:
            self.host.fed = []
            for parameter in reading.parameters if reading and self.gate.step_was_skipped else ():
                if parameter.grad is None:  # the loop may go on to read it
                    layout = torch.sparse_coo if parameter in self._sparse else None
                    parameter.grad = torch.zeros_like(parameter, layout=layout)
        self.engine.end_batch()


def _first_gradient(optimizer: Optimizer) -> tuple[int, int] | None:
    gradients = (parameter.grad for group in optimizer.param_groups for parameter in group["params"])
    return next(((id(gradient), version_of(gradient)) for gradient in gradients if gradient is not None), None)


def _all_gradients(optimizer: Optimizer) -> list[tuple[int, int]]:
    return [(id(p.grad), version_of(p.grad)) for p in parameters_of(optimizer) if p.grad is not None]
