"""What the guard adds to a healthy step under each training stack, beside what it adds under Lightning."""

import random
import statistics
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from benchmarks import models
from benchmarks.overhead import NEVER, SHAPES, Module, adamw, fit, sgd
from benchmarks.timing import DEVICE, Row, cost, differences, now, ratio, seconds
from lightning_nanguard import LoopGuard, NaNGuard, TransformersGuard, watch

WARM_UP = 20
"""The steps of each run that are not timed. They hold the guard's set-up and its first snapshot."""


class Summed(nn.Module):
    """Returns its own loss, as a Hugging Face model does, so that one model serves every stack."""

    def __init__(self, body: nn.Module) -> None:
        super().__init__()
        self.body = body

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        return {"loss": self.body(x).sum()}


def lightning(model: nn.Module, loader: DataLoader, is_guarded: bool) -> None:
    guards = [NaNGuard(snapshot_every=NEVER)] if is_guarded else []
    fit(Module(model, lambda batch: model(**batch)["loss"], sgd), loader, *guards)


def loop_guard(model: nn.Module, loader: DataLoader, is_guarded: bool, with_accelerate: bool = False) -> None:
    optimizer, accelerator, backward = sgd(model.parameters()), None, Tensor.backward
    if with_accelerate:
        from accelerate import Accelerator

        accelerator = Accelerator()
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        backward = accelerator.backward

    def loss_fn(batch: Any) -> Tensor:
        return model(**batch)["loss"]

    guard = LoopGuard(model, optimizer, accelerator=accelerator, snapshot_every=NEVER) if is_guarded else None
    for batch in loader:
        optimizer.zero_grad()
        if guard is None:
            backward(loss_fn(batch))
        else:
            guard.backward(loss_fn, batch)
        optimizer.step()


def watched(model: nn.Module, loader: DataLoader, is_guarded: bool) -> None:
    optimizer = sgd(model.parameters())
    with watch(model, optimizer, snapshot_every=NEVER) if is_guarded else nullcontext():
        for batch in loader:
            optimizer.zero_grad()
            model(**batch)["loss"].backward()
            optimizer.step()


def transformers_trainer(model: nn.Module, loader: DataLoader, is_guarded: bool) -> None:
    from transformers import PrinterCallback, Trainer, TrainingArguments

    arguments = TrainingArguments(
        "trainer",
        per_device_train_batch_size=1,
        num_train_epochs=1,
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
        remove_unused_columns=False,
    )
    trainer = Trainer(
        model,
        arguments,
        loader.collate_fn,
        loader.dataset,
        callbacks=[TransformersGuard(snapshot_every=NEVER)] if is_guarded else [],
        optimizers=(sgd(model.parameters()), None),
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()


STACKS = {
    "NaNGuard": lightning,
    "`TransformersGuard`": transformers_trainer,
    "`LoopGuard`": loop_guard,
    "`LoopGuard` with Accelerate": partial(loop_guard, with_accelerate=True),
    "`watch` or `nanguard run`": watched,
}


def step_seconds(train: Callable[[DataLoader], None], batch: Any, steps: int, warm_up: int = WARM_UP) -> float:
    """Return the median time from one batch's collation to the next one's."""
    moments = []

    def collate(_: Any) -> Any:
        moments.append(now())
        return dict(batch)

    train(DataLoader(range(warm_up + steps + 1), collate_fn=collate))
    return statistics.median(later - earlier for earlier, later in pairwise(moments[warm_up:]))


def stacks_on(name: str, rounds: int, steps: int) -> Iterator[Row]:
    count, width = SHAPES[name]
    model, batch = Summed(models.blocks(count, width)), {"x": torch.randn(1, width, device=DEVICE)}
    times: dict[tuple[str, bool], list[float]] = {(stack, on): [] for stack in STACKS for on in (False, True)}
    rng = random.Random(0)
    for _ in range(rounds):
        for stack in rng.sample(list(STACKS), len(STACKS)):
            for is_guarded in rng.sample([False, True], 2):
                train = partial(STACKS[stack], model.to(DEVICE), is_guarded=is_guarded)
                times[stack, is_guarded].append(step_seconds(train, batch, steps))
    added = {stack: differences(times[stack, True], times[stack, False]) for stack in STACKS}
    for stack in list(STACKS)[1:]:
        yield ratio(f"{name} under {stack}", added[stack], added["NaNGuard"], "`NaNGuard`'s cost", 1.5)


def stacks() -> Iterator[Row]:
    yield from stacks_on("Tiny", rounds=60, steps=40)


def actor_critic_step_seconds(is_guarded: bool, steps: int) -> float:
    """Return the median time of an update as in TD3: an actor, two critics and a target, of two layers of 256."""

    def mlp(inputs: int, outputs: int) -> nn.Module:
        layers = nn.Linear(inputs, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, outputs)
        return nn.Sequential(*layers).to(DEVICE)

    actor, critics, target = mlp(17, 6), [mlp(23, 1), mlp(23, 1)], mlp(23, 1)
    optimizers = [torch.optim.Adam(network.parameters(), 3e-4) for network in (*critics, actor)]
    state, action, reward, following = (torch.randn(64, width, device=DEVICE) for width in (17, 6, 1, 17))

    def minimise(loss: Tensor, optimizer: torch.optim.Optimizer) -> None:
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    def update() -> None:
        with torch.no_grad():
            value = reward + 0.99 * target(torch.cat([following, actor(following).tanh()], 1))
        for critic, optimizer in zip(critics, optimizers, strict=False):
            minimise(nn.functional.mse_loss(critic(torch.cat([state, action], 1)), value), optimizer)
        minimise(-critics[0](torch.cat([state, actor(state).tanh()], 1)).mean(), optimizers[2])

    networks = nn.ModuleList([actor, *critics, target])
    with watch(networks, optimizers) if is_guarded else nullcontext():
        return statistics.median([seconds(update) for _ in range(WARM_UP + steps)][WARM_UP:])


def actor_critic() -> Iterator[Row]:
    rounds = [[actor_critic_step_seconds(is_guarded, 30) for is_guarded in (True, False)] for _ in range(40)]
    guarded, plain = zip(*rounds, strict=True)
    yield cost("An actor-critic loop under `watch`", differences(guarded, plain), plain, 0.2)


def tracing() -> Iterator[Row]:
    for name, workload in (("ResNet-18", models.resnet18(DEVICE, rows=8)), ("GPT-2", models.distilgpt2(DEVICE, 2))):

        def train(loader: DataLoader, trace: bool, workload: models.Workload = workload) -> None:
            optimizer = adamw(workload.model.parameters())
            with watch(workload.model, optimizer, trace=True, action="skip") if trace else nullcontext():
                for batch in loader:
                    optimizer.zero_grad()
                    workload.loss_fn(batch).backward()
                    optimizer.step()

        rounds = [
            [step_seconds(partial(train, trace=trace), workload.batch, 1, warm_up=1) for trace in (True, False)]
            for _ in range(5)
        ]
        yield ratio(f"{name}, a traced step", *zip(*rounds, strict=True), "a plain step", 2.5)
