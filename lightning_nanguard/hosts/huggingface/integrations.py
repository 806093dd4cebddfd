"""The callbacks that ``report_to`` names, as sinks for the guard's scalars and alerts."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from lightning_nanguard._compat.patching import wrapped
from lightning_nanguard.reporting.loggers import PICTURE, Alert, Sink, SummaryWriterSink


class TensorBoardCallbackSink(SummaryWriterSink):
    """Writes through the ``SummaryWriter`` of a ``TensorBoardCallback``."""

    @property
    def writer(self) -> Any:
        return self.logger.tb_writer


class NextLogSink(Sink):
    """Any integration. It gets the scalars with the Trainer's next log, since some count each call as a step."""

    def __init__(self, logger: Any) -> None:
        super().__init__(logger)
        self._waiting: dict[str, float] = {}

    def scalars(self, values: dict[str, float], step: int) -> None:
        self._waiting |= values

    def alert(self, alert: Alert, step: int) -> None:
        pass

    def on_log(self, original: Callable[..., Any], *args: Any, logs: dict[str, Any], **kwargs: Any) -> Any:
        """Stand in for the integration's ``on_log``."""
        waiting, self._waiting = self._waiting, {}
        return original(*args, logs=logs | waiting, **kwargs)


class CallbackSink(Sink):
    """An integration that takes the step from the Trainer, and so can be called at any time."""

    def __init__(self, logger: Any, trainer: Any) -> None:
        super().__init__(logger)
        self.trainer = trainer

    def scalars(self, values: dict[str, float], step: int) -> None:
        trainer = self.trainer
        self.logger.on_log(trainer.args, trainer.state, trainer.control, model=trainer.model, logs=dict(values))


class WandbCallbackSink(CallbackSink):
    """Sends reports as a table, and pictures as images."""

    def alert(self, alert: Alert, step: int) -> None:
        wandb = sys.modules["wandb"]
        values = {alert.tag: wandb.Table(columns=["step", "report"], data=[[step, alert.report]])}
        if (pixels := alert.picture()) is not None:
            values[PICTURE] = wandb.Image(pixels)
        wandb.log(values | {"train/global_step": step})


class MLflowCallbackSink(CallbackSink):
    """Saves reports and pictures as artifacts."""

    def alert(self, alert: Alert, step: int) -> None:
        mlflow, name = sys.modules["mlflow"], f"{alert.tag}/{alert.number:04}-step-{step}"
        mlflow.log_text(alert.report, f"{name}.txt")
        if (pixels := alert.picture()) is not None:
            mlflow.log_image(pixels, f"{name}.png")


def sinks_of(trainer: Any, patches: ExitStack) -> list[Sink]:
    """Return a sink for each of a Trainer's integrations. They work until ``patches`` is closed."""
    sinks: list[Sink] = []
    for callback in trainer.callback_handler.callbacks:
        names = {kind.__name__ for kind in type(callback).__mro__ if "transformers.integrations" in kind.__module__}
        if "TensorBoardCallback" in names:
            sinks.append(TensorBoardCallbackSink(callback))
        elif "WandbCallback" in names:
            sinks.append(WandbCallbackSink(callback, trainer))
        elif "MLflowCallback" in names:
            sinks.append(MLflowCallbackSink(callback, trainer))
        elif names:
            sinks.append(sink := NextLogSink(callback))
            patches.enter_context(wrapped(callback, "on_log", sink.on_log))
    return sinks
