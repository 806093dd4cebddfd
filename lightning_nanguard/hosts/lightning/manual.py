"""Manual optimization, where one batch may step several optimizers, or none, and the user steps the schedulers."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from lightning_nanguard._compat import lightning as compat
from lightning_nanguard._compat.patching import do_nothing
from lightning_nanguard.base.model import with_inner_optimizers
from lightning_nanguard.base.saved import restore_all
from lightning_nanguard.checks.window import MicroBatch
from lightning_nanguard.hosts.lightning.driver import Driver
from lightning_nanguard.rerun.sandbox import is_replaying
from lightning_nanguard.state.schedulers import HeldSchedulers

_CALLED_FROM_THE_STEP = ("on_loss", "on_gradients", "enter_step", "before_update", "complete_step", "drop_step")


class _StartAfresh(BaseException):
    """Leaves the user's step, which a repair wants run again from its start."""


class ManualDriver(Driver):
    """Drives the engine from inside the user's ``training_step``."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._is_in_batch = self._is_in_step = False
        self._closure_results: list[Any] = []
        self._held: dict[int, HeldSchedulers] = {}
        """By ``id(optimizer)``, the schedulers of each one whose step was dropped in this batch."""

    def install(self) -> None:
        # These run inside training_step, which may be compiled.
        for name in _CALLED_FROM_THE_STEP:
            setattr(self, name, torch.compiler.disable(getattr(self, name)))
        self.movers.before_closure = torch.compiler.disable(self.movers.before_closure)  # type: ignore[method-assign]
        super().install()
        for optimizer in self.host.optimizers:
            for stepper in with_inner_optimizers(optimizer):
                self.wrap(stepper, "step", partial(self._raw_step, optimizer))

    def on_batch_start(self) -> None:
        self._held.clear()
        super().on_batch_start()
        self.rates.lift()  # the user steps the schedulers, at any moment outside an update

    def on_batch_end(self) -> None:
        self._restore_schedulers()
        super().on_batch_end()

    def training_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._is_in_batch = True
        try:
            while True:
                with suppress(_StartAfresh):
                    return super().training_step(original, *args, **kwargs)
                self._is_in_step, self.counts_step = False, True
                self.loss_after_error()
        finally:
            self._is_in_batch = self._is_in_step = False
            self._restore_schedulers()

    def run_again(self, batches: list[MicroBatch], closure: Callable[[], Any]) -> None:
        self.second_run.begin(batches[-1])
        raise _StartAfresh

    def loss_after_error(self) -> None:
        """Finish what the step left half done."""
        compat.untoggle(self.host.module)
        compat.set_global_step(self.trainer, self.trainer.global_step)
        self.rates.lift()

    def on_loss(self, loss: torch.Tensor) -> None:
        if not self.engine.stands_aside():
            super().on_loss(loss)

    def on_gradients(self) -> None:
        if not self.engine.stands_aside():
            self.engine.record_gradients()

    def before_update(self, optimizer: Optimizer) -> None:
        if not self.engine.stands_aside():
            super().before_update(optimizer)

    def optimizer_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and self.engine.stands_aside():
            return original(*args, **kwargs)
        return super().optimizer_step(original, *args, **kwargs)

    def enter_step(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Callable[[], Any]:
        self._is_in_step, self._closure_results = True, []
        if id(optimizer) in self._held:
            self._held.pop(id(optimizer)).restore()
        self.rates.apply(self.host.optimizers)
        watched = super().enter_step(optimizer, closure)

        def remembered() -> Any:
            self._closure_results.append(watched())
            return self._closure_results[-1]

        return remembered

    def complete_step(self) -> None:
        super().complete_step()
        if not self.counts_step:
            self.host.raw_steps += 1
        self._after_step()

    def drop_step(self, optimizer: Optimizer | None) -> Any:
        """Drop the step, and return the closure's first result, as the optimizer would have."""
        result, rollbacks = next(iter(self._closure_results), None), self.host.rollbacks
        super().drop_step(optimizer)
        self._after_step()
        has_rolled_back = self.host.rollbacks > rollbacks
        for held in self.host.optimizers if has_rolled_back else [optimizer]:
            schedulers = [
                scheduler
                for scheduler, is_by_step in self.host.schedules
                if getattr(scheduler, "optimizer", None) is held and (is_by_step or not self.trainer.is_last_batch)
            ]
            self._held[id(held)] = HeldSchedulers(schedulers)
        return result

    def _after_step(self) -> None:
        self._is_in_step, self.counts_step, self._closure_results = False, True, []
        self.rates.lift()
        self.host.steps_in_batch += 1

    def _restore_schedulers(self) -> None:
        if self._held:
            restore_all(self._held.values())

    def _raw_step(self, optimizer: Optimizer, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Guard a step that fires none of Lightning's hooks: a raw optimizer's, or the inner one of a wrapper."""
        if self._is_in_step or not self._is_in_batch or is_replaying():
            return original(*args, **kwargs)
        closure = args[0] if args else kwargs.pop("closure", None)

        def step(optimizer: Optimizer, watched: Callable[[], Any]) -> Any:
            def checked() -> Any:
                result = watched()
                self.before_update(optimizer)
                return result

            if closure is not None:
                return original(checked, *args[1:], **kwargs)
            self.before_update(optimizer)
            return original(*args, **kwargs)

        self.counts_step = False
        return self.optimizer_step(step, optimizer, closure or do_nothing)
