"""Private Lightning names. They are the same under both import names."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lightning_nanguard.patches import patched

Trainer = Any  # from lightning.pytorch or from pytorch_lightning

_STEP_MARKERS = ("_latest_update_step", "_latest_update_epoch", "n_averaged")


def callbacks(trainer: Trainer) -> list[Any]:
    return trainer.callbacks


def is_accumulating(trainer: Trainer) -> bool:
    return trainer.fit_loop._should_accumulate()


def runs_forward_only(trainer: Trainer) -> bool:
    """Say whether this is the BatchNorm pass that ends stochastic weight averaging."""
    return trainer.fit_loop.epoch_loop.automatic_optimization._skip_backward


def batch_index(trainer: Trainer) -> int:
    return max(trainer.fit_loop.epoch_loop.batch_idx, 0)


def logger_step(trainer: Trainer) -> int:
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def should_log(trainer: Trainer) -> bool:
    return trainer._logger_connector.should_update_logs


def callback_metrics(trainer: Trainer) -> dict[str, Tensor]:
    """Unlike the public property, this never computes or syncs a metric."""
    return trainer._logger_connector._callback_metrics


def progress_bar_metrics(trainer: Trainer) -> dict[str, Any]:
    return trainer._logger_connector._progress_bar_metrics


def _step_progress(trainer: Trainer) -> Any:
    loop = trainer.fit_loop.epoch_loop
    if trainer.lightning_module.automatic_optimization:
        return loop.automatic_optimization.optim_progress.optimizer.step
    return loop.manual_optimization.optim_step_progress


def set_global_step(trainer: Trainer, step: int) -> None:
    progress = _step_progress(trainer)
    in_this_epoch = max(progress.current.completed + step - progress.total.completed, 0)
    progress.total.ready = progress.total.completed = step
    progress.current.ready = progress.current.completed = in_this_epoch


def cancel_next_increment(trainer: Trainer) -> None:
    """Lightning counts an optimizer step as completed once the strategy returns."""
    progress = _step_progress(trainer)
    progress.total.completed -= 1
    progress.current.completed -= 1


def scheduler_updates(trainer: Trainer) -> tuple[object, str]:
    """Return the owner and name of the method, taking ``interval``, that steps the schedulers."""
    return trainer.fit_loop.epoch_loop, "update_lr_schedulers"


def averaged_models(trainer: Trainer) -> list[nn.Module]:
    averages = (getattr(callback, "_average_model", None) for callback in trainer.callbacks)
    return [average for average in averages if isinstance(average, nn.Module)]


def capture_callback_markers(trainer: Trainer) -> Callable[[], None]:
    """Return a function that rewinds the callbacks that remember a ``global_step``."""
    step = trainer.global_step
    markers = [
        (callback, name, value.clone() if isinstance(value, Tensor) else value)
        for callback in trainer.callbacks
        if hasattr(callback, "_average_model")
        for name, value in vars(callback).items()
        if name in _STEP_MARKERS
    ]

    def rewind() -> None:
        for callback, name, value in markers:
            if isinstance(getattr(callback, name), Tensor):
                getattr(callback, name).fill_(value or 0)
            else:
                setattr(callback, name, value)
        for callback in trainer.callbacks:
            if getattr(callback, "_last_global_step_saved", 0) > step:
                callback._last_global_step_saved = step

    return rewind


def capture_logged(trainer: Trainer, agree: Callable[[Iterable[str]], set[str]] = set) -> Callable[[bool], None]:
    """``self.log`` updates its running values out of place, so a shallow copy of each is a snapshot.

    Lightning syncs them by position, so the ranks must ``agree`` on which ones to forget.
    """
    results = trainer.fit_loop.epoch_loop._results
    saved = {key: metric.__dict__.copy() for key, metric in results.items()} if results else {}

    def forget(only_nonfinite: bool) -> None:
        keys = set(results)
        if only_nonfinite:
            keys &= agree(key for key in keys if results[key].is_tensor and not results[key].value.isfinite().all())
        for key in keys:
            metric = results[key]
            if key in saved:
                vars(metric).update(saved[key], _computed=None)
            else:
                del results[key]
                for name in (metric.meta.name, metric.meta.forked_name(True)):
                    for shown in (callback_metrics(trainer), progress_bar_metrics(trainer)):
                        if name in shown and not torch.as_tensor(shown[name]).isfinite().all():
                            del shown[name]

    return forget


def current_hook(module: Any) -> str | None:
    return module._current_fx_name


def set_current_hook(module: Any, name: str | None) -> None:
    module._current_fx_name = name


def optimizer_wrappers(trainer: Trainer) -> list[Any]:
    return trainer.strategy._lightning_optimizers


def untoggled_flags(module: Any) -> dict[Tensor, bool]:
    """Return what ``requires_grad`` was before ``toggle_optimizer``."""
    return dict(module._param_requires_grad_state)


@contextmanager
def attached(module: Any, trainer: Trainer, epoch: int, step: int) -> Iterator[None]:
    """Make a module that isn't being fitted see a Trainer at this point of a run."""
    trainer.strategy._lightning_module = trainer.strategy.model = module
    trainer.fit_loop.epoch_progress.current.processed = trainer.fit_loop.epoch_progress.current.completed = epoch
    _step_progress(trainer).total.completed = step
    with patched(module, _trainer=trainer):
        yield


@contextmanager
def inside_fabric_backward() -> Iterator[None]:
    """Fabric refuses a backward pass that didn't go through it."""
    with ExitStack() as stack:
        for name in ("lightning.fabric.wrappers", "lightning_fabric.wrappers"):
            if name in sys.modules:
                stack.enter_context(patched(sys.modules[name], _in_fabric_backward=True))
        yield


def unwrap_fabric_optimizer(optimizer: Any) -> Any:
    is_wrapped = any(kind.__name__ == "_FabricOptimizer" for kind in type(optimizer).__mro__)
    return optimizer.optimizer if is_wrapped else optimizer
