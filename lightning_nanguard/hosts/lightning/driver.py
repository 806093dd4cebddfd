"""Translates a fit under automatic optimization into the engine's verbs, and owns the patches on the Trainer.

Hooks can watch a step but not cancel it. So a veto raises out of the optimizer's closure, and a wrapper around
``strategy.optimizer_step`` catches that before anything is updated.

The ranks are not in step inside most callback hooks: a progress bar starts the collectives of synced metrics on rank
0 alone. So whatever may communicate runs from the loop's own methods, just before or after all the hooks.
"""

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from lightning_nanguard._compat import lightning as compat
from lightning_nanguard._compat.patching import do_nothing, patched, wrapped
from lightning_nanguard.base.saved import is_in_signal_handler, restore_all
from lightning_nanguard.checks.window import MicroBatch
from lightning_nanguard.engine.engine import Barrier, Engine
from lightning_nanguard.hosts.lightning.clipping import SharedClipping
from lightning_nanguard.hosts.lightning.retries import SecondRun
from lightning_nanguard.hosts.lightning.trainer_host import TrainerHost
from lightning_nanguard.recovery.learning_rates import RateFactor
from lightning_nanguard.reporting.reporter import Reporter
from lightning_nanguard.state.early_movers import EarlyMovers


class Veto(BaseException):
    """Leaves an optimizer's step. It is no ``Exception``, so that the user's own handlers let it through."""


class Driver:
    """Drives the engine through one ``fit``."""

    host_type = TrainerHost

    def __init__(self, host: TrainerHost, engine: Engine, rates: RateFactor, reporter: Reporter, guard: object) -> None:
        self.host, self.engine, self.rates, self.reporter, self.guard = host, engine, rates, reporter, guard
        self.trainer = host.trainer
        self.movers = EarlyMovers()
        self.second_run = SecondRun(host.trainer, guard)
        self.clipping = SharedClipping(host.trainer, guard)
        self.patches = ExitStack()
        self.checkpoint_patch = ExitStack()
        self.is_interrupted = False
        self.dropped = False
        """Whether this batch's latest optimizer step was dropped."""
        self.counts_step = True
        """Whether Lightning adds the running optimizer step to ``global_step``."""
        self._hook: str | None = None

    def install(self) -> None:
        strategy, loop = self.trainer.strategy, compat.loop_methods(self.trainer)
        self.wrap(strategy, "training_step", self.training_step)
        self.wrap(strategy, "optimizer_step", self.optimizer_step)
        # These run on every step, and look for the Tuner themselves, which is quicker than `wrap`.
        self.patches.enter_context(wrapped(*compat.scheduler_updates(self.trainer), self._update_schedulers))
        self.patches.enter_context(wrapped(*loop.before_batch, self._before_batch_hooks))
        self.patches.enter_context(wrapped(*loop.after_batch, self._after_batch_hooks))
        self.wrap(*loop.before_validation, partial(self._at_barrier, Barrier.VALIDATION))
        self.wrap(*loop.before_epoch_end, partial(self._at_barrier, Barrier.EPOCH_END))
        self.wrap(*loop.before_train_end, partial(self._at_barrier, Barrier.END))
        self.wrap(self.trainer, "save_checkpoint", self._save_checkpoint, self.checkpoint_patch)
        if not self.host.steps_freely:
            self.patches.enter_context(wrapped(strategy, "backward", self._surviving))
            self.host.clips_by_norm = self.clipping.is_possible()
        if self.host.clips_by_norm:
            self.wrap(self.trainer.precision_plugin, "clip_grad_by_norm", self.clipping.clip)
        self.patches.callback(self.host.close)
        self.patches.callback(self.second_run.end)

    def uninstall(self) -> None:
        self.patches.close()
        self.checkpoint_patch.close()

    def finish(self) -> None:
        self.uninstall()
        self.engine.close()

    def interrupt(self) -> None:
        """Undo the patches. The one on checkpoints waits for ModelCheckpoint, whose ``on_exception`` comes later."""
        self.is_interrupted = True
        self.patches.close()

        def finish(original: Callable[..., None], exception: BaseException) -> None:
            self.finish()
            original(exception)

        self.checkpoint_patch.enter_context(wrapped(self.trainer.strategy, "on_exception", finish))

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any], stack: ExitStack | None = None) -> None:
        guard, trainer = self.guard, self.trainer

        def dispatch(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            # The Tuner runs a loop of its own, for which it takes the callbacks away but not the patches.
            return wrapper(original, *args, **kwargs) if guard in trainer.callbacks else original(*args, **kwargs)

        (stack or self.patches).enter_context(wrapped(owner, name, dispatch))

    def _before_batch_hooks(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if self.trainer.training and self.guard in self.trainer.callbacks:
            self.on_batch_start()
        original(*args, **kwargs)

    def _after_batch_hooks(self, original: Callable[[], None]) -> None:
        if self.trainer.training and self.guard in self.trainer.callbacks:
            self.on_batch_end()
        original()

    def _at_barrier(self, reason: Barrier, original: Callable[[], Any]) -> Any:
        self.engine.barrier(reason)
        return original()

    def on_batch_start(self) -> None:
        self.dropped, self.host.steps_in_batch = False, 0
        self.engine.barrier(Barrier.BATCH)
        if self.rates.is_active:
            self.rates.apply(self.host.optimizers)

    def on_batch_end(self) -> None:
        if self.second_run.micro is not None:
            self.second_run.end()
        self.engine.end_batch()

    def training_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.host.takes_batch_idx = len(args) > 1
        if (again := self.second_run.micro) is not None:
            args = self.second_run.arguments(args)
        self.engine.begin_batch(args[0], again=again)
        return self._surviving(original, *args, **kwargs)

    def _surviving(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run a forward or backward pass. An error that is only a bad step becomes a NaN loss."""
        try:
            return original(*args, **kwargs)
        except Exception as error:
            if not self.engine.record_error(error):
                raise
        return self.loss_after_error()

    def loss_after_error(self) -> Any:
        return torch.full((), math.nan, device=self.host.model.device, requires_grad=True)

    def on_loss(self, loss: torch.Tensor) -> None:
        self.engine.record_loss(loss)

    def on_gradients(self) -> None:
        if self.trainer.accumulate_grad_batches > 1 and compat.is_accumulating(self.trainer):
            self.engine.record_gradients()

    def before_update(self, optimizer: Optimizer) -> None:
        verdict = self.engine.before_update(optimizer)
        if not verdict.is_allowed:
            raise Veto
        self.clipping.norms = verdict.device_norms
        if self.rates.is_active:
            self.rates.apply(self.host.optimizers)

    def optimizer_step(
        self, original: Callable[..., Any], optimizer: Optimizer, closure: Any, *args: Any, **kwargs: Any
    ) -> Any:
        while True:
            watched_closure = self.enter_step(optimizer, closure)
            try:
                result = original(optimizer, watched_closure, *args, **kwargs)
            except Veto:
                compat.set_current_hook(self.host.module, self._hook)
            else:
                self.complete_step()
                return result
            batches = self.engine.retry()
            if not batches:
                return self.drop_step(optimizer)
            restore_all([self.host.early_moves])
            self.run_again(batches, closure)

    def run_again(self, batches: list[MicroBatch], closure: Callable[[], Any]) -> None:
        """Run all but the last batch of a repaired window, and line the last up for the optimizer's closure."""
        for micro in batches[:-1]:
            self.second_run.begin(micro)
            with compat.without_gradient_sync(self.trainer):
                closure()
            self.engine.record_gradients()
            self.engine.end_batch()
        self.second_run.begin(batches[-1])

    def enter_step(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Callable[[], Any]:
        self._hook = compat.current_hook(self.host.module)
        if not self.movers.may_move_early(optimizer):
            return closure
        self.host.early_moves = self.movers.before_step(optimizer)

        def watched() -> Any:
            self.movers.before_closure(optimizer)
            return closure()

        return watched

    def complete_step(self) -> None:
        self.clipping.norms = None
        self.engine.after_update()

    def drop_step(self, optimizer: Optimizer | None) -> Any:
        """Put Lightning's own books as they were before the step, and let the engine undo the rest."""
        self.dropped = True
        compat.set_global_step(self.trainer, self.trainer.global_step)
        self.engine.after_update()
        if self.counts_step:
            compat.cancel_next_increment(self.trainer)

    def _update_schedulers(self, original: Callable[..., None], interval: str, *args: Any, **kwargs: Any) -> None:
        if not (self.dropped or self.rates.is_active) or self.guard not in self.trainer.callbacks:
            return original(interval, *args, **kwargs)
        if interval == "step" and self.dropped:
            return None
        with self.rates.lifted(self.host.optimizers):
            return original(interval, *args, **kwargs)

    def _save_checkpoint(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with ExitStack() as stack:
            if self.is_interrupted:  # if saving fails, Lightning won't reach the hook that undoes the last patch
                stack.push(lambda error, *_: self.finish() if error else None)
            if not self.is_interrupted and not is_in_signal_handler():
                self.engine.barrier(Barrier.CHECKPOINT)
                stack.enter_context(self.rates.lifted(self.host.optimizers))
            else:
                stack.enter_context(self.rates.lifted(self.host.optimizers))
                if not stack.enter_context(self.engine.emergency(goes_on=not self.is_interrupted)):
                    self.reporter.warn("checkpoint", "wrote no checkpoint, since the state is non-finite.")
                    # Only the write is left out, since the other ranks wait in the rest.
                    stack.enter_context(patched(self.trainer.strategy, save_checkpoint=do_nothing))
            original(*args, **kwargs)
