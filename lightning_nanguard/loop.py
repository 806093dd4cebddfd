"""The guard for plain loops and Fabric."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_nanguard.diagnosis.precision import Precision
from lightning_nanguard.engine import Engine
from lightning_nanguard.incident import Incident
from lightning_nanguard.ledger import Ledger
from lightning_nanguard.model import ModelLike, parameters_of
from lightning_nanguard.options import Options
from lightning_nanguard.plain.run import LoopRun
from lightning_nanguard.plain.step import LossFunction, LossStep, loss_in, without_autocast
from lightning_nanguard.reporting.files import Folder
from lightning_nanguard.reporting.loggers import SummaryWriterSink, sink_for
from lightning_nanguard.reporting.reporter import Reporter

LOG_EVERY = 50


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


class LoopGuard:
    """:class:`NaNGuard` for a loop of your own, which still zeroes, clips and steps.

    Args:
        model: A module, also one wrapped by DDP, Fabric or ``torch.compile``, or bare tensors.
        optimizer: The optimizer whose steps are guarded.
        scheduler: A learning rate scheduler, or a list of them, for rollbacks to rewind.
        scaler: A ``GradScaler``. ``backward`` then scales the loss, and the loop unscales as usual.
        fabric: A ``Fabric``, which then runs the backward pass and supplies the loggers.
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
        writer: Any = None,
        **options: Any,
    ) -> None:
        settings = Options.from_mapping(options)
        self._run = run = LoopRun(model, optimizer, scheduler, scaler, fabric)
        self._fabric = fabric
        self._ledger = Ledger()
        self._holds_zeros = False
        loggers = [] if fabric is None else fabric.loggers
        sinks = [*map(sink_for, loggers), *([] if writer is None else [SummaryWriterSink(writer)])]
        folders = [getattr(owner, "log_dir", None) for owner in (writer, *loggers)]
        default_folder = run.ranks.gather(os.path.join(next(filter(None, folders), ""), "nanguard"))[0]
        reporter = Reporter(
            Folder(settings.dirpath or default_folder), sinks, lambda: self._ledger.steps, run.ranks.rank
        )
        self._engine = Engine(settings, run, self._ledger, reporter, lambda incident: self.on_incident(incident))
        self._backward_outside_graph = torch.compiler.disable(self._backward)
        if settings.rollback_lr_factor != 1:
            self._scale_rates_during_updates()

    @property
    def incidents(self) -> Sequence[Incident]:
        """One for each bad step, oldest first. ``batch_idx`` counts the calls of ``backward``, and ``epoch`` is 0."""
        return list(self._ledger.incidents)

    def on_incident(self, incident: Incident) -> None:
        """Override this to act on each incident. It is called on every rank, after the recovery."""

    def backward(self, loss_fn: LossFunction, batch: Any, *, accumulate: bool = False) -> StepResult:
        """Run ``loss_fn(batch)`` and the backward pass, check the step, and recover if it is bad.

        Args:
            loss_fn: Returns the loss. It is called again to diagnose a bad step.
            batch: Any object.
            accumulate: Marks a micro-batch that doesn't end its accumulation window.

        Raises:
            NonFiniteError: If the guard gives up, or on any bad step under ``action="raise"``.
        """
        if torch.compiler.is_compiling():
            return self._backward_outside_graph(loss_fn, batch, accumulate)
        return self._backward(loss_fn, batch, accumulate)

    def _backward(self, loss_fn: LossFunction, batch: Any, accumulate: bool) -> StepResult:
        run, engine = self._run, self._engine
        run.refuse_uneven_inputs()
        run.step = LossStep(loss_fn, run.model.device, Precision.current(run.model.device))
        earlier = engine.prepare(run.position) if engine.needs_preparing() else None
        engine.watch_metrics()
        engine.begin(batch, run.position, run.step)
        self._run.batches += 1
        try:
            loss = self._forward_and_backward(loss_fn, batch)
        except BaseException as error:
            if isinstance(error, Exception):
                engine.explain(error)
            engine.abandon_batch()
            raise
        if accumulate:
            engine.record_gradients()
            engine.record_end()
            return StepResult(False, loss, None, earlier, run.is_stopped)

        ok, incident = self._end_window()
        grad_norm = engine.reading.grad_norm if engine.reading else None
        if engine.reporter.sinks and self._ledger.steps % LOG_EVERY == 0:
            engine.reporter.scalars(engine.scalars())
        return StepResult(ok, loss, grad_norm, incident or earlier, run.is_stopped)

    def verify(self) -> Incident | None:
        """Make sure that the weights, buffers and optimizer state are finite. Call it before saving or finishing.

        Returns:
            The incident, if they were not and the guard rolled back. ``None`` if all is well.

        Raises:
            NonFiniteError: If they are not finite and the guard can't recover.
        """
        return self._engine.verify(None)

    def state_dict(self) -> dict[str, Any]:
        """Return the counters, incidents and spike statistics as plain values."""
        return {**self._ledger.state_dict(), "global_step": self._run.updates, "batches": self._run.batches}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resume, before or after loading the model and the optimizer. Snapshots start afresh."""
        if self._ledger.load_state_dict(state_dict):
            counts = [state_dict.get(name) for name in ("global_step", "batches")]
            self._run.updates, self._run.batches = (count if isinstance(count, int) else 0 for count in counts)
            if self._ledger.rate_factor.value != 1:
                self._scale_rates_during_updates()
        self._engine.start_afresh()

    def _forward_and_backward(self, loss_fn: LossFunction, batch: Any) -> Tensor | None:
        if self._holds_zeros:
            self._holds_zeros = False
            self._run.optimizer.zero_grad(set_to_none=True)
        loss = loss_in(loss_fn(batch))
        if loss is None:
            return None
        scaled = loss if self._run.scaler is None else self._run.scaler.scale(loss)
        self._engine.record_loss(scaled)
        with without_autocast(loss.device):
            if self._fabric is None:
                scaled.backward()
            else:
                self._fabric.backward(loss)
        return loss.detach()

    def _end_window(self) -> tuple[bool, Incident | None]:
        run, engine = self._run, self._engine
        has_loss = any(micro.losses for micro in engine.window)
        incident = None
        if engine.is_void or run.is_stopped:
            engine.discard(run.optimizer)
        elif (failure := engine.check(run.optimizer, still_scaled=True)) is None:
            engine.accept(run.optimizer if has_loss else None, has_updated=has_loss)
            run.updates += has_loss
            return has_loss, None
        else:
            incident = engine.reject(run.optimizer, failure)
            if engine.options.action == "warn":
                run.updates += 1
                return True, incident
        parameters = parameters_of(run.optimizer)
        # A loop that steps regardless would crash a scaler that finds no gradient.
        if run.scaler is not None and all(parameter.grad is None for parameter in parameters):
            first = next(parameter for parameter in parameters if parameter.requires_grad)
            first.grad, self._holds_zeros = torch.zeros_like(first), True
        return False, incident

    def _scale_rates_during_updates(self) -> None:
        factor, optimizer = self._ledger.rate_factor, self._run.optimizer
        optimizer.register_step_pre_hook(lambda *_: factor.apply([optimizer]))
        optimizer.register_step_post_hook(lambda *_: factor.lift())
