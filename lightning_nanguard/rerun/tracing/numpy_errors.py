"""Noting where NumPy makes a NaN or an Inf. No dispatch mode sees that."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from lightning_nanguard.rerun.tracing.sites import SiteFinder, SourceLine

MAX_ERRORS = 8


class NumpyError(NamedTuple):
    """What NumPy reported, such as "divide by zero", and the user's line that it was running."""

    kind: str
    line: SourceLine


@contextmanager
def noting_numpy_errors(sites: SiteFinder, errors: list[NumpyError]) -> Iterator[None]:
    """Add NumPy's floating-point errors in a block to a list. Those that the user has it raise are still raised."""
    numpy = sys.modules.get("numpy")
    if numpy is None:
        yield
        return

    def note(kind: str, flag: int) -> None:
        site = sites.current(kind, 0)
        line = site.lines[0] if site.lines else site.library
        if line is not None and len(errors) < MAX_ERRORS and NumpyError(kind, line) not in errors:
            errors.append(NumpyError(kind, line))

    settings = {name: "call" for name in ("divide", "over", "invalid") if numpy.geterr()[name] != "raise"}
    with numpy.errstate(call=note, **settings):
        yield
