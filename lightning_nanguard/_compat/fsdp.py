"""Private names of both FSDPs. A replay may end at any op, and must leave their books as a whole step would."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch
from torch import nn

_OLDEST = "2.13"  # FSDP2 has no way to reset itself in older releases, and FSDP1's was tested on none


def _units(modules: Sequence[nn.Module], class_name: str) -> list[Any]:
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), class_name, ())
    return [module for module in modules if isinstance(module, kind)]


def why_no_reset(modules: Sequence[nn.Module]) -> str | None:
    """Say why a model's sharding can't be reset for certain after a replay, or return ``None`` if it can."""
    first = _units(modules, "FullyShardedDataParallel")
    if (first or any(hasattr(type(module), "reshard") for module in modules)) and torch.__version__ < _OLDEST:
        return f"that needs torch {_OLDEST}"
    if any(unit.cpu_offload.offload_params or "HYBRID" in unit.sharding_strategy.name for unit in first):
        return "FSDP1 offloads or shards in a hybrid way"
    if first and not hasattr(import_module("torch.distributed.fsdp._runtime_utils"), "_reshard"):
        return "this torch has moved FSDP1's internals"
    return None


@contextmanager
def reset_afterwards(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Bring FSDP back to where it is between steps, however a block ends. The gradients must have been set aside."""
    first = _units(modules, "FullyShardedDataParallel")
    flat = [(unit._handle.flat_param, unit._handle.flat_param.grad) for unit in first if unit._handle]
    for parameter, _ in flat:
        parameter.grad = None
    try:
        yield
    finally:
        for unit in first:
            _reset_fsdp1(unit)
        for parameter, gradient in flat:
            parameter.grad = gradient
        for unit in _units(modules, "FSDPModule"):
            _reset_fsdp2(unit)


def _reset_fsdp1(unit: Any) -> None:
    runtime = import_module("torch.distributed.fsdp._runtime_utils")
    unit.training_state = runtime.TrainingState.IDLE
    if unit._is_root:
        unit._post_backward_callback_queued = False
        unit._exec_order_data.next_iter()
        for stream in (unit._unshard_stream, unit._post_backward_stream):
            unit._device_handle.current_stream().wait_stream(stream)
    if not (handle := unit._handle) or not hasattr(handle.flat_param, "_local_shard"):
        return
    attributes = vars(handle.flat_param)
    if hook := attributes.pop("_post_backward_hook_state", None):
        hook[-1].remove()
    attributes.pop("_saved_grad_shard", None)
    handle.flat_param.grad, attributes["_post_backward_called"] = None, False
    handle._training_state, handle._post_forward_index = runtime.HandleTrainingState.IDLE, None
    handle._ran_pre_backward_hook = handle._needs_pre_backward_unshard = handle._needs_pre_forward_unshard = False
    runtime._reshard(unit, handle, handle.uses_sharded_strategy)


def _reset_fsdp2(unit: Any) -> None:
    state = unit._get_fsdp_state()
    if state._is_root:
        unit.reset_iter_state()
    for group in state._fsdp_param_groups:
        for parameter in group.fsdp_params:  # `reset_iter_state` leaves these, and the next step would add to them
            parameter.unsharded_accumulated_grad = None
            if hasattr(parameter, "_unsharded_param"):
                parameter._unsharded_param.grad = None


def compute_dtypes(modules: Sequence[nn.Module]) -> Iterator[tuple[nn.Module, torch.dtype | None]]:
    """Yield each unit, with the dtype to which its mixed-precision policy casts its weights."""
    policies = [(unit, unit.mixed_precision) for unit in _units(modules, "FullyShardedDataParallel")]
    policies += [(unit, unit._get_fsdp_state()._mp_policy) for unit in _units(modules, "FSDPModule")]
    yield from ((unit, policy.param_dtype) for unit, policy in policies)
