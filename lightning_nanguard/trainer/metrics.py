"""The Trainer's metrics: showing the guard's counts there, and warning of NaN in the ones that steer a run."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_nanguard._compat import lightning as compat
from lightning_nanguard._compat.lightning import Trainer
from lightning_nanguard.engine import Engine


class MetricWatch:
    def __init__(self, trainer: Trainer, engine: Engine) -> None:
        self.trainer, self.engine = trainer, engine
        watchers = (*trainer.callbacks, *trainer.lr_scheduler_configs)
        self.monitored = {name for watcher in watchers if isinstance(name := getattr(watcher, "monitor", None), str)}
        self._is_monitored = any(name.startswith("nanguard/") for name in self.monitored)
        self._returned_loss: Tensor | None = None
        self._warned: set[str] = set()
        self.publish()

    def after_step(self) -> None:
        if self._is_monitored:
            self.publish()
        if self.engine.reporter.sinks and compat.should_log(self.trainer):
            self.engine.reporter.scalars(self.engine.scalars())

    def publish(self) -> None:
        """Write past ``self.log``, whose metrics would stall a GPU and be undone with the step."""
        ledger = self.engine.ledger
        if self._is_monitored or ledger.bad_steps:
            values = self.engine.scalars() if self._is_monitored else ledger.scalars()
            tensors = {name: torch.tensor(float(value), device="cpu") for name, value in values.items()}
            compat.callback_metrics(self.trainer).update(tensors)
        for name in ("nanguard/skipped_steps", "nanguard/rollbacks"):
            if count := ledger.scalars()[name]:
                compat.progress_bar_metrics(self.trainer)[name] = count

    def on_validation_output(self, output: Any) -> None:
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if isinstance(loss, Tensor) and loss.dim() == 0 and loss.is_floating_point():
            previous = self._returned_loss
            self._returned_loss = loss * 0 if previous is None else previous + loss.to(previous.device) * 0

    def after_validation(self) -> None:
        returned, self._returned_loss = self._returned_loss, None
        names = self._nonfinite(lambda name: name in self.monitored or "loss" in name.lower())
        if not names and not self._warned and returned is not None and not math.isfinite(returned):
            names = ["the loss that validation_step returns"]
        self._warn(names)

    def after_epoch(self) -> None:
        self._warn(self._nonfinite(self.monitored.__contains__))

    def _nonfinite(self, matters: Callable[[str], bool]) -> list[str]:
        logged = compat.callback_metrics(self.trainer)
        return [name for name, value in logged.items() if matters(name) and not torch.as_tensor(value).isfinite().all()]

    def _warn(self, names: list[str]) -> None:
        self._warned.update(names)
        if self.engine.responder.poison_is_known:
            cause = "The weights, buffers or optimizer state are non-finite too."
        else:
            cause = "The weights are healthy, so look at the data and at how it is computed."
        for name in names:
            message = f"found that {name} is NaN or Inf, which misleads EarlyStopping and ModelCheckpoint. {cause}"
            self.engine.reporter.announce(f"metric {name}", message)
