"""Skips in the corners of Lightning that the conformance suite doesn't reach."""

import lightning as L
import pytest
import torch
from lightning.pytorch import callbacks
from torch import nn

from lightning_nanguard import NaNGuard, NonFiniteError
from tests.support.helpers import (
    NAN,
    ManualNet,
    Net,
    TwoOptimizers,
    assert_identical,
    fit,
    make_batches,
    scaler,
    spoil,
    state_of,
    without,
)


class PeekingSGD(torch.optim.SGD):
    """Moves the weights before its closure, as schedule-free optimizers do."""

    def step(self, closure=None):
        with torch.no_grad():
            for parameter in self.param_groups[0]["params"]:
                parameter.mul_(0.99)
        return super().step(closure)


def test_optimizer_that_moves_weights_early_is_learned():
    guarded = fit(Net(lambda p: PeekingSGD(p, lr=0.01)), make_batches(6, [3]), NaNGuard())
    plain = fit(Net(lambda p: PeekingSGD(p, lr=0.01)), without(make_batches(6), [3]))
    assert_identical(state_of(guarded), state_of(plain))


def test_metrics_logged_after_the_step_are_undone_too():
    class Late(Net):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.log("late", outputs["loss"], on_step=False, on_epoch=True, batch_size=8)

    guarded = fit(Late(), make_batches(6, [2]), NaNGuard())
    plain = fit(Late(), without(make_batches(6), [2]))
    assert guarded.callback_metrics["late"] == plain.callback_metrics["late"]


def test_state_carried_in_an_attribute_does_not_stay_nan():
    class Carrying(Net):
        def __init__(self):
            super().__init__()
            self.carry = torch.zeros(8, 4)

        def forward(self, batch):
            self.carry = 0.5 * self.carry + batch["x"]
            return super().forward(batch | {"x": self.carry})

    guarded = fit(Carrying(), make_batches(6, [2]), NaNGuard())
    assert_identical(state_of(guarded), state_of(fit(Carrying(), without(make_batches(6), [2]))))


def test_calibration_reaches_the_scaler(caplog):
    guard = NaNGuard()
    guarded, plain = (fit(Net(), make_batches(12), *g, **scaler("cpu", 2.0**24)) for g in ([guard], []))
    assert guarded.precision_plugin.scaler.get_scale() < 2**20
    assert_identical(state_of(guarded), state_of(plain))
    assert not guard.incidents
    assert "NaNGuard" not in caplog.text


def test_without_a_replay_a_fault_drives_the_scale_no_lower_than_one():
    guard = NaNGuard(diagnose=False, action="skip")
    trainer = fit(Net(), make_batches(8, range(8), "backward"), guard, **scaler("cpu", 8.0))
    assert trainer.precision_plugin.scaler.get_scale() == 1
    assert [incident.batch_idx for incident in guard.incidents] == [3, 4, 5, 6, 7]


def test_dropped_steps_are_made_up_under_max_steps():
    guard = NaNGuard()
    trainer = fit(Net(), make_batches(5, [1]), guard, max_steps=6, max_epochs=-1)
    assert (trainer.global_step, len(guard.incidents)) == (6, 2)


def test_stop_ignores_min_epochs_and_min_steps():
    guard = NaNGuard(action="stop")
    trainer = fit(Net(), make_batches(6, [2]), guard, min_epochs=3, min_steps=15, max_epochs=5)
    assert_identical(state_of(trainer), state_of(fit(Net(), make_batches(2))))
    assert [incident.outcome for incident in guard.incidents] == ["stopped"]
    assert (trainer.min_epochs, trainer.min_steps) == (3, 15)


def test_warn_changes_nothing_and_reports_poison_once():
    guard = NaNGuard(action="warn")
    guarded, plain = (fit(Net(), make_batches(9, [2], "backward"), *g) for g in ([guard], []))
    torch.testing.assert_close(state_of(guarded)["model"], state_of(plain)["model"], rtol=0, atol=0, equal_nan=True)
    assert [(i.batch_idx, i.outcome) for i in guard.incidents] == [(2, "warned"), (2, "warned")]
    assert guard.incidents[1].culprit is None
    assert guarded.global_step == 9


def test_manual_optimization_drops_only_the_failing_optimizer():
    guard = NaNGuard()
    guarded = fit(TwoOptimizers(), make_batches(6, [2], "backward"), guard)
    assert_identical(state_of(guarded), state_of(fit(TwoOptimizers(skip=[(2, 1)]), make_batches(6))))
    assert (guard.incidents[0].culprit.module, guard.incidents[0].culprit.rows) == ("root", (3,))
    assert all(parameter.requires_grad for parameter in guarded.lightning_module.parameters())


def test_a_healthy_optimizer_does_not_excuse_a_failing_one():
    with pytest.raises(NonFiniteError):
        fit(TwoOptimizers(), make_batches(9, range(9), "backward"), NaNGuard(action="skip", max_consecutive_skips=4))


def test_manual_clipping_does_not_hide_an_overflowing_norm():
    class Huge(TwoOptimizers):
        def loss(self, batch):
            return super().loss(batch) + self.head.bias.sum() * batch["gate"][0, 0].log() * 1e22

    batches, guard = make_batches(4), NaNGuard()
    batches[2]["gate"][0] = 3
    fit(Huge(), batches, guard)
    assert [(i.batch_idx, i.check, i.culprit.module) for i in guard.incidents] == [(2, "grad_norm", "head")]


def test_manual_accumulation_names_the_micro_batch():
    class Accumulating(ManualNet):
        def training_step(self, batch, batch_idx):
            self.manual_backward(self.loss(batch))
            if batch_idx % 2:
                self.optimizers().step()
                self.optimizers().zero_grad()

    guard = NaNGuard()
    guarded = fit(Accumulating(), make_batches(6, [2], "backward"), guard)
    assert_identical(state_of(guarded), state_of(fit(Accumulating(), without(make_batches(6), [2, 3]))))
    assert (guard.incidents[0].batch_idx, guard.incidents[0].culprit.op) == (2, "SqrtBackward0")


def test_final_batchnorm_pass_of_swa_drops_only_the_bad_batch():
    guard = NaNGuard()
    runs = [(make_batches(6, [2]), [guard]), (without(make_batches(6), [2]), [])]
    guarded, plain = (
        fit(Net(scheduler=False), batches, callbacks.StochasticWeightAveraging(0.01, 1), *g, max_epochs=2)
        for batches, g in runs
    )
    assert_identical(state_of(guarded)["model"], state_of(plain)["model"])
    assert [incident.epoch for incident in guard.incidents] == [0, 1, 2]


class Unusual(L.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(5, 4, sparse=True)
        self.phase = nn.Parameter(torch.randn(4, dtype=torch.cfloat))
        self.half_precision = nn.Parameter(torch.ones(4, dtype=torch.float16))
        self.frozen = nn.Parameter(torch.ones(4), requires_grad=False)
        self.unused = nn.Linear(2, 2)
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.second.weight = self.first.weight
        self.lazy = nn.LazyLinear(1)
        self.transitions = nn.Parameter(torch.tensor([0.0, -torch.inf, 1.0]))
        self.register_buffer("tiny", torch.ones(4).to(torch.float8_e4m3fn))
        self.register_buffer("graph", torch.eye(4).to_sparse())
        self.register_buffer("wide", torch.ones(1).expand(4))
        self.register_buffer("not_yet", torch.tensor(NAN), persistent=False)

    def training_step(self, batch):
        x = batch["x"] * self.table(torch.tensor([1])) * self.half_precision * self.frozen
        loss = self.lazy(self.second(self.first((x * self.phase).real))).square().mean()
        return {"loss": loss + self.transitions.logsumexp(0)}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def test_unusual_parameters_and_buffers():
    guard = NaNGuard(snapshot_every=2)
    batches = make_batches(6)
    guarded = fit(Unusual(), [*batches[:3], spoil(batches[3], "input"), *batches[4:]], guard)
    plain = fit(Unusual(), without(batches, [3]))
    for (name, got), expected in zip(guarded.model.named_parameters(), plain.model.parameters(), strict=True):
        assert torch.equal(got, expected), name
    (incident,) = guard.incidents
    assert {"table.weight", "phase", "half_precision", "first.weight"} <= set(incident.parameters)
    assert not {"frozen", "unused.weight", "second.weight", "transitions"} & set(incident.parameters)
    assert incident.bundle
