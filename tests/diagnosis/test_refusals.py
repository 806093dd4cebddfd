"""Some ops raise on NaN. The error passes through, and the guard says where the NaN came from."""

from contextlib import suppress

import pytest
import torch
import torch.nn.functional as F
from torch.distributions import Categorical, Distribution, Normal

from lightning_nanguard import LoopGuard, NaNGuard, diagnose, replay
from tests.helpers import INF, NAN, At, ManualNet, Net, damage_weight, fit, is_finite, make_batches


@pytest.fixture(autouse=True)
def validating():
    Distribution.set_default_validate_args(True)  # an earlier torch.compile turns it off


def asserting(output):
    if output.isnan().any():
        raise AssertionError("found NaN")
    return output.mean()


LOSSES = {
    "normal": (lambda output: Normal(output, 1).log_prob(torch.zeros(1)).mean(), ValueError),
    "categorical": (lambda output: Categorical(logits=F.pad(output, (0, 1))).entropy().mean(), ValueError),
    "bce": (lambda output: F.binary_cross_entropy(output.sigmoid(), torch.ones_like(output)), RuntimeError),
    "own check": (asserting, AssertionError),
}


class Refusing(Net):
    def __init__(self, name="normal"):
        super().__init__()
        self.criterion = LOSSES[name][0]

    def training_step(self, batch, batch_idx):
        return self.criterion(self(batch))


class ManualRefusing(ManualNet):
    def forward(self, batch):
        return Normal(super().forward(batch), 1).mean


@pytest.mark.parametrize("name", LOSSES)
def test_error_passes_through_with_a_report(name, caplog):
    guard = NaNGuard()
    with pytest.raises(LOSSES[name][1]) as raised:
        fit(Refusing(name), make_batches(4, [2], "forward"), guard)
    assert type(raised.value) is LOSSES[name][1]
    assert raised.value.__context__ is None
    (incident,) = guard.incidents
    culprit = incident.culprit
    assert (incident.outcome, incident.batch_idx) == ("raised", 2)
    assert (culprit.op, culprit.module, culprit.rows) == ("sqrt", "root", (3,))
    assert "validate_args=False" in caplog.text
    assert replay(incident.bundle, Refusing(name)).culprit == culprit


def test_manual_optimization_and_a_plain_loop():
    guard, batches = NaNGuard(), make_batches(4, [2], "forward")
    with pytest.raises(ValueError, match="satisfy the constraint"):
        fit(ManualRefusing(), batches, guard)
    model = ManualRefusing()
    loop = LoopGuard(model, torch.optim.SGD(model.parameters()))
    with pytest.raises(ValueError, match="satisfy the constraint"):
        loop.backward(model.loss, batches[2])
    assert guard.incidents[0].culprit.op == loop.incidents[0].culprit.op == "sqrt"


def test_damaged_weight_is_named():
    guard = NaNGuard()
    with pytest.raises(ValueError, match="satisfy the constraint"):
        fit(Refusing(), make_batches(4), guard, At([1], damage_weight))
    assert guard.incidents[0].culprit.tensor == "head.weight"


@pytest.mark.parametrize("harmless", [NAN, -INF])
def test_error_about_finite_values_blames_nothing(harmless):
    weight = torch.ones(2, requires_grad=True)

    def loss_fn(batch):
        return Normal(batch.nan_to_num(0, 0, 0), -weight).entropy().sum()

    with pytest.raises(ValueError, match="satisfy the constraint"):
        diagnose(weight, loss_fn, torch.tensor([harmless, 1]))


def test_usual_nan_is_not_blamed_for_an_unrelated_error(caplog):
    weight = torch.ones(2, requires_grad=True)
    guard = LoopGuard(weight, torch.optim.SGD([weight]))

    def loss_fn(batch):
        labels, may_go_on = batch
        is_known = ~labels.isnan()
        if not may_go_on:
            raise ValueError("the budget must be finite")
        return (weight[is_known] - labels[is_known]).sum()

    assert guard.backward(loss_fn, (torch.tensor([NAN, 1]), True)).ok
    with pytest.raises(ValueError, match="budget"):
        guard.backward(loss_fn, (torch.tensor([NAN, 1]), False))
    assert not guard.incidents
    assert "NaNGuard" not in caplog.text


@pytest.mark.parametrize(("damaged", "outcomes"), [("batch", ["raised"]), ("weight", ["raised", "rolled_back"])])
def test_loop_that_catches_the_error_recovers(damaged, outcomes):
    model = ManualRefusing()
    optimizer = torch.optim.SGD(model.parameters())
    guard = LoopGuard(model, optimizer)
    for index, batch in enumerate(make_batches(8, [3] * (damaged == "batch"))):
        if (index, damaged) == (3, "weight"):
            model.head.weight.data[0, 0] = NAN
        optimizer.zero_grad()
        with suppress(ValueError):
            if guard.backward(model.loss, batch).ok:
                optimizer.step()
    assert [incident.outcome for incident in guard.incidents] == outcomes
    assert is_finite(model.state_dict())
