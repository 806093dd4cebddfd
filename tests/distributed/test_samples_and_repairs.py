"""Samples, evaluation and repairs on two ranks."""

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from lightning_nanguard import NaNGuard
from tests.support.helpers import Net, assert_identical, fit, make_batches, make_trainer, state_of
from tests.support.hosts import Loop
from tests.support.ranks import assert_same_on_both, batches_of_rank, on_two_ranks

pytestmark = pytest.mark.long

DDP = {"devices": 2, "strategy": "ddp"}


def rank_names_the_sample(rank):
    class Validated(Net):
        def validation_step(self, batch, batch_idx):
            self.log("val_loss", self.loss(batch), sync_dist=True)

    data = [
        {key: value[row] for key, value in batch.items()}
        for batch in make_batches(6, [4], "forward")
        for row in range(8)
    ]
    guard = NaNGuard()
    trainer = make_trainer(guard, **DDP, use_distributed_sampler=True, max_epochs=3)
    trainer.fit(Validated(), DataLoader(data, 4, shuffle=True), DataLoader(data, 4))
    assert [incident.culprit.samples for incident in guard.incidents] == [(35,)] * 3
    assert [(i.culprit.samples, i.culprit.rank) for i in guard.eval_incidents] == [((35,), 1)] * rank


def test_sample_under_a_distributed_sampler():
    on_two_ranks(rank_names_the_sample)


def rank_repairs_rows(rank):
    def lacking(bad):
        kept = [0, 1, 2, 4, 5, 6, 7]
        return [{key: x[kept] for key, x in b.items()} if i in bad else b for i, b in enumerate(batches_of_rank(rank))]

    bad = [2, 7] if rank else [0, 7]
    for window, kind in ((1, "forward"), (2, "backward"), (2, "input")):
        guard, options = NaNGuard(repair=True), {"accumulate_grad_batches": window, "gradient_clip_val": 0.1, **DDP}
        guarded = fit(Net(), batches_of_rank(rank, bad=bad, kind=kind), guard, **options)
        assert_identical(state_of(guarded), state_of(fit(Net(), lacking(bad), **options)))
        assert [incident.outcome for incident in guard.incidents] == ["repaired"] * 3
        assert_same_on_both(guard)
    guarded = Loop({"repair": True}, wrap=DistributedDataParallel).run(batches_of_rank(rank, bad=bad))
    assert_identical(guarded.state(), Loop(wrap=DistributedDataParallel).run(lacking(bad)).state())


def test_rows_repair():
    on_two_ranks(rank_repairs_rows)


def rank_repairs_precision_and_rate(rank):

    class Squaring(torch.nn.Module):
        def forward(self, x):
            return (
                (x.half() * (1 + 999 * rank)).square().sqrt().float() / 1000
                if torch.is_autocast_enabled("cpu")
                else x.abs() / 1000
            )

    model, guard = Net(), NaNGuard(repair=True)
    model.body[2] = Squaring()
    assert fit(model, batches_of_rank(rank), guard, precision="bf16-mixed", **DDP).global_step == 10
    assert guard.state_dict()["float32_modules"].keys() == {"body.2"}

    guard = NaNGuard(repair=True)
    fit(Net(lambda parameters: torch.optim.SGD(parameters, lr=0.5)), batches_of_rank(rank), guard, max_epochs=3, **DDP)
    assert guard.incidents[0].check == "divergence"
    assert_same_on_both(guard)


def test_precision_and_learning_rate_repairs():
    on_two_ranks(rank_repairs_precision_and_rate)


def rank_raises_on_nan(rank):
    class Checking(Net):
        def forward(self, batch):
            assert batch["x"].isfinite().all()
            return super().forward(batch)

    with pytest.raises(AssertionError):
        fit(Checking(), make_batches(3, [1]), NaNGuard(), **DDP)


def test_error_passes_through_on_several_ranks():
    on_two_ranks(rank_raises_on_nan)
