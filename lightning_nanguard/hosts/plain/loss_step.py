"""A user's ``loss_fn(batch)``, as a step that can be replayed."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_nanguard._compat.lightning import inside_fabric_backward
from lightning_nanguard.base.host import Backward
from lightning_nanguard.base.precision import Precision, is_autocasting

LossFunction = Callable[[Any], Any]


class LossStep:
    """A loss function, and the precision that it ran under."""

    def __init__(self, loss_fn: LossFunction, device: torch.device, precision: Precision, syncs: bool = True) -> None:
        if not callable(loss_fn):
            raise TypeError(f"`loss_fn` must be a function of the batch that returns the loss, got {loss_fn!r:.80}.")
        self.loss_fn, self.device, self.precision = loss_fn, device, precision
        self.syncs = syncs
        """Whether DDP reduced its gradients."""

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
    loss = output.get("loss", output) if isinstance(output, Mapping) else output
    if loss is not None and not (isinstance(loss, Tensor) and loss.numel() == 1):
        got = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise TypeError(
            f"`loss_fn` must return a one-element tensor, a dict with one under 'loss', or None; got {got}."
        )
    return loss


def without_autocast(device: torch.device) -> Any:
    """Turn autocast off for a backward pass, since a loop may call the guard under it."""
    return torch.autocast(device.type, enabled=False) if is_autocasting(device) else nullcontext()
