"""Saying how the failing rows, or else the failing batch, differ from good data. This takes no replay."""

import math
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_nanguard._diagnosis.rows.layout import Layout
from lightning_nanguard._monitor.window import MicroBatch
from lightning_nanguard._replay.recorded_step import RecordedStep
from lightning_nanguard._utils import batches
from lightning_nanguard._utils.tensors import can_be_compared
from lightning_nanguard._utils.text import count

UNSCALED = 100
"""A field with values above this has not been standardised."""
_PEAK_RATIO = 10
_PEAK_RATIO_TO_FIRST_BATCH = 1000
_SIZE_RATIO = 3
_FEWEST_CONSTANT_VALUES = 8
"""Fewer values can be equal by chance. That limit doesn't apply to a field from which the bad value comes."""
_FEWEST_BATCHES = 6
"""With fewer good batches, random lengths would often pass for unusual ones."""
_FEWEST_ROWS = 16
"""The same for the lengths of single rows."""
_SHORTEST_SEQUENCE = 8
_CHANCE = 1e-3
"""A value that the failing rows share is reported only if the odds of such a coincidence are below this."""
_MAX_COLUMNS = 4096
_MAX_FIELDS = 64


class Difference(NamedTuple):
    """One way in which a field of the batch stands out."""

    path: str
    sentence: str
    is_outlier: bool = False
    """Whether the values in the failing rows are unlike those of all good rows."""


def differences_in(
    recorded: RecordedStep, layout: Layout | None, rows: Sequence[int], suspects: Collection[str], is_one_sample: bool
) -> list[Difference]:
    """Return at most two differences. ``rows`` are the failing rows in ``layout``, and may be empty.

    ``suspects`` are the fields from which the bad value is known to come. They are looked at first.
    """
    fields = _fields_of(recorded.suspect)
    good_batches = [
        micro for micro in dict.fromkeys([*recorded.recent_good, recorded.good]) if micro not in recorded.window
    ]
    good = _by_family(good_batches)
    first = _by_family([recorded.first_batch])
    found: list[Difference] = []
    for path in sorted(fields, key=lambda path: path not in suspects)[:_MAX_FIELDS]:
        tensor = fields[path]
        others = [other for other in good.get(_family_of(path), []) if other.dim() == tensor.dim()]
        is_outlier = False
        if layout is not None and path in layout.dims and 0 < len(rows) < layout.size and tensor.numel():
            failing, good_rows = _split_rows(tensor, layout.dims[path], rows, others)
            sentence = _about_rows(path, failing, good_rows, tensor.is_floating_point(), path in suspects)
            is_outlier = sentence is not None
            sentence = sentence or _about_length(path, failing, good_rows)
        else:
            sentence = _about_batch(path, tensor, others, path in suspects)
            is_outlier = sentence is not None and is_one_sample and len(others) > 1
        if sentence is None and tensor.is_floating_point():
            sentence = _about_growth(path, tensor, first.get(_family_of(path), []))
        # Fields that share a dimension, such as tokens and their mask, would all say the same of it.
        if sentence is None and not any("shape" in other.sentence for other in found):
            sentence = _about_shape(path, tensor, others)
        if sentence is not None:
            found.append(Difference(path, sentence, is_outlier))
        if len(found) == 2:
            return found
    return found or shared_value_in(recorded, layout, rows)


def shared_value_in(recorded: RecordedStep, layout: Layout | None, rows: Sequence[int]) -> list[Difference]:
    """Return a column in which the failing rows, and no others, hold one finite value, unless that may be chance."""
    if layout is None or not 1 < len(rows) < layout.size:
        return []
    fields = {path: tensor for path, tensor in _fields_of(recorded.suspect).items() if path in layout.dims}
    narrow = [path for path, tensor in fields.items() if 0 < tensor.numel() <= _MAX_COLUMNS * layout.size]
    columns = sum(fields[path].numel() // layout.size for path in narrow)
    if columns / _CHANCE >= math.comb(layout.size, len(rows)):
        return []
    for path in narrow:
        moved = fields[path].detach().movedim(layout.dims[path], 0)
        table = moved.reshape(layout.size, -1).cpu()
        is_failing = torch.zeros(layout.size, dtype=torch.bool, device="cpu")
        is_failing[list(rows)] = True
        values = table[rows[0]]
        is_telling = ((table == values) == is_failing[:, None]).all(0) & values.isfinite()
        if is_telling.any():
            column = int(is_telling.nonzero()[0])
            index = [str(int(i)) for i in torch.unravel_index(torch.tensor(column, device="cpu"), moved.shape[1:])]
            index.insert(layout.dims[path], ":")
            place = f"{path}[{', '.join(index)}]" if moved.dim() > 1 else path
            # Any other value could be an id or a label, which only the Sample line may show.
            value = f"{float(values[column]):g}" if float(values[column]) in (-1, 0, 1) else "one and the same value"
            return [Difference(path, f"{place} is {value} in all {len(rows)} failing rows, and in no other row.")]
    return []


def peak_of(tensor: Tensor) -> float:
    """Return the largest finite magnitude in a tensor, or 0 if it has none."""
    return float(_finite(tensor).abs().max()) if tensor.numel() else 0.0


def _split_rows(tensor: Tensor, dim: int, rows: Sequence[int], good: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """Return a table of a field's failing rows, and tables of its other rows and of those of the good batches."""
    table = _as_rows(tensor, dim)
    other_rows = table[[row for row in range(len(table)) if row not in rows]]
    return table[list(rows)], [other_rows, *(_as_rows(other, dim) for other in good if other.numel())]


def _about_rows(path: str, failing: Tensor, good: list[Tensor], is_float: bool, is_suspect: bool) -> str | None:
    """Compare the values in the failing rows of a field with those in good rows."""
    subject = f"The failing row of {path}" if len(failing) == 1 else f"Each failing row of {path}"
    peak = float(failing.abs().amax(1).min())
    usual = max(map(peak_of, good))
    if (is_float or is_suspect) and peak > _PEAK_RATIO * usual > 0:  # other integers may be ids
        return f"{subject} reaches {peak:.3g}, where good rows stay within {usual:.3g}."
    is_long_enough = is_suspect or failing.shape[1] >= _FEWEST_CONSTANT_VALUES
    if is_long_enough and _are_constant(failing).all() and not any(_are_constant(table).any() for table in good):
        value = f"{float(failing[0, 0]):.3g} throughout" if (failing == failing[0, 0]).all() else "constant"
        return f"{subject} is {value}, unlike any good row."
    if is_float and (failing.amin(1) < 0).all() and all(table.min() >= 0 for table in good):
        return f"{subject} has negative values, down to {float(failing.min()):.3g}, and no good row has any."
    return None


def _about_length(path: str, failing: Tensor, good: list[Tensor]) -> str | None:
    """Look for failing rows that are far shorter than all good ones, without the zeros that pad them."""

    def lengths_in(table: Tensor) -> Tensor:
        return (table != 0).flip(1).cumsum(1).count_nonzero(1)

    lengths = torch.cat([lengths_in(table) for table in good])
    shortest = int(lengths.min())
    length = int(lengths_in(failing).max())
    is_padded = bool((failing.count_nonzero(1) == lengths_in(failing)).all())  # unlike a row of one-hot labels
    if (
        is_padded
        and len(lengths) >= _FEWEST_ROWS
        and 0 < _SIZE_RATIO * length <= shortest
        and shortest >= _SHORTEST_SEQUENCE
    ):
        subject = f"The failing row of {path}" if len(failing) == 1 else f"Each failing row of {path}"
        return f"{subject} is 0 after {count(length, 'value')}, where good rows have at least {shortest}."
    return None


def _about_batch(path: str, tensor: Tensor, good: list[Tensor], is_suspect: bool) -> str | None:
    """Compare the values of a whole field with those of the good batches."""
    others = [_finite(other) for other in good if other.numel()]
    if not others or not tensor.numel():
        return None
    values = _finite(tensor)
    peak = peak_of(values)
    usual = max(map(peak_of, others))
    low = float(values.min())
    if (tensor.is_floating_point() or is_suspect) and peak > _PEAK_RATIO * usual > 0:
        return f"{path} reaches {peak:.3g}, where the last good batches stay within {usual:.3g}."
    is_constant = (is_suspect or values.numel() >= _FEWEST_CONSTANT_VALUES) and low == float(values.max())
    if is_constant and all(other.min() < other.max() for other in others):
        return f"{path} is {low:.3g} throughout, unlike in the last good batches."
    is_negative = tensor.is_floating_point() and low < 0
    if is_negative and all(float(other.min()) >= 0 for other in others):
        return f"{path} has negative values, down to {low:.3g}, and the last good batches have none."
    return None


def _about_growth(path: str, tensor: Tensor, first: list[Tensor]) -> str | None:
    """Compare a field with the run's first batch, since data that the model feeds can grow from batch to batch."""
    peak = peak_of(tensor)
    start = max(map(peak_of, first), default=0.0)
    if peak > _PEAK_RATIO_TO_FIRST_BATCH * start > 0:
        return f"{path} reaches {peak:.3g}, and stayed within {start:.3g} in the first batch."
    return None


def _about_shape(path: str, tensor: Tensor, good: list[Tensor]) -> str | None:
    """Look for a dimension that is far longer than in the good batches, or has shrunk to 1 or 0."""
    for dim, size in enumerate(tensor.shape):
        sizes = [other.shape[dim] for other in good]
        is_steady = len(sizes) >= 2 and len(set(sizes)) == 1
        if not is_steady and len(sizes) < _FEWEST_BATCHES:
            continue
        is_long = size >= _SIZE_RATIO * max(sizes) > 0
        is_short = size <= 1 and min(sizes) > size and (is_steady or min(sizes) >= _SIZE_RATIO * size)
        if is_long or is_short:
            usual = str(sizes[0]) if is_steady else f"{min(sizes)} to {max(sizes)}"
            return f"{path} has the shape {list(tensor.shape)}. In the last good batches, dimension {dim} was {usual}."
    return None


def _fields_of(micro: MicroBatch | None) -> dict[str, Tensor]:
    tensors = batches.tensors_in(None if micro is None else micro.batch)
    return {path: tensor for path, tensor in tensors.items() if not tensor.is_nested and can_be_compared(tensor)}


def _family_of(path: str) -> str:
    """Return a path without its positions in nested lists, which often hold one item for each sample."""
    return re.sub(r"(?<!^batch)\[\d+\]", "[]", path)


def _by_family(good: Sequence[MicroBatch | None]) -> dict[str, list[Tensor]]:
    families: dict[str, list[Tensor]] = {}
    for micro in good:
        for path, tensor in _fields_of(micro).items():
            families.setdefault(_family_of(path), []).append(tensor)
    return families


def _finite(tensor: Tensor) -> Tensor:
    return tensor.detach().to(torch.float32).nan_to_num(0, 0, 0)


def _as_rows(tensor: Tensor, dim: int) -> Tensor:
    return _finite(tensor).movedim(dim, 0).reshape(tensor.shape[dim], -1)


def _are_constant(table: Tensor) -> Tensor:
    return table.amin(1) == table.amax(1)
