"""A plain loop, as the engine sees it."""

import gc
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_nanguard._compat.lightning import unwrap_fabric_optimizer
from lightning_nanguard._compat.torch import is_joining, is_replicated_in_place
from lightning_nanguard.base.host import Host, Position, Schedule, Step
from lightning_nanguard.base.model import ModelIndex, ModelLike
from lightning_nanguard.base.ranks import Ranks

LOG_EVERY = 50


class LoopHost(Host):
    """The model, optimizer and counters of a loop that the user runs."""

    def __init__(self, model: ModelLike, optimizer: Optimizer, scheduler: Any, scaler: Any, fabric: Any) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"`optimizer` must be one torch.optim.Optimizer, got {optimizer!r:.80}.")
        self.model = ModelIndex(model)
        self.optimizer = unwrap_fabric_optimizer(optimizer)
        self._schedulers = (
            [] if scheduler is None else list(scheduler) if isinstance(scheduler, list | tuple) else [scheduler]
        )
        if not all(hasattr(scheduler, "state_dict") for scheduler in self._schedulers):
            raise TypeError(f"`scheduler` must be a scheduler or a list of them, got {scheduler!r:.80}.")
        if fabric is not None and scaler is not None:
            raise ValueError("Pass `fabric` or `scaler`, not both: Fabric has a scaler of its own.")
        scaler = scaler if fabric is None else getattr(fabric.strategy.precision, "scaler", None)
        self.scaler = scaler if scaler is not None and scaler.is_enabled() else None
        self._wrapper = next(self.model.data_parallel_wrappers(), None)
        self.ranks = self._connect(fabric)
        self.step: Step | None = None
        self.batches = self.steps = self.updates = 0

    def _connect(self, fabric: Any) -> Ranks:
        if fabric is not None and any(name in type(fabric.strategy).__name__ for name in ("DeepSpeed", "XLA")):
            raise ValueError(f"LoopGuard can't protect a run under {type(fabric.strategy).__name__}.")
        if self._wrapper is not None:
            return Ranks.connect(self.model.device, self._wrapper.process_group)
        if dist.is_available() and dist.is_initialized():
            self._refuse_unseen_ddp()
        # A process group alone proves nothing: each rank may be training a model of its own.
        is_shared = self.model.is_sharded or (fabric is not None and fabric.world_size > 1)
        return Ranks.connect(self.model.device) if is_shared else Ranks()

    def _refuse_unseen_ddp(self) -> None:
        """Refuse a model without its DDP wrapper. Each rank would replay by itself, and that would hang them all."""
        if any(map(is_replicated_in_place, self.model.modules)):
            raise ValueError("LoopGuard can't protect a model under `replicate`. Wrap it in DistributedDataParallel.")
        gc.collect()  # a module doesn't know its wrapper, so look among the live objects
        wrappers = [found for found in gc.get_objects() if issubclass(type(found), DistributedDataParallel)]
        if any(id(parameter) in self.model.parameter_names for w in wrappers for parameter in w.parameters()):
            raise ValueError("This model is wrapped in DistributedDataParallel. Pass that wrapper to LoopGuard.")

    def refuse_uneven_inputs(self) -> None:
        if self._wrapper is not None and is_joining(self._wrapper):
            raise ValueError(
                "LoopGuard can't run under DDP's `join`, since all ranks judge each step together. Give them the same "
                "number of batches, as DistributedSampler does."
            )

    @property
    def syncs_gradients(self) -> bool:
        return self._wrapper is None or self._wrapper.require_backward_grad_sync

    def gradient_sync(self, syncs: bool) -> AbstractContextManager[Any]:
        """Return a context in which DDP, if there is any, reduces the gradients only if it ``syncs``."""
        return nullcontext() if syncs or self._wrapper is None else self._wrapper.no_sync()

    @property
    def optimizers(self) -> Sequence[Optimizer]:
        return (self.optimizer,)

    @property
    def schedules(self) -> Sequence[Schedule]:
        # The loop steps them, so only their pace tells which ones follow the epochs.
        return [Schedule(s, 2 * getattr(s, "last_epoch", self.updates) >= self.updates) for s in self._schedulers]

    @property
    def global_step(self) -> int:
        return self.updates

    @property
    def position(self) -> Position:
        return Position(0, self.updates, self.batches)

    def step_for_replay(self) -> Step:
        assert self.step is not None
        return self.step

    def save_progress(self) -> "_SavedCount":
        return _SavedCount(self)

    def is_time_to_log(self) -> bool:
        return self.steps % LOG_EVERY == 0


class _SavedCount:
    def __init__(self, host: LoopHost) -> None:
        self.host, self.updates = host, host.updates

    def before_rollback(self) -> None:
        pass

    def restore(self) -> None:
        self.host.updates = self.updates
