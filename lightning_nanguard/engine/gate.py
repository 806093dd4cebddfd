"""The one owner of the optimizer's step, for every host: the veto, closures, retries, errors and lowered rates."""

import inspect
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer, RMSprop

from lightning_nanguard._compat.torch import version_of
from lightning_nanguard.base.host import ForcedStep
from lightning_nanguard.base.model import parameters_of
from lightning_nanguard.base.saved import restore_all
from lightning_nanguard.base.step import Step
from lightning_nanguard.checks.norms import Norms, read
from lightning_nanguard.checks.window import MicroBatch
from lightning_nanguard.engine.engine import Barrier, Engine, Verdict
from lightning_nanguard.incident import Incident
from lightning_nanguard.run import Run
from lightning_nanguard.state.copies import SavedOptimizers, SavedTensors, Vault

RunAgain = Callable[[list[MicroBatch], int], None]
"""Runs the batch at an index of a repaired window through ``Gate.run_batch``."""
Closure = Callable[[], Any]


class Veto(BaseException):
    """Leaves an optimizer's step. It is no ``Exception``, so that the user's own handlers let it through."""


class Gate:
    """Lets an update through, or keeps it out."""

    def __init__(self, run: Run, engine: Engine) -> None:
        self._host, self._options, self._rates, self._engine = run.host, run.options, run.ledger.rate_factor, engine
        self._movers = _EarlyMovers()
        self.verdict = Verdict(True)
        self._judged: Optimizer | None = None
        self.step_was_skipped = False
        """The one fact that schedulers, loss scales and weight averages go by."""
        self.is_in_closure = False

    def step(
        self,
        optimizer: Optimizer,
        do_step: Callable[[Any], Any],
        closure: Closure | None = None,
        run_again: RunAgain | None = None,
    ) -> Any:
        """Run ``do_step(closure)``, which makes an update unless a verdict inside it vetoes that.

        Return its result or, after a veto, the closure's first result, as an optimizer does.
        """
        results: list[Any] = []
        while True:
            self.step_was_skipped = False
            if closure is not None:
                self._host.early_moves = self._movers.before_step(optimizer)
            self._lower_rates()  # before the closure, since LBFGS reads its rate first
            try:
                result = do_step(closure and partial(self._evaluate, optimizer, closure, results))
            except Veto:
                result = results[0] if results else None
            finally:
                self._restore_rates()
            window = self._engine.retry() if self.step_was_skipped else []
            if not window or run_again is None:
                self.finish()
                return result
            restore_all([self._host.early_moves])
            self._run_window(window, run_again)

    def judge(
        self, optimizer: Optimizer | None, run_again: RunAgain | None = None, forced: ForcedStep | None = None
    ) -> Verdict:
        """Give the verdict on a step, after any retries. A host that can't be vetoed says what was ``forced``."""
        verdict = self._engine.before_update(optimizer, forced)
        while run_again is not None and not verdict.is_allowed and (window := self._engine.retry()):
            self._run_window(window, run_again)
            verdict = self._engine.before_update(optimizer)
        self.verdict, self._judged, self.step_was_skipped = verdict, optimizer, not verdict.is_allowed
        if verdict.is_allowed:
            self._lower_rates()
        return verdict

    def step_engine(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Stand in for the step of DeepSpeed's engine, which gets a verdict if it ends a window. ``finish`` follows."""
        zero = self._host.zero
        assert zero is not None
        if not zero.engine.is_gradient_accumulation_boundary():
            return original(*args, **kwargs)
        (norms,) = read(Norms(zero.gradients))
        norm = math.sqrt(self._host.ranks.sum([sum(norm * norm for norm in norms)])[0]) / zero.loss_scale
        verdict = self.judge(zero.engine.basic_optimizer, forced=ForcedStep(None, norm, zero.loss_scale))
        with nullcontext() if verdict.is_allowed else zero.vetoed():
            return original(*args, **kwargs)

    def veto_if_bad(self, optimizer: Optimizer) -> Verdict:
        """Judge from inside ``step``, and leave the optimizer's code if the step is bad."""
        verdict = self.judge(optimizer)
        if not verdict.is_allowed:
            raise Veto
        return verdict

    @property
    def is_dropping(self) -> bool:
        """Whether a step has been vetoed, and ``finish`` has yet to undo it."""
        return self.step_was_skipped and self._engine.has_verdict

    def finish(self) -> Incident | None:
        """End the step that has a verdict: count it or, after a veto, undo and report it."""
        self._restore_rates()
        if not self._engine.has_verdict:
            return None
        self._host.count_step(self.verdict.is_allowed, self.verdict.has_loss)
        return self._engine.after_update()

    def before_batch(self) -> Incident | None:
        """Get ready for a batch, before any of its hooks. Return the incident if the state was poisoned."""
        self.step_was_skipped = False
        incident = self._engine.barrier(Barrier.BATCH)
        if self._host.zero is not None:
            self._host.zero.before_batch()
        if self._host.shows_lowered_rates:
            self._lower_rates()
        return incident

    def run_batch(self, batch: Any, work: Closure, step: Step | None = None, again: MicroBatch | None = None) -> Any:
        """Record a batch, and run its ``work`` as ``surviving`` does."""
        self._engine.begin_batch(batch, step, again)
        return self.surviving(work)

    def surviving(self, work: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run a forward or backward pass. An error that is only a bad step becomes a NaN loss."""
        try:
            return work(*args, **kwargs)
        except BaseException as error:
            if not self._engine.record_error(error):
                raise
        return self._host.loss_after_error()

    def for_running_total(self, loss: Tensor) -> Tensor:
        """Return a batch's loss as the host may add it up. A window can go ahead without a batch whose loss is NaN."""
        return loss.nan_to_num(0.0, 0.0, 0.0) if self._options.keeps_empty_batches else loss

    def step_scheduler(self, run: Closure, is_by_step: bool) -> Any:
        """Let a scheduler set its rates, unless it follows the steps and the last was skipped."""
        if is_by_step and self.step_was_skipped:
            return None
        if not self._rates.is_active:
            return run()
        with self.own_rates():
            return run()

    def own_rates(self) -> AbstractContextManager[None]:
        """Return a context in which the optimizers show their own rates, as a checkpoint must hold them."""
        return self._rates.lifted(self._host.optimizers)

    @property
    def needs_step(self) -> bool:
        """Whether updates must go through ``step`` even where the verdict comes before them."""
        return self._rates.is_active

    def keep_out_of_graphs(self) -> None:
        """Keep ``torch.compile`` from tracing the guard's own work, for steps that are made inside compiled code."""
        parts = {
            self: ("judge", "finish", "_lower_rates", "_restore_rates", "_run_window"),
            self._movers: ("before_step", "before_closure"),
            self._engine: ("stands_aside", "record_loss", "record_gradients", "retry"),
        }
        for part, names in parts.items():
            for name in names:
                setattr(part, name, torch.compiler.disable(getattr(part, name)))

    def _evaluate(self, optimizer: Optimizer, closure: Closure, results: list[Any]) -> Any:
        self._movers.before_closure(optimizer)
        self.is_in_closure = True
        try:
            result = closure()
        finally:
            self.is_in_closure = False
        results[:] = results or [result]
        if self.step_was_skipped and self._judged is optimizer:  # the closure has asked for the verdict itself
            raise Veto
        return result

    def _run_window(self, window: list[MicroBatch], run_again: RunAgain) -> None:
        for index in range(len(window)):
            if index:
                self._engine.record_gradients()
                self._engine.end_batch()
            run_again(window, index)

    def _lower_rates(self) -> None:
        if self._rates.is_active:
            self._rates.apply(self._host.optimizers)

    def _restore_rates(self) -> None:
        if not self._host.shows_lowered_rates:
            self._rates.lift()


class _SavedStep:
    """An optimizer's weights and state, copied where they are."""

    def __init__(self, optimizer: Optimizer) -> None:
        vault = Vault(on_cpu=False)
        self._weights, self._state = SavedTensors(parameters_of(optimizer), vault), SavedOptimizers([optimizer], vault)

    def restore(self) -> None:
        restore_all([self._weights, self._state])


class _EarlyMovers:
    """Recognises optimizers such as LBFGS, which move the weights before the verdict, so that a skip needs a copy.

    They require a ``closure`` argument, or have been seen to change a weight before they called it.
    """

    def __init__(self) -> None:
        self._moves_early: dict[int, bool] = {}
        self._version: int | None = None

    def before_step(self, optimizer: Optimizer) -> _SavedStep | None:
        """Save what the step will change, if this optimizer needs that."""
        self._version = None
        if type(optimizer) in (Adam, AdamW, RMSprop, SGD):
            return None
        self._version = _first_version(optimizer)
        if id(optimizer) not in self._moves_early:
            closure = inspect.signature(type(optimizer).step).parameters.get("closure")
            self._moves_early[id(optimizer)] = closure is not None and closure.default is inspect.Parameter.empty
        return _SavedStep(optimizer) if self._moves_early[id(optimizer)] else None

    def before_closure(self, optimizer: Optimizer) -> None:
        if self._version is not None and _first_version(optimizer) != self._version:
            self._moves_early[id(optimizer)] = True


def _first_version(optimizer: Optimizer) -> int:
    return next((version_of(parameter) for group in optimizer.param_groups for parameter in group["params"]), 0)
