"""What to change: the blame, the sources, and samples that are named only if they are guilty."""

import json
import logging

import lightning as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from lightning_nanguard import LoopGuard, NaNGuard, TransformersGuard, diagnose, is_replaying, watch
from lightning_nanguard._cli import main
from lightning_nanguard._replay.tracing import tape
from tests.support.helpers import make_trainer

NAN = float("nan")


class Model(L.LightningModule):
    def __init__(self, function=lambda x: x):
        super().__init__()
        torch.manual_seed(0)
        self.head, self.function = nn.Linear(3, 1), function

    def forward(self, x):
        return {"loss": self.head(self.function(x)).square().mean()}

    def training_step(self, batch, batch_idx):
        return self(batch["x"])["loss"]

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-3)


class Made(Dataset):
    def __init__(self, make, size=32):
        self.make, self.size = make, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return {"x": self.make(index), "id": f"scan-{index}"}


def train(data, model=None, **loader):
    guard = NaNGuard(action="skip")
    make_trainer(guard).fit(model or Model(), DataLoader(data, 4, **loader))
    return guard


def flat(incident):
    return " ".join(str(incident).split())


def stack(items):
    return {"x": torch.stack([item["x"] for item in items])}


@pytest.mark.parametrize("collate", [None, stack])
def test_random_transform_is_blamed_and_no_sample_is_named(collate):
    def crop(index):
        patch = torch.rand(3) * (torch.rand(()) > 0.1)
        return patch / patch.max()

    incidents = train(Made(crop, 128), collate_fn=collate).incidents
    assert len(incidents) > 4
    assert incidents[0].culprit.blame == "loader"
    assert f"test_causes.py:{crop.__code__.co_firstlineno + 2}" in flat(incidents[0])
    assert not any(incident.culprit.samples or incident.culprit.sample_ids for incident in incidents)
    assert all(len(incident.culprit.rows) in (1, 2, 3) for incident in incidents)


def test_harmless_numpy_branch_does_not_turn_a_bad_sample_into_the_loaders_fault():
    def read(index):
        values = np.array([0, 1, NAN if index == 13 else 2], np.float32)
        return np.where(values == 0, 0, 1 / values)

    culprit = train(Made(read)).incidents[0].culprit
    assert (culprit.blame, culprit.samples, culprit.sample_ids) == ("sample", (13,), ("scan-13",))


def test_value_that_most_samples_hold_blames_none_of_them():
    culprit = train(Made(lambda index: torch.tensor([1, 2, NAN]))).incidents[0].culprit
    assert (culprit.blame, culprit.samples) == (None, None)
    assert "filter" not in culprit.hint


@pytest.mark.parametrize("function", [lambda x: x, torch.sqrt])
def test_sample_that_cannot_be_fetched_again_is_not_confirmed(function):
    def read(index):
        if is_replaying():
            raise OSError("the archive is closed")
        return torch.full((3,), 1.0 if index != 9 else -1.0 if function is torch.sqrt else NAN)

    incident = train(Made(read), Model(function)).incidents[0]
    assert (incident.culprit.rows, incident.culprit.samples) == ((1,), None)
    assert "dataset[9]" in flat(incident)
    assert "not fetched again" in flat(incident)


def test_error_of_a_failed_search_is_shown():
    def read(index):
        if is_replaying():
            raise OSError("the archive is closed")
        return torch.full((2 + index % 3, 3), -1.0 if index == 9 else 1.0)

    def collate(items):
        return {"x": torch.cat([item["x"] for item in items]), "edges": torch.ones(3, 5)}

    assert "the archive is closed" in flat(train(Made(read), Model(torch.sqrt), collate_fn=collate).incidents[0])


def test_rows_repair_is_not_offered_without_a_good_row():
    incident = train(Made(lambda index: torch.full((3,), NAN if index // 4 == 2 else 1.0))).incidents[0]
    assert "repair=" not in flat(incident)


class Stream(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        for index in range(24) if worker is None else range(worker.id, 24, worker.num_workers):
            yield {"x": torch.full((3,), -1.0 if index == 13 else 1.0), "id": index}


def test_sample_that_is_a_batch_by_itself_is_compared_with_the_good_batches():
    data = Made(lambda index: torch.zeros(3) if index == 9 else torch.arange(3.0) + index)
    make_trainer(guard := NaNGuard()).fit(Model(lambda x: x / x.sum()), DataLoader(data, 1))
    assert (guard.incidents[0].culprit.blame, guard.incidents[0].culprit.samples) == ("sample", (9,))


def test_stream_with_workers_gives_the_place_and_the_id(capsys):
    incident = train(Stream(), Model(torch.sqrt), num_workers=2).incidents[0]
    assert "row 2 of batch 3 of this epoch's stream" in flat(incident)
    capsys.readouterr()
    assert main(["report", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["culprits"][0]["sample_ids"] == ["13"]


def test_stream_under_transformers_gives_the_place():
    transformers, guard = pytest.importorskip("transformers", "5.3"), TransformersGuard()
    options = {"use_cpu": True, "max_steps": 7, "per_device_train_batch_size": 2, "save_strategy": "no"}
    arguments = transformers.TrainingArguments("out", report_to="none", **options)
    transformers.Trainer(Model(torch.sqrt), arguments, train_dataset=Stream(), callbacks=[guard]).train()
    assert "row 1 of batch 6 of this epoch's stream" in flat(guard.incidents[0])


def through_views_and_writes(x):
    table = torch.ones(2, 4)
    table[1, :3] = x[0].flip(0)
    return table.T.contiguous()[:, 1].log()


@pytest.mark.parametrize(
    "function",
    [
        through_views_and_writes,
        lambda x: torch.cat([x + 1, x]).amin(0).log(),
        lambda x: 1 / x.gather(1, torch.tensor([[1, 2]])),
        lambda x: torch.where(x > 5, 1, x).sqrt().rsqrt(),
    ],
)
def test_element_is_followed_to_its_place_in_the_batch(function):
    weight = torch.ones((), requires_grad=True)
    culprit = diagnose(weight, lambda b: (function(b["x"]) * weight).sum(), {"x": torch.tensor([[3.0, 2, 0]])}).culprit
    assert culprit.sources == ('batch["x"]',)
    assert 'goes back to batch["x"][0, 2] = 0' in dict(culprit.evidence)["Cause"]


def test_walk_ends_where_the_tape_had_to_make_room(monkeypatch):
    monkeypatch.setattr(tape, "MAX_BYTES", 20_000)
    weight = torch.ones((), requires_grad=True)

    def loss(x):
        for _ in range(20):
            x = x * 2
        return (x.log() * weight).sum()

    culprit = diagnose(weight, loss, torch.zeros(2)).culprit
    assert culprit.sources == ("batch",)
    assert "goes back to batch[0]" not in str(culprit.evidence)


def test_subclass_with_its_own_clone_is_traced():
    class Labelled(torch.Tensor):
        def clone(self):
            raise AttributeError("no labels")

    weight = torch.ones(2, requires_grad=True)
    incident = diagnose(weight, lambda x: (x.as_subclass(Labelled).log() * weight).sum(), torch.zeros(2))
    assert incident.culprit.op == "log"


class Table(nn.Module):
    def __init__(self, is_saved):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(2))
        self.register_buffer("table", torch.empty(2) if is_saved else torch.ones(2), persistent=is_saved)
        self.table[:] = torch.tensor([1, NAN])


@pytest.mark.parametrize("is_saved", [True, False])
def test_bad_buffer_is_named_with_its_index_and_its_line(is_saved):
    model = nn.Sequential(Table(is_saved))
    incident = diagnose(model, lambda x: (model[0].table * model[0].weight).sum(), None)
    assert (incident.culprit.blame, incident.culprit.sources) == ("state", ("0.table",))
    assert "NaN at [1]" in flat(incident)
    assert f"Defined test_causes.py:{Table.__init__.__code__.co_firstlineno + 3}" in flat(incident)


def test_parameter_that_starts_infinite_earns_one_warning(caplog):
    model = Model()
    model.log_rate = nn.Parameter(torch.tensor([1.0, 0.0]).log())
    assert not train(Made(lambda index: torch.ones(3)), model).incidents
    assert caplog.text.count("log_rate[1]") == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_only_moments_that_lost_their_range_earn_a_warning(dtype, caplog):
    model = nn.Linear(64, 8)
    optimizer = torch.optim.AdamW(model.parameters())

    def loss(x):
        return 1e-3 * model(x).square().mean()

    for x in torch.randn(20, 4, 64):
        optimizer.zero_grad()
        loss(x).backward()
        optimizer.step()
    for state in optimizer.state.values():
        state["exp_avg_sq"] = state["exp_avg_sq"].to(dtype).float()
    LoopGuard(model, optimizer).backward(loss, x)
    assert ("Adam's state damaged" in caplog.text) == (dtype == torch.float16)


def test_fast_path_is_named_with_the_module_that_needs_it():
    class Encoder(Model):
        def validation_step(self, batch, batch_idx):
            x = batch["x"][:, :, None].expand(-1, -1, 8).contiguous()
            self.log("val_loss", self.layer(x, src_key_padding_mask=batch["x"] == 0).square().mean())

    model, guard = Encoder(), NaNGuard(diagnose=True)
    model.layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    make_trainer(guard).validate(model, DataLoader(Made(lambda index: torch.full((3,), float(index != 5))), 4))
    if torch.__version__ < "2.5":
        pytest.skip("this torch's plain attention fails on a fully padded row too")
    culprit = guard.eval_incidents[0].culprit
    assert culprit.blame == "kernel"
    assert "set_fastpath_enabled(False). Only layer needs it" in culprit.hint


@pytest.mark.skipif(not hasattr(torch.compiler, "set_stance"), reason="needs torch 2.6")
@pytest.mark.parametrize("draws", [False, True])
def test_step_that_fails_only_when_compiled_has_a_culprit(draws):
    model = nn.Sequential(nn.Linear(2, 2), nn.Dropout(0.5 * draws))

    def miscompiling(graph, inputs):
        return lambda *args: [y * (NAN if any((arg == 7).any() for arg in args) else 1) for y in graph(*args)]

    model[0].forward = torch.compile(lambda x: F.linear(x, model[0].weight, model[0].bias), backend=miscompiling)
    guard = LoopGuard(model, torch.optim.SGD(model.parameters()))
    for value in (1.0, 7.0):
        model.zero_grad()
        incident = guard.backward(lambda x: model(x).sum(), torch.full((4, 2), value)).incident
    assert (incident.culprit.module, incident.culprit.op) == ("0", None)
    assert incident.culprit.blame == (None if draws else "kernel")


def test_summary_accounts_for_every_bad_step(caplog):
    weight = torch.ones(2, requires_grad=True)
    guard, good = LoopGuard(weight, torch.optim.SGD([weight])), dict.fromkeys("abcdefg", torch.ones(2))
    for batch in [batch for name in good for batch in (good, good | {name: torch.full((2,), NAN)})]:
        weight.grad = None
        guard.backward(lambda batch: (sum(batch.values()) * weight).sum(), batch)
    with caplog.at_level(logging.WARNING):
        guard.close()
    assert "2 x 2 other causes" in caplog.text


def test_report_says_which_batch_of_a_window_is_meant():
    guard, data = NaNGuard(), Made(lambda index: torch.full((3,), -1.0 if index == 21 else 1.0))
    make_trainer(guard, accumulate_grad_batches=4).fit(Model(torch.sqrt), DataLoader(data, 4))
    assert "this step has batches 4 to 7, and the report is on 5" in flat(guard.incidents[0])


class Attention(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("temperature", torch.ones(4), persistent=False)
        self.register_buffer("visible", torch.ones(4, dtype=torch.bool), persistent=False)

    def forward(self, x):
        return (super().forward(x) / self.temperature).masked_fill(~self.visible, -torch.inf).softmax(-1)


def test_unsaved_buffer_that_lost_its_values_is_named_with_the_others(caplog):
    model = Attention()
    model.temperature.zero_()
    optimizer = torch.optim.SGD(model.parameters())
    with watch(model, optimizer) as watching:
        for x in DataLoader(torch.randn(48, 4), 4):
            optimizer.zero_grad()
            model(x).square().sum().backward()
            optimizer.step()
    culprit = watching.incidents[0].culprit
    assert culprit.blame == "state"
    assert 'register_buffer("temperature"' in dict(culprit.evidence)["Defined"]
    assert "compute the unsaved buffers again: temperature, visible." in culprit.hint
    assert "traces the next steps" not in caplog.text  # its repeats need none
