"""100,000 steps with random faults of every kind. The weights must end finite, and nothing may grow."""

import io
import logging
import random
import statistics
import sys
import tempfile
import time
import warnings
from collections import Counter

import lightning as L
import psutil
import torch
from torch import nn

from benchmarks.overhead import QUIET
from lightning_nanguard import NaNGuard

STEPS = 100_000
TENTH = STEPS // 10
# Each is a row's (input, gate, target, gain), of which one is off.
BAD_ROWS = {
    "input": (torch.nan, 1, 0, 1),
    "forward": (1, -1, 0, 1),
    "backward": (1, 0, 0, 1),
    "norm": (1, 1, 0, 1e25),
    "spike": (1, 1, 1e3, 1),
}


class Model(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Tanh())
        self.head = nn.Linear(16, 1)
        self.rng = random.Random(0)
        self.times: list[float] = [0.0] * STEPS
        self.references: list[float] = []
        self.sizes: dict[int, tuple[int, int]] = {}

    def training_step(self, batch: tuple[torch.Tensor, ...], batch_idx: int) -> torch.Tensor:
        x, gate, target, gain = batch
        hidden = self.body(x)
        prediction = self.head(hidden) + 0.01 * (hidden.square().sum(1, keepdim=True) * gate).sqrt()
        return ((prediction - target).square() * gain).mean()

    def on_train_batch_start(self, batch: object, batch_idx: int) -> None:
        self.start = time.perf_counter()

    def on_train_batch_end(self, outputs: object, batch: object, batch_idx: int) -> None:
        self.times[batch_idx] = time.perf_counter() - self.start
        if batch_idx % 100 == 0:  # the same fixed work throughout, to cancel a machine that changes speed
            start = time.perf_counter()
            for _ in range(100):
                torch.ones(4).sum()
            self.references.append(time.perf_counter() - start)
        if self.rng.random() < 1 / 700:
            self.damage()
        if batch_idx + 1 in (TENTH, STEPS):
            state = io.BytesIO()
            torch.save(self.trainer.callbacks[0].state_dict(), state)
            self.sizes[batch_idx + 1] = (psutil.Process().memory_info().rss, state.tell())

    def damage(self) -> None:
        optimizer = self.trainer.optimizers[0]
        moment = optimizer.state[self.head.weight].get("exp_avg_sq", self.head.bias)
        target = self.rng.choice([self.head.weight, self.body[1].running_var, moment, None])
        if target is None:
            optimizer.param_groups[0]["lr"] = torch.nan
        else:
            target.data.fill_(torch.nan)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())

    def batches(self):
        for _ in range(STEPS):
            x = torch.randn(16, 4)
            batch = (x, torch.ones(16, 1), x.sum(1, keepdim=True).tanh() + torch.randn(16, 1), torch.ones(16, 1))
            if self.rng.random() < 0.04:
                for tensor, value in zip(batch, self.rng.choice(list(BAD_ROWS.values())), strict=True):
                    tensor[3] = value
            yield batch


class Tally(NaNGuard):
    seen: Counter[tuple[str, str]] = Counter()  # noqa: RUF012

    def on_incident(self, incident) -> None:
        self.seen[incident.check, incident.outcome] += 1


def main() -> int:
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model, guard = Model(), Tally(spikes=True, max_rollbacks=10)
    with tempfile.TemporaryDirectory() as folder:
        trainer = L.Trainer(**QUIET, callbacks=[guard], max_epochs=1, accelerator="cpu", default_root_dir=folder)
        trainer.fit(model, model.batches())
    (memory, share), (last_memory, last_share) = model.sizes[TENTH], model.sizes[STEPS]
    step, last_step = (
        statistics.median(times) / statistics.median(references)
        for times, references in (
            (model.times[:TENTH], model.references[:100]),
            (model.times[-TENTH:], model.references[-100:]),
        )
    )
    checks = {
        f"incidents: {dict(guard.seen)}": len({check for check, _ in guard.seen}) >= 6,
        "the weights are finite": all(tensor.isfinite().all() for tensor in model.state_dict().values()),
        f"process memory: {memory / 1e6:.1f} MB, then {last_memory / 1e6:.1f} MB": last_memory < memory + 5e6,
        f"share of a checkpoint: {share / 1e3:.0f} kB, then {last_share / 1e3:.0f} kB": last_share < 1.1 * share,
        f"time per step, last tenth over first: {last_step / step:.2f}": last_step < 1.15 * step,
    }
    for description, holds in checks.items():
        print("ok    " if holds else "FAILED", description)
    return 0 if all(checks.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
