"""The real DeepSpeed engine, on the CPU."""

import os
from pathlib import Path

import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy

from lightning_nanguard import NaNGuard, NonFiniteError
from tests.support.helpers import NAN, At, Net, assert_identical, fit, without
from tests.support.ranks import assert_same_on_both, batches_of_rank, on_two_ranks

pytestmark = pytest.mark.slow


class CpuDeepSpeed(DeepSpeedStrategy):
    root_device = torch.device("cpu:0")

    def setup_environment(self):
        DDPStrategy.setup_environment(self)

    def setup_distributed(self):
        self.set_world_ranks()
        self._init_deepspeed_distributed()


def shard_of(parameter):
    return getattr(parameter, "ds_tensor", parameter).data


def train(stage, batches, *callbacks, **kwargs):
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed.comm.torch

    deepspeed.comm.torch.build_shm_op = lambda: None
    model, strategy = Net(), CpuDeepSpeed(stage=stage, logging_batch_size_per_gpu=8, overlap_comm=False)
    trainer = fit(model, batches, *callbacks, devices=2, strategy=strategy, **kwargs)
    tensors = [shard_of(tensor).clone() for tensor in (*model.parameters(), *model.buffers())]
    rate = trainer.strategy.model.basic_optimizer.param_groups[0]["lr"]
    return tensors, rate, trainer.global_step, model.epoch_metrics


def rank_skips(rank, stage):
    assert_identical(train(stage, batches_of_rank(rank), NaNGuard()), train(stage, batches_of_rank(rank)))
    for guilty, kind, window in ((0, "input", 1), (1, "forward", 2), (1, "backward", 1)):
        guard, options = NaNGuard(diagnose=True), {"accumulate_grad_batches": window}
        guarded = train(stage, batches_of_rank(rank, bad=[4] * (rank == guilty), kind=kind), guard, **options)
        assert_identical(guarded, train(stage, without(batches_of_rank(rank), range(4, 4 + window)), **options))
        assert_same_on_both(guard)
        (incident,) = guard.incidents
        assert (incident.batch_idx, incident.outcome) == (4, "skipped")
        if (stage, kind) == (3, "backward"):
            assert "only the forward pass" in " ".join(str(incident).split())
        else:
            assert (incident.culprit.phase, incident.culprit.rank) == (kind, guilty), str(incident)
            assert (torch.load(incident.bundle)["weights"] is None) == (stage == 3)

    def damage(trainer, model):
        shard_of(model.body[0].weight).fill_(NAN)

    with pytest.raises(NonFiniteError, match="no snapshot"):
        train(stage, batches_of_rank(rank), At([9], damage), NaNGuard())


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_what_the_engine_skips_is_counted_and_diagnosed(stage):
    on_two_ranks(rank_skips, stage, timeout=280)
    assert "It can't roll back" in Path("error-0.txt").read_text()
