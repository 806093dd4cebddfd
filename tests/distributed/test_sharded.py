"""Replays, repairs, spikes and bundles of sharded runs. Each `rank_*` function runs in both processes."""

import random
import socket
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from lightning_nanguard import LoopGuard, NaNGuard
from lightning_nanguard._cli import main
from lightning_nanguard._integrations.lightning.context import TrainingStep
from lightning_nanguard._replay.replay import ReplayConfig
from lightning_nanguard._replay.replayer import Replayer
from tests.distributed.test_strategies import SETUPS, Sharded, train
from tests.support.helpers import NAN, Net, assert_identical, make_batches, make_trainer, run_python, without
from tests.support.hosts import Run, assert_no_trace
from tests.support.ranks import assert_same_on_both, batches_of_rank, on_two_ranks
from tests.support.sharding import (
    ShardedAccelerate,
    assert_bad_batch_of_rank_1_leaves_no_trace,
    let_accelerate_shard,
    local,
    needs_fsdp2,
)
from tests.support.stacks import NetWithLoss, require_trainer, train_with_transformers

pytestmark = [pytest.mark.long, needs_fsdp2]


class Tripwire(TorchDispatchMode):
    """Raises at the op of a given number, in the forward or the backward pass."""

    def __init__(self, ops):
        super().__init__()
        self.ops = ops

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(kind is not torch.Tensor and not issubclass(kind, nn.Parameter) for kind in types):
            return NotImplemented
        self.ops -= 1
        if self.ops == 0:
            raise RuntimeError("planted")
        return op(*args, **(kwargs or {}))


def rank_aborts_replays(rank, setup):
    class Checkpointed(Sharded if setup == "fsdp2" else Net):
        def forward(self, batch):
            return self.head(self.root(checkpoint(self.body, batch["x"], use_reentrant=False), batch["gate"]))

    draws, aborted, wire = random.Random(0), [], Tripwire(-1)
    whole_step, reproduce = TrainingStep.__call__, Replayer.reproduce

    def wired_step(step, *args):
        with wire:
            whole_step(step, *args)

    def abort_some_first(replayer):
        for _ in range(4):
            victim, ops = draws.randrange(2), draws.randrange(1, 120)
            wire.ops = ops if rank == victim else -1
            replayer.run(ReplayConfig(with_earlier_batches=True, runs_to_end=True))
            aborted.append(rank == victim and wire.ops <= 0)
        wire.ops = -1
        return reproduce(replayer)

    TrainingStep.__call__, Replayer.reproduce = wired_step, abort_some_first
    options, make = {"accumulate_grad_batches": 2}, partial(Checkpointed, norm=nn.LayerNorm)
    bad = {2: 0, 7: 1, 10: 1}  # a batch, and its rank
    for kind in ("forward", "backward"):
        batches = make_batches(14, [index for index in bad if bad[index] == rank], kind, seed=rank)
        plain = train(setup, without(batches, [2, 3, 6, 7, 10, 11]), model=make(), **options)
        assert_identical(train(setup, batches, NaNGuard(), model=make(), **options), plain)
    assert sum(aborted) >= 5 or "replays no step" in Path("error-0.txt").read_text(), aborted


@pytest.mark.parametrize("setup", ["fsdp", "fsdp2"])
def test_replays_that_end_at_a_random_op_leave_no_mark(setup):
    on_two_ranks(rank_aborts_replays, setup)


def rank_accumulates_without_synchronizing(rank):
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group("gloo")
    model = Net(norm=nn.LayerNorm)
    fully_shard(model, mesh=torch.distributed.init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    guard = LoopGuard(model, optimizer)
    for index, batch in enumerate(make_batches(9, [4] * rank, "backward", seed=rank)):
        is_last = index % 3 == 2
        model.set_requires_gradient_sync(is_last)
        if guard.backward(model.loss, batch, accumulate=not is_last).ok:
            optimizer.step()
        if is_last:
            optimizer.zero_grad()
    (incident,) = guard.incidents
    if "replays no step" not in Path("error-0.txt").read_text():
        culprit = incident.culprit
        assert (incident.batch_idx, culprit.op, culprit.rank, culprit.rows) == (4, "SqrtBackward0", 1, (3,)), incident


def test_backward_fault_is_traced_to_its_batch_while_gradients_are_not_synchronized():
    on_two_ranks(rank_accumulates_without_synchronizing)


class ShardedTransformers:
    """The harness of `transformers.Trainer` under FSDP2. Each rank takes every other batch."""

    def train(self, batches, guard=None, damage=None):
        config = {"version": 2, "transformer_layer_cls_to_wrap": ["Linear"]}
        options = {"ddp_backend": "gloo", "fsdp": True, "fsdp_config": config}
        trainer, guard, error = train_with_transformers(batches, guard, 1, 0.0, damage, None, **options)
        shards = [local(parameter) for parameter in trainer.model.parameters()]
        assert sum(map(torch.numel, shards)) < 0.7 * sum(map(torch.numel, NetWithLoss().parameters()))
        moments = [local(state["exp_avg"]) for state in trainer.optimizer.state.values()]
        return Run(
            [shards, moments, trainer.lr_scheduler.state_dict(), trainer.state.global_step], None, guard, error, None
        )


def rank_keeps_the_promises_under_transformers(rank):
    harness = ShardedTransformers()
    assert not assert_no_trace(harness, make_batches(12), [], {}).incidents
    for action, kind, dropped in (
        ("skip", "forward", [6, 7]),
        ("skip", "input", [6, 7]),
        ("rollback", "backward", range(4, 8)),
    ):
        run = assert_no_trace(harness, make_batches(12, [7], kind), dropped, {"action": action, "snapshot_every": 2})
        assert_same_on_both(run.guard)
        (incident,) = run.incidents
        assert (incident.culprit.phase, incident.culprit.rank, incident.culprit.rows) == (kind, 1, (3,)), incident


def rank_keeps_the_promises_under_accelerate(rank):
    from accelerate import FullyShardedDataParallelPlugin

    def plugins():
        return {"fsdp_plugin": FullyShardedDataParallelPlugin(fsdp_version=2)}

    def shards(model):
        own = [local(parameter) for parameter in model.parameters()]
        assert sum(map(torch.numel, own)) < 0.7 * sum(map(torch.numel, Net().parameters())), "it is not sharded"
        return own

    assert_bad_batch_of_rank_1_leaves_no_trace(ShardedAccelerate(plugins, shards))


def rank_keeps_the_promises(rank):
    let_accelerate_shard()
    rank_keeps_the_promises_under_transformers(rank)
    rank_keeps_the_promises_under_accelerate(rank)


def test_promises_hold_under_transformers_and_accelerate_with_fsdp2():
    require_trainer()
    on_two_ranks(rank_keeps_the_promises)


def rank_has_corrupt_data(rank, setup):
    def run(batches, *guards):
        model = (Sharded if setup == "fsdp2" else Net)(partial(torch.optim.SGD, lr=0.1), norm=nn.LayerNorm)
        return train(setup, batches, *guards, model=model)["model"]

    batches, guard = batches_of_rank(rank), NaNGuard(repair=["rows"], max_consecutive_skips=3)
    alone = run([*batches[:2], *batches_of_rank(0)[2:8], *batches[8:]])
    for batch in batches[2:8] * rank:
        batch["x"].fill_(NAN)
    torch.testing.assert_close(run(batches, guard), alone)
    assert [incident.outcome for incident in guard.incidents] == ["repaired"] * 6
    assert f"nothing from rank 1 on {socket.gethostname()}" in dict(guard.incidents[0].notes)["Action"]


@pytest.mark.parametrize("setup", ["ddp", "fsdp", "fsdp2"])
def test_rank_without_a_good_row_contributes_nothing(setup):
    on_two_ranks(rank_has_corrupt_data, setup)


def rank_spikes(rank, setup):
    batches, guard = make_batches(112, seed=rank), NaNGuard(spikes=True)
    batches[108]["y"] += 300 * rank
    samples = [{key: value[row] for key, value in batch.items()} for batch in batches for row in range(8)]
    model, options = SETUPS[setup]()
    make_trainer(guard, devices=2, accumulate_grad_batches=2, **options).fit(model, DataLoader(samples, 8))
    assert_same_on_both(guard)
    (incident,) = guard.incidents
    culprit = incident.culprit
    assert (culprit.phase, culprit.op, culprit.rank, incident.batch_idx) == ("spike", None, 1, 108)
    assert culprit.module in ("body.0", "body.1", "head")
    assert "samples 864, 865" in dict(culprit.evidence)["Batch"]
    assert incident.bundle.endswith("step-54-rank-1.bundle")


@pytest.mark.parametrize("setup", ["ddp", "fsdp2"])
def test_spike_is_traced_to_its_rank_and_batch(setup):
    on_two_ranks(rank_spikes, setup)


SCRIPT = """
import sys
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from lightning_nanguard import LoopGuard

class Energy(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 6)

    def forward(self, x):
        return super().forward(x).square().float().mean() / 100

def train():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = Energy()
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    fully_shard(model, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.float16))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    guard = LoopGuard(model, optimizer)
    for step in range(3):
        dcp.save({"model": model.state_dict()}, checkpoint_id=f"before-{step}")
        optimizer.zero_grad()
        if guard.backward(model, torch.full((2, 4), 600.0 if (step, dist.get_rank()) == (2, 1) else 1.0)).ok:
            optimizer.step()

def loss(model, x):
    return model(x)

if __name__ == "__main__":
    train()
"""


def rank_trains_script(rank):
    exec(compile(SCRIPT, "train.py", "exec"), {"__name__": "__main__"})


def test_fix_is_confirmed_on_one_process_only_where_it_can_be_trusted(capsys):
    Path("train.py").write_text(SCRIPT)
    on_two_ranks(rank_trains_script)
    bundle = "nanguard/step-2-rank-1.bundle"
    assert "takes them from a checkpoint" in Path("nanguard/incidents.jsonl").read_text()

    def status(weights, is_fixed):
        name = f"model_{is_fixed}.py"
        Path(name).write_text(
            SCRIPT.replace(".square().float()", ".float().square()" if is_fixed else ".square().float()")
        )
        return main(["replay", bundle, "--weights", weights, "--model", f"{name}:Energy", "--loss", f"{name}:loss"])

    assert status("before-1", is_fixed=True) == 2
    assert "not the weights of that step" in capsys.readouterr().err
    assert status("before-2", is_fixed=False) == 1  # which takes the float16 of the policy
    assert status("before-1", is_fixed=False) == 1
    assert "pow" in capsys.readouterr().out
    result = run_python(
        "-m", "lightning_nanguard", "replay", bundle, "--weights", "before-2", "--run", "train.py", check=False
    )
    assert result.returncode == 1, result.stderr
    assert status("before-2", is_fixed=True) == 0
    assert status("before-1", is_fixed=True) == 0
    assert status("before-0", is_fixed=True) == 2
