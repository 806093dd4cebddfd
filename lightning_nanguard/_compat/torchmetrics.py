"""Private torchmetrics names."""

from typing import Any

from torch import Tensor
from torchmetrics import Metric


class MetricState:
    """What a metric has accumulated so far."""

    def __init__(self, metric: Metric) -> None:
        self.metric = metric
        self.update_count = metric._update_count
        self.forward_cache = metric._forward_cache
        self.states: dict[str, Any] = {}
        for name in metric._defaults:
            state = getattr(metric, name)
            # Lists only grow, so their length is enough and the cost stays flat over an epoch.
            self.states[name] = state.clone() if isinstance(state, Tensor) else (state, len(state))

    def restore(self) -> None:
        for name, state in self.states.items():
            setattr(self.metric, name, state.clone() if isinstance(state, Tensor) else state[0][: state[1]])
        self.metric._update_count = self.update_count
        self.metric._forward_cache = self.forward_cache
        self.metric._computed = None

    def holds_nan(self) -> bool:
        """Say whether the live metric holds a NaN that may have come since the capture."""
        for name, state in self.states.items():
            live = getattr(self.metric, name)
            added = [live] if isinstance(live, Tensor) else live[state[1] :]
            if any(isinstance(item, Tensor) and item.isnan().any() for item in added):
                return True
        return False
