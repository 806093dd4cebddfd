"""A replay leaves no mark on anything that the model can reach."""

import cProfile
import logging
import random
from collections import Counter, UserDict, deque
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import lightning as L
import numpy as np
import pytest
import torch
from torch import nn
from torchmetrics import CatMetric, SumMetric

from lightning_nanguard import LoopGuard, NaNGuard, diagnose, is_replaying
from lightning_nanguard._replay import sandbox
from tests.support.helpers import Net, fit, loader, make_batches


class Plain:
    def __init__(self, held):
        self.held = held


@dataclass(slots=True)
class Slotted:
    held: object


class OwnList(list):
    def clear(self):
        raise AssertionError("a subclass's own methods may do anything")


def counting_closure():
    count = 0

    def add(amount):
        nonlocal count
        count += amount
        return count

    return add


# How to make it, change it and read it.
STATES = {
    "list": (list, lambda s: s.append(1), list),
    "own list": (OwnList, lambda s: s.append(1), list),
    "deque": (partial(deque, maxlen=99), lambda s: s.appendleft(len(s)), list),
    "set": (set, lambda s: s.add(len(s)), set),
    "counter": (Counter, lambda s: s.update("ab"), dict),
    "user dict": (UserDict, lambda s: s.setdefault(len(s)), dict),
    "bytes": (bytearray, lambda s: s.append(1), bytes),
    "array": (lambda: np.zeros(3), lambda s: np.add(s, 1, out=s), np.ndarray.tolist),
    "tensor": (lambda: torch.zeros(2), lambda s: s.add_(1), torch.Tensor.tolist),
    "number": (lambda: Slotted(0), lambda s: setattr(s, "held", s.held + 1), lambda s: s.held),
    "closure": (counting_closure, lambda s: s(1), lambda s: s(0)),
    "method": (lambda: [].append, lambda s: s(1), lambda s: list(s.__self__)),
    "sum": (SumMetric, lambda s: s(1.0), lambda s: s.sum_value.item()),
    "cat": (CatMetric, lambda s: s.update(1.0), lambda s: len(s.value)),
    "generator": (lambda: np.random.default_rng(0), lambda s: s.random(), lambda s: s.bit_generator.state),
    "norm": (lambda: nn.BatchNorm1d(1), lambda s: s(torch.ones(2, 1)), lambda s: s.running_mean.item()),
}
# How to put something inside, and get it out.
HOLDERS = [
    (lambda held: [held], lambda h: h[0]),
    (lambda held: (0, held), lambda h: h[1]),
    (lambda held: {"key": held}, lambda h: h["key"]),
    (lambda held: lambda: held, lambda h: h()),
    (lambda held: partial(max, [held]), lambda h: h()),
    *((kind, lambda h: h.held) for kind in (Plain, Slotted, lambda held: SimpleNamespace(held=held))),
]


class Keeper(Net):
    """Keeps each kind of state inside up to four holders, which a seed draws."""

    def __init__(self, seed):
        super().__init__()
        draw, self.calls, self.paths = random.Random(seed), 0, {}
        for name, (make, _, _) in STATES.items():
            value, self.paths[name] = make(), draw.choices(HOLDERS, k=draw.randrange(5))
            for put, _ in self.paths[name]:
                value = put(value)
            setattr(self, f"own {name}", value)

    def state(self, name):
        value = getattr(self, f"own {name}")
        for _, get in reversed(self.paths[name]):
            value = get(value)
        return value

    def forward(self, batch):
        self.calls += 1
        for name, (_, change, _) in STATES.items():
            change(self.state(name))
        return super().forward(batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch), batch_size=8)


@pytest.mark.parametrize("seed", range(8))
def test_all_that_can_be_observed_is_as_without_diagnosis(seed):
    def observed(diagnoses):
        model, guard = Keeper(seed), NaNGuard(diagnose=diagnoses)
        batches = make_batches(4, [1 + seed % 3], ["forward", "backward"][seed % 2])
        trainer = fit(model, batches, guard, val=make_batches(2, [1], "forward"), num_sanity_val_steps=0)
        trainer.predict(model, loader(make_batches(3, [1], "forward")))
        ops = [incident.culprit and incident.culprit.op for incident in (*guard.incidents, *guard.eval_incidents)]
        assert list(map(bool, ops)) == [diagnoses] * 3
        states = {name: read(model.state(name)) for name, (_, _, read) in STATES.items()}
        return states, model.calls, model.head.weight.tolist(), torch.rand(1).item()

    assert observed(True) == observed(False)


def train(action, **attributes):
    """Run three batches, the second of them bad, through a step that takes an action. Return the incident."""

    class Model(Net):
        def training_step(self, batch, batch_idx):
            action(self)
            return self.loss(batch)

    model = Model()
    vars(model).update(attributes)
    fit(model, make_batches(3, [1], "forward"), guard := NaNGuard())
    return guard.incidents[0]


def test_large_array_is_locked_instead_of_copied(monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_ARRAY_BYTES", 8)
    assert train(lambda model: model.tables[0].sum(), tables=[table := np.zeros(4)]).culprit.op == "sqrt"
    assert "Effect" in dict(train(lambda model: model.tables[0].__iadd__(1), tables=[table]).notes)
    assert (table.tolist(), table.flags.writeable) == ([3] * 4, True)


def test_large_dict_and_the_lists_in_it_are_restored():
    def action(model):
        model.counts[7] += 1
        model.counts[len(model.counts)] = 0
        model.history[7].append(1)

    counts = dict.fromkeys(range(20_000), 0)
    history = {key: [] for key in counts}
    assert train(action, counts=counts, history=history).culprit.rows == (3,)
    assert (counts[7], len(counts), history[7]) == (3, 20_003, [1] * 3)


def test_empty_slots_and_cells_are_empty_again():
    class Lazy:
        __slots__ = ("value",)

    def fill():
        nonlocal cell
        cell = 1

    def action(model):
        if is_replaying():
            model.lazy.value = 1
            model.fill()

    cell = None
    del cell
    assert train(action, lazy=(lazy := Lazy()), fill=fill).culprit.op == "sqrt"
    assert not hasattr(lazy, "value")
    with pytest.raises(ValueError, match="empty"):
        fill.__closure__[0].cell_contents  # noqa: B018


def test_python_calls_of_a_diagnosis_do_not_grow_with_a_dict():
    def calls(size):
        profile = cProfile.Profile(builtins=False)
        profile.runcall(train, id, table={key: {"label": [key]} for key in range(size)})
        return sum(entry.callcount for entry in profile.getstats())

    assert calls(200_000) < calls(1) + 100_000


def test_unrelated_error_that_comes_twice_is_not_blamed_on_a_harmless_nan():
    model, failures = nn.Linear(2, 1), [OSError("the disk is busy")] * 2

    def loss_fn(batch):
        unused = batch.log()
        if failures:
            raise failures.pop()
        return model(batch).sum() + unused.nan_to_num().sum()

    guard = LoopGuard(model, torch.optim.SGD(model.parameters(), 0.1))
    with pytest.raises(OSError, match="busy"):
        guard.backward(loss_fn, -torch.ones(1, 2))


def test_callback_that_the_model_holds_and_its_log_are_as_before(caplog):
    class Collector(L.Callback):
        def __init__(self):
            self.seen = []

    def collect(model):
        model.collector.seen.append(1)
        logging.getLogger("users").warning("a line")

    assert train(collect, collector=(collector := Collector())).culprit.op == "sqrt"
    assert (len(collector.seen), caplog.text.count("a line")) == (3, 3)


def test_replay_outside_a_run_may_write_files():
    def loss_fn(batch):
        Path("compiled").write_text("a kernel")
        return model(batch).sum().log()

    model = nn.Linear(1, 1, bias=False)
    assert diagnose(model, loss_fn, torch.zeros(1)).culprit.op == "log"
    assert Path("compiled").exists()
