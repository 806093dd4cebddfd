"""A plain loop, as the engine sees it."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.optim import Optimizer

from lightning_nanguard._compat.lightning import unwrap_fabric_optimizer
from lightning_nanguard.model import ModelIndex, ModelLike
from lightning_nanguard.ranks import Ranks
from lightning_nanguard.run import Position, Run, Step


class LoopRun(Run):
    def __init__(self, model: ModelLike, optimizer: Optimizer, scheduler: Any, scaler: Any, fabric: Any) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"`optimizer` must be one torch.optim.Optimizer, got {optimizer!r:.80}.")
        self.model = ModelIndex(model)
        self.optimizer = unwrap_fabric_optimizer(optimizer)
        self._schedulers = list(scheduler) if isinstance(scheduler, list | tuple) else [scheduler] * bool(scheduler)
        if not all(hasattr(scheduler, "state_dict") for scheduler in self._schedulers):
            raise TypeError(f"`scheduler` must be a scheduler or a list of them, got {scheduler!r:.80}.")
        if fabric is not None and scaler is not None:
            raise ValueError("Pass `fabric` or `scaler`, not both: Fabric has a scaler of its own.")
        scaler = scaler if fabric is None else getattr(fabric.strategy.precision, "scaler", None)
        self.scaler = scaler if scaler is not None and scaler.is_enabled() else None
        self.ranks = self._connect(fabric)
        self.step: Step | None = None
        self.updates = self.batches = 0
        self.is_stopped = False

    def _connect(self, fabric: Any) -> Ranks:
        if fabric is not None and any(name in type(fabric.strategy).__name__ for name in ("DeepSpeed", "XLA")):
            raise ValueError(f"LoopGuard can't protect a run under {type(fabric.strategy).__name__}.")
        wrapper = next(self.model.data_parallel_wrappers(), None)
        if wrapper is not None:
            return Ranks.connect(self.model.device, wrapper.process_group)
        # A process group alone proves nothing: each rank may be training a model of its own.
        is_shared = self.model.is_sharded or (fabric is not None and fabric.world_size > 1)
        return Ranks.connect(self.model.device) if is_shared else Ranks()

    @property
    def optimizers(self) -> Sequence[Optimizer]:
        return (self.optimizer,)

    @property
    def schedulers(self) -> Sequence[tuple[Any, bool]]:
        # The loop steps them, so only their pace tells which ones follow the epochs.
        return [(s, 2 * getattr(s, "last_epoch", self.updates) >= self.updates) for s in self._schedulers]

    @property
    def global_step(self) -> int:
        return self.updates

    @property
    def position(self) -> Position:
        return Position(0, self.updates, self.batches)

    def step_for_replay(self) -> Step:
        assert self.step is not None
        return self.step

    def capture_progress(self) -> Callable[[], None]:
        updates = self.updates
        return lambda: setattr(self, "updates", updates)

    def stop(self) -> None:
        self.is_stopped = True
