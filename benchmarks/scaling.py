"""Whether the guard's time and memory grow faster than the job, at ten times its usual size."""

import dataclasses
import itertools
import statistics
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from benchmarks.timing import Row, seconds
from lightning_nanguard import LoopGuard

# Ten times the job may cost ten times as much, plus what the processor's caches make of that.
LIMIT = 13
_FOLDERS = itertools.count()


def train(model: nn.Module, loss_fn: Callable[[Any], torch.Tensor], batches: list[Any], bad_steps: int = 1) -> None:
    guard = LoopGuard(model, torch.optim.SGD(model.parameters()), dirpath=f"memory://scaling/{next(_FOLDERS)}")
    for batch in batches:
        model.zero_grad()
        guard.backward(loss_fn, batch)
    assert (guard.state_dict()["bad_steps"], guard.incidents[0].bundle is None) == (bad_steps, False)


def modules(count: int) -> None:
    experts = nn.ModuleList(nn.Linear(4, 4) for _ in range(count))
    train(experts, lambda x: experts[0](x.log()).mean(), [torch.ones(2, 4), -torch.ones(2, 4)])


def graph_depth(steps: int) -> None:
    cell = nn.RNNCell(2, 2)

    def loss_fn(mask: torch.Tensor) -> torch.Tensor:
        state = None
        for _ in range(steps):
            state = cell(torch.ones(1, 2), state)
        return (state.square() * mask).sum().sqrt()

    train(cell, loss_fn, [torch.ones(()), torch.zeros(())])


@dataclasses.dataclass(eq=False)
class Node:
    parent: Any
    children: list[Any]


def batch_objects(count: int) -> None:
    def batch(value: float) -> dict[str, Any]:
        root = Node(None, [])
        root.children += [Node(root, []) for _ in range(count)]
        return {"x": torch.full((2, 4), value), "tree": root}

    model = nn.Linear(4, 1)
    train(model, lambda batch: model(batch["x"].log()).mean(), [batch(1.0), batch(-1.0)])


def incidents(count: int) -> None:
    model = nn.Linear(4, 1)
    train(model, lambda x: model(x).mean(), [torch.ones(2, 4), torch.full((2, 4), torch.nan)] * count, count)


def peak_bytes(job: Callable[[], None]) -> int:
    """Return the most memory that Python objects took. Tensors are measured by the diagnosis benchmark."""
    tracemalloc.start()
    job()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def scaling() -> Iterator[Row]:
    for job, usual in ((modules, 200), (graph_depth, 500), (batch_objects, 1000), (incidents, 200)):
        jobs = [partial(job, usual), partial(job, 10 * usual)]
        small, large = (statistics.median(seconds(run) for _ in range(3)) for run in jobs)
        memory = peak_bytes(jobs[1]) / peak_bytes(jobs[0])
        yield Row(
            f"A failing run with ten times the {job.__name__.replace('_', ' ')} ({usual:,} to {10 * usual:,})",
            f"{large / small:.1f} times the time ({small:.2g} s), {memory:.1f} times the Python memory",
            f"at most {LIMIT}",
            max(large / small, memory) <= LIMIT,
        )
