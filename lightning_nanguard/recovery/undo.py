"""Taking back what a forward pass changed."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_nanguard._compat.torch import scale_of, tree_leaves
from lightning_nanguard._compat.torchmetrics import MetricState
from lightning_nanguard.checks.buffers import SavedBuffers
from lightning_nanguard.recovery.gradients import Gradients
from lightning_nanguard.run import Run
from lightning_nanguard.tensors import nonfinite_kind


class UndoPoint:
    """The buffers, metrics and module attributes at the start of an accumulation window."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.buffers = SavedBuffers(run.model)
        self.gradients = Gradients(run)
        self.attributes: list[tuple[nn.Module, dict[str, Any]]] = []
        self._metrics: list[MetricState] = []
        self._paused: list[MetricState] | None = None
        self._forget_logged: Callable[[bool], None] | None = None

    def capture(self) -> None:
        model = self.run.model
        self.buffers.capture()
        self.attributes = [(module, module.__dict__.copy()) for module in model.custom_modules]

    def capture_metrics(self) -> None:
        self._metrics = list(map(MetricState, self.run.model.metrics))
        self._forget_logged = self.run.capture_logged()
        self._paused = None

    def pause_metrics(self, ends_epoch: bool) -> None:
        self._paused = self._paused or [MetricState(state.metric) for state in self._metrics]
        if ends_epoch:
            self._forget_logged = None

    def resume_metrics(self) -> None:
        """Start afresh from each metric that was used during the pause."""
        if self._paused is not None:
            pairs = zip(self._metrics, self._paused, strict=True)
            self._metrics = [MetricState(state.metric) if paused.was_used() else state for state, paused in pairs]
            self._forget_logged = self._forget_logged or self.run.capture_logged()
            self._paused = None

    def drop_step(self, optimizer: Optimizer | None, take_back: Callable[[], None] | None) -> None:
        if take_back is not None:
            take_back()
        self.restore()
        self.gradients.clear(optimizer)
        scaler = self.run.scaler
        if scaler is not None and scale_of(scaler) is not None:
            scaler.update(scaler.get_scale())  # forgets this step, and keeps the scale

    def restore(self) -> None:
        self.buffers.restore()
        self.restore_metrics()
        # Counters and the like move on, but a carried state such as an RNN's would fail every later step.
        for module, before in self.attributes:
            for name, value in before.items():
                now = vars(module).get(name)
                if now is not value and _is_nan(now) and not _is_nan(value):
                    vars(module)[name] = value

    def rewind_for_replay(self) -> None:
        """Only for a sandbox, which brings the present back."""
        self.buffers.restore()
        for module, before in self.attributes:
            vars(module).update(before)
        for state in self._metrics:
            state.restore()

    def restore_metrics(self, only_nonfinite: bool = False) -> None:
        spoiled = (i for i, state in enumerate(self._metrics) if state.holds_nan())
        chosen = self.run.ranks.union(spoiled) if only_nonfinite else None
        for i, state in enumerate(self._metrics):
            if chosen is None or i in chosen:
                state.restore()
        if self._forget_logged is not None:
            self._forget_logged(only_nonfinite)


def _is_nan(value: object) -> bool:
    return any(isinstance(item, Tensor) and nonfinite_kind(item) == "NaN" for item in tree_leaves(value))
