"""Running a step again without leaving a mark on the run."""

import copy
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lightning_nanguard._compat.torch import force_eager
from lightning_nanguard._compat.torchmetrics import MetricState
from lightning_nanguard.checks.buffers import SavedBuffers
from lightning_nanguard.model import ModelIndex
from lightning_nanguard.patches import patched
from lightning_nanguard.rng import RandomState

_CONTAINERS = (list, dict, set, deque, defaultdict, OrderedDict, Counter)
_depth = 0


def is_replaying() -> bool:
    """Return ``True`` while the guard runs a step again to diagnose it.

    A replay restores tensors, module attributes and random state by itself. Use this for other side effects::

        if not is_replaying():
            replay_buffer.add(batch)
    """
    return _depth > 0


@contextmanager
def sandbox(model: ModelIndex, parameters: Sequence[Tensor]) -> Iterator[None]:
    """Set the gradients aside, and put them, the buffers, the attributes and the RNG back at the end."""
    global _depth
    parameters = list({id(p): p for p in (*model.parameters.values(), *parameters) if p.is_leaf}.values())
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.callback(RandomState.capture(model.device, model.generators).restore)
        stack.callback(torch.clear_autocast_cache)
        stack.callback(_restore_gradients, [(p, p.grad, p.requires_grad) for p in parameters])
        if not model.is_sharded:  # `weight.data = ...` is no in-place write, so no dispatch mode sees it
            stack.callback(_restore_data, [(p, p.data) for p in parameters if not nn.parameter.is_lazy(p)])
        stack.enter_context(model_preserved(model))
        for wrapper in model.data_parallel_wrappers():  # so that no gradient is reduced
            stack.enter_context(patched(wrapper, forward=wrapper.module))
        stack.enter_context(force_eager())
        stack.enter_context(torch.enable_grad())
        # Node numbers and Python stacks belong to a thread, and an accelerator runs backward on another.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        for parameter in parameters:
            parameter.grad = None
        torch.clear_autocast_cache()
        _depth += 1
        try:
            yield
        finally:
            _depth -= 1


@contextmanager
def model_preserved(model: ModelIndex) -> Iterator[None]:
    buffers = SavedBuffers(model)
    buffers.capture()
    # FSDP keeps its own books of what is gathered, and these must not be rewound behind its back.
    modules = model.custom_modules + model.metrics if model.is_sharded else model.modules
    attributes = [_Attributes(module, deep=not model.is_sharded) for module in modules]
    metrics = list(map(MetricState, model.metrics))  # rewinding one writes into its live tensors
    try:
        yield
    finally:
        for saved in attributes:
            saved.restore()
        for metric in metrics:
            metric.restore()
        buffers.restore()
        model.reshard()


@contextmanager
def other_leaves_preserved(loss: Tensor, known: Collection[int]) -> Iterator[list[Tensor]]:
    """Yield the tensors outside the model that the loss depends on, such as a criterion's weights.

    Those without a gradient have none afterwards.
    """
    seen, waiting, leaves = set(), [loss.grad_fn], []
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [parent for parent, _ in node.next_functions]
            leaf = getattr(node, "variable", None)
            if leaf is not None and id(leaf) not in known:
                leaves.append(leaf)
    del seen, node, loss  # they hold the graph
    untouched = [leaf for leaf in leaves if leaf.grad is None]
    try:
        yield leaves
    finally:
        for leaf in untouched:
            leaf.grad = None


class _Attributes:
    def __init__(self, module: nn.Module, deep: bool) -> None:
        self.module = module
        self.values = dict(vars(module))
        self.contents = list(_containers_in(value for name, value in self.values.items() if deep or name[:1] != "_"))

    def restore(self) -> None:
        vars(self.module).clear()
        vars(self.module).update(self.values)
        for container, contents in self.contents:
            if container or contents:
                _refill(container, contents)


def _containers_in(values: Iterable[Any], depth: int = 3) -> Iterator[tuple[Any, Any]]:
    """Yield each mutable container with a copy of its contents."""
    for value in values:
        if type(value) in _CONTAINERS:  # a subclass may forbid or redefine clear and update
            yield value, copy.copy(value)
            if depth:
                yield from _containers_in(value.values() if isinstance(value, dict) else value, depth - 1)


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in contents.items():
            container[key] = value
    elif isinstance(container, set):
        container.update(contents)
    else:
        container.extend(contents)


def _restore_data(saved: list[tuple[Tensor, Tensor]]) -> None:
    for parameter, data in saved:
        if type(data) is Tensor and data.layout == torch.strided and parameter.data_ptr() != data.data_ptr():
            parameter.data = data


def _restore_gradients(saved: list[tuple[Tensor, Tensor | None, bool]]) -> None:
    for parameter, gradient, requires_grad in saved:
        parameter.requires_grad_(requires_grad)
        parameter.grad = gradient
