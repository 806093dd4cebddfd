"""Drives the engine from inside a fit, and owns every patch on the Trainer.

Hooks can watch a step but not cancel it. So the check raises out of the optimizer's closure, and a wrapper around
``strategy.optimizer_step`` catches that before anything is updated.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_nanguard._compat import lightning as compat
from lightning_nanguard._compat.torch import unscales_in_step
from lightning_nanguard.checks.failure import Failure
from lightning_nanguard.engine import Engine
from lightning_nanguard.incident import Incident
from lightning_nanguard.patches import Wrapper, patched
from lightning_nanguard.recovery.closures import EarlyMovers
from lightning_nanguard.trainer.run import TrainerRun


class DropStep(BaseException):
    """It is no ``Exception``, so that an optimizer's or a module's own handlers let it through."""

    def __init__(self, failure: Failure | None) -> None:
        self.failure = failure


class Driver:
    """For automatic optimization."""

    run_type = TrainerRun

    def __init__(self, run: TrainerRun, engine: Engine, guard: object) -> None:
        self.run, self.engine, self.trainer = run, engine, run.trainer
        self.guard = guard
        self.rate_factor = engine.ledger.rate_factor
        self.changes_run = engine.options.action != "warn"
        self.movers = EarlyMovers()
        self.patches = ExitStack()
        self.checkpoint_patch = ExitStack()
        self.batch_patches = ExitStack()
        self.is_interrupted = False
        self.dropped = False
        """Whether this batch's latest optimizer step was dropped."""
        self.counts_step = True
        """Whether Lightning adds the running optimizer step to ``global_step``."""
        self._watches_schedulers = False
        self._closure_calls = 0
        self._hook: str | None = None
        self._take_back: Callable[[], None] | None = None

    def install(self) -> None:
        strategy = self.trainer.strategy
        self.wrap(self.patches, strategy, "training_step", self.training_step)
        self.wrap(self.patches, strategy, "optimizer_step", self.optimizer_step)
        self.wrap(self.checkpoint_patch, self.trainer, "save_checkpoint", self._save_checkpoint)
        self.patches.callback(self.run.close)
        self.patches.callback(self.batch_patches.close)

    def _watch_schedulers(self) -> None:
        """A healthy run never needs this patch, so it goes in on first use."""
        owner, name = compat.scheduler_updates(self.trainer)
        if not self._watches_schedulers:
            self._watches_schedulers = True
            self.wrap(self.patches, owner, name, self._update_schedulers)

    def uninstall(self) -> None:
        self.patches.close()
        self.checkpoint_patch.close()

    def finish(self) -> None:
        self.uninstall()
        self.engine.responder.snapshots.clear()  # gigabytes must not wait for the garbage collector

    def interrupt(self) -> None:
        """Undo the patches. The one on checkpoints waits for ModelCheckpoint, whose ``on_exception`` comes later."""
        self.is_interrupted = True
        self.patches.close()
        strategy = self.trainer.strategy
        on_exception = strategy.on_exception

        def finish(exception: BaseException) -> None:
            self.finish()
            on_exception(exception)

        self.checkpoint_patch.enter_context(patched(strategy, on_exception=finish))

    def wrap(self, stack: ExitStack, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        original, guard, trainer = getattr(owner, name), self.guard, self.trainer

        def dispatch(*args: Any, **kwargs: Any) -> Any:
            # The Tuner runs a loop of its own, for which it takes the callbacks away but not the patches.
            return wrapper(original, *args, **kwargs) if guard in trainer.callbacks else original(*args, **kwargs)

        stack.enter_context(patched(owner, **{name: Wrapper(original, dispatch)}))

    def on_batch_start(self) -> None:
        self.dropped = False
        self.run.steps_in_batch = 0
        if self.engine.needs_preparing():
            self.engine.prepare(self.run.position)
        self.engine.watch_metrics()
        self.apply_rate_factor()

    def apply_rate_factor(self) -> None:
        if self.rate_factor.value != 1.0:
            self._watch_schedulers()
            self.rate_factor.apply(self.run.optimizers)

    def training_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.run.takes_batch_idx = len(args) > 1
        if self._closure_calls:  # the optimizer evaluates the same batch again
            del self.engine.window[-1:]
        self.engine.begin(args[0], self.run.position)
        try:
            return original(*args, **kwargs)
        except Exception as error:
            self.engine.explain(error)
            raise

    def on_loss(self, loss: Tensor) -> None:
        self.engine.record_loss(loss)

    def on_gradients(self) -> None:
        if self.trainer.accumulate_grad_batches > 1 and compat.is_accumulating(self.trainer):
            self.engine.record_gradients()

    def on_batch_end(self) -> None:
        if not self.engine.window:
            return
        if compat.runs_forward_only(self.trainer):
            self.settle()
        else:
            self.engine.record_end()

    def on_epoch_end(self) -> None:
        if self.run.upcoming is None:  # now, since averaging callbacks overwrite the weights in on_train_end
            self.settle()
            self.verify()
        self.engine.pause_metrics(ends_epoch=True)

    def settle(self) -> None:
        """Judge a window that no optimizer step will end."""
        if self.engine.window:
            failure = self.engine.check(None)
            if failure is None:
                self.engine.accept(None, has_updated=False)
            else:
                self.engine.reject(None, failure)

    def before_update(self, optimizer: Optimizer) -> None:
        if self.run.is_stopped or self.engine.is_void:
            raise DropStep(None)
        if not self.engine.window:
            return
        self._closure_calls += 1
        failure = self.engine.check(optimizer, still_scaled=unscales_in_step(optimizer))
        if failure is not None and self.changes_run:
            raise DropStep(failure)
        if failure is not None:
            self.engine.reject(optimizer, failure)
        self.apply_rate_factor()

    def optimizer_step(
        self, original: Callable[..., Any], optimizer: Optimizer, closure: Any, *args: Any, **kwargs: Any
    ) -> Any:
        watched_closure = self.enter_step(optimizer, closure)
        try:
            result = original(optimizer, watched_closure, *args, **kwargs)
        except DropStep as drop:
            failure = drop.failure
        else:
            self.complete_step(optimizer)
            return result
        return self.cancel_step(optimizer, failure)

    def enter_step(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Callable[[], Any]:
        self._closure_calls = 0
        self._hook = compat.current_hook(self.run.module)
        if not self.changes_run or self.movers.never_moves_early(optimizer):
            return closure
        self._take_back = self.movers.before_step(optimizer)

        def watched() -> Any:
            self.movers.before_closure(optimizer)
            return closure()

        return watched

    def complete_step(self, optimizer: Optimizer) -> None:
        self._closure_calls, self._take_back = 0, None
        if self.engine.window:
            self.engine.accept(optimizer)

    def cancel_step(self, optimizer: Optimizer, failure: Failure | None) -> Any:
        take_back, self._take_back, self._closure_calls = self._take_back, None, 0
        compat.set_current_hook(self.run.module, self._hook)
        compat.set_global_step(self.trainer, self.trainer.global_step)
        self.drop(optimizer, failure, take_back)
        if self.counts_step:
            compat.cancel_next_increment(self.trainer)

    def drop(
        self, optimizer: Optimizer | None, failure: Failure | None, take_back: Callable[[], None] | None
    ) -> Incident | None:
        self.dropped = True
        self._watch_schedulers()
        self._undo_after_batch_end()
        if failure is not None:
            return self.engine.reject(optimizer, failure, take_back)
        self.engine.discard(optimizer, take_back)
        return None

    def _undo_after_batch_end(self) -> None:
        """Modules and callbacks also log from ``on_train_batch_end``, and the module's hook runs last."""
        hook = self.run.module.on_train_batch_end

        def undo_again(*args: Any, **kwargs: Any) -> None:
            self.batch_patches.close()
            hook(*args, **kwargs)
            self.undo_late_changes()

        self.batch_patches.close()
        self.batch_patches.enter_context(patched(self.run.module, on_train_batch_end=Wrapper(hook, undo_again)))

    def undo_late_changes(self) -> None:
        self.engine.undo.restore_metrics()

    def _update_schedulers(self, original: Callable[..., None], interval: str, *args: Any, **kwargs: Any) -> None:
        if interval == "step" and self.dropped:
            return
        with self.rate_factor.lifted(self.run.optimizers):
            original(interval, *args, **kwargs)

    def verify(self) -> None:
        self.engine.verify(self.run.upcoming)

    def _save_checkpoint(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        try:
            if not self.is_interrupted:
                self.verify()
            elif self.changes_run and not self.engine.rescue():
                self.engine.reporter.announce("checkpoint", "wrote no checkpoint, since the state is non-finite.")
                return
            with self.rate_factor.lifted(self.run.optimizers):
                original(*args, **kwargs)
        except BaseException:
            if self.is_interrupted:  # Lightning won't reach the hook that would undo the last patch
                self.finish()
            raise
