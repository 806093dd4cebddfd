"""`repair=["rows"]` gives the run that one gets from batches without those rows."""

from collections import Counter

import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader

from lightning_nanguard import NaNGuard, is_replaying
from tests.support.helpers import Net, assert_identical, fit, make_batches, make_trainer, spoil, state_of, without
from tests.support.hosts import HARNESSES, HOSTS, assert_no_trace, make_harness, trainer

ROWS = {"repair": ["rows"]}


def lacking(batches, bad, rows=(3,)):
    kept = [row for row in range(8) if row not in rows]
    return [
        {key: value[kept] for key, value in batch.items()} if i in bad else batch for i, batch in enumerate(batches)
    ]


def assert_as_if_lacking(harness, bad, kind):
    guarded = harness.train(make_batches(6, bad, kind), ROWS)
    plain = harness.train(lacking(make_batches(6), bad))
    assert_identical((guarded.state, guarded.metrics), (plain.state, plain.metrics))
    assert {incident.outcome for incident in guarded.incidents} == {"repaired"}
    return guarded


@pytest.mark.parametrize("name", [name for name in HARNESSES if not name.startswith(("loop_lbfgs", "watch"))])
def test_result_is_that_of_a_batch_without_the_row(name):
    assert len(assert_as_if_lacking(make_harness(name), [1, 5], "backward").incidents) == 2


@pytest.mark.parametrize("kind", ["input", "forward", "target"])
@pytest.mark.parametrize("bad", [[0], range(6)], ids=["first batch", "every batch"])
@pytest.mark.parametrize("name", [*(name for name in HOSTS if name != "watch"), "accumulation"])
def test_from_the_first_batch_on(name, bad, kind):
    assert_as_if_lacking(make_harness(name), bad, kind)


def test_two_faults_in_one_batch():
    batches, guard = make_batches(4), NaNGuard(**ROWS)
    batches[2] = spoil(spoil(batches[2], "forward", row=1), "backward", row=6)
    assert_identical(state_of(fit(Net(), batches, guard)), state_of(fit(Net(), lacking(make_batches(4), [2], [1, 6]))))
    assert "without 2 rows" in " ".join(str(guard.incidents[0]).split())


def test_micro_batch_is_left_out_where_all_its_rows_are_bad():
    batches, guard = make_batches(6), NaNGuard(**ROWS)
    batches[4]["x"] *= torch.nan
    guarded = fit(Net(), batches, guard, accumulate_grad_batches=3)
    assert_identical(state_of(guarded), state_of(fit(Net(), without(batches, [4]), accumulate_grad_batches=3)))
    assert [(incident.batch_idx, incident.outcome) for incident in guard.incidents] == [(4, "repaired")]


@pytest.mark.parametrize("window", [1, 3])
def test_hooks_and_metrics_count_each_batch_once(window):
    hooks = "batch_start batch_end".replace("batch", "on_train_batch").split()
    hooks += ["on_before_zero_grad", "on_before_backward", "on_after_backward", "on_before_optimizer_step"]

    class Counting(L.Callback):
        def __init__(self):
            self.calls = Counter()
            for hook in hooks:
                setattr(self, hook, lambda *_, hook=hook: self.calls.update([hook]))

    class Keeping(Net):
        def __init__(self):
            super().__init__()
            self.steps, self.ends, self.losses, self.sizes = 0, 0, [], []

        def training_step(self, batch, batch_idx):
            self.steps += 1
            self.log("by_rows", batch["y"].mean(), on_step=False, on_epoch=True)
            self.losses.append(self.loss(batch).detach())
            return self.loss(batch)

        def on_after_backward(self):
            self.head.weight.grad[0, 0] = 0

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.ends += 1
            self.sizes.append(len(batch["x"]))
            self.log("late", float(batch_idx), on_step=False, on_epoch=True, batch_size=1)

    results = []
    for batches, guards in ((make_batches(6, [2], "forward"), [NaNGuard(**ROWS)]), (lacking(make_batches(6), [2]), [])):
        model, counting = Keeping(), Counting()
        run = fit(model, batches, counting, *guards, accumulate_grad_batches=window)
        logged = [run.callback_metrics[name] for name in ("by_rows", "late")]
        results.append(
            (state_of(run), dict(counting.calls), model.steps, model.ends, model.losses, model.sizes, logged)
        )
    assert_identical(*results)


@pytest.mark.parametrize("error", [RuntimeError("no"), torch.cuda.OutOfMemoryError("out of memory"), None])
@pytest.mark.parametrize("in_replay", [False, True])
@pytest.mark.could_not("run a step again")
def test_repair_that_fails_leaves_a_plain_skip(error, in_replay):
    class NeedsAllRows(Net):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            if len(batch["x"]) == 8 or (is_replaying() and not in_replay):
                return loss
            if error is None:
                return loss * torch.nan
            raise error

    run = assert_no_trace(trainer("cpu", model=NeedsAllRows), make_batches(5, [2], "forward"), [2], ROWS)
    assert [(i.outcome, i.culprit.op) for i in run.incidents] == [("skipped", "sqrt")]


def test_error_that_a_row_causes_is_repaired():
    class Checking(Net):
        def forward(self, batch):
            output = super().forward(batch)
            assert output.isfinite().all()
            return output

    assert_as_if_lacking(trainer("cpu", model=Checking), [2], "forward")


def test_graph_batch_is_collated_again_without_the_sample():
    class Pooling(Net):
        def training_step(self, batch, batch_idx):
            return self.body[0](batch["nodes"].log()).square().sum() / batch["graphs"]

    def collate(items):
        return {"nodes": torch.cat(items), "graphs": len(items)}

    data = [torch.rand(2 + index % 3, 4) + 1 for index in range(12)]
    data[6][1] = -1
    states = []
    for guards, batches in (([NaNGuard(**ROWS)], [range(4), range(4, 8)]), ([], [range(4), [4, 5, 7]])):
        run = make_trainer(*guards)
        run.fit(Pooling(), DataLoader(data, batch_sampler=batches, collate_fn=collate))
        states.append(state_of(run))
    assert_identical(*states)


def test_known_samples_cost_no_replay_and_a_large_share_is_announced(caplog):
    class Counting(Net):
        def training_step(self, batch, batch_idx):
            replays[self.current_epoch] += is_replaying()
            return self.loss(batch)

    batches, replays = make_batches(12, range(12), "forward"), Counter()
    data = [{key: value[row] for key, value in batch.items()} for batch in batches for row in range(8)]
    guard = NaNGuard(**ROWS)
    with pytest.warns(UserWarning, match="leaving out a large share of the rows, 12%"):
        run = make_trainer(guard, max_epochs=3)
        run.fit(Counting(), DataLoader(data, 8))
    assert (run.global_step, run.callback_metrics["nanguard/repaired_steps"], replays[2] <= 1) == (36, 36, True)
    assert "It repaired 36 steps (rows left out: 36" in caplog.text


def test_many_bad_rows_in_a_large_batch():
    batch = {key: torch.cat([batch[key] for batch in make_batches(32)]) for key in ("x", "gate", "y")}
    batch["gate"][::7] = -1
    guard = NaNGuard(**ROWS)
    fit(Net(), [make_batches(1)[0], batch], guard)
    assert (guard.incidents[0].outcome, guard.incidents[0].culprit.rows) == ("repaired", tuple(range(0, 256, 7)))


@pytest.mark.parametrize("kind", ["forward", "input"])
def test_report_names_the_repair_where_it_is_off(kind):
    guard = NaNGuard()
    fit(Net(), make_batches(3, [2], kind), guard)
    assert (
        'repair=["rows"] would make this update from the other rows. A replay tested'
        in dict(guard.incidents[0].notes)["Repair"]
    )


def test_repair_that_cannot_work_is_announced_at_the_start(caplog):
    fit(Net(), make_batches(1), NaNGuard(repair=True, diagnose=False))
    assert ['without the repair "rows"' in caplog.text, '"learning_rate"' in caplog.text] == [True, False]
