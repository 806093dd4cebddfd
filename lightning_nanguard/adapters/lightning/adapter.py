"""Translates a fit under automatic optimization into calls of the gate, and owns the patches on the Trainer.

Hooks can watch a step but not cancel it. So a veto raises out of the optimizer's closure, and a wrapper around
``strategy.optimizer_step`` catches that before anything is updated.

The ranks are not in step inside most callback hooks: a progress bar starts the collectives of synced metrics on rank
0 alone. So whatever may communicate runs from the loop's own methods, just before or after all the hooks.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_nanguard._compat import lightning as compat
from lightning_nanguard._compat.patching import do_nothing, patched, wrapped
from lightning_nanguard.adapters.lightning.clipping import SharedClipping
from lightning_nanguard.adapters.lightning.host import TrainerHost
from lightning_nanguard.adapters.lightning.retries import SecondRun
from lightning_nanguard.base.saved import is_in_signal_handler
from lightning_nanguard.checks.window import MicroBatch
from lightning_nanguard.engine.engine import Barrier, Engine
from lightning_nanguard.engine.session import Session


class LightningAdapter:
    """Takes a session through one ``fit``."""

    host_type, engine_type = TrainerHost, Engine

    def __init__(self, host: TrainerHost, session: Session, guard: object) -> None:
        self.host, self.session, self.guard, self.trainer = host, session, guard, host.trainer
        self.gate, self.engine, self.patches = session.gate, session.engine, session.patches
        self.second_run = SecondRun(host.trainer, guard)
        self.clipping = SharedClipping(host.trainer, guard)
        self.checkpoint_patch = ExitStack()
        self.is_interrupted = False
        self._training = host.trainer.state.stage
        """Comparing with this is much quicker than ``trainer.training``."""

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
        if not self.host.is_manual:
            self.patches.enter_context(wrapped(strategy, "backward", self.gate.surviving))
            self.host.clips_by_norm = self.clipping.is_possible()
        if self.host.clips_by_norm:
            self.wrap(self.trainer.precision_plugin, "clip_grad_by_norm", self.clipping.clip)
        self.patches.callback(self.host.close)
        self.patches.callback(self.second_run.end)

    def finish(self) -> None:
        self.checkpoint_patch.close()
        self.session.close(has_returned=not self.is_interrupted)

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
        if self.trainer.state.stage is self._training and self.guard in self.trainer.callbacks:
            self.host.steps_in_batch = 0
            self.gate.before_batch()
        original(*args, **kwargs)

    def _after_batch_hooks(self, original: Callable[[], None]) -> None:
        if self.trainer.state.stage is self._training and self.guard in self.trainer.callbacks:
            self.on_batch_end()
        original()

    def _at_barrier(self, reason: Barrier, original: Callable[[], Any]) -> Any:
        self.engine.barrier(reason)
        return original()

    def on_batch_end(self) -> None:
        if self.second_run.micro is not None:
            self.second_run.end()
        self.engine.end_batch()

    def training_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.host.takes_batch_idx = len(args) > 1
        if (again := self.second_run.micro) is not None:
            args = self.second_run.arguments(args)
        return self.gate.run_batch(args[0], partial(original, *args, **kwargs), again=again)

    def on_loss(self, loss: Tensor) -> None:
        self.engine.record_loss(loss)

    def on_gradients(self) -> None:
        if self.trainer.accumulate_grad_batches > 1 and compat.is_accumulating(self.trainer):
            self.engine.record_gradients()

    def before_update(self, optimizer: Optimizer) -> None:
        self.clipping.norms = self.gate.veto_if_bad(optimizer).device_norms

    def optimizer_step(
        self, original: Callable[..., Any], optimizer: Optimizer, closure: Any, *args: Any, **kwargs: Any
    ) -> Any:
        result = self.step(optimizer, lambda watched: original(optimizer, watched, *args, **kwargs), closure)
        if self.gate.step_was_skipped:
            compat.cancel_next_increment(self.trainer)
        return result

    def step(self, optimizer: Optimizer, do_step: Callable[[Any], Any], closure: Callable[[], Any]) -> Any:
        hook = compat.current_hook(self.host.module)

        def step_and_tidy(watched: Any) -> Any:
            try:
                return do_step(watched)
            finally:  # a veto leaves in the middle of a hook
                compat.set_current_hook(self.host.module, hook)
                self.clipping.norms = None

        return self.gate.step(optimizer, step_and_tidy, closure, partial(self.run_again, closure))

    def run_again(self, closure: Callable[[], Any], window: list[MicroBatch], index: int) -> None:
        """Run a batch of a repaired window. The last is only lined up, for the optimizer's closure."""
        self.second_run.begin(window[index])
        if index < len(window) - 1:
            with compat.without_gradient_sync(self.trainer):
                closure()

    def _update_schedulers(self, original: Callable[..., None], interval: str, *args: Any, **kwargs: Any) -> None:
        if not self.trainer.lr_scheduler_configs or self.guard not in self.trainer.callbacks:
            return original(interval, *args, **kwargs)
        self.gate.step_scheduler(partial(original, interval, *args, **kwargs), is_by_step=interval == "step")

    def _save_checkpoint(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with ExitStack() as stack:
            if self.is_interrupted:  # if saving fails, Lightning won't reach the hook that undoes the last patch
                stack.push(lambda error, *_: self.finish() if error else None)
            is_in_step = not self.is_interrupted and not is_in_signal_handler()  # with the other ranks
            if is_in_step:
                self.engine.barrier(Barrier.CHECKPOINT)
            stack.enter_context(self.gate.own_rates())
            if not is_in_step and not stack.enter_context(self.engine.emergency(goes_on=not self.is_interrupted)):
                self.session.reporter.warn("checkpoint", "wrote no checkpoint, since the state is non-finite.")
                # Only the write is left out, since the other ranks wait in the rest.
                stack.enter_context(patched(self.trainer.strategy, save_checkpoint=do_nothing))
            original(*args, **kwargs)
