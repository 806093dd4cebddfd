"""Private torchmetrics names."""

from collections.abc import Iterable, Mapping
from typing import Any

from torchmetrics import Metric

__all__ = ["Metric"]


def state_names(metric: Metric) -> Iterable[str]:
    """Return the names of the attributes in which a metric accumulates."""
    return metric._defaults


def update_count(attributes: Mapping[str, Any]) -> int:
    """Return the number of updates, given a metric's ``vars``."""
    return attributes["_update_count"]


def forget_result(metric: Metric) -> None:
    """Make the next ``compute`` start from the states, and not from its cache."""
    metric._computed = None
