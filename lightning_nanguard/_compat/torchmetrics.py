"""Private torchmetrics names."""

from typing import Any

from torch import Tensor
from torchmetrics import Metric

from lightning_nanguard.tensors import overwrite


class MetricState:
    """What a metric has accumulated so far."""

    def __init__(self, metric: Metric) -> None:
        self.metric = metric
        self.attributes = metric.__dict__.copy()
        self.contents: dict[str, Any] = {}
        for name in metric._defaults:
            state = getattr(metric, name)
            # A list's length is not enough to restore it, since a reset clears it in place.
            self.contents[name] = state.clone() if isinstance(state, Tensor) else list(state)

    def restore(self) -> None:
        # In place, since the metrics of a collection may share their states.
        for name, contents in self.contents.items():
            if isinstance(contents, Tensor):
                overwrite(self.attributes[name], contents)
            else:
                self.attributes[name][:] = contents
        vars(self.metric).update(self.attributes, _computed=None, training=self.metric.training)

    def holds_nan(self) -> bool:
        """Say whether the live metric holds a NaN that may have come since the capture."""
        for name, contents in self.contents.items():
            live = getattr(self.metric, name)
            added = [live] if isinstance(live, Tensor) else live[len(contents) :]
            if any(isinstance(item, Tensor) and item.isnan().any() for item in added):
                return True
        return False

    def was_used(self) -> bool:
        """Say whether the live metric was updated or reset since the capture."""
        same_states = all(getattr(self.metric, name) is self.attributes[name] for name in self.contents)
        return not same_states or self.metric._update_count != self.attributes["_update_count"]
