"""The first replay with an outside effect is the last. No effect is lost, and none happens more than once extra."""

import csv
import gc
import gzip
import http.client
import importlib
import logging
import os
import queue
import random
import sqlite3
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from uuid import uuid4

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

from lightning_nanguard import LoopGuard, NaNGuard, is_replaying
from lightning_nanguard._replay import effects as known
from tests.support.helpers import Net, fit, loader, make_batches
from tests.support.ranks import on_two_ranks

needs_write_count = pytest.mark.skipif(not os.path.exists("/proc/thread-self/io"), reason="only Linux counts writes")


class World:
    """The files, database, queues, pool and server that a step can use. Each effect leaves a label behind."""

    def __init__(self, stack):
        self.file = stack.enter_context(open("open.txt", "w"))  # noqa: SIM115
        self.table_file = stack.enter_context(open("table.csv", "w"))  # noqa: SIM115
        self.table = csv.writer(self.table_file)
        self.database = stack.enter_context(closing(sqlite3.connect(":memory:")))
        self.database.execute("create table labels (label)")
        self.queue = queue.Queue()
        self.supply = queue.Queue()
        for number in range(200):
            self.supply.put(number)
        self.pool = stack.enter_context(ThreadPoolExecutor(1))
        self.pooled = []
        self.requests = []
        self.taken = {"takes from queue": [], "takes from iterator": []}
        self.address = self.serve(stack)
        self.connection = stack.enter_context(closing(http.client.HTTPConnection(*self.address, timeout=20)))
        Path("appended.txt").touch()
        Path("saved").mkdir()

    def serve(self, stack):
        requests = self.requests

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"

            def do_GET(self):
                requests.append(self.path[1:])
                self.send_response_only(204)
                self.end_headers()

        server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        stack.callback(server.shutdown)
        return server.server_address

    def append(self, label):
        with open("appended.txt", "a") as file:
            print(label, file=file)

    def request(self, label, connection):
        connection.request("GET", f"/{label}")
        connection.getresponse().read()

    def connect(self, label):
        with closing(http.client.HTTPConnection(*self.address, timeout=20)) as connection:
            self.request(label, connection)

    def labels(self):
        self.file.flush()
        self.table_file.flush()
        return Counter(
            [
                *(
                    word
                    for name in ("open.txt", "table.csv", "appended.txt")
                    for word in Path(name).read_text().split()
                ),
                *(path.name.partition(".")[0] for path in Path("saved").iterdir()),
                *(label for (label,) in self.database.execute("select label from labels")),
                *self.queue.queue,
                *self.pooled,
                *self.requests,
            ]
        )


WRITES = {
    "appends": lambda world, label: world.append(label),
    "prints": lambda world, label: print(label, file=world.file),
    "csv": lambda world, label: world.table.writerow([label]),
    "torch.save": lambda world, label: torch.save(1, f"saved/{label}.{uuid4().hex}"),
    "np.save": lambda world, label: np.save(f"saved/{label}.{uuid4().hex}", 1),
    "sqlite": lambda world, label: world.database.execute("insert into labels values (?)", [label]),
    "queue": lambda world, label: world.queue.put(label),
    "pool": lambda world, label: world.pool.submit(world.pooled.append, label).result(),
    "request": lambda world, label: world.request(label, world.connection),
}
STOPS = {
    "connects": lambda world, label: world.connect(label),
    "takes from queue": lambda world, label: world.taken["takes from queue"].append(world.supply.get()),
}
EFFECTS = WRITES | STOPS
_current = {}
"""Holds the step's action, where the guard can't restore what that uses."""


class Acting(Net):
    """Calls an action in each of its steps."""

    def __init__(self, action, **attributes):
        super().__init__()
        _current["action"] = action
        vars(self).update(attributes)

    def act(self, stage, batch, batch_idx):
        loss = self.loss(batch)
        _current["action"](self, stage, batch_idx)
        return loss

    def training_step(self, batch, batch_idx):
        return self.act("train", batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.act("validate", batch, batch_idx), batch_size=8)

    def predict_step(self, batch, batch_idx):
        return self.act("predict", batch, batch_idx)


def train(action, bad=(1, 3), options=None, **attributes):
    guard = NaNGuard(**options or {})
    fit(Acting(lambda model, *_: action(model), **attributes), make_batches(5, bad, "forward"), guard)
    return guard.incidents


@pytest.fixture
def world():
    with ExitStack() as stack:
        yield World(stack)


@pytest.mark.parametrize("seed", range(30))
def test_random_effects_are_never_lost_and_happen_at_most_once_extra(seed, world):
    draw = random.Random(seed)
    stages = ("train", "validate", "predict")
    plans = {stage: draw.sample([*EFFECTS, "takes from iterator"], draw.randint(1, 3)) for stage in stages}
    is_healthy = seed % 6 == 0
    bad = {stage: [] if is_healthy else draw.sample(range(4), draw.randrange(3)) for stage in stages}

    def action(model, stage, batch_idx):
        for name in plans[stage]:
            if name == "takes from iterator":
                world.taken[name].append(next(model.numbers))
            else:
                EFFECTS[name](world, label_of(stage, name, batch_idx))

    def label_of(stage, name, batch_idx):
        return f"{stage}-{list(EFFECTS).index(name)}-{batch_idx}"

    model = Acting(action, numbers=iter(range(200)))
    guard = NaNGuard()
    batches = make_batches(4, bad["train"], draw.choice(["forward", "backward"]))
    validation = make_batches(4, bad["validate"], "forward")
    trainer = fit(model, batches, guard, val=validation, num_sanity_val_steps=draw.choice([0, 4]))
    trainer.predict(model, loader(make_batches(4, bad["predict"], "forward")))

    passes = {"train": 1, "validate": 1 + bool(trainer.num_sanity_val_steps), "predict": 1}
    expected = Counter()
    for stage, names in plans.items():
        for name in set(names).difference(world.taken):
            expected.update([label_of(stage, name, index) for index in range(4)] * passes[stage])
    found = world.labels()
    extra = found - expected
    assert not expected - found
    assert set(extra.values()) <= {1}
    replayed = {(label.split("-")[0], int(label.split("-")[2])) for label in extra}
    assert len(replayed) <= 1
    assert all(stage != "predict" and index in bad[stage] for stage, index in replayed)
    for name, taken in world.taken.items():
        assert taken == list(range(sum(4 * passes[stage] for stage in stages if name in plans[stage])))
    assert len(guard.incidents) == len(bad["train"])


@pytest.mark.parametrize("name", WRITES)
def test_report_names_the_op_and_the_effect_but_gives_no_blame(name, world):
    first, second = train(lambda model: WRITES[name](world, "label"))
    assert (first.culprit.op, first.culprit.blame, first.culprit.rows) == ("sqrt", None, None)
    assert (first.outcome, second.outcome, second.reproduced) == ("skipped", "skipped", None)
    assert world.labels() == {"label": 6}
    note = dict(first.notes)["Effect"]
    assert "is_replaying()" in note
    assert ("test_effects.py:" in note) == (name not in ("csv", "sqlite"))
    assert not any(private in note for private in ("saved", ".txt", "127.0.0.1"))


@pytest.mark.parametrize(
    "action",
    [
        lambda model: subprocess.run([sys.executable, "-S", "-c", ""], check=True),
        lambda model: sqlite3.connect("new.db").close(),
        lambda model: model.file.readline(),
        lambda model: next(model.file),
        lambda model: model.supply.get(),
    ],
    ids=["process", "database", "readline", "next line", "SimpleQueue"],
)
def test_replay_ends_before_a_new_process_or_a_read_that_consumes(action):
    Path("lines").write_text("line\n" * 5)
    supply = queue.SimpleQueue()
    for number in range(5):
        supply.put(number)
    done = []
    with open("lines") as file:
        first, _ = train(lambda model: done.append((action(model), is_replaying())), file=file, supply=supply)
    assert [was_replay for _, was_replay in done] == [False] * 5
    assert first.culprit is None
    assert "Effect" in dict(first.notes)


@pytest.mark.parametrize("make_lock", [threading.Lock, threading.BoundedSemaphore])
@pytest.mark.parametrize("has_finally", [False, True])
def test_replay_that_ends_early_leaves_no_lock_held(make_lock, has_finally):
    lock, supply, were_free = make_lock(), queue.Queue(), []
    for number in range(5):
        supply.put(number)

    def take(model):
        were_free.append(lock.acquire(timeout=1))
        lock.release()
        if has_finally:
            lock.acquire()
            try:
                supply.get()
            finally:
                lock.release()
        else:
            lock.acquire()
            supply.get()
            lock.release()

    first, _ = train(take)
    assert "Effect" in dict(first.notes)
    assert were_free == [True] * 6


def test_reply_to_a_replays_request_is_not_left_for_the_next_step():
    requests = queue.Queue()
    replies = queue.Queue()
    threading.Thread(target=lambda: [replies.put(item) for item in iter(requests.get, None)], daemon=True).start()

    def ask(model):
        requests.put(token := object())
        assert replies.get() is token

    assert train(ask)[0].culprit.op == "sqrt"
    requests.put(None)


@needs_write_count
def test_native_writer_is_noticed():
    save_file = pytest.importorskip("safetensors.torch").save_file
    train(lambda model: save_file({"one": torch.ones(1)}, f"{uuid4().hex}.safetensors"))
    assert len(list(Path().glob("*.safetensors"))) == 6


def test_replay_with_a_made_up_batch_ends_before_its_write():
    class SavesFiniteLosses(Net):
        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            if loss.isfinite():
                Path(f"{batch_idx}.txt").write_text(str(loss.item()))
            return loss

    fit(SavesFiniteLosses(), make_batches(3, [1], "forward"), guard := NaNGuard())
    assert sorted(path.name for path in Path().glob("*.txt")) == ["0.txt", "2.txt"]
    assert (guard.incidents[0].culprit.op, guard.incidents[0].culprit.blame) == ("sqrt", None)


def test_first_replay_of_a_collapsed_loss_scale_names_the_op(world):
    model = Net()
    scaler = torch.amp.GradScaler("cpu", init_scale=1.0)
    optimizer = torch.optim.SGD(model.parameters())
    guard = LoopGuard(model, optimizer, scaler=scaler)

    def loss_fn(batch):
        world.append("label")
        return model.loss(batch)

    guard.backward(model.loss, make_batches(1)[0])
    scaler.step(optimizer)
    scaler.update()
    assert guard.backward(loss_fn, make_batches(1, [0], "backward")[0]).incident.culprit.op == "SqrtBackward0"
    assert world.labels() == {"label": 2}


def import_a_new_module(model):
    if not is_replaying():
        Path("new_module.py").write_text(f"NUMBER = {'1' * (1 + model.global_step)}\n")
    else:
        sys.modules.pop("new_module", None)
        importlib.invalidate_caches()
        importlib.import_module("new_module")


def use_own_pool(model):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(abs, 1).result()


def use_scipy(model):
    pytest.importorskip("scipy.optimize").linear_sum_assignment(np.eye(3))


@pytest.mark.parametrize(
    "action",
    [
        lambda model: print("a line", flush=True),
        lambda model: logging.getLogger("users").error("a line"),
        lambda model: is_replaying() or Path("guarded.txt").write_text("a line"),
        lambda model: Path(__file__).read_text(),
        lambda model: os.makedirs(".", exist_ok=True),
        lambda model: queue.Queue().put(1),
        import_a_new_module,
        use_own_pool,
        use_scipy,
    ],
)
def test_code_without_effects_keeps_its_full_diagnosis(action, monkeypatch):
    monkeypatch.syspath_prepend(".")
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    (incident,) = train(action, bad=[2])
    assert (incident.culprit.rows, "Effect" in dict(incident.notes)) == ((3,), False)


def test_idle_files_and_reads_at_a_position_are_no_effect():
    np.savez("tables.npz", table=np.ones(2))
    with np.load("tables.npz") as tables, gzip.open("log.gz", "wt") as log, open("log.txt", "w") as plain:
        for file in (log, plain):
            file.write("a line")
        (incident,) = train(lambda model: tables["table"], bad=[2])
    assert incident.culprit.rows == (3,)


def test_logging_and_tensorboard_are_muted(caplog):
    from torch.utils.tensorboard import SummaryWriter

    from tests.support.boards import events_in

    def log(model):
        logging.getLogger("users").warning("a line")
        writer.add_scalar("mine", 1)
        writer.flush()

    with SummaryWriter("board") as writer:
        assert train(log, bad=[2])[0].culprit.rows == (3,)
    assert (caplog.text.count("a line"), len(events_in(Path("board")).Scalars("mine"))) == (5, 5)


@pytest.mark.parametrize(("options", "outcome"), [({"diagnose": True}, "skipped"), ({"repair": "rows"}, "repaired")])
@pytest.mark.parametrize("name", ["appends", "connects"])
def test_replays_that_the_user_asked_for_go_on(options, outcome, name, world):
    first, second = train(lambda model: EFFECTS[name](world, "label"), options=options)
    assert (first.culprit.rows, second.culprit.rows, second.outcome) == ((3,), (3,), outcome)
    assert "Effect" in dict(first.notes)


@pytest.mark.parametrize("name", ["appends", "connects"])
def test_error_from_a_nan_is_survived_despite_an_effect(name, world):
    class Refusing(Net):
        def training_step(self, batch, batch_idx):
            EFFECTS[name](world, "label")
            return -torch.distributions.Normal(self(batch), 1, validate_args=True).log_prob(batch["y"]).mean()

    fit(Refusing(), make_batches(5, [1, 3], "forward"), guard := NaNGuard())
    assert [(incident.outcome, incident.culprit.op) for incident in guard.incidents] == [("skipped", "sqrt")] * 2


@pytest.mark.parametrize("name", ["prints", "queue", "pool"])
def test_effect_that_begins_after_the_first_fault_is_noticed(name):
    def action(model, stage, batch_idx):
        if batch_idx == 2:
            worlds.append(World(stack))
        if batch_idx > 2:
            WRITES[name](worlds[0], "label")

    worlds = []
    with ExitStack() as stack:
        fit(Acting(action), make_batches(5, [1, 3], "forward"), NaNGuard())
        assert worlds[0].labels() == {"label": 3}


def test_next_fit_replays_again(world):
    guard = NaNGuard()
    fit(Acting(lambda *_: world.append("label")), make_batches(3, [1], "forward"), guard)
    fit(Net(), make_batches(3, [1], "forward"), guard)
    assert [incident.culprit.rows for incident in guard.incidents] == [None, (3,)]


def test_memory_mapped_array_is_never_written_back():
    np.zeros(2).tofile("array")
    array = np.memmap("array", float, "r+")
    others_view = np.memmap("array", float, "r+").view(np.ndarray)

    def action(model):
        model.array[0] += 1
        others_view[1] += 1  # as another process would

    train(action, array=array)
    assert array.tolist() == [6, 6]


@pytest.mark.parametrize("uses_list", [False, True])
def test_thread_that_holds_the_model_does_not_let_replays_fill_its_lists(uses_list):
    def wait(model):
        done.wait()

    def wait_and_count(model):
        done.wait()
        return len(model.outputs)

    done = threading.Event()
    model = Acting(lambda model, *_: model.outputs.append(1), outputs=[])
    threading.Thread(target=wait_and_count if uses_list else wait, args=[model], daemon=True).start()
    fit(model, make_batches(3, [1], "forward"), NaNGuard())
    done.set()
    assert len(model.outputs) == 3 + uses_list


def test_other_threads_use_the_models_iterator_and_files_during_a_replay():
    def work(model):
        for _ in iter(wanted.acquire, False):
            taken.append(next(model.numbers))
            print("line", file=file, flush=True)
            served.release()

    def wait_for_the_thread(model):
        wanted.release()
        assert served.acquire(timeout=20)

    wanted = threading.Semaphore(0)
    served = threading.Semaphore(0)
    taken = []
    model = Acting(lambda model, *_: wait_for_the_thread(model), numbers=iter(range(999)))
    with open("lines", "w") as file:
        threading.Thread(target=work, args=[model], daemon=True).start()
        fit(model, make_batches(3, [1], "forward"), guard := NaNGuard())
    assert guard.incidents[0].culprit.rows == (3,)
    assert taken == list(range(len(Path("lines").read_text().split())))


def test_nothing_stays_patched(world):
    def patchable():
        tables = (known.LOGGERS, known.SENDS, known.QUEUE_PUTS, known.ARRAY_WRITES, known.BATCHED_SENDS)
        owners = [pair for table in tables for pair in known.attributes(table)]
        return [vars(owner).get(name) for owner, name in owners], dict(vars(world.file)), dict(vars(sys.stdout))

    fit(Net(), make_batches(1))  # it imports what it needs
    before = patchable()
    train(lambda model: world.connect("label"))
    assert patchable() == before


def test_private_names():
    import multiprocessing.pool

    assert hasattr(multiprocessing.pool.Pool, "_map_async")
    assert len(list(known.attributes(known.BATCHED_SENDS))) == 3


def rank_has_an_effect(rank, kind):
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(nn.Linear(3, 3))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    guard = LoopGuard(model, optimizer)
    calls = []

    def loss_fn(batch):
        calls.append(1)
        output = model(batch)
        if kind == "exchange":
            with dist._coalescing_manager():  # as batch_isend_irecv does on NCCL
                dist.all_reduce(torch.ones(1))  # torch 2.4 fails if there is nothing to coalesce
                works = [dist.isend(output.detach(), 1 - rank), dist.irecv(torch.empty_like(output), 1 - rank)]
            for work in works:
                work.wait()
        elif rank == 0:
            Path("written").write_text("a line")
        return (output * batch.sqrt()).mean()

    for step in range(5):
        optimizer.zero_grad()
        if guard.backward(loss_fn, torch.full([4, 3], -1.0 if step % 2 and rank == 1 else 1.0)).ok:
            optimizer.step()
        dist.all_reduce(total := torch.ones(1))
        assert total.item() == 2
    assert len(calls) == 6
    assert ["Effect" in dict(incident.notes) for incident in guard.incidents] == [True, True]
    assert kind == "exchange" or guard.incidents[0].culprit.op == "sqrt"


def both_kinds(rank):
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    for kind in ("file", "exchange"):
        rank_has_an_effect(rank, kind)


@pytest.mark.long
def test_effect_on_one_rank_ends_the_replays_on_both():
    on_two_ranks(both_kinds)


def test_finalizer_that_the_garbage_collector_runs_in_a_replay_is_no_effect():
    done = queue.Queue()

    class Finalized:
        def __init__(self):
            self.cycle = self

        def __del__(self):
            done.put("closed")

    class Collecting(Net):
        def training_step(self, batch, batch_idx):
            if is_replaying() and leftovers:
                leftovers.clear()
                gc.collect()
            return super().training_step(batch, batch_idx)

    leftovers = [Finalized()]
    fit(Collecting(), make_batches(3, [1], "forward"), guard := NaNGuard())
    assert (done.qsize(), guard.incidents[0].culprit.rows) == (1, (3,))
    assert "Effect" not in dict(guard.incidents[0].notes)


def test_finalizer_is_no_effect_whenever_the_garbage_collector_runs():
    done = queue.Queue()

    class Finalized:
        def __init__(self):
            self.cycle = self

        def __del__(self):
            done.put("closed")

    def leave_garbage(phase, info):
        if phase == "stop" and is_replaying():
            Finalized()

    thresholds = gc.get_threshold()
    gc.callbacks.append(leave_garbage)
    gc.set_threshold(20)
    try:
        first, _ = train(id)
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(leave_garbage)
    assert not done.empty()
    assert "Effect" not in dict(first.notes)
