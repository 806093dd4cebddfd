"""The engine's view of a plain loop, and the user's ``loss_fn(batch)`` in a form that can be replayed."""

import gc
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_nanguard._integrations.lightning.internals import inside_fabric_backward, unwrap_fabric_optimizer
from lightning_nanguard._utils.context import FrameworkContext, SavedProgress, Schedule
from lightning_nanguard._utils.frameworks import foreign_backend, unwrap_prepared_optimizer, unwrap_prepared_scheduler
from lightning_nanguard._utils.model import ModelIndex, ModelLike
from lightning_nanguard._utils.precision import Precision, is_autocasting
from lightning_nanguard._utils.ranks import Ranks
from lightning_nanguard._utils.sharding import Zero, is_engine, why_no_skip
from lightning_nanguard._utils.step import Backward, Position, Step
from lightning_nanguard._utils.torch_internals import is_joining, is_replicated_in_place

LOG_EVERY = 50


def plain_optimizer(optimizer: object) -> Optimizer:
    """Return an optimizer without the wrappers of Fabric and Accelerate, or raise ``TypeError``."""
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"`optimizer` must be one torch.optim.Optimizer, got {optimizer!r:.80}.")
    return unwrap_prepared_optimizer(unwrap_fabric_optimizer(optimizer))


class LoopContext(FrameworkContext):
    """The model, optimizer and counters of a loop that the user runs."""

    def __init__(
        self, model: ModelLike, optimizer: Optimizer, scheduler: Any, scaler: Any, fabric: Any, accelerator: Any = None
    ) -> None:
        if is_engine(model) and accelerator is not None:
            if reason := why_no_skip(model):
                raise ValueError(f"LoopGuard can't skip the steps of this DeepSpeed engine, since {reason}.")
            self.zero = Zero(model)
            self.why_no_second_run = "DeepSpeed can't run a step again"
            model = self.zero.engine.module
            optimizer = self.zero.engine.basic_optimizer
        self.model = ModelIndex(model)
        self.optimizer = plain_optimizer(optimizer)
        schedulers = scheduler
        if not isinstance(scheduler, list | tuple):
            schedulers = [] if scheduler is None else [scheduler]
        self.schedulers = list(map(unwrap_prepared_scheduler, schedulers))
        if not all(hasattr(scheduler, "state_dict") for scheduler in self.schedulers):
            raise TypeError(f"`scheduler` must be a scheduler or a list of them, got {scheduler!r:.80}.")
        if fabric is not None and scaler is not None:
            raise ValueError("Pass `fabric` or `scaler`, not both: Fabric has a scaler of its own.")
        if accelerator is not None:
            if fabric is not None or scaler is not None:
                raise ValueError("Pass `accelerator` without `fabric` or `scaler`: it has a scaler of its own.")
            if not hasattr(accelerator, "sync_gradients"):
                raise TypeError(f"`accelerator` must be an accelerate.Accelerator, got {accelerator!r:.80}.")
            if backend := foreign_backend(accelerator):
                raise ValueError(f"LoopGuard can't protect a run under Accelerate's {backend}.")
            if accelerator.distributed_type.name == "DEEPSPEED" and self.zero is None:
                raise ValueError("Under DeepSpeed, pass LoopGuard the model that `accelerator.prepare` has returned.")
            scaler = accelerator.scaler
        scaler = scaler if fabric is None else getattr(fabric.strategy.precision, "scaler", None)
        self.scaler = scaler if scaler is not None and scaler.is_enabled() else None
        self.wrapper = next(self.model.data_parallel_wrappers(), None)
        self.ranks = self._connect(fabric)
        self.step: Step | None = None
        self.batches = 0
        self.steps = 0
        self.updates = 0

    def _connect(self, fabric: Any) -> Ranks:
        if fabric is not None and any(name in type(fabric.strategy).__name__ for name in ("DeepSpeed", "XLA")):
            raise ValueError(f"LoopGuard can't protect a run under {type(fabric.strategy).__name__}.")
        if self.wrapper is not None:
            return Ranks.connect(self.model.device, self.wrapper.process_group)
        if dist.is_available() and dist.is_initialized():
            self._refuse_unseen_ddp()
        # A process group alone proves nothing: each rank may be training a model of its own.
        is_shared = self.model.is_sharded or self.zero is not None or (fabric is not None and fabric.world_size > 1)
        return Ranks.connect(self.model.device) if is_shared else Ranks()

    def _refuse_unseen_ddp(self) -> None:
        """Raise if the model was passed without its DDP wrapper. Each rank would replay alone, and all would hang."""
        if any(map(is_replicated_in_place, self.model.modules)):
            raise ValueError("The guard can't protect a model under `replicate`. Wrap it in DistributedDataParallel.")
        gc.collect()  # a module doesn't know its wrapper, so look among the live objects
        wrappers = [found for found in gc.get_objects() if issubclass(type(found), DistributedDataParallel)]
        if any(id(parameter) in self.model.parameter_names for w in wrappers for parameter in w.parameters()):
            raise ValueError("This model is wrapped in DistributedDataParallel. Pass that wrapper to the guard.")

    def syncs_gradients(self) -> bool:
        """Say whether DDP will reduce the next batch's gradients. Raise ``ValueError`` under DDP's ``join``."""
        assert self.wrapper is not None
        if is_joining(self.wrapper):
            raise ValueError(
                "The guard can't run under DDP's `join`, since all ranks check each step together. Give them the same "
                "number of batches, as DistributedSampler does."
            )
        return self.wrapper.require_backward_grad_sync

    def gradient_sync(self, syncs: bool) -> AbstractContextManager[Any]:
        """Return a context in which DDP, if there is any, reduces the gradients only if ``syncs`` is true."""
        return nullcontext() if syncs or self.wrapper is None else self.wrapper.no_sync()

    @property
    def optimizers(self) -> Sequence[Optimizer]:
        return (self.optimizer,)

    @property
    def schedules(self) -> Sequence[Schedule]:
        # The loop steps the schedulers, so only the number of their steps shows which ones step once per epoch.
        return [Schedule(s, 2 * getattr(s, "last_epoch", self.updates) >= self.updates) for s in self.schedulers]

    @property
    def global_step(self) -> int:
        return self.updates

    @property
    def position(self) -> Position:
        return Position(0, self.updates, self.batches)

    def step_for_replay(self) -> Step:
        assert self.step is not None
        return self.step

    def count_step(self, is_allowed: bool, has_loss: bool) -> None:
        self.steps += 1
        self.updates += is_allowed and has_loss

    @property
    def log_step(self) -> int:
        return self.steps

    def counts(self) -> dict[str, int]:
        return {"global_step": self.updates, "batches": self.batches}

    def resume(self, state: Mapping[str, Any], steps: int) -> None:
        """Restore the ``counts`` from a saved state."""
        counts = [state.get(name) for name in ("global_step", "batches")]
        self.updates, self.batches = (count if isinstance(count, int) else 0 for count in counts)
        self.steps = steps

    def save_progress(self) -> "_SavedCount":
        return _SavedCount(self)

    def is_time_to_log(self) -> bool:
        return self.steps % LOG_EVERY == 0


class _SavedCount(SavedProgress):
    def __init__(self, context: LoopContext) -> None:
        self.context = context
        self.updates = context.updates

    def restore(self) -> None:
        self.context.updates = self.updates


LossFunction = Callable[[Any], Any]


class LossStep:
    """A loss function, and the precision that it ran under, in a form that a replay can call."""

    def __init__(self, loss_fn: LossFunction, device: torch.device, precision: Precision, syncs: bool = True) -> None:
        if not callable(loss_fn):
            raise TypeError(f"`loss_fn` must be a function of the batch that returns the loss, got {loss_fn!r:.80}.")
        self.loss_fn = loss_fn
        self.device = device
        self.precision = precision
        self.syncs = syncs
        """Whether DDP reduced this batch's gradients."""

    @property
    def function(self) -> Callable[..., Any]:
        return self.loss_fn.func if isinstance(self.loss_fn, partial) else self.loss_fn

    def __call__(self, batch: Any, batch_idx: int, backward: Backward, is_last: bool) -> None:
        with self.precision.applied(self.device):
            loss = loss_in(self.loss_fn(batch))
        if loss is not None:
            with without_autocast(self.device), inside_fabric_backward():
                backward(loss)

    def settings(self) -> dict[str, Any]:
        return {"kind": "loop", **self.precision._asdict()}


def loss_in(output: Any) -> Tensor | None:
    """Return the loss in what a loss function returned, or raise ``TypeError``."""
    is_mapping = not isinstance(output, Tensor) and isinstance(output, Mapping)  # the first test is much quicker
    loss = output.get("loss", output) if is_mapping else output
    if loss is not None and not (isinstance(loss, Tensor) and loss.numel() == 1):
        got = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise TypeError(
            f"`loss_fn` must return a one-element tensor, a dict with one under 'loss', or None; got {got}."
        )
    return loss


def without_autocast(device: torch.device) -> Any:
    """Turn autocast off for a backward pass, since a loop may call the guard under it."""
    return torch.autocast(device.type, enabled=False) if is_autocasting(device) else nullcontext()
