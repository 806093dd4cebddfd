"""The records of a diagnosis: what it found, or why it found nothing. Ranks can exchange them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_nanguard._monitor.failure import LargestGradient, NonFiniteState, Spike
from lightning_nanguard._monitor.window import NotKept
from lightning_nanguard._replay.replay import Reach
from lightning_nanguard._replay.tracing.lineage import Trail
from lightning_nanguard._replay.tracing.magnitudes import Magnitude
from lightning_nanguard._replay.tracing.origins import Origin
from lightning_nanguard._replay.tracing.sites import SourceLine
from lightning_nanguard._utils.model import ModelIndex
from lightning_nanguard._utils.tensors import Kind, comparable, describe, first_index_of, nonfinite
from lightning_nanguard._utils.text import Line
from lightning_nanguard.incident import Blame, Phase

# The reasons for which a diagnosis names no culprit.


class Unknown(Enum):
    """Why a diagnosis has no finding. Each value is the text of the report's "Unknown" line."""

    NOT_ASKED = "not looked for, since diagnose=False."
    SHARDED = "this sharded model is not replayed, as the guard said at the start."
    ALONE = "a sharded model's evaluation steps are not replayed."
    EVALUATION = "this step was not replayed, since that would repeat what it writes. diagnose=True finds the op."
    EFFECT = "the step could not be replayed without repeating an outside effect."
    REPEAT = "this repeat was not replayed, to save time."
    LIKE_TRACED = "it lies outside the model's calls, and looks like the fault that a trace has named."
    NOT_REPRODUCED = (
        "the step was finite when replayed with the same batch, buffers and random state. That "
        "suggests a nondeterministic kernel, state outside the model, a hook that edits the gradients, or faulty "
        "hardware."
    )
    OUTSIDE_MODEL = (
        "the replay covers only the model's calls and found no fault there, so it most likely lies "
        "in the loss or other code of the loop. watch(..., trace=True) and nanguard run --trace see that code too."
    )
    REPLAY_RAISED = "the replay could not run: {error}"
    NOT_TRACED = "the replay failed too, but the value could not be traced."
    UNSEEN_WRITE = (
        "the replay did not see the value being made. It came from another thread or an earlier "
        "step's graph, or a kernel outside torch's own ops wrote it in place."
    )
    FAILED = "the diagnosis failed."
    ALREADY_APPLIED = "the update was applied, so the weights that the step saw are gone."
    LET_THROUGH = 'most likely the earlier bad step, which action="warn" let through.'
    NO_OPTIMIZER = "the guard knows of no optimizer that updates it."


# What a diagnosis found, as records that ranks can exchange.


@dataclass(frozen=True)
class TracedFinding:
    """A value that a replay followed back to its origin: an op, or a parameter or buffer that held it already."""

    origin: Origin
    reach: Reach
    masks: Sequence[Origin] = ()

    @property
    def phase(self) -> Phase:
        root = self.origin.root
        if root.site is not None:
            return root.site.phase
        return "parameter" if root.source == "parameter" else "buffer"  # or a plain attribute

    @property
    def key(self) -> str:
        """A text that is equal for all the repeats of a fault. One line is one fault, whichever layer runs it."""
        return _key_of(self.origin.root)


@dataclass(frozen=True)
class InputFinding:
    """A tensor of the batch that was non-finite before the model saw it."""

    path: str
    kind: Kind
    bad: int = 0
    total: int = 0
    description: str = ""
    is_half: bool = False
    family: str = ""
    """The path without the place in a list of samples, so that one fault has one name."""
    first_index: tuple[int, ...] = ()
    columns: tuple[int, ...] = ()
    """For a table, the positions along its last dimension that hold a bad value."""
    is_carried: bool = False
    """Whether it is an earlier output of the model."""
    phase: Phase = "input"

    @property
    def key(self) -> str:
        return self.family or self.path

    @classmethod
    def of(cls, path: str, kind: Kind, tensor: Tensor | None) -> "InputFinding":
        if tensor is None:
            return cls(path, kind)
        bad = nonfinite(comparable(tensor.detach()))
        finding = cls(path, kind, int(bad.sum()), bad.numel(), describe(tensor), tensor.dtype == torch.float16)
        if bad.shape != tensor.shape or not finding.bad:  # complex or sparse
            return finding
        columns = tuple(i for i, flag in enumerate(bad.any(0).tolist()) if flag) if bad.dim() == 2 else ()
        return replace(finding, first_index=first_index_of(bad), columns=columns)


@dataclass(frozen=True)
class NormFinding:
    """The largest of some finite gradients whose total norm overflows."""

    largest: LargestGradient
    phase: Phase = "grad_norm"

    @property
    def key(self) -> str:
        return self.largest.parameter


@dataclass(frozen=True)
class StateFinding:
    """Non-finite state, and what most likely made it."""

    nonfinite_state: NonFiniteState
    cause: Literal["learning_rate", "negative_rate", "initial", "epsilon", "zero_epsilon", "moment", "update"]

    @property
    def phase(self) -> Phase:
        if self.cause != "initial" or self.nonfinite_state.check == "optimizer":
            return "optimizer"
        return "buffer" if self.nonfinite_state.check == "buffer" else "parameter"

    @property
    def key(self) -> str:
        return self.nonfinite_state.tensor


@dataclass(frozen=True)
class UpdateFinding:
    """The op inside an optimizer that made the state non-finite from finite gradients."""

    origin: Origin
    nonfinite_state: NonFiniteState
    phase: Phase = "optimizer"

    @property
    def key(self) -> str:
        return _key_of(self.origin.root)


@dataclass(frozen=True)
class CompiledFinding:
    """A step that fails only where ``torch.compile`` has compiled it, so that no op can be named."""

    module: str | None
    """The innermost module that holds all the compiled code."""
    phase: Phase = "forward"
    key: str = "torch.compile"


@dataclass(frozen=True)
class SpikeFinding:
    """The batch that stands out in a step whose loss or gradient norm jumped."""

    spike: Spike
    figure: str
    """The figure by which the batch stands out. If another figure jumped, this is only the likeliest batch."""
    value: float
    runner_up: float | None
    """The highest among the step's other batches, on any rank."""
    block: tuple[str, float, float] | None = None
    """The block of layers whose gradient grew most, with its usual norm and this step's."""
    replayed: float | None = None
    """The figure that jumped, as a replay of this batch alone gives it."""
    phase: Phase = "spike"
    key: str = "spike"

    @property
    def is_sure(self) -> bool:
        return self.figure == self.spike.name or self.runner_up is None


Finding = SpikeFinding | CompiledFinding | UpdateFinding | TracedFinding | InputFinding | NormFinding | StateFinding


class RowBasis(Enum):
    """How the failing rows are known, or why there are none."""

    NOT_SEARCHED = auto()
    KNOWN_BAD = auto()
    IN_INPUT = auto()
    CONFIRMED = auto()
    TOGETHER = auto()
    BY_DRAW = auto()
    NO_SINGLE_ROW = auto()
    EVERY_ROW = auto()
    HEALTHY_ROWS_TOO = auto()
    DEPENDS_ON_DRAW = auto()
    SHARED_INPUT = auto()
    USUAL_INPUT = auto()
    ONE_ROW = auto()
    NO_LAYOUT = auto()
    OUTSIDE_CALL = auto()
    NO_HEALTHY_ROWS = auto()
    NOT_REBUILT = auto()
    NOT_FETCHED = auto()
    PROBE_RAISED = auto()
    TOO_MANY_PROBES = auto()


class Sample(NamedTuple):
    """What leads from a row to a record in the user's data."""

    key: int | str | None = None
    """Its index in the loader's dataset. One that is no integer is given as its ``repr``."""
    key_under_subsets: int | str | None = None
    position: int | None = None
    """Its place among the batch's samples, in the order in which the loader drew them."""
    place_in_stream: int | None = None
    """It is unknown where workers take turns, since each may end on a short batch."""
    batch_in_stream: int | None = None
    row: int = 0
    is_failing: bool | None = None
    """Whether it sets the fault off by itself whenever it is fetched, where most others don't. ``None`` if untested."""
    labels: tuple[tuple[str, str], ...] = ()
    """The path and value of each id or text that the batch carries for it."""


@dataclass(frozen=True)
class Rows:
    """The rows of a batch that set a failure off."""

    basis: RowBasis = RowBasis.NOT_SEARCHED
    rows: tuple[int, ...] | None = None
    samples: tuple[Sample, ...] = ()
    """One for each row."""
    total: int = 0
    """The number of rows in the batch."""
    are_in_drawn_order: bool = False
    """Whether the rows count the samples as the loader drew them, before its collate function ran."""
    drawn: tuple[int | str, ...] = ()
    """Where no search is possible, the index of every sample in the batch."""
    error: str = ""
    """Why the samples could not be fetched again."""

    @property
    def indices(self) -> tuple[int, ...] | None:
        """The dataset indices of the samples that were shown to fail whenever they are fetched, if there are any."""
        return tuple(s.key for s in self.samples if s.is_failing and isinstance(s.key, int)) or None

    @property
    def are_failing(self) -> bool | None:
        """Whether all the samples fail whenever they are fetched. ``None`` if they were not tested."""
        findings = {sample.is_failing for sample in self.samples}
        return None if not findings or None in findings else all(findings)

    def with_confirmation(self, is_failing: bool | None) -> "Rows":
        return replace(self, samples=tuple(sample._replace(is_failing=is_failing) for sample in self.samples))


class Ruling(NamedTuple):
    """What to change, and the experiment that showed it."""

    blame: Blame
    because: str


class Definition(NamedTuple):
    """Where a stored tensor is made."""

    line: SourceLine | None
    is_in_checkpoints: bool
    unsaved_buffers: tuple[str, ...] = ()
    """If it is a buffer that checkpoints leave out, all such buffers of the model."""


@dataclass(frozen=True)
class Patch:
    """An edit of the user's file with which the bad step is finite and a good batch is unchanged."""

    diff: str
    root: str
    """The folder that the diff's paths start from."""
    is_tested_with_loss: bool = True
    """If not, only the model's outputs and their gradients were."""


@dataclass(frozen=True)
class Drift:
    """What replays with the weights of earlier steps have shown."""

    series: tuple[tuple[int, float], ...] = ()
    """The step and the size of the quantity that grew or sank, oldest first. It is empty for a sudden failure."""
    limit: float | None = None
    """The size at which that quantity makes the step fail, where the dtype sets one."""
    lines: tuple[Line, ...] = ()
    """The lines that the report gives to these measurements."""
    cure: str = ""
    """The usual cure, if the signature of a known mechanism was measured."""


@dataclass(frozen=True)
class Diagnosis:
    """The cause of one incident, the same on every rank."""

    finding: Finding | None = None
    rank: int = 0
    rows: Rows = field(default_factory=Rows)
    reproduced: bool | None = None
    uses_half: bool = False
    """Whether the replay computed in float16 or bfloat16."""
    has_drawn: bool = False
    """Whether it drew random numbers."""
    draws: tuple[str, ...] = ()
    """The ops that drew them with torch."""
    op_names: frozenset[str] = frozenset()
    is_from_live_trace: bool = False
    unknown: Unknown | None = None
    error: str = ""
    """What a replay raised."""
    not_kept: NotKept | None = None
    # The rest comes from further replays, when a culprit is first seen.
    has_insight: bool = False
    ruling: Ruling | None = None
    is_set_off_by_draw: bool = False
    """Whether the same batch is finite with other random numbers."""
    sources: tuple[str, ...] = ()
    trail: Trail | None = None
    magnitude: Magnitude | None = None
    birth: Origin | None = None
    """Where the loader made a non-finite input, or where the step makes a stored tensor non-finite."""
    definition: Definition | None = None
    """Where the stored tensor that is to blame is made."""
    advice: str = ""
    """What the experiments suggest, where that says more than a hint for the op."""
    patch: Patch | None = None
    has_own_autocast: bool = False
    """Whether the step is finite in float32 only without its own autocast regions, which no repair can remove."""
    is_cured_by_code_edit: bool = False
    """Whether an edit of the failing line made the step finite and passed all the tests that could be made."""
    is_cured_by_data_edit: bool = False
    """Whether the step is finite once the field is edited from which the bad operand came."""
    measurements: tuple[Line, ...] = ()
    """The report's lines on the data, the updates and the edits that were tried."""
    is_diverging: bool = False
    drift: Drift | None = None
    """``None`` where the guard can't tell whether the failure was sudden."""
    notes: tuple[Line, ...] = ()
    """Further lines for the report, such as the reason why the diagnosis is incomplete."""

    @property
    def blame(self) -> Blame | None:
        return None if self.ruling is None else self.ruling.blame


def diagnose_nonfinite_state(
    nonfinite_state: NonFiniteState, model: ModelIndex, optimizers: Sequence[Optimizer], has_updated: bool
) -> Diagnosis:
    """Say what made the state non-finite, from the state alone."""
    parameter = model.parameters.get(nonfinite_state.owner or "")
    groups = [g for o in optimizers for g in o.param_groups if any(p is parameter for p in g["params"])]
    if nonfinite_state.owner is None:
        finding = StateFinding(nonfinite_state, "learning_rate")
    elif not has_updated:
        finding = StateFinding(nonfinite_state, "initial")
    elif nonfinite_state.check != "optimizer" and not groups:
        return Diagnosis(unknown=Unknown.NO_OPTIMIZER)
    elif parameter is not None and any(_rounds_to_zero(group.get("eps"), parameter.dtype) for group in groups):
        finding = StateFinding(
            nonfinite_state, "epsilon" if all(group.get("eps") for group in groups) else "zero_epsilon"
        )
    elif any(float(group.get("lr") or 0) < 0 for group in groups):
        finding = StateFinding(nonfinite_state, "negative_rate")
    else:
        finding = StateFinding(
            nonfinite_state,
            "moment" if nonfinite_state.check == "optimizer" and nonfinite_state.kind != "NaN" else "update",
        )
    return Diagnosis(finding, nonfinite_state.rank)


def _key_of(origin: Origin) -> str:
    site = origin.site
    if site is None:
        return origin.tensor or ""
    return " ".join(str(part) for part in (site.node or origin.op, *site.lines[:1], site.library) if part is not None)


def _rounds_to_zero(epsilon: Any, dtype: torch.dtype) -> bool:
    return isinstance(epsilon, int | float) and bool(torch.tensor(epsilon, dtype=dtype) == 0)
