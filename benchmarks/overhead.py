"""What a default guard adds to a healthy step."""

import itertools
import random
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any

import lightning as L
import torch
from torch import nn

from benchmarks import models
from benchmarks.timing import DEVICE, Row, now, paired, ratio, seconds
from lightning_nanguard import LoopGuard, NaNGuard
from lightning_nanguard.engine.engine import Barrier, Engine

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
SNAPSHOT_EVERY = 100
NEVER = 10**9


class Module(L.LightningModule):
    def __init__(self, model: nn.Module, loss_fn: Callable, make_optimizer: Callable) -> None:
        super().__init__()
        self.model, self.loss_fn, self.make_optimizer = model, loss_fn, make_optimizer
        self.after_batch: Callable[[], None] = lambda: None

    def training_step(self, batch: Any, batch_idx: int) -> torch.Tensor:
        return self.loss_fn(batch)

    def on_train_batch_end(self, *args: Any) -> None:
        self.after_batch()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.make_optimizer(self.parameters())


def fit(module: L.LightningModule, batches: Any, *callbacks: L.Callback) -> None:
    L.Trainer(**QUIET, callbacks=list(callbacks), accelerator=DEVICE.type, devices=1, max_epochs=1).fit(module, batches)


def sgd(parameters: Any) -> torch.optim.Optimizer:
    return torch.optim.SGD(parameters, lr=1e-5, foreach=True)


class Floor(L.Callback):
    def on_before_optimizer_step(self, trainer: Any, module: Any, optimizer: Any) -> None:
        torch.stack(torch._foreach_norm([p.grad for p in optimizer.param_groups[0]["params"]])).tolist()


class HandWritten(L.Callback):
    def on_before_optimizer_step(self, trainer: Any, module: Any, optimizer: Any) -> None:
        if not all(p.grad.isfinite().all() for p in optimizer.param_groups[0]["params"]):
            optimizer.zero_grad()


def snapshot_seconds(engine: Engine) -> float:
    """Verify and copy, into reused memory, as on every hundredth step of a long run."""

    def snapshot() -> None:
        engine.barrier(Barrier.CHECKPOINT)
        engine._keeper.snapshots.take()

    return statistics.median([seconds(snapshot) for _ in range(9)][4:])


def side_by_side(count: int, width: int, rounds: int, steps: int) -> dict[str, list[float]]:
    """Return each variant's time per step in each round. One Trainer switches between them, so all else is equal."""
    model = models.blocks(count, width)
    module, guard = Module(model, lambda x: model(x).sum(), sgd), NaNGuard(snapshot_every=NEVER)
    variants = {"guard": [guard], "plain": [], "floor": [Floor()], "hand": [HandWritten()], "anomaly": []}
    times: dict[str, list[float]] = {name: [] for name in variants}

    def schedule() -> Iterator[None]:
        driver = guard._driver
        snapshot = snapshot_seconds(driver.engine) / SNAPSHOT_EVERY
        rng = random.Random(0)  # shuffled, or one variant would always inherit the caches of anomaly mode
        for name in (name for _ in range(rounds) for name in rng.sample(list(variants), len(variants))):
            driver.uninstall()
            if name == "guard":
                driver.install()
            module.trainer.callbacks = variants[name]
            torch.set_anomaly_enabled(name == "anomaly")
            length = 1 if name == "anomaly" else steps
            yield from [None] * max(1, length // 2)  # to settle
            start = now()
            yield from [None] * length
            times[name].append((now() - start) / length + snapshot * (name == "guard"))
        torch.set_anomaly_enabled(False)
        module.trainer.callbacks, module.trainer.should_stop = [guard], True

    turns = schedule()
    module.after_batch = lambda: next(turns, None)
    fit(module, itertools.repeat(torch.randn(1, width)), guard)
    return times


def added(times: dict[str, list[float]], name: str) -> list[float]:
    return [time - plain for time, plain in zip(times[name], times["plain"], strict=True)]


def synthetic() -> Iterator[Row]:
    costs = {}
    for name, shape in {"Wide": (12, 1024, 80, 3), "Deep": (150, 32, 80, 3), "Tiny": (2, 32, 300, 10)}.items():
        times = side_by_side(*shape)
        guard = costs[name] = added(times, "guard")
        is_tiny = name == "Tiny"
        yield ratio(name, guard, added(times, "floor"), "the floor", None if is_tiny else 2)
        yield ratio(name, guard, added(times, "hand"), "the hand-written check", None if is_tiny else 0.4)
        yield ratio(name, guard, times["plain"], "the plain step", 0.5 if is_tiny else None)
        yield ratio(f"{name}, `detect_anomaly` instead", added(times, "anomaly"), times["plain"], "the plain step")
    tenth = added(side_by_side(15, 32, 150, 5), "guard")
    yield ratio("Ten times the tensors", costs["Deep"], tenth, "the cost at 15 blocks", 10)
    tenth = added(side_by_side(12, 324, 150, 5), "guard")
    yield ratio("Ten times the parameters", costs["Wide"], tenth, "the cost at width 324", 10)


class OwnTime:
    """Sums the time spent in the engine, for steps so long that their noise is larger than the guard."""

    def __init__(self, engine: Engine) -> None:
        self.total = 0.0
        for name in ("barrier", "begin_batch", "record_loss", "before_update", "after_update", "end_batch"):
            setattr(engine, name, self._timed(getattr(engine, name)))

    def _timed(self, method: Callable) -> Callable:
        def timed(*args: Any, **kwargs: Any) -> Any:
            start = now()
            result = method(*args, **kwargs)
            self.total += now() - start
            return result

        return timed


def real_model(name: str, workload: models.Workload) -> Row:
    module = Module(workload.model, workload.loss_fn, lambda parameters: torch.optim.AdamW(parameters, 1e-5))
    guard, shares, steps = NaNGuard(snapshot_every=NEVER), [], []

    def schedule() -> Iterator[None]:
        snapshot, own = snapshot_seconds(guard._driver.engine), OwnTime(guard._driver.engine)
        while True:
            own.total, start = 0.0, now()
            yield
            steps.append(now() - start - own.total)
            shares.append((own.total + snapshot / SNAPSHOT_EVERY) / steps[-1])

    turns = schedule()
    module.after_batch = lambda: next(turns)
    fit(module, itertools.repeat(workload.batch, 8), guard)
    low, median, high = statistics.quantiles(shares, n=4, method="inclusive")
    measured = f"{median:.2%} ({low:.2%} to {high:.2%}) of the step ({statistics.median(steps):.3g} s), timed directly"
    return Row(name, measured, "at most 2%", median <= 0.02)


def real_models() -> Iterator[Row]:
    yield real_model("ResNet-18, 32 images", models.resnet18(DEVICE))
    yield real_model("GPT-2 of 6 layers, 4 rows of 128 tokens", models.distilgpt2(DEVICE))


def plain_loop() -> Iterator[Row]:
    model, batch, steps = models.blocks(2, 32).to(DEVICE), torch.randn(1, 32, device=DEVICE), 10
    optimizer = sgd(model.parameters())
    guard = LoopGuard(model, optimizer)

    def loop(backward: Callable[[Callable, Any], Any]) -> Callable[[], None]:
        def run() -> None:
            for _ in range(steps):
                optimizer.zero_grad()
                backward(lambda x: model(x).sum(), batch)
                optimizer.step()

        return run

    guarded, plain = paired(300, loop(guard.backward), loop(lambda loss_fn, x: loss_fn(x).backward()))
    cost = [(a - b) / steps for a, b in zip(guarded, plain, strict=True)]
    yield ratio("Tiny under `LoopGuard`", cost, added(side_by_side(2, 32, 300, steps), "guard"), "`NaNGuard`'s cost", 1)


def imports() -> Iterator[Row]:
    for statement, limit in (("import lightning_nanguard", 0.1), ("from lightning_nanguard import NaNGuard", None)):
        code = f"import lightning, time; start = time.perf_counter(); {statement}; print(time.perf_counter() - start)"
        time = statistics.median(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(3))
        yield Row(f"`{statement}`", f"{time:.3f} s", f"at most {limit} s" if limit else "", time <= (limit or time))
