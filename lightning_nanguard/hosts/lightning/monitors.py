"""Warning of NaN in the metrics that steer a run."""

from collections.abc import Callable

import torch

from lightning_nanguard._compat import lightning as compat
from lightning_nanguard._compat.lightning import Trainer
from lightning_nanguard.base.model import ModelIndex
from lightning_nanguard.checks.poison import StateCheck
from lightning_nanguard.reporting.reporter import Reporter


def monitored_names(trainer: Trainer) -> set[str]:
    """Return the metrics that callbacks and schedulers watch."""
    watchers = (*trainer.callbacks, *trainer.lr_scheduler_configs)
    return {name for watcher in watchers if isinstance(name := getattr(watcher, "monitor", None), str)}


class MetricWatch:
    """Says once that a validation loss or a monitored metric is not finite."""

    def __init__(self, trainer: Trainer, model: ModelIndex, reporter: Reporter) -> None:
        self.trainer, self.model, self.reporter = trainer, model, reporter
        self.monitored = monitored_names(trainer)
        self._warned: set[str] = set()

    def after_validation(self) -> None:
        self._warn(self._nonfinite(lambda name: name in self.monitored or "loss" in name.lower()))

    def after_epoch(self) -> None:
        self._warn(self._nonfinite(self.monitored.__contains__))

    def _nonfinite(self, matters: Callable[[str], bool]) -> list[str]:
        logged = compat.callback_metrics(self.trainer)
        return [name for name, value in logged.items() if matters(name) and not torch.as_tensor(value).isfinite().all()]

    def _warn(self, names: list[str]) -> None:
        for name in (name for name in names if name not in self._warned):
            self._warned.add(name)
            is_poisoned = StateCheck(self.model).find() is not None
            self.reporter.nonfinite_metric(name, is_poisoned)
