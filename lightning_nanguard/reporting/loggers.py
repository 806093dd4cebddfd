"""Scalars, reports and pictures, in each experiment logger's own way."""

from collections.abc import Callable
from typing import Any, NamedTuple

from lightning_nanguard.reporting.text import markdown

ALERTS = "nanguard/alerts"
REPEATS = "nanguard/repeats"  # apart, since TensorBoard shows only a sample of a tag's texts, newest first
PICTURE = "nanguard/run_up"


class Alert(NamedTuple):
    tag: str
    report: str
    number: int
    picture: Callable[[], Any]
    """Returns RGB pixels or ``None``. Only those who can show a picture pay for drawing it."""


class Sink:
    """Any Lightning or Fabric logger."""

    def __init__(self, logger: Any) -> None:
        self.logger = logger

    def scalars(self, values: dict[str, float], step: int) -> None:
        self.logger.log_metrics(dict(values), step=step)

    def alert(self, alert: Alert, step: int) -> None:
        self.logger.save()


class SummaryWriterSink(Sink):
    _has_layout = False

    @property
    def writer(self) -> Any:
        return self.logger

    def scalars(self, values: dict[str, float], step: int) -> None:
        if not self._has_layout:
            self._has_layout = True
            charts = {
                "Loss": ["Multiline", ["nanguard/loss"]],
                "Gradient norm": ["Multiline", ["nanguard/grad_norm"]],
                "Dropped steps": ["Multiline", ["nanguard/(dropped_steps|skipped_steps|rollbacks)"]],
            }
            self.writer.add_custom_scalars({"NaNGuard": charts})
        for name, value in values.items():
            self.writer.add_scalar(name, value, step)

    def alert(self, alert: Alert, step: int) -> None:
        self.writer.add_text(alert.tag, markdown(alert.report), step)
        self.writer.flush()
        if (pixels := alert.picture()) is not None:
            self.writer.add_image(PICTURE, pixels, step, dataformats="HWC")
            self.writer.flush()


class TensorBoardSink(SummaryWriterSink):
    @property
    def writer(self) -> Any:
        return self.logger.experiment


class WandbSink(Sink):
    def alert(self, alert: Alert, step: int) -> None:
        self.logger.log_text(alert.tag, columns=["step", "report"], data=[[step, alert.report]], step=step)
        if (pixels := alert.picture()) is not None:
            self.logger.log_image(PICTURE, [pixels], step=step)


class MLflowSink(Sink):
    def alert(self, alert: Alert, step: int) -> None:
        client, run, name = self.logger.experiment, self.logger.run_id, f"{alert.tag}/{alert.number:04}-step-{step}"
        client.log_text(run, alert.report, f"{name}.txt")
        if (pixels := alert.picture()) is not None:
            client.log_image(run, pixels, f"{name}.png")


_SINKS = {"TensorBoardLogger": TensorBoardSink, "WandbLogger": WandbSink, "MLFlowLogger": MLflowSink}


def sink_for(logger: Any) -> Sink:
    # By name, since each logger exists in Fabric and under both of Lightning's import names.
    return next((_SINKS[kind.__name__] for kind in type(logger).__mro__ if kind.__name__ in _SINKS), Sink)(logger)
