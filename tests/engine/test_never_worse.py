"""However a run ends, the default guard leaves weights that are trained at least as far as a plain skip's."""

import signal
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn

from lightning_nanguard import LoopGuard, NaNGuard, NonFiniteError, TransformersGuard, watch
from tests.support.helpers import At, assert_identical, checkpoints, fit, loader, make_trainer
from tests.support.ranks import on_two_ranks
from tests.support.stacks import require_trainer, training_arguments

EDGE = 10
"""The steps after which every batch fails, although the weights are as good as they ever were."""
OPTIONS = {"snapshot_every": 4, "patience": 2, "max_consecutive_skips": 6}


class Climber(nn.Module):
    """Its height grows by 1 with each step, until the logarithm of what is left turns NaN."""

    def __init__(self):
        super().__init__()
        self.height = nn.Parameter(torch.zeros(1))
        self.ballast = nn.Parameter(torch.full([4], 50.0))

    def forward(self, x):
        return {
            "loss": 100 - (x.mean() * self.height + 0 * (EDGE - 0.5 - self.height).log()).sum() + 0 * self.ballast.sum()
        }


class ClimberModule(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.validated = Climber(), []

    def training_step(self, batch, batch_idx):
        return self.net(batch)["loss"]

    def validation_step(self, batch, batch_idx):
        self.validated.append(int(self.net.height))
        self.log("val_loss", -self.net.height.sum(), batch_size=1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)


def ones(count):
    return list(torch.ones(count, 2))


def under_lightning(batches, options):
    model, guard = ClimberModule(), NaNGuard(**options)
    with suppress(NonFiniteError):
        fit(model, ones(batches), guard)
    assert model.trainer.global_step == model.net.height
    return model.net, guard


def under_loop_guard(batches, options):
    net = Climber()
    optimizer = torch.optim.SGD(net.parameters(), lr=1.0)
    guard = LoopGuard(net, optimizer, **options)
    with suppress(NonFiniteError):
        for batch in ones(batches):
            optimizer.zero_grad()
            if guard.backward(net, batch).ok:
                optimizer.step()
        guard.verify()
    return net, guard


def under_watch(batches, options):
    net = Climber()
    optimizer = torch.optim.SGD(net.parameters(), lr=1.0)
    with suppress(NonFiniteError), watch(net, optimizer, **options) as guard:
        for batch in ones(batches):
            optimizer.zero_grad()
            net(batch)["loss"].backward()
            optimizer.step()
    return net, guard


def under_transformers(batches, options, **arguments):
    net, guard = Climber(), TransformersGuard(**options)
    optimizer = torch.optim.SGD(net.parameters(), lr=1.0)
    trainer = require_trainer().Trainer(
        net,
        training_arguments(num_train_epochs=1, per_device_train_batch_size=1, max_grad_norm=0, **arguments),
        train_dataset=[{"x": x} for x in ones(batches)],
        optimizers=(optimizer, torch.optim.lr_scheduler.ConstantLR(optimizer, 1.0)),
        callbacks=[guard],
    )
    with suppress(NonFiniteError):
        trainer.train()
    assert trainer.state.global_step == net.height
    return net, guard


def rollbacks(guard):
    return [incident.restored_step for incident in guard.incidents if incident.outcome == "rolled_back"]


@pytest.mark.parametrize("train", [under_lightning, under_loop_guard, under_watch, under_transformers])
@pytest.mark.parametrize("diagnose", ["auto", False])
@pytest.mark.parametrize(("batches", "expected"), [(15, []), (17, [8]), (27, [8, 4]), (99, [8, 4, 0])])
def test_run_ends_at_the_furthest_step(train, diagnose, batches, expected, caplog):
    net, guard = train(batches, OPTIONS | {"diagnose": diagnose})
    assert (net.height.item(), rollbacks(guard)) == (EDGE, expected)
    assert (guard.incidents[-1].outcome == "raised") == (batches == 99)
    assert ("returned to the weights of step 10" in caplog.text) == (batches in (17, 27))


def rank_ends_at_the_furthest_step(rank):
    for batches in (17, 27):
        model, guard = ClimberModule(), NaNGuard(**OPTIONS)
        fit(model, ones(batches), guard, devices=2, strategy="ddp")
        assert (model.net.height.item(), rollbacks(guard)[0]) == (EDGE, 8)


def test_run_on_two_ranks_ends_at_the_furthest_step():
    on_two_ranks(rank_ends_at_the_furthest_step)


def test_last_attempt_saves_a_run_whose_event_a_skip_cannot_outlast():
    model, guard = ClimberModule(), NaNGuard(**OPTIONS)
    trainer = fit(model, ones(13), guard, At([4], lambda _, model: model.net.height.fill_(EDGE)))
    assert (rollbacks(guard), trainer.global_step, model.net.height.item()) == ([4], 6, 6)


def test_without_memory_to_hold_the_state_there_is_no_attempt():
    net, guard = under_loop_guard(30, OPTIONS | {"snapshot_memory_gb": 3e-8})
    assert (net.height.item(), rollbacks(guard), guard.incidents[-1].outcome) == (EDGE, [], "raised")


def stop(trainer, model):
    trainer.should_stop = True


def interrupt(trainer, model):
    signal.default_int_handler(signal.SIGINT, None)


def crash(trainer, model):
    raise KeyError


def run_out_of_time(trainer, model):
    next(callback for callback in trainer.callbacks if isinstance(callback, L.pytorch.callbacks.Timer))._duration = 0


@pytest.mark.parametrize("end", [stop, interrupt, crash, run_out_of_time])
def test_run_that_is_ended_while_it_catches_up(end):
    handler, model = signal.getsignal(signal.SIGINT), ClimberModule()
    saver = ModelCheckpoint("ckpt", "{step}", save_last=True, every_n_train_steps=1)
    settings = {"enable_checkpointing": True, "max_time": timedelta(days=1), "num_sanity_val_steps": 0}
    with suppress(SystemExit, KeyError):
        fit(model, ones(40), At([24], end), NaNGuard(**OPTIONS), saver, val=ones(1), **settings)
    signal.signal(signal.SIGINT, handler)
    assert model.net.height == model.trainer.global_step == EDGE
    assert set(model.validated) <= {EDGE}
    assert {name: saved["global_step"] for name, saved in checkpoints().items()} == {
        "step=10.ckpt": 10,
        "last.ckpt": 10,
    }


def test_job_that_is_killed_while_it_catches_up_keeps_its_checkpoints():
    seen = []
    look = At(range(16, 40), lambda *_: seen.extend(saved["global_step"] for saved in checkpoints().values()))
    saver = ModelCheckpoint("ckpt", "{step}", save_last=True, every_n_train_steps=1)
    by_hand = At(range(40), lambda trainer, _: trainer.save_checkpoint("latest.ckpt"))
    fit(ClimberModule(), ones(30), NaNGuard(**OPTIONS), saver, by_hand, look, enable_checkpointing=True)
    assert set(seen) == {EDGE}


def test_early_stopping_while_it_catches_up_ends_with_the_better_state():
    class Stopping(EarlyStopping):
        def on_train_epoch_end(self, trainer, model):
            trainer.should_stop = trainer.current_epoch == 4

    model = ClimberModule()
    trainer = make_trainer(NaNGuard(**OPTIONS), Stopping("val_loss"), max_epochs=9, enable_checkpointing=True)
    trainer.fit(model, loader(ones(5)))
    assert (model.net.height.item(), [saved["global_step"] for saved in checkpoints().values()]) == (EDGE, [EDGE])


def test_transformers_keeps_the_better_checkpoint():
    under_transformers(26, OPTIONS, output_dir="out", save_strategy="steps", save_steps=1, save_total_limit=1)
    assert [path.name for path in Path("out").glob("checkpoint-*")] == ["checkpoint-10"]


@pytest.mark.parametrize("save", [lambda net: net.state_dict(), lambda net: torch.save(net, "whole.pt")])
def test_unedited_loop_that_saves_while_it_catches_up_saves_the_better_state(save):
    net = Climber()
    optimizer = torch.optim.SGD(net.parameters(), lr=1.0)
    with watch(net, optimizer, **OPTIONS):
        for batch in ones(17):
            optimizer.zero_grad()
            net(batch)["loss"].backward()
            optimizer.step()
        assert net.height == 9
        save(net)
        assert net.height == EDGE


class Focal(L.LightningModule):
    """Once a row is fitted well, its gradient is NaN."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Linear(16, 4)

    def training_step(self, batch, batch_idx):
        entropy = F.cross_entropy(self.net(batch[0]), batch[1], reduction="none")
        return ((1 - (-entropy).exp()) ** 0.5 * entropy).mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)


def test_saturated_model_is_never_rolled_back_to_its_start():
    generator = torch.Generator().manual_seed(0)
    labels, centres = torch.arange(32) % 4, torch.randn(4, 16, generator=generator) * 3
    batches = [(centres[labels] + torch.randn(32, 16, generator=generator), labels) for _ in range(50)]
    default, skipping, guard = Focal(), Focal(), NaNGuard()
    fit(default, batches, guard)
    fit(skipping, batches, NaNGuard(action="skip"))
    assert len(guard.incidents) > 20
    assert_identical(default.state_dict(), skipping.state_dict())
