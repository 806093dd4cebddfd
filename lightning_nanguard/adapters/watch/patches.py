"""Every patch through which a loop is watched.

They are on torch's classes and not on the model, which can then be copied, pickled and scripted as ever.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader

from lightning_nanguard._compat.loaders import LoaderIterator
from lightning_nanguard._compat.patching import wrapped_everywhere, wrapped_method
from lightning_nanguard.adapters.watch.discovery import SCHEDULERS

Handler = Callable[..., Any]
"""Gets the original function, and then the arguments of its call."""


@contextmanager
def listening(listener: Any) -> Iterator[None]:
    """Send the calls that make up a training step to a listener's handlers, unless it ``stands_aside``."""
    is_compiling = torch.compiler.is_compiling

    def on_call(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # Inside compiled code a module's call must stay a part of the graph.
        if is_compiling() or listener.is_busy or listener.stands_aside():
            return original(*args, **kwargs)
        return listener.on_call(original, *args, **kwargs)

    handlers: list[tuple[Any, str, Handler]] = [
        (torch.autograd, "backward", listener.on_backward),
        (torch.amp.GradScaler, "scale", listener.on_scale),
        (AveragedModel, "update_parameters", listener.on_average),
        (DataLoader, "__iter__", listener.on_iteration),
        (LoaderIterator, "__next__", listener.on_batch),
        *((kind, "step", listener.on_scaler_step) for kind in _defining("step", torch.amp.GradScaler)),
        *((kind, "update", listener.on_scaler_update) for kind in _defining("update", torch.amp.GradScaler)),
        *((kind, "step", listener.on_scheduler_step) for kind in _defining("step", *SCHEDULERS)),
    ]
    with ExitStack() as stack:
        stack.enter_context(wrapped_everywhere(nn.Module, "__call__", on_call))
        for owner, name, handler in handlers:
            stack.enter_context(wrapped_everywhere(owner, name, _unless_busy(listener, handler)))
        yield


def listening_to_step(listener: Any, optimizer: Optimizer, handler: Handler) -> AbstractContextManager[None]:
    """Do the same for one optimizer's step."""
    return wrapped_method(optimizer, "step", _unless_busy(listener, handler))


def _unless_busy(listener: Any, handler: Handler) -> Handler:
    def unless_capturing(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs) if listener.stands_aside() else handler(original, *args, **kwargs)

    outside_graph = torch.compiler.disable(unless_capturing)

    def dispatch(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if listener.is_busy:
            return original(*args, **kwargs)
        return (outside_graph if torch.compiler.is_compiling() else unless_capturing)(original, *args, **kwargs)

    return dispatch


def _defining(method: str, *bases: type) -> set[type]:
    """Return those of some classes and their subclasses that define a method themselves."""
    below: list[type] = list(chain.from_iterable(map(type.__subclasses__, bases)))
    return {base for base in bases if method in vars(base)} | (_defining(method, *below) if below else set())
