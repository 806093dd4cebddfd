"""Accelerate's wrappers and private names. It is never imported: a run without its objects needs none of it."""

import sys
from typing import Any, NamedTuple

from torch.utils.data import DataLoader


def _is_instance(value: object, module: str, name: str) -> bool:
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def is_prepared_optimizer(optimizer: object) -> bool:
    """Say whether an optimizer has come from ``accelerator.prepare``."""
    return _is_instance(optimizer, "accelerate.optimizer", "AcceleratedOptimizer")


def unwrap_prepared_optimizer(optimizer: Any) -> Any:
    """Return the optimizer inside Accelerate's wrappers, and any other as it is."""
    while is_prepared_optimizer(optimizer):
        optimizer = optimizer.optimizer
    return optimizer


def unwrap_prepared_scheduler(scheduler: Any) -> Any:
    """Return the scheduler inside Accelerate's wrapper, and any other as it is."""
    return scheduler.scheduler if _is_instance(scheduler, "accelerate.scheduler", "AcceleratedScheduler") else scheduler


def foreign_backend(accelerator: Any) -> str | None:
    """Name the back end, if it is neither one process nor DDP and so makes or shards the update in its own way."""
    name = accelerator.distributed_type.name
    return None if name == "NO" or name.startswith("MULTI_") else {"DEEPSPEED": "DeepSpeed"}.get(name, name)


class Serving(NamedTuple):
    """Where a pass over a prepared loader stands."""

    loader: DataLoader[Any]
    """The plain loader inside the prepared one."""
    iterator: Any
    """The plain loader's, once the pass has begun."""
    number: int
    """Of the batch that was served last. The plain loader is one ahead."""


def serving(batches: object) -> Serving | None:
    """Look into the iterator of a prepared loader, if each process loads its own batches."""
    frame = getattr(batches, "gi_frame", None)
    values = {} if frame is None else frame.f_locals
    if not _is_instance(values.get("self"), "accelerate.data_loader", "DataLoaderShard"):
        return None
    return Serving(values["self"].base_dataloader, values.get("dataloader_iter"), values.get("batch_index", 0))
