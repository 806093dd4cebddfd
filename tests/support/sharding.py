"""Sharding on CPU ranks, which the frameworks themselves offer only on accelerators."""

import inspect
import os

import pytest
import torch
import torch.distributed.fsdp
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, FSDPStrategy

HAS_FSDP2 = hasattr(torch.distributed.fsdp, "fully_shard")
needs_fsdp2 = pytest.mark.skipif(not HAS_FSDP2, reason="this torch can't shard on the CPU")


def local(value):
    """Return a copy of this rank's part of a tensor."""
    value = getattr(value, "ds_tensor", value)
    return (value.to_local() if hasattr(value, "to_local") else value).detach().clone()


class CpuFSDP(FSDPStrategy):
    def _setup_model(self, model):
        from torch.distributed.fsdp import FullyShardedDataParallel

        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **self.kwargs)


class CpuDeepSpeed(DeepSpeedStrategy):
    root_device = torch.device("cpu:0")

    def setup_environment(self):
        DDPStrategy.setup_environment(self)

    def setup_distributed(self):
        self.set_world_ranks()
        self._init_deepspeed_distributed()


def let_deepspeed_use_the_cpu():
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed.comm.torch

    deepspeed.comm.torch.build_shm_op = lambda: None


def let_accelerate_shard():
    """Make Accelerate honour an FSDP plugin in this process. On CPU ranks it would silently run DDP."""
    from accelerate.state import AcceleratorState, DistributedType, PartialState

    stock = inspect.unwrap(AcceleratorState.__init__)

    def sharding_init(state, *args, **kwargs):
        stock(state, *args, **kwargs)
        if (plugin := kwargs.get("fsdp_plugin")) is not None:
            changes = {"distributed_type": DistributedType.FSDP, "device": torch.device("cpu")}
            PartialState._shared_state.update(changes)
            vars(state).update(changes, fsdp_plugin=plugin)

    sharding_init.__wrapped__ = stock
    AcceleratorState.__init__ = sharding_init
