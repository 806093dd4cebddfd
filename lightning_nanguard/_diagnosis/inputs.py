"""Naming a non-finite input, and finding out whether it comes from the stored sample, a transform or the collation."""

import random
import re
import time
from collections import Counter
from collections.abc import Sequence, Sized
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from lightning_nanguard._diagnosis.findings import Diagnosis, InputFinding, RowBasis, Rows, Ruling
from lightning_nanguard._diagnosis.rows import RowFinder
from lightning_nanguard._diagnosis.rows.fetching import Fetcher, Workspace, runs_no_user_code
from lightning_nanguard._diagnosis.rows.samples import stores_nonfinite
from lightning_nanguard._monitor.window import MicroBatch
from lightning_nanguard._replay.mode import ReplayMode
from lightning_nanguard._replay.recorded_step import RecordedStep
from lightning_nanguard._replay.tracing.origins import Origin, noting_numpy_errors
from lightning_nanguard._replay.tracing.sites import SiteFinder
from lightning_nanguard._replay.tracing.tracer import Tracer
from lightning_nanguard._utils import batches
from lightning_nanguard._utils.loaders import BatchIndices
from lightning_nanguard._utils.patching import do_nothing
from lightning_nanguard._utils.tensors import Kind, nonfinite_kind

# Naming a non-finite input, and the rows that hold the value.

UNCONFIRMED_INPUT = ("Note", "No replay has confirmed that this input is the cause.")


def diagnose_input(recorded: RecordedStep, rank: int, path: str, kind: Kind, asks_loader: bool = True) -> Diagnosis:
    """Return the diagnosis of a non-finite tensor in the failing batch. It needs no replay."""
    tensors = batches.tensors_in(recorded.suspect.batch)
    tensor = tensors.get(path)
    if path in recorded.suspect.carried:
        return Diagnosis(replace(InputFinding.of(path, kind, tensor), is_carried=True), rank)
    if (path, kind == "NaN") in recorded.usual_inputs:  # then most rows with such a value are not at fault
        rows = Rows(RowBasis.USUAL_INPUT)
    else:
        rows = Rows() if tensor is None else RowFinder(recorded, asks_loader).nonfinite_rows(path, tensor)
    family = _without_list_position(path, tensors, _is_list_of_samples(recorded.suspect))
    finding = replace(InputFinding.of(path, kind, tensor), family=family)
    return Diagnosis(finding, rank, rows, sources=(path,))


def _is_list_of_samples(micro: MicroBatch) -> bool:
    """Tell a batch with one item for each sample from one with an item for each field, such as ``(x, y)``."""
    batch = micro.batch
    batch_indices = micro.batch_indices
    if not isinstance(batch, list | tuple):
        return False
    if batch_indices is not None and batch_indices.indices is not None:
        return not batch_indices.is_stacked and len(batch) == len(batch_indices.indices)
    # Without a loader to ask, go by shapes: fields all have one row for each sample.
    return len({tensor.shape[:1] for tensor in batches.tensors_in(batch).values() if tensor.dim()}) > 1


def _without_list_position(path: str, tensors: dict[str, Tensor], is_list_of_samples: bool) -> str:
    """Remove each index from a path where its list holds one tensor of the same kind for each sample."""
    if path not in tensors:
        return path
    for index in reversed(list(re.finditer(r"\[\d+\]", path))):
        before = path[: index.start()]
        after = re.sub(r"\[\]", "[0]", path[index.end() :])
        siblings = [tensors.get(f"{before}[{number}]{after}") for number in range(3)]
        kinds = {None if tensor is None else (tensor.dtype, tensor.dim()) for tensor in siblings}
        is_nested_pair = before != "batch" and siblings[2] is None and len(kinds) == 2
        is_tuple_of_fields = before == "batch" and not is_list_of_samples
        if (len(kinds) == 1 or is_nested_pair) and siblings[1] is not None and not is_tuple_of_fields:
            path = f"{before}[]{path[index.end() :]}"
    return path


# Finding out whether a non-finite input comes from the stored sample, a transform or the collate function.

MAX_FETCHES = 200
SECONDS = 5
STEADY_ROUNDS = 12
"""A sample that is bad this often in a row is taken to be bad always."""
MIN_ROUNDS = 3
CONTROL_SAMPLES = 8


def control_samples(batch_indices: BatchIndices, most: int) -> list[int]:
    """Return the indices of some control samples from outside this batch, if the dataset has integer indices."""
    dataset = batch_indices.loader.dataset
    own = batch_indices.indices
    if own is None or not isinstance(dataset, Sized) or not all(hasattr(index, "__index__") for index in own):
        return []
    taken = set(map(int, own))
    drawn = random.Random(0).sample(range(len(dataset)), min(len(dataset), most + len(taken)))
    return [index for index in drawn if index not in taken][:most]


def is_free_to_fetch(batch_indices: BatchIndices | None) -> bool:
    """Say whether making a batch again runs none of the user's code, and so needs no other process."""
    return batch_indices is not None and runs_no_user_code(batch_indices.loader)


class _Fetch(NamedTuple):
    is_bad: bool
    is_made_by_collate: bool = False
    origin: Origin | None = None


class _Findings(NamedTuple):
    rounds: int
    bad_rounds: Counter[int]
    """How often each suspected sample was non-finite, by its position in the batch."""
    first_bad: _Fetch | None
    are_most_bad: bool


def with_loader_examined(diagnosis: Diagnosis, recorded: RecordedStep) -> Diagnosis:
    """Fetch the samples behind a non-finite input again, and decide between them and the loader."""
    finding = diagnosis.finding
    batch_indices = recorded.suspect.source_batch.batch_indices
    rows = diagnosis.rows
    assert isinstance(finding, InputFinding)
    if batch_indices is None or batch_indices.indices is None or finding.is_carried:
        return diagnosis
    suspects = [sample.position for sample in rows.samples if sample.position is not None]
    positions = suspects or range(len(batch_indices.indices))
    if batch_indices is not recorded.suspect.batch_indices:
        batch_indices = replace(batch_indices, may_be_edited=True)
    try:
        with closing(Fetcher(batch_indices.loader)) as fetcher:
            found = _examine(fetcher, batch_indices, finding.path, positions, recorded.has_trained)
    except OSError as error:
        return replace(diagnosis, rows=replace(rows, error=str(error)))
    ruling = _ruling(found, finding, batch_indices)
    if found.first_bad is None and (ruling is None or ruling.blame == "precision"):
        # The value comes after the loader. Only a cast is sure to affect the same samples each time.
        return replace(diagnosis, ruling=ruling, rows=rows.with_confirmation(True if ruling else None))
    samples = tuple(
        sample._replace(is_failing=found.bad_rounds[sample.position] == found.rounds and not found.are_most_bad)
        if sample.position is not None
        else sample
        for sample in rows.samples
    )
    birth = found.first_bad.origin if found.first_bad and ruling and ruling.blame == "loader" else None
    return replace(diagnosis, ruling=ruling, rows=replace(rows, samples=samples), birth=birth)


def _ruling(found: _Findings, finding: InputFinding, batch_indices: BatchIndices) -> Ruling | None:
    rounds = found.rounds
    worst = max(found.bad_rounds.values(), default=0)
    bad = found.first_bad
    if bad is None and batch_indices.may_be_edited:
        return None
    if bad is None and finding.is_half and finding.kind != "NaN":
        return Ruling("precision", "The sample is finite as fetched, and the cast to float16 overflows")
    if bad is None and (batch_indices.has_transfer_hooks or is_free_to_fetch(batch_indices)):
        return None
    if bad is not None and bad.is_made_by_collate:
        return Ruling("loader", "The samples are finite, and the collate function makes the value")
    if worst < rounds:
        return Ruling("loader", f"The sample is valid: it was finite in {rounds - worst} of {rounds} new fetches")
    origin = bad and bad.origin
    if origin and (origin.source == "op" or origin.numpy_errors):
        return Ruling("loader", "A transform makes the value from finite ones, on every fetch")
    if found.are_most_bad:
        return None
    return Ruling("sample", f"It holds {finding.kind} each time that it is fetched, and most others don't")


def _examine(
    fetcher: Fetcher, batch_indices: BatchIndices, path: str, suspects: Sequence[int], has_trained: bool
) -> _Findings:
    assert batch_indices.indices is not None
    is_free = is_free_to_fetch(batch_indices)
    deadline = time.monotonic() + SECONDS
    rounds = 0
    bad_rounds = Counter[int]()
    first_bad = None

    def fetch(indices: Sequence[Any], traces: bool = True) -> _Fetch:
        return fetcher.call(_fetch, path, indices, traces)

    while rounds < (1 if is_free else max(MAX_FETCHES // len(suspects), STEADY_ROUNDS)):
        for position in suspects:
            result = fetch([batch_indices.indices[position]], traces=first_bad is None and not is_free)
            # A statistic of one sample may be NaN by itself, so only a whole batch shows what collation does.
            if result.is_bad and not result.is_made_by_collate:
                bad_rounds[position] += 1
                first_bad = first_bad or result
        rounds += 1
        if (
            rounds == 1
            and first_bad is None
            and not is_free
            and (whole := fetch(batch_indices.indices)).is_made_by_collate
        ):
            return _Findings(rounds, bad_rounds, whole, are_most_bad=False)
        is_steady = rounds >= STEADY_ROUNDS and all(bad_rounds[position] == rounds for position in suspects)
        if is_steady or (rounds >= MIN_ROUNDS and time.monotonic() > deadline):
            break
    others = (
        []
        if is_free and has_trained
        else [fetch([i], not is_free) for i in control_samples(batch_indices, CONTROL_SAMPLES)]
    )
    if first_bad is not None and (origin := first_bad.origin) is not None:
        # NumPy also reports the branch that `where` throws away, and does so for valid samples too.
        harmless = {e for other in others if other.origin and not other.is_bad for e in other.origin.numpy_errors}
        origin.numpy_errors = tuple(error for error in origin.numpy_errors if error not in harmless)
    bad_others = sum(other.is_bad and not other.is_made_by_collate for other in others)
    return _Findings(rounds, bad_rounds, first_bad, 2 * bad_others > len(others))


def _fetch(workspace: Workspace, path: str, indices: Sequence[Any], traces: bool) -> _Fetch:
    """Fetch and collate some samples, and say whether and where the tensor at ``path`` became non-finite."""
    mode = ReplayMode(undo_writes=False)
    tracer = Tracer(mode, SiteFinder({}, do_nothing, _fetch.__code__))
    tracer.is_tracing = traces
    with noting_numpy_errors(tracer.sites, tracer.numpy_errors), mode:
        items = workspace.read(indices)
    are_items_finite = not stores_nonfinite(items)
    has_missing_value = stores_nonfinite(items, counts_missing=True)
    with noting_numpy_errors(tracer.sites, tracer.numpy_errors), mode:
        batch = workspace.collate_fn(items)
    tensors = batches.tensors_in(batch)
    bad = [
        tensor for name, tensor in tensors.items() if (name == path or path not in tensors) and nonfinite_kind(tensor)
    ]
    origins = [origin.root for tensor in bad for origin in tracer.origins_of(tensor)]
    origin = min(origins, key=lambda o: o.number, default=Origin("external", "NaN"))
    if origin.source != "op":
        origin.numpy_errors = tuple(tracer.numpy_errors)
    is_converted = has_missing_value and origin.source != "op" and not origin.numpy_errors
    return _Fetch(bool(bad), bool(bad) and are_items_finite and not is_converted, origin)
