"""Instance attributes that are replaced for a while and then put back."""

from collections.abc import Iterator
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
