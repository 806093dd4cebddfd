"""Manual optimization, where one batch may step several optimizers, or none."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch.optim import Optimizer

from lightning_nanguard.checks.failure import Failure
from lightning_nanguard.checks.window import MicroBatch
from lightning_nanguard.diagnosis.sandbox import is_replaying
from lightning_nanguard.incident import Incident
from lightning_nanguard.patches import do_nothing, patched
from lightning_nanguard.trainer.driver import Driver, DropStep

_CALLED_FROM_THE_STEP = (
    "on_loss",
    "on_gradients",
    "enter_step",
    "before_update",
    "complete_step",
    "cancel_step",
    "_before_raw_step",
    "_after_raw_step",
)


class ManualDriver(Driver):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.held_schedulers = ExitStack()
        self._micro: MicroBatch | None = None
        self._is_in_step = self._is_in_raw_step = self._rolled_back = False

    def install(self) -> None:
        # These run inside training_step, which may be compiled.
        for name in _CALLED_FROM_THE_STEP:
            setattr(self, name, torch.compiler.disable(getattr(self, name)))
        self.movers.before_closure = torch.compiler.disable(self.movers.before_closure)  # type: ignore[method-assign]
        super().install()
        for optimizer in self.run.optimizers:
            self.patches.callback(optimizer.register_step_pre_hook(self._before_raw_step).remove)
            self.patches.callback(optimizer.register_step_post_hook(self._after_raw_step).remove)

    def on_batch_start(self) -> None:
        self._rolled_back = False
        super().on_batch_start()
        self.rate_factor.lift()  # the user steps the schedulers, at any moment outside an update

    def training_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.run.takes_batch_idx = len(args) > 1
        self.engine.begin(args[0], self.run.position)
        self._micro = self.engine.window[-1]
        try:
            return original(*args, **kwargs)
        finally:
            self._micro = None
            self.held_schedulers.close()

    def on_gradients(self) -> None:
        self.engine.record_gradients()

    def on_batch_end(self) -> None:
        if self.dropped:
            self.engine.undo.restore()
        if not self.engine.window:
            return
        if any(micro.losses for micro in self.engine.window):
            self.engine.record_end()
        elif self.run.steps_in_batch:
            self.engine.close()
        else:
            self.settle()

    def before_update(self, optimizer: Optimizer) -> None:
        if self._rolled_back:  # the rest of this batch was computed with the abandoned weights
            raise DropStep(None)
        super().before_update(optimizer)

    def enter_step(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Callable[[], Any]:
        self._is_in_step, self.dropped = True, False
        self.apply_rate_factor()
        return super().enter_step(optimizer, closure)

    def complete_step(self, optimizer: Optimizer) -> None:
        super().complete_step(optimizer)
        self._after_step()

    def cancel_step(self, optimizer: Optimizer, failure: Failure | None) -> None:
        super().cancel_step(optimizer, failure)
        self._after_step()

    def _after_step(self) -> None:
        self._is_in_step = False
        self.rate_factor.lift()
        self.run.steps_in_batch += 1
        if self._micro is not None and not self.engine.window:
            self.engine.continue_batch(self._micro)

    def drop(
        self, optimizer: Optimizer | None, failure: Failure | None, take_back: Callable[[], None] | None
    ) -> Incident | None:
        incident = super().drop(optimizer, failure, take_back)
        self._rolled_back |= incident is not None and incident.restored_step is not None
        for scheduler, by_step in self.run.schedulers:
            is_own = self._rolled_back or getattr(scheduler, "optimizer", None) is optimizer
            if is_own and (by_step or not self.trainer.is_last_batch):
                self.held_schedulers.enter_context(patched(scheduler, step=do_nothing))
        return incident

    def undo_late_metrics(self) -> None:
        self.engine.undo.restore_metrics(only_nonfinite=not self.dropped)

    def _before_raw_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        """A raw optimizer fires none of Lightning's hooks and can't be cancelled, but without gradients it rests."""
        if self._is_in_step or self._micro is None or is_replaying() or not self._micro.losses:
            return
        self.dropped = False
        try:
            self.before_update(optimizer)
        except DropStep as drop:
            self.drop(optimizer, drop.failure, None)
        else:
            self.run.raw_steps += 1
            if self.engine.window:
                self.engine.accept(optimizer)
        self._closure_calls = 0
        self._is_in_raw_step = True

    def _after_raw_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if self._is_in_raw_step:
            self._is_in_raw_step = False
            self._after_step()
