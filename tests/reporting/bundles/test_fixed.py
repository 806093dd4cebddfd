"""A replay says "fixed" only when that can be trusted."""

import struct
from pathlib import Path

import pytest
import torch
from torch import nn

from lightning_nanguard import NaNGuard, diagnose, replay
from lightning_nanguard._cli import main
from tests.support.helpers import NAN, Net, fit, make_batches


class Percent(nn.Module):
    def forward(self, prediction, target):
        return ((prediction - target) / target).abs().mean()


class Forecaster(Net):
    def __init__(self, criterion=None, folder=None):
        super().__init__()
        self.save_hyperparameters()
        self.criterion = criterion or nn.MSELoss()

    def training_step(self, batch, batch_idx):
        return self.criterion(self(batch), batch["y"])


class Unsaved(Net):
    def __init__(self, floor=1.0):
        super().__init__()
        self.floor = floor

    def training_step(self, batch, batch_idx):
        return (self(batch) / batch["y"].abs().clamp(min=self.floor)).mean()


def bundle_of(model, **extra):
    batches, guard = [batch | extra for batch in make_batches(2)], NaNGuard()
    batches[1]["y"][3] = 0
    fit(model, batches, guard)
    return guard.incidents[0].bundle


def command(bundle, name):
    return main(["replay", bundle, "--model", f"{__name__}:{name}"])


def test_damaged_block():
    guard = NaNGuard()
    fit(Net(), make_batches(2, [1]), guard)
    path = Path(guard.incidents[0].bundle)
    path.write_bytes(path.read_bytes().replace(struct.pack("<f", NAN), bytes(4)))
    with pytest.raises(ValueError, match="damaged"):
        replay(path, Net())


def test_argument_that_could_not_be_stored(capsys):
    bundle = bundle_of(Forecaster(Percent()))
    assert command(bundle, "Forecaster") == 2
    assert "`criterion`" in capsys.readouterr().err
    with pytest.raises(ValueError, match="can't be trusted"):
        replay(bundle, Forecaster())
    assert replay(bundle, Forecaster(Percent())).culprit.op == "div"
    assert replay(bundle, Forecaster(nn.L1Loss())) is None


def test_replay_says_that_it_cannot_show_a_mended_sample():
    guard = NaNGuard()
    fit(Net(), make_batches(2, [1]), guard)
    assert "the bundle brings its own batch" in " ".join(str(replay(guard.incidents[0].bundle, Net())).split())


def test_lost_path_is_no_reason_for_doubt():
    model = Forecaster(folder=Path("data"))
    model.criterion = Percent()
    assert command(bundle_of(model), "Forecaster") == 0


def test_argument_that_was_never_saved(capsys):
    bundle = bundle_of(Unsaved(floor=0.0))
    assert command(bundle, "Unsaved") == 2
    assert "`floor` was 0.0" in capsys.readouterr().err
    assert replay(bundle, Unsaved()) is None


def test_part_of_the_batch_that_could_not_be_stored():
    class Optional(Net):
        def training_step(self, batch, batch_idx):
            return (batch["criterion"] or nn.MSELoss())(self(batch), batch["y"])

    bundle = bundle_of(Optional(), criterion=Percent())
    with pytest.raises(ValueError, match="part of the batch"):
        replay(bundle, Optional())
    assert replay(bundle, Net()) is None


class Noisy(Net):
    """Takes the log of noise that is negative once in 30 steps."""

    def __init__(self, edit=lambda noise: noise, offset=1 / 240, draws_first=False):
        super().__init__()
        self.edit, self.offset, self.draws_first = edit, offset, draws_first

    def training_step(self, batch, batch_idx):
        if self.draws_first:
            torch.rand(100)
        return self.loss(batch) + 0 * self.edit(torch.rand(8) - self.offset).log().sum()


@pytest.fixture
def noisy_bundle():
    fit(Noisy(), make_batches(200), guard := NaNGuard(action="stop"))
    assert "random draw" in str(guard.incidents[0])
    return guard.incidents[0].bundle


def test_fix_of_a_failure_by_a_random_draw_is_confirmed(noisy_bundle):
    assert replay(noisy_bundle, Noisy()).culprit.op == "log"
    assert replay(noisy_bundle, Noisy(torch.abs)) is None


def test_edit_that_only_moves_the_draws_still_fails(noisy_bundle):
    incident = replay(noisy_bundle, Noisy(draws_first=True))
    assert incident.culprit.op == "log"
    assert "fails with another" in " ".join(str(incident).split())


def test_finite_step_with_other_draws_proves_nothing(noisy_bundle):
    with pytest.raises(ValueError, match="draws other numbers"):
        replay(noisy_bundle, Noisy(offset=1e-9, draws_first=True))


def test_one_rare_number_among_many_is_blamed_on_the_draw():
    torch.manual_seed(0)
    rare = torch.rand(100_000)[-1]

    def loss(batch):
        return (weight * (torch.rand(100_000) - rare).abs().log()).mean()

    weight = nn.Parameter(torch.ones(()))
    torch.manual_seed(0)
    assert "A random draw sets it off" in str(diagnose(weight, loss, torch.ones(2)))
