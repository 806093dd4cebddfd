"""Instance attributes that are replaced for a while and then put back."""

import inspect
import operator
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial, wraps
from types import FunctionType, MethodType
from typing import Any

_ABSENT = object()


@contextmanager
def patched(target: object, **replacements: Any) -> Iterator[None]:
    """Replace attributes of one object until the block ends."""
    # Through __dict__, since modules and wrappers intercept setattr.
    attributes = vars(target)
    previous = {name: attributes.get(name, _ABSENT) for name in replacements}
    attributes.update(replacements)
    try:
        yield
    finally:
        for name, value in previous.items():
            if value is _ABSENT:
                attributes.pop(name, None)
            else:
                attributes[name] = value


def do_nothing(*args: Any, **kwargs: Any) -> None:
    pass


class Wrapper(partial):
    """Stands in for a method. A copy or a pickle of its owner, as a DataLoader's worker gets, has the original."""

    _recipe: tuple[Any, ...]

    def __new__(cls, owner: object, name: str, wrapper: Callable[..., Any]) -> "Wrapper":
        original = getattr(owner, name)
        self = super().__new__(cls, wrapper, original)
        vars(self)["__wrapped__"] = original
        # A class's own method is looked up by this name, since a decorator may have given it another.
        self._recipe = (operator.getitem, ([original], 0)) if name in vars(owner) else (getattr, (owner, name))
        return self

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["__wrapped__"], name)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._recipe


@contextmanager
def wrapped(target: object, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Send the calls of one object's method to ``wrapper(original, ...)`` until the block ends."""
    with patched(target, **{name: Wrapper(target, name, wrapper)}):
        yield


def wrapped_method(target: object, name: str, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Like :func:`wrapped`, but the method stays a bound one, as a scheduler expects of its optimizer's ``step``."""
    original = getattr(target, name)

    @wraps(getattr(original, "__func__", original))
    def method(self: object, *args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return patched(target, **{name: MethodType(method, target)})


@contextmanager
def wrapped_everywhere(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Send the calls of a class's method or a module's function to ``wrapper(original, ...)`` until the block ends.

    Such blocks may end in any order. A patch that another has covered stays in place, and only passes calls on.
    """
    original, is_inherited, is_active = inspect.getattr_static(owner, name), name not in vars(owner), True

    @wraps(original)
    def patch(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs) if is_active else original(*args, **kwargs)

    setattr(owner, name, patch)
    try:
        yield
    finally:
        is_active = False
        _ended[patch] = original
        while isinstance(top := vars(owner)[name], FunctionType) and top in _ended:
            setattr(owner, name, _ended.pop(top))
        if is_inherited and vars(owner)[name] is original:
            delattr(owner, name)


_ended: dict[Callable[..., Any], Callable[..., Any]] = {}
"""The patches that wait to be uncovered, and what each had replaced."""
