"""A replay changes nothing, has a budget, and admits what it doesn't know."""

import random
import threading

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from torch import nn

from lightning_nanguard import NaNGuard, diagnose, is_replaying
from tests.support.helpers import NAN, Net, assert_identical, fit, make_batches, make_trainer, state_of


class Restless(Net):
    """Changes everything that a step can reach."""

    def __init__(self):
        super().__init__(dropout=0.2)
        self.teacher = nn.Linear(4, 1).requires_grad_(False)
        self.generator = torch.Generator().manual_seed(0)
        self.calls, self.draws, self.total = 0, [], torch.zeros(())
        self.outside = threading.local()
        self.outside.live_calls = 0

    def training_step(self, batch, batch_idx):
        self.calls += 1
        self.total += 1
        self.teacher.weight.mul_(0.9)
        self.draws.append((random.random(), np.random.rand(), torch.rand((), generator=self.generator).item()))
        self.outside.live_calls += not is_replaying()
        self.logger.log_metrics({"calls": self.calls}, self.calls)
        return super().training_step(batch, batch_idx)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_run_is_the_same_with_and_without_replays(accumulate, accelerator):
    results = []
    for replays in (True, False):
        L.seed_everything(0, verbose=False)
        model, guard, logger = Restless(), NaNGuard(diagnose=replays), CSVLogger(".")
        options = {"logger": logger, "accumulate_grad_batches": accumulate, "accelerator": accelerator}
        trainer = fit(model, make_batches(6, [3], "backward"), guard, **options)
        with open(logger.experiment.metrics_file_path) as file:
            results.append((state_of(trainer), model.calls, model.total, model.draws, file.read(), torch.rand(1)))
        assert guard.incidents[0].reproduced == (replays or None)
        assert model.outside.live_calls == 6
    assert_identical(*results)
    assert not is_replaying()


def test_diagnose_changes_nothing():
    model, outside = Net(dropout=0.1), torch.ones(1, requires_grad=True)
    model.loss(make_batches(1)[0]).backward()
    batch = make_batches(1, [0], "backward")[0]

    def loss_fn(batch):
        batch["x"] *= 2
        return model.loss(batch) * outside

    def everything():
        gradients = [parameter.grad for parameter in model.parameters()]
        return torch.utils._pytree.tree_map(torch.clone, [model.state_dict(), gradients, batch, torch.get_rng_state()])

    before = everything()
    assert diagnose(model, loss_fn, batch).culprit.module == "root"
    assert_identical(everything(), before)
    assert outside.grad is None
    assert diagnose(model, loss_fn, make_batches(1)[0]) is None


def test_diagnose_explains_bad_arguments():
    with pytest.raises(TypeError, match="`model` must be"):
        diagnose("model", lambda batch: batch, None)
    with pytest.raises(TypeError, match="one-element tensor"):
        diagnose(Net(), lambda batch: Net().loss(batch).item(), make_batches(1)[0])
    with pytest.raises(ValueError, match="must use `model`"):
        diagnose(Net(), Net().loss, make_batches(1)[0])
    with pytest.raises(KeyError, match="gate"):
        diagnose(Net(), Net().loss, {"x": torch.randn(8, 4)})


def test_replay_sees_attributes_as_they_were():
    class Counting(Net):
        def __init__(self):
            super().__init__()
            self.countdown = 4

        def training_step(self, batch, batch_idx):
            self.countdown -= 1
            return self.loss(batch) / torch.tensor(float(self.countdown))

    guard = NaNGuard()
    fit(Counting(), make_batches(5), guard)
    assert [(incident.batch_idx, incident.culprit.op) for incident in guard.incidents] == [(3, "div")]


def test_failure_that_does_not_reproduce_is_not_guessed():
    class Flaky(Net):
        def on_after_backward(self):
            if self.trainer.fit_loop.batch_idx == 7:
                self.head.bias.grad.fill_(NAN)

    guard = NaNGuard()
    fit(Flaky(), make_batches(9), guard)
    (incident,) = guard.incidents
    assert (incident.reproduced, incident.culprit, incident.parameters) == (False, None, ("head.bias",))
    assert all(word in str(incident) for word in ("nondeterministic", "hardware", "head.bias"))


@pytest.mark.parametrize("error", [RuntimeError("broken"), torch.cuda.OutOfMemoryError("out of memory")])
@pytest.mark.could_not("replay")
def test_replay_that_raises_is_reported_once_and_the_run_goes_on(error, caplog):
    class Fragile(Net):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            if is_replaying():
                raise error
            return loss

    guard, batches = NaNGuard(), make_batches(6, [1, 3], "backward")
    assert_identical(state_of(fit(Fragile(), batches, guard)), state_of(fit(Net(), batches, NaNGuard(diagnose=False))))
    assert [(incident.reproduced, incident.culprit) for incident in guard.incidents] == [(None, None)] * 2
    assert caplog.text.count("could not replay") == 1


def test_repeats_are_replayed_less_and_less():
    guard = NaNGuard()
    fit(Net(), make_batches(80, range(1, 80, 2), "backward"), guard)
    replayed = [number for number, incident in enumerate(guard.incidents, 1) if incident.reproduced]
    assert replayed == [1, 2, 3, 4, 8, 16, 32]
    assert all((incident.culprit is None) == (incident.reproduced is None) for incident in guard.incidents)


@pytest.mark.parametrize("replays", [True, False])
def test_new_nan_input_is_named_also_without_replays(replays):
    guard = NaNGuard(diagnose=replays)
    fit(Net(), make_batches(4, [2]), guard)
    (incident,) = guard.incidents
    assert (incident.reproduced, incident.culprit.tensor, incident.culprit.rows) == (
        replays or None,
        'batch["x"]',
        (3,),
    )


def test_batch_that_cannot_be_copied_is_still_guarded():
    class Sealed:
        def __init__(self, batch):
            self.batch = batch

        def __copy__(self):
            raise TypeError("sealed")

    class Unsealing(Net):
        def training_step(self, sealed, batch_idx):
            return self.loss(sealed.batch)

    guard = NaNGuard()
    trainer = make_trainer(guard)
    trainer.fit(Unsealing(), iter([Sealed(batch) for batch in make_batches(4, [2], "backward")]))
    assert (trainer.global_step, guard.incidents[0].culprit) == (3, None)
    assert "could not be copied" in str(guard.incidents[0])


def test_step_that_draws_its_own_data_is_not_replayed():
    class Drawing(Net):
        def training_step(self, dataloader_iter):
            return self.loss(next(dataloader_iter)[0])

    guard = NaNGuard()
    assert fit(Drawing(), make_batches(5, [2], "backward"), guard).global_step == 4
    assert "iterator" in str(guard.incidents[0])


def test_run_up_names_the_layer_that_grew_first():
    class Growing(Net):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) + self.head.bias.sum() * 10.0 ** max(0, 3 * (batch_idx - 12))

    guard = NaNGuard(action="stop")
    fit(Growing(), make_batches(30), guard)
    run_up = dict(guard.incidents[0].notes)["Run-up"]
    assert "head" in run_up
    assert "6 steps" in run_up
