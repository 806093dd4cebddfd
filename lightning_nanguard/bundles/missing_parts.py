"""Whether a replay lacks something that the step had in the run. If so, a finite result proves nothing."""

import inspect
import os
import re
from collections.abc import Mapping
from typing import Any, NoReturn

from lightning_nanguard._compat.frameworks import hyperparameters_of
from lightning_nanguard.bundles.codec import encode

_NOT_FOR_THE_STEP = re.compile("optim|sched|callback|logger", re.IGNORECASE)
_PLAIN = (int, float, bool, str, type(None))


class LostPartUsed(BaseException):
    """A step used a part of its batch that the bundle lacks. The user's own handlers must let it through."""


class LostPart:
    """Stands in for a part of a batch that could not be stored, and raises on any use."""

    __slots__ = ("reason",)

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise LostPartUsed(self.reason)

    __bool__ = __call__ = __eq__ = __float__ = __getitem__ = __index__ = __iter__ = __len__ = _refuse
    __hash__ = object.__hash__

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__") or name in ("to", "shape", "ndim"):  # the guard's own walks ask for these
            raise AttributeError(name)
        self._refuse()


def lost_arguments(module: object) -> list[str]:
    """Name the saved hyperparameters that a bundle can't hold, and that the step may need."""

    def is_lost(name: str, value: Any) -> bool:
        left_out: list[str] = []
        encode(value, name, left_out)
        return bool(left_out) and not isinstance(value, os.PathLike) and not _NOT_FOR_THE_STEP.search(name)

    return [str(name) for name, value in hyperparameters_of(module).items() if is_lost(str(name), value)]


def unsaved_arguments(module: object) -> dict[str, str]:
    """Describe each optional constructor argument that was not saved, and whose attribute differs from its default."""
    saved = hyperparameters_of(module)
    return {
        name: _describe(getattr(module, name))
        for name, parameter in inspect.signature(type(module).__init__).parameters.items()
        if name not in saved and parameter.default is not parameter.empty and not _NOT_FOR_THE_STEP.search(name)
        if hasattr(module, name) and _describe(getattr(module, name)) != _describe(parameter.default)
    }


def _describe(value: Any) -> str:
    return repr(value) if type(value) in _PLAIN else getattr(value, "__qualname__", type(value).__qualname__)


def what_the_model_lacks(bundle: Mapping[str, Any], module: object, is_built_from_class: bool) -> str | None:
    """Say which part of the run's model this one lacks, if any."""
    if bundle["weights"] is None:
        return "the bundle holds no weights, since the model was sharded"
    own = hyperparameters_of(module)
    for name in bundle["lost_arguments"]:
        if is_built_from_class or (name in own and own[name] is None):
            return f"the bundle could not store the argument `{name}`"
    for name, description in bundle["unsaved_arguments"].items() if is_built_from_class else ():
        if hasattr(module, name) and _describe(getattr(module, name)) != description:
            return f"the run's `{name}` was {description}, which is not among the saved hyperparameters"
    return None
