"""Clocks, statistics and result rows."""

import contextlib
import logging
import os
import platform
import random
import re
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import lightning
import torch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
HEADER = "| Work | Cost: median (95% interval) | Target |\n|---|---|---|"


class Row(NamedTuple):
    work: str
    measured: str
    target: str = ""
    holds: bool = True
    is_step_cost: bool = False
    """Whether it is a time that the guard adds to a healthy step. The docs show those first."""

    def __str__(self) -> str:
        return f"| {self.work} | {self.measured} | {self.target}{'' if self.holds else ': **missed**'} |"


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
    """Return the row of a time that is added to a step. It may be too small to tell from 0, but can't lie below."""
    (value, low, high), step = interval(float, added), statistics.median(plain)
    measured = f"{duration(value)} ({low * 1e3:.3g} to {high * 1e3:.3g}), {value / step:.1%} of a {duration(step)} step"
    if low <= 0 <= high:
        measured = f"too small to measure ({low * 1e3:.3g} to {high * 1e3:.3g} ms) in a {duration(step)} step"
    holds = high >= 0 and (share is None or value <= share * step)
    return Row(work, measured, "" if share is None else f"at most {share:.0%}", holds, is_step_cost=True)


def hardware() -> str:
    versions = f"torch {torch.__version__} and Lightning {lightning.__version__}"
    if DEVICE.type == "cuda":
        return f"Measured on one {torch.cuda.get_device_name()}, with {versions}."
    cpu = platform.machine()
    with contextlib.suppress(OSError, IndexError):
        cpu = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    return f"Measured on one thread of a CPU ({cpu}), with {versions}. **No GPU was measured.**"


def run_suites(suites: Sequence[Callable[[], Iterator[Row]]]) -> list[Row]:
    """Return the rows of some suites, and print each as it comes."""
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print(hardware(), "", HEADER, sep="\n")
    rows, start = [], os.getcwd()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for row in (row for suite in suites for row in suite()):
            rows.append(row)
            print(row, flush=True)
        os.chdir(start)
    logging.disable()  # each LoopGuard that had an incident would print its summary as the process ends
    return rows
