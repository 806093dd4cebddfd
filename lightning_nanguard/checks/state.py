"""The check of weights, buffers and optimizer state, made only when they are about to be trusted."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_nanguard._compat.torch import WRAPPED_CHILDREN, is_persistent, tree_leaves
from lightning_nanguard.checks.failure import Poison, union
from lightning_nanguard.checks.norms import Norms, read
from lightning_nanguard.incident import Check
from lightning_nanguard.model import ModelIndex, with_inner_optimizers
from lightning_nanguard.run import Run
from lightning_nanguard.tensors import Kind, can_be_nonfinite, count_infinities, nonfinite_kind

# A buffer may hold a deliberate infinity, but a normalisation layer's statistics never do.
_STATISTICS = ("running_mean", "running_var")


class _Entry(NamedTuple):
    check: Check
    name: str
    owner: str
    tensor: Tensor


class StateCheck:
    """NaN is always poison. Infinities that a parameter starts with are a mask, and only more are poison."""

    def __init__(self, model: ModelIndex) -> None:
        self.model = model
        self._infinities: dict[str, int] = {}
        self.placeholders = {
            model.path(module, key)
            for module, key, buffer in model.buffer_slots()
            if buffer is not None and not is_persistent(module, key) and nonfinite_kind(buffer) == "NaN"
        }
        """The non-persistent buffers that began as NaN. No checkpoint holds them."""

    def find(
        self, optimizers: Sequence[Optimizer] = (), averages: Sequence[nn.Module] = (), ignore: Collection[str] = ()
    ) -> Poison | None:
        entries = [
            entry
            for entry in self._entries(optimizers, averages)
            if can_be_nonfinite(entry.tensor) and entry.name not in ignore and entry.name not in self.placeholders
        ]
        with torch.no_grad():
            (norms,) = read(Norms([entry.tensor for entry in entries]))
        found = [
            (entry, kind) for entry, norm in zip(entries, norms, strict=True) if (kind := self._judge(entry, norm))
        ]
        if not found:
            return None
        entry, kind = found[0]
        parameters = union([entry.owner] for entry, _ in found if entry.owner in self.model.parameters)
        return Poison(check=entry.check, kind=kind, tensor=entry.name, owner=entry.owner, parameters=parameters)

    def _judge(self, entry: _Entry, norm: float) -> Kind | None:
        if math.isnan(norm):
            return nonfinite_kind(entry.tensor)
        if entry.check == "buffer":
            return nonfinite_kind(entry.tensor) if math.isinf(norm) and entry.name.endswith(_STATISTICS) else None
        infinities = count_infinities(entry.tensor) if math.isinf(norm) else 0
        if entry.check == "parameter":
            self._infinities.setdefault(entry.owner, infinities)
        return nonfinite_kind(entry.tensor) if infinities > self._infinities.get(entry.owner, 0) else None

    def _entries(self, optimizers: Sequence[Optimizer], averages: Sequence[nn.Module]) -> Iterator[_Entry]:
        for name, parameter in self.model.parameters.items():
            yield _Entry("parameter", name, name, vars(parameter).get("ds_tensor", parameter))  # ZeRO-3's shard
        for name, buffer in self.model.buffers().items():
            yield _Entry("buffer", name, name, buffer)
        for optimizer in with_inner_optimizers(*optimizers):
            for parameter, state in optimizer.state.items():
                if isinstance(parameter, Tensor) and isinstance(state, dict):
                    owner = self.model.name_of(parameter)
                    for key, value in state.items():
                        for leaf in (value,) if isinstance(value, Tensor) else tree_leaves(value):
                            if isinstance(leaf, Tensor):
                                yield _Entry("optimizer", f"the optimizer's {key} of {owner}", owner, leaf)
        for average in averages:
            for name, parameter in average.named_parameters():
                name = ".".join(part for part in name.split(".") if part not in WRAPPED_CHILDREN)
                owner = name if name in self.model.parameters else name.removeprefix("module.")
                yield _Entry("parameter", f"the average of {owner}", owner, parameter)


def readable_rate(group: dict[str, Any], read_tensors: bool = False) -> float | None:
    """A learning rate on an accelerator costs a stall, so it is read only on request."""
    rate = group.get("lr")
    return None if rate is None or (isinstance(rate, Tensor) and not (rate.is_cpu or read_tensors)) else float(rate)


def bad_setting(optimizers: Sequence[Optimizer], read_tensors: bool = False) -> Poison | None:
    """Find a non-finite learning rate."""
    for optimizer in optimizers:
        for number, group in enumerate(optimizer.param_groups):
            rate = readable_rate(group, read_tensors)
            if rate is not None and not math.isfinite(rate):
                name = f"the learning rate of parameter group {number}"
                return Poison(check="optimizer", kind=kind_of(rate), tensor=name, owner=None)
    return None


def kind_of(value: float) -> Kind:
    return "NaN" if math.isnan(value) else "Inf" if value > 0 else "-Inf"


def find_poison(run: Run, check: StateCheck, *, ignore: Collection[str] = (), rates: bool = True) -> Poison | None:
    """Check every rank's state. All ranks get the same answer."""
    run.model.refresh()
    poison = bad_setting(run.optimizers, read_tensors=True) if rates else None
    poison = check.find(run.optimizers, run.averages, ignore) or poison
    if not run.ranks.any(poison is not None):
        return None
    found = [(rank, poison) for rank, poison in enumerate(run.ranks.gather(poison)) if poison is not None]
    rank, first = found[0]
    return replace(first, rank=rank, parameters=union(poison.parameters for _, poison in found))
