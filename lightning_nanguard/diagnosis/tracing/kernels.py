"""Kernels that no dispatch mode sees, such as Triton's and pybind's.

They allocate their output through torch and then write through its pointer. So a non-finite value that appears
unlabelled in such memory descends from a fault among the inputs of the code that allocated it, or was born there.
"""

from collections.abc import Iterator
from itertools import islice
from types import FrameType
from typing import NamedTuple

from torch import Tensor

from lightning_nanguard._compat.frames import custom_function_of
from lightning_nanguard.diagnosis.tracing.origins import Origin
from lightning_nanguard.diagnosis.tracing.sites import Site
from lightning_nanguard.rerun.dispatch import tensors_of

BLANKS = frozenset({"zeros", "zeros_like", "new_zeros", "clone"})
"""Besides ``empty`` and its kin, the ops that make memory for a kernel to write to."""
_LAUNCHER_FRAMES = 4


class Allocation(NamedTuple):
    """Memory that a kernel may write to, with what was wrong with the kernel's inputs."""

    site: Site
    name: str
    """Of the ``autograd.Function``, or else of the Python function that allocated it."""
    inputs: list[Origin]


def launcher_frames(frames: list[FrameType]) -> list[FrameType]:
    """Return the frames from the allocation out to the enclosing ``autograd.Function``, or else the innermost."""
    for number, frame in enumerate(islice(frames, 2 * _LAUNCHER_FRAMES)):
        if custom_function_of(frame) is not None:
            return frames[: number + 1]
    return frames[:1]


def tensors_in_reach(frames: list[FrameType]) -> Iterator[Tensor]:
    """Yield the tensors that these frames hold."""
    for frame in frames:
        for value in frame.f_locals.values():
            yield from tensors_of(value[:64] if type(value) in (list, tuple) else value)
