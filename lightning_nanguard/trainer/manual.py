"""Manual optimization, where one batch may step several optimizers, or none, and the user steps the schedulers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from lightning_nanguard.checks.failure import Failure
from lightning_nanguard.checks.window import MicroBatch
from lightning_nanguard.diagnosis.sandbox import is_replaying
from lightning_nanguard.incident import Incident
from lightning_nanguard.model import with_inner_optimizers
from lightning_nanguard.patches import do_nothing
from lightning_nanguard.recovery.learning_rates import hold_schedulers
from lightning_nanguard.trainer.driver import Driver, DropStep

MAX_WINDOW = 1024
_CALLED_FROM_THE_STEP = ("on_loss", "on_gradients", "enter_step", "before_update", "complete_step", "cancel_step")


class ManualDriver(Driver):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._micro: MicroBatch | None = None
        self._is_in_step = self._rolled_back = False
        self._closure_results: list[Any] = []
        self._held: dict[int, Callable[[], None]] = {}
        """For each optimizer whose step was dropped, takes back its schedulers' steps since."""

    def install(self) -> None:
        # These run inside training_step, which may be compiled.
        for name in _CALLED_FROM_THE_STEP:
            setattr(self, name, torch.compiler.disable(getattr(self, name)))
        self.movers.before_closure = torch.compiler.disable(self.movers.before_closure)  # type: ignore[method-assign]
        super().install()
        for optimizer in self.run.optimizers:
            for stepper in with_inner_optimizers(optimizer):
                self.wrap(self.patches, stepper, "step", partial(self._raw_step, optimizer))

    def on_batch_start(self) -> None:
        self._rolled_back = False
        self._held.clear()
        super().on_batch_start()
        self.rate_factor.lift()  # the user steps the schedulers, at any moment outside an update

    def training_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.run.takes_batch_idx = len(args) > 1
        self.engine.begin(args[0], self.run.position)
        self._micro = self.engine.window[-1]
        try:
            return original(*args, **kwargs)
        except Exception as error:
            self.engine.explain(error)
            raise
        finally:
            self._micro, self._is_in_step = None, False
            self._rewind_schedulers()

    def on_gradients(self) -> None:
        self.engine.record_gradients()

    def on_batch_end(self) -> None:
        window = self.engine.window
        if self.dropped:
            self.engine.undo.restore()
        if len(window) >= MAX_WINDOW:
            message = f"saw no optimizer step in {MAX_WINDOW} batches. It can't protect updates that are made by hand."
            self.engine.reporter.announce("no step", message)
            self.settle()
        elif any(micro.losses for micro in window):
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
        self._held.pop(id(optimizer), do_nothing)()
        self.apply_rate_factor()
        watched = super().enter_step(optimizer, closure)

        def remembered() -> Any:
            self._closure_results.append(watched())
            return self._closure_results[-1]

        return remembered

    def complete_step(self, optimizer: Optimizer) -> None:
        super().complete_step(optimizer)
        self.run.raw_steps += not self.counts_step
        self._after_step()

    def cancel_step(self, optimizer: Optimizer, failure: Failure | None) -> Any:
        """Return the closure's first result, as the optimizer would have."""
        result = next(iter(self._closure_results), None)
        super().cancel_step(optimizer, failure)
        self._after_step()
        for held in self.run.optimizers if self._rolled_back else [optimizer]:
            schedulers = [
                scheduler
                for scheduler, by_step in self.run.schedulers
                if getattr(scheduler, "optimizer", None) is held and (by_step or not self.trainer.is_last_batch)
            ]
            self._held[id(held)] = hold_schedulers(schedulers)
        return result

    def _after_step(self) -> None:
        self._is_in_step, self.counts_step, self._closure_results = False, True, []
        self.rate_factor.lift()
        self.run.steps_in_batch += 1
        if self._micro is not None and not self.engine.window:
            self.engine.continue_batch(self._micro)

    def drop(
        self, optimizer: Optimizer | None, failure: Failure | None, take_back: Callable[[], None] | None
    ) -> Incident | None:
        incident = super().drop(optimizer, failure, take_back)
        self._rolled_back |= incident is not None and incident.restored_step is not None
        return incident

    def undo_late_changes(self) -> None:
        self.engine.undo.restore_metrics(only_nonfinite=not self.dropped)
        self._rewind_schedulers()

    def _rewind_schedulers(self) -> None:
        for rewind in self._held.values():
            rewind()

    def _raw_step(self, optimizer: Optimizer, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Guard a step that fires none of Lightning's hooks: a raw optimizer's, or the inner one of a wrapper."""
        if self._is_in_step or self._micro is None or is_replaying():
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
