"""The loggers of Lightning and Fabric, as sinks for the guard's scalars and alerts."""

from collections.abc import Callable
from typing import Any

from lightning_nanguard.reporting.loggers import PICTURE, Alert, Sink, SummaryWriterSink


class LoggerSink(Sink):
    """Any logger. It gets the scalars alone."""

    def scalars(self, values: dict[str, float], step: int) -> None:
        self.logger.log_metrics(dict(values), step=step)

    def alert(self, alert: Alert, step: int) -> None:
        self.logger.save()


class TensorBoardSink(SummaryWriterSink):
    """Writes through the ``SummaryWriter`` of a ``TensorBoardLogger``."""

    @property
    def writer(self) -> Any:
        return self.logger.experiment


class WandbSink(LoggerSink):
    """Sends reports as a table, and pictures as images."""

    def alert(self, alert: Alert, step: int) -> None:
        self.logger.log_text(alert.tag, columns=["step", "report"], data=[[step, alert.report]], step=step)
        if (pixels := alert.picture()) is not None:
            self.logger.log_image(PICTURE, [pixels], step=step)


class MLflowSink(LoggerSink):
    """Saves reports and pictures as artifacts."""

    def alert(self, alert: Alert, step: int) -> None:
        client, run, name = self.logger.experiment, self.logger.run_id, f"{alert.tag}/{alert.number:04}-step-{step}"
        client.log_text(run, alert.report, f"{name}.txt")
        if (pixels := alert.picture()) is not None:
            client.log_image(run, pixels, f"{name}.png")


_SINKS: dict[str, Callable[[Any], Sink]] = {
    "TensorBoardLogger": TensorBoardSink,
    "WandbLogger": WandbSink,
    "MLFlowLogger": MLflowSink,
}


def sink_for(logger: Any) -> Sink:
    """Return the sink that suits a logger."""
    # By name, since each logger exists in Fabric and under both of Lightning's import names.
    return next((_SINKS[kind.__name__] for kind in type(logger).__mro__ if kind.__name__ in _SINKS), LoggerSink)(logger)
