"""The real DeepSpeed engine, on the CPU."""

import os
from importlib.metadata import version
from pathlib import Path

import lightning as L
import pytest
import torch
from packaging.version import Version

from lightning_nanguard import NaNGuard, NonFiniteError
from lightning_nanguard._utils import sharding as compat
from tests.support.helpers import NAN, At, Net, assert_identical, fit, make_batches, without
from tests.support.hosts import Run
from tests.support.ranks import assert_same_on_both, batches_of_rank, on_two_ranks
from tests.support.sharding import (
    CpuDeepSpeed,
    ShardedAccelerate,
    assert_bad_batch_of_rank_1_leaves_no_trace,
    let_deepspeed_use_the_cpu,
    local,
)
from tests.support.stacks import train_with_transformers

pytestmark = pytest.mark.slow


def state_of(engine):
    """Return this rank's weights, master weights and moments."""
    if engine.zero_optimization_stage() == 3:
        for padding in compat.padding_of_shards(engine.optimizer):
            padding.zero_()
    masters = (
        getattr(engine.optimizer, "fp32_partitioned_groups_flat", None)
        or engine.optimizer.single_partition_of_fp32_groups
    )
    moments = [engine.basic_optimizer.state[master]["exp_avg_sq"] for master in masters]
    assert sum(map(torch.numel, masters)) < 0.7 * sum(map(torch.numel, Net().parameters())), "it is not sharded"
    tensors = (*engine.module.parameters(), *engine.module.buffers(), *masters, *moments)
    return [list(map(local, tensors)), engine.basic_optimizer.param_groups[0]["lr"]]


def train(stage, batches, *callbacks, **kwargs):
    let_deepspeed_use_the_cpu()
    model, strategy = Net(), CpuDeepSpeed(stage=stage, logging_batch_size_per_gpu=8, overlap_comm=False)
    trainer = fit(model, batches, *callbacks, devices=2, strategy=strategy, **kwargs)
    return state_of(trainer.strategy.model), trainer.global_step, model.epoch_metrics


def damage(trainer, model):
    weight = model.body[0].weight
    getattr(weight, "ds_tensor", weight).data.fill_(NAN)


def rank_drops_under_lightning(rank, stage):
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

    guard = NaNGuard(action="rollback", snapshot_every=3)
    guarded = train(stage, batches_of_rank(rank, bad=[5] * rank), guard)
    assert_identical(guarded[:2], train(stage, without(batches_of_rank(rank), [3, 4, 5]))[:2])
    guard = NaNGuard(snapshot_every=3)
    guarded = train(stage, batches_of_rank(rank), At([5], damage), guard)
    assert_identical(guarded[:2], train(stage, without(batches_of_rank(rank), [3, 4, 5]))[:2])
    assert [incident.outcome for incident in guard.incidents] == ["rolled_back"]

    batches, guard = make_batches(60, seed=rank), NaNGuard(spikes=True)  # DeepSpeed itself would apply this step
    batches[55]["y"] += 300 * rank
    assert_identical(train(stage, batches, guard), train(stage, without(batches, [55])))


@pytest.mark.could_not("replay a bad step, and goes on: RuntimeError('ZeRO stage 3")
@pytest.mark.could_not("tell an overflow of the loss scale from a fault, and goes on: RuntimeError('ZeRO stage 3")
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_skip_and_rollback_under_lightning(stage):
    on_two_ranks(rank_drops_under_lightning, stage, timeout=280)


def rank_has_nan_in_its_padding(rank):
    class Padding(L.Callback):
        def on_train_start(self, trainer, model):
            paddings = list(compat.padding_of_shards(trainer.strategy.model.optimizer))
            assert bool(paddings) == (rank == 1)
            for padding in paddings:
                padding.fill_(NAN)

    guard = NaNGuard()
    assert_identical(train(3, batches_of_rank(rank), Padding(), guard), train(3, batches_of_rank(rank)))
    assert not guard.incidents


def test_nan_in_the_padding_of_a_shard_is_no_fault():
    on_two_ranks(rank_has_nan_in_its_padding, timeout=280)


def rank_trains_on_after_a_skip(rank, stage):
    before_skip = train(stage, batches_of_rank(rank)[:4])
    for precision in ("32-true", "bf16-true"):
        guard = NaNGuard()
        model, strategy = Net(), CpuDeepSpeed(stage=stage, logging_batch_size_per_gpu=8, overlap_comm=False)
        fit(model, batches_of_rank(rank, bad=[4] * rank), guard, devices=2, strategy=strategy, precision=precision)
        assert len(guard.incidents) == 1
        assert {int(state["step"]) for state in strategy.model.basic_optimizer.state.values()} == {9}
        assert not torch.allclose(state_of(strategy.model)[0][0].float(), before_skip[0][0][0], atol=0.01)


@pytest.mark.parametrize("stage", [2, 3])
def test_weights_move_after_a_skip(stage):
    on_two_ranks(rank_trains_on_after_a_skip, stage, timeout=280)


class TransformersWithZero:
    def __init__(self, stage):
        automatic = dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto")
        self.config = automatic | {"zero_optimization": {"stage": stage, "overlap_comm": False}}

    def train(self, batches, guard=None, damage=None):
        options = {"ddp_backend": "gloo", "deepspeed": self.config}
        trainer, guard, error = train_with_transformers(batches, guard, 1, 0.0, damage, None, **options)
        return Run([state_of(trainer.model_wrapped), trainer.state.global_step], None, guard, error, None)


def rank_drops_under_transformers(rank, stage):
    let_deepspeed_use_the_cpu()
    assert_bad_batch_of_rank_1_leaves_no_trace(TransformersWithZero(stage), names_culprit=stage < 3)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_skip_and_rollback_under_transformers(stage):
    on_two_ranks(rank_drops_under_transformers, stage, timeout=280)


def rank_drops_under_accelerate(rank, stage):
    from accelerate import DeepSpeedPlugin

    def plugins():
        config = {"train_micro_batch_size_per_gpu": 8, "zero_optimization": {"stage": stage, "overlap_comm": False}}
        return {"deepspeed_plugin": DeepSpeedPlugin(config | {"gradient_accumulation_steps": 1}, gradient_clipping=0.0)}

    let_deepspeed_use_the_cpu()
    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    assert_bad_batch_of_rank_1_leaves_no_trace(ShardedAccelerate(plugins, state_of), names_culprit=stage < 3)


@pytest.mark.parametrize("stage", [2, 3])
def test_skip_and_rollback_under_accelerate(stage):
    if stage == 3 and Version(version("deepspeed")) < Version("0.17"):
        pytest.skip("on a CPU, one in four runs of this release gives other weights, also without the guard")
    on_two_ranks(rank_drops_under_accelerate, stage, timeout=280)


def rank_lacks_a_private_name(rank):
    compat._MASTERS[2] = "renamed"
    guard = NaNGuard()
    guarded = train(2, batches_of_rank(rank, bad=[4] * rank), guard)
    assert_identical(guarded, train(2, without(batches_of_rank(rank), [4])))
    assert [incident.outcome for incident in guard.incidents] == ["skipped"]
    with pytest.raises(NonFiniteError, match="no snapshot"):
        train(2, batches_of_rank(rank), At([9], damage), NaNGuard())


def test_engine_is_only_watched_where_a_private_name_has_moved():
    if Version(version("deepspeed")) < Version("0.19.9"):
        pytest.skip("this release doesn't skip a bad step by itself in float32")
    on_two_ranks(rank_lacks_a_private_name, timeout=280)
    assert "has moved what that needs" in Path("error-0.txt").read_text()
