"""``LoopGuard``, the guard for plain loops and Fabric, and the adapter behind it."""

import atexit
import os
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from traceback import walk_stack
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from lightning_nanguard._engine.session import Guard, Session, claim
from lightning_nanguard._integrations.loop.context import LoopContext, LossFunction, LossStep, loss_in, without_autocast
from lightning_nanguard._integrations.loop.saving import SaveCheck
from lightning_nanguard._integrations.sinks import sink_for
from lightning_nanguard._monitor.savepoint import is_all_zero
from lightning_nanguard._monitor.window import MicroBatch
from lightning_nanguard._replay.sandbox import is_replaying
from lightning_nanguard._reporting.guard_state import GuardState
from lightning_nanguard._reporting.loggers import SummaryWriterSink
from lightning_nanguard._reporting.reporter import load_guard_state
from lightning_nanguard._utils.batches import copy_for_replay
from lightning_nanguard._utils.frameworks import is_prepared_optimizer
from lightning_nanguard._utils.model import ModelLike, is_third_party, parameters_of, with_inner_optimizers
from lightning_nanguard._utils.options import Options
from lightning_nanguard._utils.patching import do_nothing, wrapped_method
from lightning_nanguard._utils.precision import Precision, is_autocasting
from lightning_nanguard.incident import Incident

# Translates the calls of ``LoopGuard.backward``, and the optimizer's step around them, into calls of the engine.


@dataclass(frozen=True, slots=True)
class StepResult:
    """What :meth:`LoopGuard.backward` found.

    Attributes:
        ok: Whether to step the optimizer now. It is false for a bad step, and while gradients are accumulating.
        loss: This batch's loss, detached and unscaled.
        grad_norm: The total norm of the unscaled gradients, or ``None`` while gradients are accumulating.
        incident: The incident of this step, if there was one.
        stop: Whether ``action="stop"`` asks the loop to end.
    """

    ok: bool
    loss: Tensor | None
    grad_norm: float | None = None
    incident: Incident | None = None
    stop: bool = False


class LoopAdapter:
    """Runs each batch's forward and backward pass.

    Usually the loop steps the optimizer itself, after ``backward`` has returned. But ``backward`` may also be called in
    a closure inside the optimizer's step, as LBFGS requires.
    """

    def __init__(self, context: LoopContext, session: Session, fabric: Any, accelerator: Any) -> None:
        self.context = context
        self.engine = session.engine
        self.patches = session.patches
        self.save_check = SaveCheck(session)
        self.patches.callback(self.save_check.turn_off)
        self.fabric = fabric
        self.accelerator = accelerator
        self._is_step_wrapped = False
        self._awaits_step = False
        self._gradients = session.run.recorder.gradients
        self._after_skip: ExitStack | None = None
        """Holds the hooks that keep the optimizer from stepping with the zeros of a skipped step."""
        self.patches.callback(self._end_skip)
        self._loss: Tensor | None = None
        self._earlier_incident: Incident | None = None
        """An incident that was found before the running batch, and has not been returned yet."""
        if context.zero is None and (isinstance(context.optimizer, LBFGS) or is_third_party(context.optimizer)):
            self._wrap_step()

    def backward(self, loss_fn: LossFunction, batch: Any, accumulate: bool) -> StepResult:
        context = self.context
        engine = self.engine
        ends_window = not accumulate and (self.accelerator is None or self.accelerator.sync_gradients)
        if self.engine.stands_aside():
            loss = self._forward_and_backward(loss_fn, batch, do_nothing)
            return StepResult(ends_window and loss is not None, loss)
        if not self.save_check.is_on:
            self.save_check.turn_on()
        syncs = context.wrapper is None or context.syncs_gradients()
        device = context.model.device
        context.step = LossStep(loss_fn, device, Precision.current(device), syncs)
        is_in_closure = engine.is_in_closure
        if not is_in_closure:
            self._earlier_incident = engine.before_batch() or self._earlier_incident
        self._run_batch(context.step, batch)
        context.batches += 1
        incident = self._earlier_incident
        self._earlier_incident = None
        if not ends_window:
            self.engine.record_gradients()
            self.engine.end_batch()
            return StepResult(False, self._loss, None, incident, context.is_stopped)

        # DeepSpeed has made its step inside the backward pass.
        check_result = engine.check(context.optimizer, self._run_again) if context.zero is None else engine.check_result
        if not (is_in_closure and check_result.is_allowed):
            incident = engine.finish_step() or incident
            self.engine.end_batch()
        if not check_result.is_allowed:
            self._hide_zeros_from_optimizer()
        makes_update = check_result.is_allowed and check_result.has_loss
        self._awaits_step = makes_update and not is_in_closure
        if engine.lowers_lrs and context.zero is None:
            self._wrap_step()
        return StepResult(makes_update, self._loss, check_result.grad_norm, incident, context.is_stopped)

    def _run_again(self, window: list[MicroBatch], index: int) -> None:
        """Run a batch of a repaired step again, with the loss function and precision that it first had."""
        micro = window[index]
        step = cast(LossStep, micro.step)
        with step.precision.applied(step.device), self.context.gradient_sync(step.syncs or micro is window[-1]):
            self._run_batch(step, copy_for_replay(micro.batch).batch, micro)

    def _run_batch(self, step: LossStep, batch: Any, again: MicroBatch | None = None) -> None:
        if self._after_skip is not None:
            self._end_skip()
        work = partial(self._forward_and_backward, step.loss_fn, batch, self.engine.record_loss)
        self._loss = self.engine.run_batch(batch, work, step, again)

    def _forward_and_backward(
        self, loss_fn: LossFunction, batch: Any, on_loss: Callable[[Tensor, Tensor], None]
    ) -> Tensor | None:
        loss = loss_in(loss_fn(batch))
        if loss is None:
            return None
        share = loss if self.accelerator is None else loss.detach() / self.accelerator.gradient_accumulation_steps
        scaled = share if self.context.scaler is None else self.context.scaler.scale(share)
        on_loss(scaled, loss)
        library = self.fabric or self.accelerator
        backward = scaled.backward if library is None else partial(library.backward, loss)
        if is_autocasting(loss.device):
            with without_autocast(loss.device):
                backward()
        else:
            backward()
        return loss.detach()

    def _hide_zeros_from_optimizer(self) -> None:
        """Hide zero gradients from an optimizer step after a skip, or momentum and weight decay would still apply."""
        optimizer = self.context.optimizer
        hidden: dict[Tensor, Tensor] = {}

        def hide(*_: Any) -> None:
            for parameter in parameters_of(optimizer):
                if parameter.grad is not None and is_all_zero(parameter.grad):
                    hidden[parameter] = parameter.grad
                    parameter.grad = None

        def show(*_: Any) -> None:
            while hidden:
                parameter, zeros = hidden.popitem()
                parameter.grad = zeros

        # These are hooks instead of a patch, since Accelerate calls a reference to `step` that it has stored earlier.
        self._after_skip = ExitStack()
        for stepper in with_inner_optimizers(optimizer):
            with suppress(AttributeError):  # a wrapper may not have called Optimizer.__init__
                self._after_skip.enter_context(stepper.register_step_pre_hook(hide))
                self._after_skip.enter_context(stepper.register_step_post_hook(show))
        if any(
            frame.f_code.co_name == "step" and frame.f_locals.get("self") is optimizer for frame, _ in walk_stack(None)
        ):
            hide()  # this is the step's closure, so it is too late for the pre-hook

    def _end_skip(self) -> None:
        if self._after_skip is not None:
            self._after_skip.close()
            self._after_skip = None
            self._gradients.remove_temporary_zeros()

    def _wrap_step(self) -> None:
        """Route the optimizer's step through the engine.

        That is needed only for LBFGS, for third-party optimizers, and once the guard has lowered the learning rate.
        """
        if not self._is_step_wrapped:
            self._is_step_wrapped = True
            self.patches.enter_context(wrapped_method(self.context.optimizer, "step", self._step))

    def _step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        closure, do_step = split_closure(original, args, kwargs)
        is_checked = self._awaits_step
        self._awaits_step = False
        if is_replaying() or self.engine.stands_aside():
            return do_step(closure)
        if closure is None or is_checked:
            return self.engine.step(self.context.optimizer, lambda _: do_step(closure))
        self._earlier_incident = self.engine.before_batch() or self._earlier_incident
        result = self.engine.step(self.context.optimizer, do_step, closure)
        self.engine.end_batch()
        return result


def split_closure(step: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> tuple[Any, Callable[[Any], Any]]:
    """Return the closure in a call of ``optimizer.step``, if any, and a function that makes the call with another."""
    closure = args[0] if args else kwargs.get("closure")
    if not callable(closure):
        return None, lambda _: step(*args, **kwargs)
    return closure, lambda other: step(other, *args[1:], **kwargs) if args else step(**kwargs | {"closure": other})


# The guard for plain loops and Fabric.

__all__ = ["LoopGuard", "StepResult"]


class LoopGuard(Guard):
    """:class:`NaNGuard` for a loop of your own, which still zeroes, clips and steps.

    Args:
        model: A module, also one wrapped by DDP, Fabric or ``torch.compile``, or bare tensors.
        optimizer: The optimizer whose steps are guarded.
        scheduler: A learning rate scheduler, or a list of them, for rollbacks to rewind.
        scaler: A ``GradScaler``. ``backward`` then scales the loss, and the loop unscales as usual.
        fabric: A ``Fabric``, which then runs the backward pass and supplies the loggers.
        accelerator: An ``Accelerator``, which then runs the backward pass, scales the loss and says when to
            step. ``backward`` takes the place of ``accelerator.backward``.
        writer: A TensorBoard ``SummaryWriter``.
        **options: Any of :class:`NaNGuard`'s arguments.

    Example::

        guard = LoopGuard(model, optimizer)
        for batch in loader:
            optimizer.zero_grad()
            if guard.backward(loss_fn, batch).ok:
                optimizer.step()
        guard.verify()
    """

    def __init__(
        self,
        model: ModelLike,
        optimizer: Optimizer,
        *,
        scheduler: Any = None,
        scaler: Any = None,
        fabric: Any = None,
        accelerator: Any = None,
        writer: Any = None,
        **options: Any,
    ) -> None:
        settings = Options.from_mapping(options)
        context = LoopContext(model, optimizer, scheduler, scaler, fabric, accelerator)
        self._context = context
        if accelerator is None and is_prepared_optimizer(optimizer):
            message = (
                "This optimizer comes from Accelerate, so pass `accelerator=` to LoopGuard. Without it the loss is "
                "neither divided by the accumulation steps nor scaled."
            )
            warnings.warn(message, UserWarning, stacklevel=2)
        self._guard_state = GuardState()
        loggers = [] if fabric is None else fabric.loggers
        sinks = list(map(sink_for, loggers))
        if writer is not None:
            sinks.append(SummaryWriterSink(writer))
        folders = [getattr(owner, "log_dir", None) for owner in (writer, *loggers)]
        folder = os.path.join(next(filter(None, folders), ""), "nanguard")
        self._registered = []
        context.registered = self._registered
        claim(context.optimizers)
        self._session = Session(settings, self._guard_state, context, folder, sinks, self._on_incident)
        self._engine = self._session.engine
        adapter = LoopAdapter(context, self._session, fabric, accelerator)
        self._save_check = adapter.save_check
        self._backward = adapter.backward
        self._backward_outside_graph = torch.compiler.disable(self._backward)

    def backward(self, loss_fn: LossFunction, batch: Any, *, accumulate: bool = False) -> StepResult:
        """Run ``loss_fn(batch)`` and the backward pass, check the step, and recover if it is bad.

        Args:
            loss_fn: Returns the loss. It is called again to diagnose a bad step.
            batch: Any object.
            accumulate: Marks a micro-batch that doesn't end its accumulation window.

        Raises:
            NonFiniteError: If the guard gives up, or on any bad step under ``action="raise"``.
        """
        if torch.compiler.is_dynamo_compiling():
            return self._backward_outside_graph(loss_fn, batch, accumulate)
        return self._backward(loss_fn, batch, accumulate)

    def verify(self) -> Incident | None:
        """Make sure that the weights, buffers and optimizer state are finite. Call it when training ends.

        With several ranks, also call it on all of them before one saves.

        If the state from before a rollback is better, and the run has not caught up with it, the model returns to that
        state. This also prints a summary, if there have been any incidents since the last summary.

        Returns:
            The incident, if they were not finite and the guard rolled back. ``None`` if all is well.

        Raises:
            NonFiniteError: If they are not finite and the guard can't recover.
        """
        self._save_check.turn_off()  # until the next batch, which may never come
        incident = self._session.engine.before_checkpoint(is_last=True)
        self._session.reporter.summary(has_returned=True)
        return incident

    def close(self) -> None:
        """End the run: undo the guard's patches, free the snapshots, and print the summary."""
        self._session.engine.return_to_best_state()
        self._session.close(has_returned=True)

    def state_dict(self) -> dict[str, Any]:
        """Return the counters, incidents and spike statistics as plain values."""
        return self._guard_state.state_dict() | self._context.counts()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resume, before or after loading the model and the optimizer. Snapshots start afresh."""
        if load_guard_state(self._guard_state, state_dict):
            self._context.resume(state_dict, self._guard_state.steps)
        self._session.engine.after_loading()

    def _on_incident(self, incident: Incident) -> None:
        # The guard can't see a loop end, so print the summary at exit, unless `verify` or `close` has done that.
        atexit.unregister(self._session.reporter.summary)
        atexit.register(self._session.reporter.summary, has_returned=incident.outcome != "raised")
        self._save_check.on_incident(incident)
        self.on_incident(incident)
