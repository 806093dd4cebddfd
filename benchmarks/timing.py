"""Clocks, statistics and result rows."""

import random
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


def differences(times: Sequence[float], baseline: Sequence[float]) -> list[float]:
    return [time - other for time, other in zip(times, baseline, strict=True)]


def interval(estimate: Callable[..., float], *series: Sequence[float]) -> tuple[float, float, float]:
    """Return `estimate(medians of the series)` and its 95% interval, from drawing the rounds again at random."""
    rng, rounds = random.Random(0), list(zip(*series, strict=True))

    def of(sample: list[tuple[float, ...]]) -> float:
        return estimate(*map(statistics.median, zip(*sample, strict=True)))

    estimates = sorted(of(rng.choices(rounds, k=len(rounds))) for _ in range(400))
    return of(rounds), estimates[10], estimates[-11]


def duration(time: float) -> str:
    return f"{time:.3g} s" if time >= 1 else f"{time * 1e3:.3g} ms"


def ratio(work: str, times: Sequence[float], baseline: Sequence[float], of: str, limit: float | None = None) -> Row:
    """Return the row of one median time over another, from the same rounds."""
    value, low, high = interval(lambda time, base: time / base, times, baseline)
    measured = f"{value:.2f} ({low:.2f} to {high:.2f}) times {of} ({duration(statistics.median(baseline))})"
    return Row(work, measured, "" if limit is None else f"at most {limit:g}", limit is None or value <= limit)


def cost(work: str, added: Sequence[float], plain: Sequence[float], share: float | None = None) -> Row:
    """Return the row of a time that is added to a step. An interval that reaches below 0 counts as a miss."""
    (value, low, high), step = interval(float, added), statistics.median(plain)
    measured = f"{duration(value)} ({low * 1e3:.3g} to {high * 1e3:.3g}), {value / step:.1%} of a {duration(step)} step"
    holds = low >= 0 and (share is None or value <= share * step)
    return Row(work, measured, "" if share is None else f"at most {share:.0%}", holds)
