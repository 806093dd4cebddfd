"""Replaying a bad step with one thing changed at a time: the batch, a stored tensor, the random state or a kernel."""

import inspect
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from lightning_nanguard._diagnosis.contrast import UNSCALED, Difference, differences_in, peak_of
from lightning_nanguard._diagnosis.experiments import with_trained_weights_of, with_weights_of
from lightning_nanguard._diagnosis.findings import Diagnosis, RowBasis
from lightning_nanguard._diagnosis.inputs import control_samples, is_free_to_fetch
from lightning_nanguard._diagnosis.patches import outcome_of
from lightning_nanguard._diagnosis.rows import RowFinder
from lightning_nanguard._diagnosis.rows.samples import Samples
from lightning_nanguard._monitor.module_state import attribute_tensors
from lightning_nanguard._replay.mode import ReplayMode
from lightning_nanguard._replay.recorded_step import RecordedStep
from lightning_nanguard._replay.replay import ReplayConfig, Status
from lightning_nanguard._replay.replayer import Answer, Replayer
from lightning_nanguard._replay.tracing.lineage import TINY, Symptom
from lightning_nanguard._replay.tracing.origins import Origin
from lightning_nanguard._replay.tracing.tracer import Tracer
from lightning_nanguard._utils import batches
from lightning_nanguard._utils.patching import wrapped, wrapped_everywhere
from lightning_nanguard._utils.precision import in_float32
from lightning_nanguard._utils.tensors import can_be_compared, nonfinite_kind
from lightning_nanguard._utils.text import some_of

# Replaying with a plain implementation, or in float32, to see which setting makes a step finite.

_backends = torch.backends
_HAS_FP32_PRECISION = hasattr(_backends, "fp32_precision")
"""From torch 2.9 on. Once this newer way to set TF32 has been used, reading the older settings raises an error."""


class Switch(NamedTuple):
    """A setting that makes torch use a plainer implementation."""

    code: str
    """What the user writes."""
    ops: tuple[str, ...]
    """Parts of the names of the ops that it changes."""
    applied: Callable[[], AbstractContextManager[Any]]
    needs_cuda: bool = False
    is_tf32: bool = False

    def changes_any(self, ops: Collection[str]) -> bool:
        return any(part in op for part in self.ops for op in ops)


@contextmanager
def _set(read: Callable[[], Any], write: Callable[[Any], Any], value: Any) -> Iterator[None]:
    before = read()
    write(value)
    try:
        yield
    finally:
        write(before)


def _attribute_set(owner: Any, name: str, value: Any) -> AbstractContextManager[None]:
    return _set(partial(getattr, owner, name), partial(setattr, owner, name), value)


@contextmanager
def _without_tf32() -> Iterator[None]:
    with ExitStack() as stack:
        if _HAS_FP32_PRECISION:
            # Reading gives the inherited value where a setting has none of its own, and writing that back would end
            # the inheritance. So the parents are set first, and a child only if it hasn't followed them.
            cudnn: Any = _backends.cudnn
            for owner in (_backends, cudnn, _backends.cuda.matmul, cudnn.conv, cudnn.rnn):
                if owner.fp32_precision != "ieee":
                    stack.enter_context(_attribute_set(owner, "fp32_precision", "ieee"))
        else:
            stack.enter_context(_set(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "highest"))
            stack.enter_context(_attribute_set(_backends.cudnn, "allow_tf32", False))
        yield


SWITCHES = (
    Switch(
        "torch.nn.attention.sdpa_kernel(SDPBackend.MATH)",
        ("scaled_dot_product",),
        partial(sdpa_kernel, SDPBackend.MATH),
    ),
    Switch(
        "torch.backends.mha.set_fastpath_enabled(False)",
        ("transformer_encoder_layer", "native_multi_head_attention"),
        partial(_set, _backends.mha.get_fastpath_enabled, _backends.mha.set_fastpath_enabled, False),
    ),
    Switch(
        'fp32_precision = "ieee" in torch.backends.cuda.matmul, .cudnn.conv and .cudnn.rnn'
        if _HAS_FP32_PRECISION
        else "allow_tf32 = False in torch.backends.cuda.matmul and torch.backends.cudnn",
        ("mm", "conv", "cudnn"),
        _without_tf32,
        needs_cuda=True,
        is_tf32=True,
    ),
    Switch(
        "torch.backends.cudnn.enabled = False",
        ("conv", "cudnn"),
        partial(_attribute_set, _backends.cudnn, "enabled", False),
        needs_cuda=True,
    ),
)


def find_switch(
    replayer: Replayer, failing_ops: Collection[str], rounding_ops: Collection[str], module: str | None
) -> tuple[Switch, str | None] | None:
    """Return a switch with which the step is finite, and the smallest module that needs it.

    Any two kernels round differently, so a step that is close to a pole may pass with another kernel by chance. A
    switch is therefore tried only if it changes one of the ``failing_ops``, which gave the bad value, or if it turns
    TF32 off for one of the ``rounding_ops``, whose rounding error gave it.
    """
    on_cuda = replayer.recorded.model.device.type == "cuda"
    for number, switch in enumerate(SWITCHES):
        is_suspect = switch.changes_any(failing_ops) or (switch.is_tf32 and switch.changes_any(rounding_ops))
        if not is_suspect or (switch.needs_cuda and not on_cuda):
            continue
        if replayer.run(ReplayConfig(change=partial(_switched, number, None))).passed:
            return switch, _smallest_module(replayer, partial(_switched, number), module)
    return None


def replay_in_float32(replayer: Replayer, without_autocast: bool = False) -> Answer | None:
    """Replay with the whole model in float32. Return ``None`` for a model that can't be cast.

    ``without_autocast`` also disables the autocast regions that the step opens by itself.
    """
    model = replayer.recorded.model
    if model.root is None or model.is_sharded:
        return None
    return replayer.run(ReplayConfig(change=partial(_all_in_float32, without_autocast)))


def _smallest_module(replayer: Replayer, change: Callable[..., Any], name: str | None) -> str | None:
    """Return the innermost module around the culprit's in which the change alone makes the step finite."""
    while name and not replayer.run(ReplayConfig(change=partial(change, name))).passed:
        name = name.rpartition(".")[0]
    return name or None


def _switched(number: int, name: str | None, recorded: RecordedStep) -> AbstractContextManager[Any]:
    applied = SWITCHES[number].applied
    model = recorded.model
    module = next((module for module in model.modules if model.module_names[id(module)] == name), None)
    if module is None:
        return applied()

    def forward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with applied():
            return original(*args, **kwargs)

    return wrapped(module, "forward", forward)


@contextmanager
def _all_in_float32(without_autocast: bool, recorded: RecordedStep) -> Iterator[None]:
    thread = threading.get_ident()

    def disabled(init: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        arguments = inspect.signature(init).bind(*args, **kwargs).arguments
        init(**arguments | ({"enabled": False} if threading.get_ident() == thread else {}))

    with ExitStack() as stack:
        # The root's children are cast too, for a step that calls them itself.
        modules = {name: True for name in recorded.model.module_names.values() if "." not in name}
        stack.enter_context(in_float32(recorded.model, modules))
        if without_autocast:
            stack.enter_context(wrapped_everywhere(torch.autocast, "__init__", disabled))
        yield


# Varying one thing about a bad step at a time: the batch, the fetch, the random draws or the weights.

OTHER_BATCHES = 4
OTHER_DRAWS = 3
FETCHES = 6


class Share(NamedTuple):
    """How many of some replays failed. Those that broke don't count."""

    failed: int = 0
    total: int = 0

    @property
    def passed(self) -> int:
        return self.total - self.failed


class Variations:
    """The experiments on one diagnosis. Each is made when it is first asked for."""

    def __init__(self, diagnosis: Diagnosis, replayer: Replayer) -> None:
        self.diagnosis = diagnosis
        self.replayer = replayer
        self.recorded = replayer.recorded
        self._loaded = self.recorded.suspect.source_batch
        batch_indices = self._loaded.batch_indices
        self._samples = (
            None
            if batch_indices is None or batch_indices.indices is None
            else Samples(batch_indices, self.recorded.model)
        )
        self._can_rebuild = (
            self._loaded is self.recorded.suspect and batch_indices is not None and not batch_indices.may_be_edited
        )
        """Whether the step gets a batch just as the loader makes it."""
        self.has_own_autocast = False
        """Whether ``in_float32`` had to disable the autocast regions inside the step."""
        now = self.recorded.suspect.position.global_step
        self.earlier_step = next((snapshot.step for snapshot in self.recorded.snapshots if snapshot.step < now), None)
        """The step of the oldest snapshot, if there have been updates since."""

    @cached_property
    def draws(self) -> Share:
        """How the same batch goes with other random numbers."""
        numbers = range(1, OTHER_DRAWS + 1) if self.diagnosis.has_drawn else ()
        return self._share((ReplayConfig(other_draws=number) for number in numbers), ends_at_pass=True)

    @cached_property
    def good_batch(self) -> Share:
        """How a batch that was good with earlier weights goes now."""
        return self._share([] if self.recorded.good is None else [ReplayConfig(on_good_batch=True, other_draws=1)])

    @cached_property
    def other_batches(self) -> Share:
        """How batches from elsewhere in the dataset go, or else how the good one does."""
        samples = self._samples
        found = Share()
        if (
            samples is not None
            and self._can_rebuild
            and (indices := control_samples(samples.batch_indices, OTHER_BATCHES * samples.size))
        ):
            with suppress(Exception):  # the user's dataset or collate function can't make them
                items = samples.fetch(indices)
                starts = range(0, max(len(indices) - samples.size, 0) + 1, samples.size)
                made = (samples.collate(items[start : start + samples.size]) for start in starts)
                found = self._share(ReplayConfig(batch=batch, other_draws=i) for i, batch in enumerate(made, 1))
        return found if found.total else self.good_batch

    @cached_property
    def fetches(self) -> Share | None:
        """How the same samples go when they are fetched again. ``None`` if they can't be."""
        samples = self._samples
        if samples is None or is_free_to_fetch(samples.batch_indices):
            return None if samples is None else Share()
        with suppress(Exception):  # as above
            items = samples.fetch([*samples.indices] * FETCHES)
            size = samples.size
            made = [samples.collate(items[start : start + size]) for start in range(0, len(items), size)]
            differing = [batch for batch in made if not _are_equal(batch, self._loaded.batch)]
            if differing and not self._can_rebuild:
                return None
            found = self._share((ReplayConfig(batch=batch) for batch in differing), ends_at_pass=True)
            return found if found.passed or found.total == len(differing) else None
        return None

    @cached_property
    def earlier_weights_cure(self) -> bool:
        """Whether the step is finite with the trained weights of the oldest snapshot."""
        return self._fails_with(with_trained_weights_of) is False

    @cached_property
    def fails_with_earlier_state(self) -> bool:
        """Whether a replay has shown that the step fails with all of that snapshot's parameters and buffers too."""
        return self._fails_with(with_weights_of) is True

    @cached_property
    def do_others_pass(self) -> bool:
        """Whether no more than half of the other batches fail, as far as any can be tried."""
        rows = self.diagnosis.rows.rows
        if rows and self.recorded.good is not None and 2 * len(rows) < self._finder.size:
            return True  # the search for the rows has shown it
        return self.other_batches.failed <= self.other_batches.passed

    @cached_property
    def are_samples_failing(self) -> bool | None:
        """Whether the failing rows' samples fail whenever they are fetched, where most others don't."""
        if self.diagnosis.rows.basis is not RowBasis.CONFIRMED or self.draws.passed or not self.do_others_pass:
            return False
        return None if self.fetches is None else not self.fetches.passed

    @cached_property
    def differences(self) -> list[Difference]:
        """How the failing rows, or else the whole batch, differ from good data."""
        rows = self.diagnosis.rows
        is_by_row = rows.rows and not rows.are_in_drawn_order and rows.basis is not RowBasis.BY_DRAW
        layout = self._finder.layout if is_by_row else None
        return differences_in(
            self.recorded, layout, rows.rows or (), self.diagnosis.sources, is_one_sample=rows.total == 1
        )

    @cached_property
    def in_float32(self) -> Answer | None:
        """The step with the whole model in float32. ``None`` if it used no half precision, or can't be cast."""
        answer = replay_in_float32(self.replayer) if self.diagnosis.uses_half else None
        if answer is not None and answer.failed and answer.own.uses_half:
            self.has_own_autocast = True
            return replay_in_float32(self.replayer, without_autocast=True)
        return answer

    def outcome_of(self, answer: Answer) -> str:
        """Say how a replay went."""
        return outcome_of(answer, self.recorded)

    @cached_property
    def _finder(self) -> RowFinder:
        return RowFinder(self.recorded)

    def _fails_with(self, weights_of: Callable[..., Any]) -> bool | None:
        step = self.earlier_step
        return None if step is None else self.replayer.run(ReplayConfig(change=partial(weights_of, step))).failed

    def _share(self, requests: Iterable[ReplayConfig], ends_at_pass: bool = False) -> Share:
        statuses = []
        for config in requests:
            statuses.append(self.replayer.run(config).own.status)
            if ends_at_pass and statuses[-1] is Status.PASSED:
                break
        return Share(statuses.count(Status.FAILED), len(statuses) - statuses.count(Status.BROKEN))


def _are_equal(batch: Any, other: Any) -> bool:
    ours = batches.tensors_in(batch)
    theirs = batches.tensors_in(other)
    return ours.keys() == theirs.keys() and all(
        can_be_compared(a) and (a.shape, a.dtype) == (b.shape, b.dtype) and bool((a.eq(b) | a.isnan()).all())
        for a, b in ((ours[path], theirs[path]) for path in ours)
    )


# Replaying a bad step with one field of its batch, or one stored tensor, edited.


class Experiment(NamedTuple):
    """An edit, in words that can follow "With", and how the step went with it."""

    edit: str
    answer: Answer


def with_field_edited(replayer: Replayer, path: str, symptom: Symptom) -> Experiment | None:
    """Replay with the zeros, the negative values or the large values of one field replaced, if there is a way to."""
    recorded = replayer.recorded
    field = batches.leaves(recorded.suspect.batch).get(path)
    if not _is_editable(field):
        return None
    good = batches.tensors_in(None if recorded.good is None else recorded.good.batch).get(path)
    found = _without_symptom(field.detach(), symptom, good if _is_editable(good) else None)
    if found is None:
        return None
    edited, words = found
    edited.requires_grad_(field.requires_grad)
    batch = batches.map_leaves(recorded.suspect.batch, lambda other, leaf: edited if other == path else leaf)
    return Experiment(words.format(path), replayer.run(ReplayConfig(batch=batch)))


def _is_editable(leaf: Any) -> TypeGuard[Tensor]:
    return isinstance(leaf, Tensor) and not leaf.is_nested and leaf.is_floating_point() and can_be_compared(leaf)


def _without_symptom(field: Tensor, symptom: Symptom, good: Tensor | None) -> tuple[Tensor, str] | None:
    """Return an edited copy of a field, and the edit in words, with ``{}`` for the field's name."""
    if symptom == "negative":
        return field.abs(), "the negative values of {} made positive"
    if symptom == "large":
        limit = 0.0 if good is None else peak_of(good)
        if 0 < 2 * limit < peak_of(field):
            return field.clamp(-limit, limit), f"{{}} clipped to {limit:.3g}, as in a good batch"
        if peak_of(field) > UNSCALED:  # the field is no outlier, so it may be too large in every batch
            return field / peak_of(field), f"{{}} divided by its largest value, {peak_of(field):.3g}"
    if symptom in ("zero", "tiny"):
        is_replaced = field == 0 if symptom == "zero" else field.abs() < TINY
        ordinary = field[~is_replaced & field.isfinite()]
        # Flags and labels of 0 and 1 have no ordinary value that could take the place of a 0.
        if ordinary.numel() and not bool((ordinary == 1).all()):
            median = float(ordinary.abs().float().median())
            values = "zeros" if symptom == "zero" else "tiny values"
            return field.masked_fill(is_replaced, median), f"the {values} of {{}} set to its median size"
    return None


def with_rows_filled(replayer: Replayer, name: str, rows: Sequence[int]) -> Experiment | None:
    """Replay with some rows of an embedding table set to the mean of the rows that are not zero."""
    model = replayer.recorded.model
    if model.is_sharded or not _is_editable(model.parameters.get(name)):
        return None
    answer = replayer.run(ReplayConfig(change=partial(_rows_filled, name, list(rows))))
    named_rows = f"row {rows[0]}" if len(rows) == 1 else f"rows {some_of(rows, 4)}"
    return Experiment(f"{named_rows} of {name} set to the mean of the non-zero rows", answer)


def _rows_filled(name: str, rows: list[int], recorded: RecordedStep) -> AbstractContextManager[None]:
    table = recorded.model.parameters[name].data
    return _overwritten(table, rows, table.sum(0) / table.any(1).sum().clamp(min=1))


@contextmanager
def _overwritten(values: Tensor, index: Any, replacement: Tensor | float) -> Iterator[None]:
    """Overwrite some elements of a tensor during a block. Only those elements are copied."""
    saved = values[index]
    try:
        values[index] = replacement
        yield
    finally:
        values[index] = saved


def origin_of_stored_value(replayer: Replayer, name: str) -> Origin | None:
    """Return the op with which the step makes a buffer or attribute non-finite, if it does so from a finite start."""
    if replayer.recorded.model.is_sharded or name not in _stored_tensors(replayer.recorded):
        return None
    config = ReplayConfig(trace=True, runs_to_end=True, change=_nans_replaced, observer=partial(_watching_stored, name))
    watched = replayer.run(config).own.observed
    return watched.origin if isinstance(watched, _Watched) else None


def _stored_tensors(recorded: RecordedStep) -> dict[str, Tensor]:
    return attribute_tensors(recorded.model) | recorded.model.buffers()


@contextmanager
def _nans_replaced(recorded: RecordedStep) -> Iterator[None]:
    with ExitStack() as stack:
        for tensor in _stored_tensors(recorded).values():
            if _is_editable(tensor) and nonfinite_kind(tensor):
                stack.enter_context(_overwritten(tensor.data, tensor.isnan() | tensor.isposinf(), 1.0))
        yield


@dataclass
class _Watched:
    origin: Origin | None = None


@contextmanager
def _watching_stored(
    name: str, recorded: RecordedStep, mode: ReplayMode, tracer: Tracer, inputs: dict[str, Tensor]
) -> Iterator[_Watched]:
    watched = _Watched()
    yield watched
    tensor = _stored_tensors(recorded).get(name)
    if tensor is not None and nonfinite_kind(tensor):
        with torch.no_grad():
            roots = [origin.root for origin in tracer.origins_of(tensor)]
        watched.origin = next((root for root in roots if root.source == "op"), None)
