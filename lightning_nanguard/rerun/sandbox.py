"""Running a step again without leaving a mark on the run."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lightning_nanguard._compat.patching import patched
from lightning_nanguard._compat.torch import force_eager
from lightning_nanguard.base.model import ModelIndex
from lightning_nanguard.base.rng import RandomState
from lightning_nanguard.base.saved import Saved, restore_all
from lightning_nanguard.rerun.attributes import SavedContainers
from lightning_nanguard.rerun.threads import stay_on_this_thread
from lightning_nanguard.state.buffers import SavedBuffers
from lightning_nanguard.state.metrics import SavedMetric
from lightning_nanguard.state.objects import SavedObjects

_depth = 0


def is_replaying() -> bool:
    """Return ``True`` while the guard runs a step again to diagnose it.

    A replay restores tensors, module attributes and random state by itself. Use this for other side effects::

        if not is_replaying():
            replay_buffer.add(batch)
    """
    return _depth > 0


@contextmanager
def replaying(model: ModelIndex, generators: Sequence[Any] = ()) -> Iterator[None]:
    """Run the user's code with ``is_replaying()`` true, and put the random state back afterwards."""
    global _depth
    rng = RandomState.capture(model.device, [*model.generators, *generators])
    _depth += 1
    try:
        yield
    finally:
        _depth -= 1
        rng.restore()


@contextmanager
def sandbox(model: ModelIndex, parameters: Sequence[Tensor]) -> Iterator[None]:
    """Set the gradients aside, and put them, the buffers, the attributes and the RNG back at the end."""
    parameters = list({id(p): p for p in (*model.parameters.values(), *parameters) if p.is_leaf}.values())
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(replaying(model))
        stack.callback(torch.clear_autocast_cache)
        stack.callback(SavedParameters(parameters, with_data=not model.is_sharded).restore)
        stack.enter_context(model_preserved(model))
        for wrapper in model.data_parallel_wrappers():  # so that no gradient is reduced
            stack.enter_context(patched(wrapper, forward=wrapper.module))
        stay_on_this_thread(model, stack)
        stack.enter_context(force_eager())
        stack.enter_context(torch.enable_grad())
        # Node numbers and Python stacks belong to a thread, and an accelerator runs backward on another.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        for parameter in parameters:
            parameter.grad = None
        torch.clear_autocast_cache()
        yield


@contextmanager
def model_preserved(model: ModelIndex) -> Iterator[None]:
    """Put a model's buffers, attributes and metrics back at the end of a block."""
    buffers = SavedBuffers(model)
    buffers.capture()
    # FSDP keeps its own books of what is gathered, and these must not be rewound behind its back.
    is_sharded = model.is_sharded
    modules = model.custom_modules + model.metrics if is_sharded else model.modules
    parts: list[Saved] = [SavedContainers(modules, with_private=not is_sharded), *map(SavedMetric, model.metrics)]
    parts.append(SavedObjects(model))
    try:
        yield
    finally:
        restore_all([*parts, buffers])
        model.reshard()


class SavedParameters:
    """Which gradient and which memory each parameter has. No dispatch mode sees ``weight.data = ...``."""

    def __init__(self, parameters: Sequence[Tensor], with_data: bool) -> None:
        self._gradients = [(parameter, parameter.grad, parameter.requires_grad) for parameter in parameters]
        self._data = [(p, p.data) for p in parameters if with_data and not nn.parameter.is_lazy(p)]

    def restore(self) -> None:
        for parameter, data in self._data:
            if type(data) is Tensor and data.layout == torch.strided and parameter.data_ptr() != data.data_ptr():
                parameter.data = data
        for parameter, gradient, requires_grad in self._gradients:
            parameter.requires_grad_(requires_grad)
            parameter.grad = gradient
