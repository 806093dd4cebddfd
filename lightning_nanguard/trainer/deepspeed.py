"""DeepSpeed's engine owns the step and can't be vetoed, so the guard judges each step just after it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_nanguard._compat import lightning as compat
from lightning_nanguard._compat.lightning import Trainer
from lightning_nanguard.checks.failure import Failure
from lightning_nanguard.trainer.driver import Driver
from lightning_nanguard.trainer.run import TrainerRun

LIMITS = (
    "runs under DeepSpeed, whose engine decides which steps to skip. The guard counts, reports and diagnoses those, "
    "undoes their buffers and metrics, and keeps NaN out of checkpoints. It can't roll back, drop a spike, drop a step "
    "that DeepSpeed applies, or keep the loss scale; on non-finite weights it raises."
)


class DeepSpeedRun(TrainerRun):
    can_roll_back = False

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer)
        self.deepspeed = trainer.strategy.model
        self.training_step = self._step_past_the_engine

    @property
    def optimizers(self) -> Sequence[Optimizer]:
        return [self.deepspeed.basic_optimizer]

    def _step_past_the_engine(self, *args: Any) -> Any:
        with self.trainer.precision_plugin.train_step_context():
            return self.module.training_step(*args)

    def backward_in_replay(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """Leave out the accumulation into ``.grad``, on which DeepSpeed's hooks would leak into the next step."""
        if self.model.is_sharded:
            raise RuntimeError("ZeRO stage 3 can replay only the forward pass")
        parameters = [parameter for parameter in self.model.parameters.values() if parameter.requires_grad]
        for parameter, gradient in zip(
            parameters, torch.autograd.grad(loss, parameters, allow_unused=True), strict=True
        ):
            parameter.grad = gradient


class DeepSpeedDriver(Driver):
    run_type = DeepSpeedRun
    run: DeepSpeedRun

    def install(self) -> None:
        super().install()
        self.engine.reporter.announce("deepspeed", LIMITS)

    def on_gradients(self) -> None:
        pass

    def before_update(self, optimizer: Optimizer) -> None:
        pass

    def optimizer_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        deepspeed, engine = self.run.deepspeed, self.engine
        ends_window = deepspeed.is_gradient_accumulation_boundary()
        result = original(*args, **kwargs)
        if not ends_window:
            return result
        failure, was_applied = engine.check(None), deepspeed.was_step_applied()
        assert engine.reading is not None
        norm = deepspeed.get_global_grad_norm()
        engine.reading.grad_norm = math.nan if norm is None else float(norm)
        if failure is None and not was_applied:
            failure = self._bad_gradients()
        if failure is None:
            engine.accept(None, has_updated=True)
        elif was_applied or not self.changes_run:
            engine.reject(None, replace(failure, was_applied=was_applied))
        else:
            compat.set_global_step(self.trainer, self.trainer.global_step)
            self.drop(None, failure, None)
            if not compat.is_accumulating(self.trainer):
                compat.cancel_next_increment(self.trainer)
        return result

    def _bad_gradients(self) -> Failure | None:
        """Only DeepSpeed saw them, so only a replay can tell the micro-batch, or a fault from calibration."""
        deepspeed = self.run.deepspeed
        summary = "DeepSpeed found non-finite gradients although the loss is finite"
        failure = Failure(check="gradient", summary=summary, index=len(self.engine.window) - 1)
        return self.engine.confirm(None, failure, deepspeed.optimizer.loss_scale if deepspeed.fp16_enabled() else 1.0)
