"""The patches that all watched loops share. They are in place as long as there is a listener.

They are on torch's classes and not on the model, so the model can still be copied, pickled and scripted.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader

from lightning_nanguard._integrations.watch.context import SCHEDULERS
from lightning_nanguard._utils.loaders import MAKES_ITERATOR, LoaderIterator, make_known_iterator
from lightning_nanguard._utils.patching import SharedPatches, wrapped_everywhere
from lightning_nanguard._utils.torch_internals import CLIPPING

Original = Callable[..., Any]


def _patch(stack: ExitStack) -> None:
    handlers: list[tuple[Any, str, str]] = [
        (torch.autograd, "backward", "on_backward"),
        (torch.amp.GradScaler, "scale", "on_scale"),
        (*CLIPPING, "on_clipping"),
        (AveragedModel, "update_parameters", "on_average"),
        (DataLoader, MAKES_ITERATOR, "on_iteration"),
        (LoaderIterator, "__next__", "on_batch"),
        *((kind, "step", "on_scaler_step") for kind in _defining("step", torch.amp.GradScaler)),
        *((kind, "update", "on_scaler_update") for kind in _defining("update", torch.amp.GradScaler)),
        *((kind, "step", "on_scheduler_step") for kind in _defining("step", *SCHEDULERS)),
    ]
    stack.enter_context(knowing_loaders())
    stack.enter_context(wrapped_everywhere(nn.Module, "__call__", _on_call))
    for owner, name, handler in handlers:
        stack.enter_context(wrapped_everywhere(owner, name, outside_graphs(partial(_on, handler))))


def _on(handler: str, original: Original, *args: Any, **kwargs: Any) -> Any:
    for reference in listeners.users:
        if (listener := reference()) is not None and listener.is_listening():
            original = partial(getattr(listener, handler), original)
    return original(*args, **kwargs)


def _on_call(original: Original, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if is_dynamo_compiling():  # a module's call must stay a part of the graph
        return original(module, *args, **kwargs)
    for reference in listeners.users:
        if (listener := reference()) is not None and not listener.thread.is_busy and listener.is_listening():
            original = partial(listener.on_call, original)
    return original(module, *args, **kwargs)


listeners = SharedPatches(_patch)
"""A listener lives only as long as its optimizers or its ``Watch``."""


def knowing_loaders() -> Any:
    """Return a context in which each new iterator of a DataLoader can tell which samples it has served."""
    return wrapped_everywhere(DataLoader, MAKES_ITERATOR, make_known_iterator)


def outside_graphs(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function so that ``torch.compile`` doesn't trace it, without slowing it down in eager mode."""
    uncompiled = torch.compiler.disable(lambda *args, **kwargs: function(*args, **kwargs))

    def dispatch(*args: Any, **kwargs: Any) -> Any:
        return (uncompiled if is_dynamo_compiling() else function)(*args, **kwargs)

    return dispatch


def _defining(method: str, *bases: type) -> set[type]:
    """Return those of some classes and their subclasses that define a method themselves."""
    subclasses: list[type] = list(chain.from_iterable(map(type.__subclasses__, bases)))
    return {base for base in bases if method in vars(base)} | (_defining(method, *subclasses) if subclasses else set())
