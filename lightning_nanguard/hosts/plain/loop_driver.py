"""Translates the calls of ``LoopGuard.backward``, and the optimizer's step around them, into the engine's verbs."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from lightning_nanguard._compat.patching import do_nothing
from lightning_nanguard._compat.torch import takes_hooks
from lightning_nanguard.base.batch_copies import copy_for_replay
from lightning_nanguard.base.model import parameters_of, with_inner_optimizers
from lightning_nanguard.base.precision import Precision
from lightning_nanguard.checks.window import MicroBatch
from lightning_nanguard.engine.engine import Barrier, Engine
from lightning_nanguard.hosts.plain.loop_host import LoopHost
from lightning_nanguard.hosts.plain.loss_step import LossFunction, LossStep, loss_in, without_autocast
from lightning_nanguard.incident import Incident
from lightning_nanguard.recovery.learning_rates import RateFactor
from lightning_nanguard.rerun.sandbox import is_replaying
from lightning_nanguard.state.early_movers import EarlyMovers, SavedStep


@dataclass(frozen=True, slots=True)
class StepResult:
    """What :meth:`LoopGuard.backward` found.

    Attributes:
        ok: Whether to step the optimizer now. It is false for a bad step, and while a window is accumulating.
        loss: This batch's loss, detached and unscaled.
        grad_norm: The total norm of the unscaled gradients, or ``None`` while a window is accumulating.
        incident: The incident of this step, if there was one.
        stop: Whether ``action="stop"`` asks the loop to end.
    """

    ok: bool
    loss: Tensor | None
    grad_norm: float | None = None
    incident: Incident | None = None
    stop: bool = False


class LoopDriver:
    """Runs each batch's forward and backward pass under the engine.

    The loop makes the update itself, after ``backward`` has returned. Or ``backward`` runs in a closure inside the
    optimizer's step, as LBFGS needs. Such a step can't be left early, so after a veto it is undone at its end.
    """

    def __init__(self, host: LoopHost, engine: Engine, rates: RateFactor, fabric: Any, accelerator: Any) -> None:
        self.host, self.engine, self.rates = host, engine, rates
        self.fabric, self.accelerator = fabric, accelerator
        self._movers = EarlyMovers()
        self._has_hooks = self._holds_zeros = self._is_in_closure = self._awaits_step = False
        self._earlier: Incident | None = None
        """One that was found before the running batch."""
        self._after_veto: SavedStep | None = None
        if isinstance(host.optimizer, LBFGS) or not type(host.optimizer).__module__.startswith("torch."):
            self._add_hooks()

    def backward(self, loss_fn: LossFunction, batch: Any, accumulate: bool) -> StepResult:
        host, engine = self.host, self.engine
        ends_window = not accumulate and (self.accelerator is None or self.accelerator.sync_gradients)
        if engine.stands_aside():
            loss = self._forward_and_backward(loss_fn, batch, do_nothing)
            return StepResult(ends_window and loss is not None, loss)
        host.refuse_uneven_inputs()
        host.step = LossStep(loss_fn, host.model.device, Precision.current(host.model.device), host.syncs_gradients)
        if not self._is_in_closure:
            self._begin_step()
        engine.begin_batch(batch, host.step)
        host.batches += 1
        loss = self._run_batch(loss_fn, batch)
        earlier, self._earlier = self._earlier, None
        if not ends_window:
            engine.record_gradients()
            engine.end_batch()
            return StepResult(False, loss, None, earlier, host.is_stopped)

        verdict = engine.before_update(host.optimizer)
        while batches := [] if verdict.is_allowed else engine.retry():
            loss = self._run_again(batches)
            verdict = engine.before_update(host.optimizer)
        incident = None
        if not (self._is_in_closure and verdict.is_allowed):
            incident = self._end_step(verdict.makes_update)
        if not verdict.is_allowed:
            with self.rates.lifted([host.optimizer]):
                self._after_veto = SavedStep(host.optimizer) if self._is_in_closure else None
            self._leave_a_zero_gradient()
        self._awaits_step = verdict.makes_update
        if self.rates.is_active:
            self._add_hooks()
        return StepResult(verdict.makes_update, loss, verdict.grad_norm, incident or earlier, host.is_stopped)

    def _run_again(self, batches: list[MicroBatch]) -> Tensor | None:
        """Run a repaired window, each batch with its own loss function and precision. Return the last loss."""
        for micro in batches:
            step, is_last = micro.step, micro is batches[-1]
            assert isinstance(step, LossStep)
            batch = copy_for_replay(micro.batch).batch
            self.engine.begin_batch(batch, step, again=micro)
            with step.precision.applied(step.device), self.host.gradient_sync(step.syncs or is_last):
                loss = self._run_batch(step.loss_fn, batch)
            if not is_last:
                self.engine.record_gradients()
                self.engine.end_batch()
        return loss

    def _begin_step(self) -> None:
        self._earlier = self.engine.barrier(Barrier.BATCH) or self._earlier

    def _end_step(self, is_applied: bool) -> Incident | None:
        incident = self.engine.after_update()
        self.host.steps += 1
        if is_applied:
            self.host.updates += 1
        self.engine.end_batch()
        return incident

    def _run_batch(self, loss_fn: LossFunction, batch: Any) -> Tensor | None:
        if self._holds_zeros:
            self._holds_zeros = False
            self.host.optimizer.zero_grad(set_to_none=True)
        try:
            return self._forward_and_backward(loss_fn, batch, self.engine.record_loss)
        except BaseException as error:
            if not self.engine.record_error(error):
                raise
        return torch.full((), math.nan, device=self.host.model.device)

    def _forward_and_backward(
        self, loss_fn: LossFunction, batch: Any, on_loss: Callable[[Tensor], None]
    ) -> Tensor | None:
        loss = loss_in(loss_fn(batch))
        if loss is None:
            return None
        share = loss if self.accelerator is None else loss.detach() / self.accelerator.gradient_accumulation_steps
        scaled = share if self.host.scaler is None else self.host.scaler.scale(share)
        on_loss(scaled)
        with without_autocast(loss.device):
            if self.fabric is None and self.accelerator is None:
                scaled.backward()
            else:
                (self.fabric or self.accelerator).backward(loss)
        return loss.detach()

    def _leave_a_zero_gradient(self) -> None:
        """Keep a loop that steps regardless from crashing its scaler, which must find a gradient."""
        parameters = parameters_of(self.host.optimizer)
        if self.host.scaler is not None and all(parameter.grad is None for parameter in parameters):
            first = next(parameter for parameter in parameters if parameter.requires_grad)
            first.grad, self._holds_zeros = torch.zeros_like(first), True

    def _add_hooks(self) -> None:
        """Watch the optimizer's step, which a run with a stock optimizer at its own rate never needs."""
        optimizer = next(filter(takes_hooks, with_inner_optimizers(self.host.optimizer)), None)
        if optimizer is not None and not self._has_hooks:
            self._has_hooks = True
            optimizer.register_step_pre_hook(self._before_step)
            optimizer.register_step_post_hook(self._after_step)

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_replaying() or self.engine.stands_aside():
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is not None and not self._awaits_step:
            self._after_veto = None
            self._begin_step()
            self.host.early_moves = self._movers.before_step(optimizer)
            watched = partial(self._evaluate, optimizer, closure, [])
            args, kwargs = (
                ((args[0], watched, *args[2:]), kwargs) if len(args) > 1 else (args, kwargs | {"closure": watched})
            )
        self._awaits_step = False
        self.rates.apply([optimizer])
        return args, kwargs

    def _evaluate(self, optimizer: Optimizer, closure: Callable[[], Any], results: list[Any]) -> Any:
        if self._after_veto is None:
            self._movers.before_closure(optimizer)
            self._is_in_closure = True
            try:
                results[:] = [closure()]
            finally:
                self._is_in_closure = False
        return results[0]

    def _after_step(self, *_: Any) -> None:
        if is_replaying() or self.engine.stands_aside():
            return
        self.rates.lift()
        if self._after_veto is not None:
            self._after_veto.restore()
        elif self._awaits_step:  # a closure got the last verdict
            self._end_step(is_applied=True)
        self._awaits_step, self._after_veto, self.host.early_moves = False, None, None
