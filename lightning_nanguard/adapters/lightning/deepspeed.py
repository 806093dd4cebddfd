"""DeepSpeed's engine owns the step and can't be vetoed, so the guard judges each step just after it."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_nanguard._compat import lightning as compat
from lightning_nanguard._compat.lightning import Trainer
from lightning_nanguard.adapters.lightning.adapter import LightningAdapter
from lightning_nanguard.adapters.lightning.host import LoaderTracker, TrainerHost
from lightning_nanguard.base.host import ForcedStep

LIMITS = (
    "runs under DeepSpeed, whose engine decides which steps to skip. The guard counts, reports and diagnoses those, "
    "undoes their buffers and metrics, and keeps NaN out of checkpoints. It can't roll back, drop a spike, drop a step "
    "that DeepSpeed applies, or keep the loss scale; on non-finite weights it raises."
)


def overflow_advice(config: Mapping[str, Any]) -> str | None:
    """Warn of a configuration under which DeepSpeed may apply non-finite steps."""
    bf16 = config.get("bf16") or config.get("bfloat16") or {}
    if bf16.get("enabled") and not bf16.get("check_grad_overflow"):
        return 'needs "check_grad_overflow": true under "bf16" in DeepSpeed\'s config, or bad steps may be applied.'
    return None


class DeepSpeedHost(TrainerHost):
    """A Trainer whose model and optimizer belong to DeepSpeed's engine."""

    can_roll_back = False
    can_survive_errors = False
    why_no_second_run = "this strategy can't run a step again"

    def __init__(self, trainer: Trainer, loaders: LoaderTracker) -> None:
        super().__init__(trainer, loaders)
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


class DeepSpeedAdapter(LightningAdapter):
    """Lets DeepSpeed make each step, and then tells the gate what it did."""

    host_type = DeepSpeedHost
    host: DeepSpeedHost

    def install(self) -> None:
        super().install()
        self.session.reporter.announce("deepspeed", LIMITS)
        if advice := overflow_advice(self.host.deepspeed.config):
            self.session.reporter.announce("overflow", advice)

    def on_gradients(self) -> None:
        pass

    def before_update(self, optimizer: Optimizer) -> None:
        pass

    def optimizer_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        deepspeed = self.host.deepspeed
        ends_window = deepspeed.is_gradient_accumulation_boundary()
        result = original(*args, **kwargs)
        if ends_window:
            norm = deepspeed.get_global_grad_norm()
            scale = deepspeed.optimizer.loss_scale if deepspeed.fp16_enabled() else 1.0
            forced = ForcedStep(deepspeed.was_step_applied(), math.nan if norm is None else float(norm), scale)
            is_counted = not compat.is_accumulating(self.trainer)
            self.gate.judge(None, forced=forced)
            self.gate.finish()
            if self.gate.step_was_skipped and is_counted:
                compat.cancel_next_increment(self.trainer)
        return result
