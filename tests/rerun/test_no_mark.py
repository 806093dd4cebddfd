"""A replay leaves no mark on anything that the model can reach, nor on any file."""

import csv
import logging
import random
from collections import Counter, UserDict, deque
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from queue import Queue
from types import SimpleNamespace

import lightning as L
import numpy as np
import pytest
import torch
from torch import nn
from torchmetrics import CatMetric, SumMetric

from lightning_nanguard import LoopGuard, NaNGuard, diagnose
from lightning_nanguard.rerun import reachable
from tests.support.helpers import Net, fit, loader, make_batches, make_trainer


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


def predict(action, **attributes):
    """Run three batches, the second of them bad, through a step that takes an action. Return the incident."""

    class Model(Net):
        def predict_step(self, batch, batch_idx):
            prediction = self(batch)
            action(self)
            return prediction

    model, guard = Model(), NaNGuard()
    vars(model).update(attributes)
    make_trainer(guard).predict(model, loader(make_batches(3, [1], "forward")))
    return guard.eval_incidents[0]


def append_a_line(model):
    with open("out", "a") as file:
        print("line", file=file)


@pytest.mark.parametrize(
    "action",
    [
        append_a_line,
        lambda model: print("line", file=model.file),
        lambda model: model.file.writelines(["line\n"]),
        lambda model: Path("out").write_text(Path("out").read_text() + "line\n"),
    ],
    ids=["opens", "prints", "writes lines", "rewrites"],
)
def test_writes_to_files_are_discarded_and_the_culprit_is_found(action):
    with open("out", "a") as file:
        assert predict(action, file=file).culprit.op == "sqrt"
    assert Path("out").read_text() == "line\n" * 3


def test_saved_arrays_are_discarded():
    Path("saved").mkdir()

    def save(model):
        number = len(list(Path("saved").iterdir()))
        torch.save(torch.ones(1), f"saved/{number}.pt")
        np.save(f"saved/{number}.npy", np.ones(1))

    assert predict(save).culprit.op == "sqrt"
    assert len(list(Path("saved").iterdir())) == 6


@pytest.mark.could_not("replay")
def test_effect_that_cannot_be_held_back_ends_the_replay():
    numbers, queue = iter(range(9)), Queue()
    with open("out", "w") as file:
        for action in (lambda m: next(m.numbers), lambda m: m.queue.put(1), lambda m: m.table.writerow([1])):
            incident = predict(action, numbers=numbers, queue=queue, table=csv.writer(file))
            assert "can't be undone" in dict(incident.notes)["Unknown"]
    assert (next(numbers), queue.qsize(), Path("out").read_text()) == (3, 3, "1\n" * 3)


@pytest.mark.could_not("replay")
def test_open_file_is_not_read_any_further():
    Path("lines").write_text("".join(f"{number}\n" for number in range(9)))
    with open("lines") as file:
        assert predict(lambda model: model.file.readline(), file=file).culprit is None
        assert file.readline() == "3\n"


@pytest.mark.could_not("replay")
def test_large_array_is_locked_instead_of_copied(monkeypatch):
    monkeypatch.setattr(reachable, "MAX_ARRAY_BYTES", 8)
    assert predict(lambda model: model.tables[0].sum(), tables=[table := np.zeros(4)]).culprit.op == "sqrt"
    assert predict(lambda model: model.tables[0].__iadd__(1), tables=[table]).culprit is None
    assert (table.tolist(), table.flags.writeable) == ([3] * 4, True)


def test_skip_undoes_writes_to_a_modules_arrays():
    class Model(Net):
        def forward(self, batch):
            self.counts += 1
            self.total = self.total + batch["x"].numpy().sum(0)
            return super().forward(batch)

    model, batches = Model(), make_batches(3, [1])
    model.counts, model.total = np.zeros(2), np.zeros(4)
    fit(model, batches, NaNGuard())
    assert model.counts.tolist() == [2, 2]
    assert model.total == pytest.approx((batches[0]["x"].sum(0) + batches[2]["x"].sum(0)).numpy())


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

    assert predict(collect, collector=(collector := Collector())).culprit.op == "sqrt"
    assert (len(collector.seen), caplog.text.count("a line")) == (3, 3)


def test_replay_outside_a_run_may_write_files():
    def loss_fn(batch):
        Path("compiled").write_text("a kernel")
        return model(batch).sum().log()

    model = nn.Linear(1, 1, bias=False)
    assert diagnose(model, loss_fn, torch.zeros(1)).culprit.op == "log"
    assert Path("compiled").exists()
