"""What the checks found, in a form that ranks can exchange."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import get_args

from lightning_nanguard.incident import Check
from lightning_nanguard.tensors import Kind


@dataclass(frozen=True)
class BadInput:
    """A tensor of the batch that is non-finite where good batches are finite."""

    index: int
    path: str
    kind: Kind
    rank: int
    is_suspect: bool = True


@dataclass(frozen=True, kw_only=True)
class Failure:
    """A bad step."""

    check: Check
    summary: str
    index: int
    """The guilty micro-batch of the window."""
    parameters: tuple[str, ...] = ()
    buffers: tuple[str, ...] = ()
    """Those that this step made non-finite."""
    inputs: tuple[BadInput, ...] = ()
    largest: tuple[float, str, int] | None = None
    """The norm, name and rank of the largest gradient, if all are finite."""
    ranks: tuple[int, ...] = ()
    """Those on which this check failed."""
    may_be_calibration: bool = False
    was_applied: bool = False
    """The strategy made the update before the guard could object."""


@dataclass(frozen=True, kw_only=True)
class Poison:
    """A non-finite value in the state that outlives a step."""

    check: Check
    kind: Kind
    tensor: str
    owner: str | None
    """The parameter or buffer that it is, or that it belongs to."""
    parameters: tuple[str, ...] = ()
    rank: int = 0

    @property
    def summary(self) -> str:
        others = len(set(self.parameters) - {self.owner})
        return f"{self.tensor} is {self.kind}" + (f", and {others} more parameters are affected" if others else "")


def merge_failures(by_rank: list[Failure | None]) -> Failure:
    """Make one verdict of the ranks' own."""
    failures = [failure for failure in by_rank if failure is not None]
    largest = max((failure.largest for failure in failures if failure.largest), default=None)
    first = min(failures, key=lambda f: (f.may_be_calibration, f.index, get_args(Check).index(f.check)))
    return replace(
        first,
        parameters=union(failure.parameters for failure in failures) or (largest[1:2] if largest else ()),
        buffers=union(failure.buffers for failure in failures),
        inputs=tuple(found for failure in failures for found in failure.inputs),
        largest=largest,
        ranks=tuple(rank for f in failures if (f.check, f.index) == (first.check, first.index) for rank in f.ranks),
    )


def union(groups: Iterable[Iterable[str]]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for group in groups for name in group))
