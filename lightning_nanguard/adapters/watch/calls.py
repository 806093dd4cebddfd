"""The model's recorded calls, which are the part of a step that can be replayed, and the batches behind them."""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from lightning_nanguard._compat.lightning import inside_fabric_backward
from lightning_nanguard._compat.loaders import batches_delivered, loader_of, recorded_indices
from lightning_nanguard._compat.torch import without_dispatch_modes
from lightning_nanguard.base import batches
from lightning_nanguard.base.batch_copies import copy_for_replay
from lightning_nanguard.base.draws import Draw
from lightning_nanguard.base.host import loss_from_model
from lightning_nanguard.base.precision import Precision
from lightning_nanguard.base.step import Backward, BadOutput, Extent, unknown_loss
from lightning_nanguard.base.tensors import nonfinite_kind
from lightning_nanguard.checks.window import MicroBatch

MAX_OUTPUTS = 16
_LOSS_PATHS = ("batch", 'batch["loss"]')


def batch_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return a call's arguments in their plainest form, which reports call ``batch``."""
    if not kwargs:
        return args[0] if len(args) == 1 else args
    return dict(enumerate(args)) | kwargs


class Call:
    """One call of a module from outside the model: its inputs, and the gradients that its outputs got."""

    def __init__(self, module: nn.Module, positional: int, has_keywords: bool, micro: MicroBatch) -> None:
        self.module, self.positional, self.has_keywords, self.micro = module, positional, has_keywords, micro
        self.precision = Precision.current(micro.rng.device)
        self.was_training = module.training
        self.gradients: dict[str, Tensor] = {}
        """By the output's path."""

    def follow(self, output: Any) -> None:
        """Keep the gradients that the backward pass will bring to an output."""
        for path, tensor in _outputs_in(output).items():
            tensor.register_hook(partial(_keep, self.gradients, path))

    @property
    def loss_path(self) -> str | None:
        """The output that is the loss, if the model computes that itself."""
        return next(
            (path for path in _LOSS_PATHS if path in self.gradients and self.gradients[path].numel() == 1), None
        )

    def run(self, batch: Any) -> dict[str, Tensor]:
        args, kwargs = ((batch,) if self.positional == 1 else batch), {}
        if self.has_keywords:
            args = [batch[position] for position in range(self.positional)]
            kwargs = {name: value for name, value in batch.items() if isinstance(name, str)}
        with self.precision.applied(self.micro.rng.device):
            return _outputs_in(self.module(*args, **kwargs))


def _outputs_in(output: Any) -> dict[str, Tensor]:
    if isinstance(output, Mapping):  # a language model's cache would crowd out the rest
        output = {key: value for key, value in output.items() if not batches.is_record(value) or torch.is_tensor(value)}
    tensors = {"batch": output} if isinstance(output, Tensor) else batches.tensors_in(output)
    return dict(islice(((path, t) for path, t in tensors.items() if t.grad_fn is not None), MAX_OUTPUTS))


def _keep(gradients: dict[str, Tensor], path: str, gradient: Tensor | None) -> None:
    if gradient is not None:
        gradients[path] = gradient.detach()


class RecordedCalls:
    """The calls that one backward pass went through. The first one's inputs are the batch."""

    def __init__(self, calls: list[Call], is_all: bool) -> None:
        self.calls = calls
        self.loss_path = calls[0].loss_path if is_all and len(calls) == 1 else None
        self.extent = Extent.SOME_CALLS
        if is_all and len(calls) == 1:
            self.extent = Extent.ONE_CALL if self.loss_path is None else Extent.CALL_WITH_LOSS
        self.scale, self.has_bad_loss = 1.0, False

    def forget_gradients(self) -> None:
        """Free what only the replay of a bad batch needs."""
        for call in self.calls:
            call.gradients.clear()

    @property
    def function(self) -> Callable[..., Any]:
        return loss_from_model if self.loss_path == _LOSS_PATHS[1] and not self.calls[0].positional else unknown_loss

    def settings(self) -> dict[str, Any]:
        precision = self.calls[0].precision if self.calls else Precision(None, "float32")
        return {"kind": "loop", **precision._asdict()}

    def __call__(self, batch: Any, batch_idx: int, backward: Backward, is_last: bool) -> None:
        with inside_fabric_backward():
            if self.loss_path is not None:
                backward(self.calls[0].run(batch)[self.loss_path])
                return
            for call in self.calls:
                inputs = batch if call is self.calls[0] else _inputs_of_later(call)
                if inputs is not None:
                    self._run_backward(call, call.run(inputs), backward)

    def _run_backward(self, call: Call, outputs: dict[str, Tensor], backward: Backward) -> None:
        """Blame a bad output that the loss used. Otherwise send the finite part of the recorded gradients back."""
        gradients: list[Tensor | None] = []
        for path, output in outputs.items():
            with without_dispatch_modes():
                gradient = call.gradients.get(path)
                if gradient is not None:  # a search for rows changes their number
                    gradient = gradient / self.scale if gradient.shape == output.shape else torch.ones_like(output)
                is_used = None if gradient is None else gradient != 0
                gradients.append(None if gradient is None or self.has_bad_loss else gradient.nan_to_num(0, 0, 0))
            if is_used is not None and self.has_bad_loss and _holds_nonfinite(used := output.where(is_used, 0)):
                backward(BadOutput("the model's output", used))
        if outputs:
            backward(_WithGradients.apply(gradients, *outputs.values()))


def _holds_nonfinite(tensor: Tensor) -> bool:
    with without_dispatch_modes():
        return nonfinite_kind(tensor) is not None


def _inputs_of_later(call: Call) -> Any:
    """Return a copy of a call's inputs, unless the fault was in them already."""
    with without_dispatch_modes():
        if call.micro.missing or any(nonfinite_kind(tensor) in ("NaN", "Inf") for tensor in call.micro.inputs):
            return None
        call.micro.rng.restore()
        return copy_for_replay(call.micro.batch).batch


class _WithGradients(torch.autograd.Function):
    """Stands in for the loss. Its value is the largest finite output, and it gives each output a gradient."""

    @staticmethod
    def forward(context: Any, gradients: list[Tensor | None], *outputs: Tensor) -> Tensor:
        context.gradients = gradients
        with without_dispatch_modes():
            peaks = [float(output.abs().nan_to_num(0, 0, 0).max()) for output in outputs if output.numel()]
            return torch.tensor(max(peaks, default=0.0), dtype=torch.float64, device="cpu").clamp(max=1e38)

    @staticmethod
    def backward(context: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return (None, *context.gradients)


RECENT = 3
"""A loop may load ahead, as Accelerate does."""


class ServedBatches:
    """The latest batches of any DataLoader."""

    def __init__(self) -> None:
        self._recent: deque[tuple[Draw, Any]] = deque(maxlen=RECENT)

    def add(self, iterator: object, batch: Any) -> None:
        loader = loader_of(iterator)
        if delivered := batches_delivered(iterator, loader):
            indices = recorded_indices(iterator, delivered - 1)
            self._recent.append((Draw(loader, delivered - 1, indices, lambda batch: batch, False), batch))

    def clear(self) -> None:
        self._recent.clear()

    def draw_of(self, inputs: Any) -> Draw | None:
        """Return the draw of the one batch that holds all these inputs, but for device, dtype and shape of a row."""
        wanted = {path: tensor for path, tensor in batches.tensors_in(inputs).items() if tensor.dim()}
        found = []
        for draw, batch in self._recent:
            served = batches.tensors_in(batch)
            sources = {path: next((p for p in served if _holds(served[p], t)), None) for path, t in wanted.items()}
            if sources and None not in sources.values():
                found.append(replace(draw, transfer=partial(_as_inputs, inputs, sources, served)))
        return found[0] if len(found) == 1 else None


def _holds(served: Tensor, given: Tensor) -> bool:
    if served.shape[:1] != given.shape[:1] or served.numel() != given.numel():
        return False
    served = served.to(given.device, given.dtype).reshape(given.shape)
    return bool((served.eq(given) | (served.isnan() & given.isnan())).all())


def _as_inputs(inputs: Any, sources: dict[str, Any], first: dict[str, Tensor], batch: Any) -> Any:
    """Do to another batch of the loader what the loop did to the ``first``, on its way to the model."""
    served = batches.tensors_in(batch)

    def convert(path: str, leaf: Any) -> Any:
        if path not in sources:
            return leaf
        tensor = served[sources[path]].to(leaf.device, leaf.dtype)
        return tensor if first[sources[path]].shape == leaf.shape else tensor.reshape(len(tensor), *leaf.shape[1:])

    return batches.map_leaves(inputs, convert)
