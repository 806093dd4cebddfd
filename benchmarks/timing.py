"""Clocks and result rows."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class Row(NamedTuple):
    work: str
    measured: str
    target: str = ""
    holds: bool = True


def now() -> float:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds(function: Callable[[], object]) -> float:
    start = now()
    function()
    return now() - start


def paired(rounds: int, *functions: Callable[[], object]) -> list[list[float]]:
    """Time the functions in turn, again and again, so that a busy machine slows them all alike."""
    for function in functions:
        function()
    return [list(times) for times in zip(*([seconds(f) for f in functions] for _ in range(rounds)), strict=True)]


def ratio(work: str, times: Sequence[float], baseline: Sequence[float], of: str, limit: float | None = None) -> Row:
    """The median and quartiles of `times` over the baseline.

    Paired rounds are divided one by one, which cancels a machine that changes speed. A baseline that is itself a
    noisy difference can come near 0, so then each time is divided by its median.
    """
    base = statistics.median(baseline)
    is_paired = len(times) == len(baseline) and min(baseline) > base / 2
    ratios = [time / other for time, other in zip(times, baseline if is_paired else [base] * len(times), strict=True)]
    low, median, high = statistics.quantiles(ratios, n=4, method="inclusive")
    duration = f"{base:.3g} s" if base >= 1 else f"{base * 1e3:.3g} ms"
    measured = f"{median:.2f} ({low:.2f} to {high:.2f}) times {of} ({duration})"
    return Row(work, measured, "" if limit is None else f"at most {limit:g}", limit is None or median <= limit)
