"""Finding the non-finite tensors of a checkpoint, and saying what to do about them."""

import os
import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from lightning_nanguard.checkpoints.reading import tensors_in

CHUNK = 2**22
"""The values that are looked at together, which bounds the memory that a large tensor needs."""
_OPTIMIZER = re.compile(r"optim|^state\.\d+\.|\.(exp_avg|exp_avg_sq|momentum_buffer)$")
_PROGRESS = re.compile(r"(callbacks|loops|hyper_parameters|datamodule_hyper_parameters|lr_schedulers)\.|(.*\.)?best")
"""Where a best score starts at infinity, or a metric has had nothing to score."""
_RANGE = re.compile(r"(.*[._])?(min|max)(_vals?|_value|_target|imum)?$")
"""An observer that has seen nothing yet holds infinities."""
_LEARNED = re.compile(r"(.*[._])?(weight|running_mean|running_var)$")
_NEXT = {
    "weights": "Do not train on from this file, or use it. Go back to an earlier checkpoint that passes this check, "
    "or to the start, and train from there under the guard (`nanguard run SCRIPT`), which names the cause.",
    "optimizer": "The weights are sound. Load only those, start a fresh optimizer, and go on under the guard "
    "(`nanguard run SCRIPT`), which names the cause.",
}


class BadTensor(NamedTuple):
    """A tensor that holds NaN, or infinities that are no mask."""

    name: str
    part: Literal["weights", "optimizer"]
    shape: list[int]
    nan: int
    inf: int

    def __str__(self) -> str:
        counts = " and ".join(f"{n} {kind}" for n, kind in ((self.nan, "NaN"), (self.inf, "Inf")) if n)
        return f"{self.name} {self.shape}: {counts}"


def inspect_checkpoint(path: str | os.PathLike[str]) -> tuple[int, list[BadTensor]]:
    """Return how many tensors a checkpoint holds, and the bad ones."""
    total, found = 0, []
    for name, tensor in tensors_in(path):
        total += 1
        can_be_bad = (tensor.is_floating_point() or tensor.is_complex()) and not _PROGRESS.match(name)
        if can_be_bad and (bad := _judge(name, tensor)):
            found.append(bad)
    if not total:
        raise ValueError(f"{path} holds no tensors, so it is no checkpoint.")
    return total, found


def next_step(found: list[BadTensor]) -> str:
    return _NEXT["weights" if any(bad.part == "weights" for bad in found) else "optimizer"]


def _judge(name: str, tensor: Tensor) -> BadTensor | None:
    if all(chunk.isfinite().all() for chunk in _chunks(tensor)):
        return None
    counts = (torch.stack([c.isnan(), c.isposinf(), c.isneginf(), c == 0]).flatten(1).sum(1) for c in _chunks(tensor))
    nan, positive, negative, zeros = sum(counts, torch.zeros(4, dtype=torch.int64)).tolist()
    if _OPTIMIZER.search(name):
        return BadTensor(name, "optimizer", list(tensor.shape), nan, positive + negative)
    is_mask = not positive and not _LEARNED.match(name) and ("mask" in name or negative + zeros >= tensor.numel())
    if not nan and (is_mask or _RANGE.match(name)):
        return None
    return BadTensor(name, "weights", list(tensor.shape), nan, positive + negative)


def _chunks(tensor: Tensor) -> Iterator[Tensor]:
    """Yield a tensor's values in flat parts. One that repeats its values, as ``expand`` makes it, has each once."""
    values = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    sizes = [size if stride else min(size, 1) for size, stride in zip(values.shape, values.stride(), strict=True)]
    values = values.as_strided(sizes, values.stride())
    if values.nbytes > values.untyped_storage().nbytes():
        raise ValueError("A tensor of the checkpoint is larger than its stored values.")
    values = values.permute(sorted(range(values.dim()), key=values.stride, reverse=True))  # so as not to copy it
    for chunk in values.reshape(-1).split(CHUNK):
        yield chunk.float() if chunk.itemsize < 4 else chunk
