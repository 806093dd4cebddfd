"""What a sharded model's bundle holds in the place of its weights, and replaying it on one process."""

import os
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from fractions import Fraction
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_nanguard._compat.frameworks import is_partitioned, stored_part
from lightning_nanguard._compat.fsdp import compute_dtypes
from lightning_nanguard._compat.torch import WRAPPED_CHILDREN, local_shard, own_parameters, tree_map
from lightning_nanguard.base.model import ModelIndex
from lightning_nanguard.base.precision import dtype_name
from lightning_nanguard.base.ranks import Ranks
from lightning_nanguard.checkpoints.reading import tensors_in

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int32}
_PREFIXES = ("", "state_dict.", "model.", "module.", "model_state_dict.", "app.model.")
_CHUNK = 2**24


def sum_of_bits(tensors: Iterable[Tensor]) -> int:
    """Return a fingerprint that is the same however the values are cut into tensors."""
    flat = (local_shard(tensor).detach().reshape(-1) for tensor in tensors if tensor.numel())
    return sum(int(part.view(_INTEGERS[part.itemsize]).sum()) for values in flat for part in values.split(_CHUNK))


def describe_sharding(model: ModelIndex, ranks: Ranks) -> dict[str, Any]:
    """Return the fingerprint of all shards together, and the precision policy. Every rank must call this."""
    parameters = model.parameters.values()
    try:
        pieces = [ranks.size if is_partitioned(p) else model.shard_count(p) for p in parameters]
        own = sum(n * sum_of_bits([stored_part(p)]) for n, p in zip(pieces, parameters, strict=True))
    except RuntimeError:  # the other ranks are waiting, and a wrong fingerprint only withholds a "fixed"
        own = 0
    dtypes = {dtype_name(p.dtype) for p in parameters if p.is_floating_point()}
    return {
        "fingerprint": str(Fraction(sum(ranks.gather(own)), ranks.size)),
        "dtype": dtypes.pop() if len(dtypes) == 1 else None,
        "units": {model.module_names[id(m)]: dtype and dtype_name(dtype) for m, dtype in compute_dtypes(model.modules)},
    }


def weights_from(checkpoint: str | os.PathLike[str], model: ModelIndex) -> dict[str, Tensor]:
    """Return a checkpoint's values for each of a model's parameters."""
    aliases = {  # a file may hold tied weights under any one of their names
        model.path(module, key): model.name_of(parameter)
        for module in model.modules
        for key, parameter in own_parameters(module).items()
        if parameter is not None
    }
    by_prefix: dict[str, dict[str, Tensor]] = {prefix: {} for prefix in _PREFIXES}
    for path, tensor in tensors_in(checkpoint):
        key = ".".join(part for part in path.split(".") if part not in WRAPPED_CHILDREN)
        for prefix, found in by_prefix.items():
            if key.startswith(prefix) and (name := aliases.get(key.removeprefix(prefix))):
                found[name] = tensor
    weights = max(by_prefix.values(), key=len)
    for name, parameter in model.parameters.items():
        if name not in weights or weights[name].shape != parameter.shape:
            raise ValueError(f"{checkpoint} has no weights of shape {list(parameter.shape)} for {name}.")
    return weights


def as_in_the_run(weights: Mapping[str, Tensor], sharding: Mapping[str, Any]) -> dict[str, Tensor]:
    """Cast weights to the dtype in which the run stored them."""
    return {name: _cast(tensor.detach(), sharding["dtype"]) for name, tensor in weights.items()}


def apply_policy(units: Mapping[str, str | None], model: ModelIndex, stack: ExitStack) -> None:
    """Cast each unit's borrowed weights and its inputs, as FSDP's mixed precision does."""
    for module in model.modules:
        name = model.module_names[id(module)]
        around = [unit for unit in units if unit in ("", name) or name.startswith(f"{unit}.")]
        dtype = units.get(max(around, key=len, default=""))
        for parameter in module.parameters(recurse=False):
            parameter.data = _cast(parameter.data, dtype)
        if dtype is not None and name in units:
            stack.callback(module.register_forward_pre_hook(partial(_cast_inputs, dtype), with_kwargs=True).remove)


def _cast_inputs(dtype: str, module: nn.Module, args: Any, kwargs: Any) -> Any:
    return tree_map(lambda value: _cast(value, dtype), (args, kwargs))


def _cast(value: Any, dtype: str | None) -> Any:
    is_float = isinstance(value, Tensor) and value.is_floating_point()
    return value.to(getattr(torch, dtype)) if is_float and dtype is not None else value
