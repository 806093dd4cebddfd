"""Instance attributes that are replaced for a while and then put back."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_ABSENT = object()


@contextmanager
def patched(target: object, **replacements: Any) -> Iterator[None]:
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


class Wrapper:
    """Stands in for a method. A copy or a pickle of its owner, as a DataLoader's worker gets, has the original."""

    __slots__ = ("function", "original")

    def __init__(self, original: Callable[..., Any], function: Callable[..., Any]) -> None:
        self.original, self.function = original, function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _same, (self.original,)


def _same(value: Any) -> Any:
    return value
