"""Putting a diagnosis into words, as a Culprit with its evidence."""

import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from lightning_nanguard._diagnosis.findings import (
    CompiledFinding,
    Diagnosis,
    InputFinding,
    NormFinding,
    RowBasis,
    Rows,
    Sample,
    SpikeFinding,
    TracedFinding,
    UpdateFinding,
)
from lightning_nanguard._diagnosis.hints import STATE_HINTS, STORED, hint_for, hint_for_input, hint_for_stored
from lightning_nanguard._replay.replay import Reach
from lightning_nanguard._replay.tracing.magnitudes import Factor
from lightning_nanguard._replay.tracing.origins import Operand, Origin
from lightning_nanguard._replay.tracing.sites import Site, SourceLine
from lightning_nanguard._utils.model import ModelIndex
from lightning_nanguard._utils.text import BLAME, ERROR, Line, some_of
from lightning_nanguard._utils.torch_internals import TORCH_FOLDER
from lightning_nanguard.incident import Culprit

_NOT_COMPUTED = {
    "uninitialized": "left uninitialised",
    "constant": "filled in as a constant",
    "kernel": "written by a kernel outside torch's own ops",
}
_SHOWN_SAMPLES = 5
_SHOWN_BATCH = 64
_EVENTS = {
    "underflow": ", where it underflowed",
    "cancellation": ", where two nearly equal values cancelled",
    "epsilon": ", where an eps was lost to rounding",
    "rounding": ", where the difference was lost to rounding",
    "equal": ", whose operands are equal",
    "constant": ", whose values are all equal",
}
_SYMPTOMS = {"zero": "0", "tiny": "tiny value", "negative": "negative value", "large": "large value", "other": "value"}
_LATE_LABELS = ("Path", "Ignored", "Rows", "Batch", "Sample", "Samples", ERROR, "Tested", "Patch")
_BLAMES = {"state": "the stored state", "kernel": "a kernel"}
_ROWS = {
    RowBasis.IN_INPUT: "{rows} of {batch}",
    RowBasis.CONFIRMED: "{rows} of {batch}, confirmed by replay",
    RowBasis.TOGETHER: "{rows} of {batch} together, confirmed by replay",
    RowBasis.BY_DRAW: "{rows} of {batch}, by the position of a random draw and not by the data",
    RowBasis.KNOWN_BAD: "{rows} of {batch}, which failed in the same way earlier; this step was not replayed",
    RowBasis.SHARED_INPUT: "none found; the cause may lie in an input that all rows share",
    RowBasis.USUAL_INPUT: "unknown; good batches hold such values too",
    RowBasis.ONE_ROW: "the batch has only one",
    RowBasis.NO_LAYOUT: "unknown; the batch's shapes don't show which parts belong to which sample",
    RowBasis.OUTSIDE_CALL: "unknown, since the guard can replay only a step that fails inside a single call of the "
    "model. LoopGuard can replay all of it",
    RowBasis.NO_HEALTHY_ROWS: "unknown; there were no healthy rows to compare them with",
    RowBasis.NOT_REBUILT: "unknown; the batch did not fail alike when it was built again from the dataset",
    RowBasis.NOT_FETCHED: "unknown; the samples could not be fetched again",
    RowBasis.PROBE_RAISED: "unknown; the step raised an error when some rows were replaced",
    RowBasis.TOO_MANY_PROBES: "unknown; too many rows take part for the search to end in time",
    RowBasis.NO_SINGLE_ROW: "no single row sets it off; it takes several, or the whole batch",
    RowBasis.EVERY_ROW: "none in particular; it fails with other rows too",
    RowBasis.HEALTHY_ROWS_TOO: "none in particular; it fails with the rows of a good batch too",
    RowBasis.DEPENDS_ON_DRAW: "it depends on a random draw and not on the data",
}


def culprit_of(diagnosis: Diagnosis, model: ModelIndex) -> Culprit | None:
    """Return the culprit that a diagnosis found, if any."""
    finding = diagnosis.finding
    if finding is None:
        return None
    if diagnosis.drift is not None and diagnosis.drift.series:
        diagnosis = _without_data(diagnosis)
    if isinstance(finding, TracedFinding):
        fields, evidence = _traced(finding, diagnosis, model)
    elif isinstance(finding, UpdateFinding):
        nonfinite_state = finding.nonfinite_state
        fields, evidence = _traced(
            TracedFinding(finding.origin, Reach("output", nonfinite_state.tensor)), Diagnosis(), model
        )
        fields |= {"module": model.owner_of(nonfinite_state.owner or ""), "tensor": nonfinite_state.tensor}
    elif isinstance(finding, InputFinding):
        fields = {"tensor": finding.path, "hint": hint_for_input(finding, diagnosis)}
        verb = "is" if finding.bad == 1 else "are"
        why = f"{finding.bad} of its {finding.total} values {verb} {finding.kind} ({finding.description})"
        evidence = [("Why", why + _place_in_input(finding))] if finding.total else []
        evidence += _born(diagnosis.birth)
    elif isinstance(finding, SpikeFinding):
        fields = {"module": finding.block and finding.block[0], "hint": STATE_HINTS["spike"]}
        evidence = list(_spike(finding))
    elif isinstance(finding, CompiledFinding):
        fields = {"module": finding.module, "hint": STATE_HINTS["compiled"]}
        evidence = []
    elif isinstance(finding, NormFinding):
        name = finding.largest.parameter
        fields = {"module": model.owner_of(name), "tensor": name, "hint": hint_for(None, False, diagnosis)}
        evidence = [("Why", f"it has the largest gradient, of norm {finding.largest.norm:.3g}"), *_growth(diagnosis)]
    else:
        nonfinite_state = finding.nonfinite_state
        hint = hint_for_stored(diagnosis) if finding.cause == "initial" else STATE_HINTS[finding.cause]
        fields = {
            "module": nonfinite_state.owner and model.owner_of(nonfinite_state.owner),
            "tensor": nonfinite_state.tensor,
            "hint": hint,
        }
        evidence = (
            [("Why", f"it holds {nonfinite_state.kind}, first at {list(nonfinite_state.element)}")]
            if nonfinite_state.element
            else []
        )
    rows = diagnosis.rows
    patch = diagnosis.patch
    if (drift := diagnosis.drift) is not None:
        # They follow the culprit's source line and operands.
        position = next((number + 1 for number, line in enumerate(evidence) if line[0] == "Why"), 0)
        evidence[position:position] = drift.lines
        fields["drift"] = drift.series
        if drift.cure and not diagnosis.advice:
            fields["hint"] = drift.cure
    return Culprit(
        phase=finding.phase,
        rank=diagnosis.rank,
        rows=rows.rows,
        samples=rows.indices,
        sample_ids=tuple(s.labels[0][1] for s in _suspects(rows) if s.labels),
        blame=diagnosis.blame,
        sources=diagnosis.sources,
        patch=None if patch is None else patch.diff,
        key=finding.key,
        evidence=_in_order([*_blame(diagnosis), *evidence, *_defined(diagnosis), *_rows(rows), *_measured(diagnosis)]),
        **fields,
    )


def _without_data(diagnosis: Diagnosis) -> Diagnosis:
    """Leave out what was found about the batch of a drift, whose most extreme row merely fails first."""
    return replace(
        diagnosis,
        rows=Rows(),
        measurements=tuple(line for line in diagnosis.measurements if line[0] == "Update"),
        is_cured_by_data_edit=False,
        is_cured_by_code_edit=diagnosis.patch is not None,
    )


def _traced(finding: TracedFinding, diagnosis: Diagnosis, model: ModelIndex) -> tuple[dict[str, Any], list[Line]]:
    origin = finding.origin.root
    site = origin.site
    if site is None:
        why = f"it holds {origin.kind} at {list(origin.first_index)}, which reached {_reached(finding.reach)}"
        hint = hint_for_stored(diagnosis) if diagnosis.definition else STORED
        lines = [("Why", why), *_born(diagnosis.birth)]
        if diagnosis.birth is not None:
            lines.append(("Tested", "With 1 in the place of its bad values, this step makes it non-finite again."))
        return {"module": model.owner_of(origin.tensor or ""), "tensor": origin.tensor, "hint": hint}, lines
    line = site.lines[0] if site.lines else site.library
    fields = {
        "module": site.module,
        "op": _op_name(origin),
        "file": line and line.file,
        "line": line and line.number,
        "hint": hint_for(origin, loss_is_finite=finding.reach.what == "gradients", diagnosis=diagnosis),
    }
    return fields, [
        *_places(site),
        ("Why", _why(origin)),
        *(_born(origin) if origin.numpy_errors else ()),
        *_cause(diagnosis),
        *_growth(diagnosis),
        *_path(finding),
        *_ignored(finding),
    ]


def _spike(finding: SpikeFinding) -> Iterator[Line]:
    if finding.runner_up is not None:
        doubt = "" if finding.is_sure else f". No replay measured {finding.spike.name} of each, so this is a guess"
        others = f"at most {finding.runner_up:.3g} for the step's other batches"
        yield "Why", f"{finding.figure} is {finding.value:.3g} for this batch, and {others}{doubt}"
    if finding.block is not None:
        yield "Cause", "The gradient of {} grew most, from a usual norm of {:.3g} to {:.3g}.".format(*finding.block)


def _line_of(site: Site | None) -> str:
    """Return a site's line in parentheses. It is a library's line if the op lies in one, and otherwise the user's."""
    if site is None:
        return ""
    is_in_library = site.library is not None and not site.library.file.startswith(TORCH_FOLDER)
    line = site.library if is_in_library or not site.lines else site.lines[0]
    return f" ({line})" if line else ""


def _blame(diagnosis: Diagnosis) -> Iterator[Line]:
    if (ruling := diagnosis.ruling) is not None:
        yield BLAME, f"{_BLAMES.get(ruling.blame, f'the {ruling.blame}')}. {ruling.because}."


def _born(birth: Origin | None) -> Iterator[Line]:
    """Show where the loader or NumPy made a value."""
    if birth is None:
        return
    for kind, line in birth.numpy_errors[:2]:
        yield "Born", f'NumPy reported "{kind}" at {line}'
        yield "", line.source
    if not birth.numpy_errors and birth.site is not None and birth.site.lines:
        yield "Born", f"{_why(birth)}, at {birth.site.lines[0]}"
        yield from _places(birth.site)


def _defined(diagnosis: Diagnosis) -> Iterator[Line]:
    if diagnosis.definition is not None and (line := diagnosis.definition.line) is not None:
        yield "Defined", f"{line}  {line.source}"


def _cause(diagnosis: Diagnosis) -> Iterator[Line]:
    """Say where the failing op's bad operand came from."""
    trail = diagnosis.trail
    if trail is None or trail.symptom not in _SYMPTOMS:
        return
    if any(_growth(diagnosis)) and all(end.source == "parameter" for end in trail.ends):
        return  # the Growth line says more
    subject = f"The {'infinity' if math.isinf(trail.value) else _SYMPTOMS[trail.symptom]}"
    ends = [f"{end.name}{list(end.element) or ''}" for end in trail.ends]
    sentences = []
    if trail.site is not None and (trail.symptom != "other" or trail.event is not None):
        event = _EVENTS.get(trail.event or "", "")
        if trail.saturated_op is not None:
            event = f", after rounding had turned a {trail.saturated_op} into 1"
        sentences.append(f"{subject} comes from {_call(trail.site.op, trail.operands)}{_line_of(trail.site)}{event}.")
        subject = "That"
    if trail.event == "equal" and len(ends) == 2 and trail.ends[0].value == trail.ends[1].value:
        sentences.append(f"{ends[0]} equals {ends[1]}: both are {trail.ends[0].value:.4g}.")
    elif ends:
        alike = f", one of {trail.alike} alike" if trail.alike > 1 and len(ends) == 1 else ""
        values = " and ".join(f"{name} = {end.value:.4g}" for name, end in zip(ends, trail.ends, strict=True))
        sentences.append(f"{subject} goes back to {values}{alike}.")
    elif trail.is_random_draw:
        sentences.append("That is a random draw.")
    elif sentences and trail.names:
        sentences.append(f"That depends on {' and '.join(trail.names)}.")
    if sentences:
        yield "Cause", " ".join(sentences)


def _call(op: str, operands: Sequence[float]) -> str:
    op = op.strip("_")
    if op == "rsub":  # torch's name for a number minus a tensor
        op = "sub"
        operands = operands[::-1]
    return f"{op}({', '.join(map(_number, operands))})" if operands else op


def _growth(diagnosis: Diagnosis) -> Iterator[Line]:
    """Say which tensors and lines made a value huge, unless the Cause line names the only one."""
    factors = [] if diagnosis.magnitude is None else diagnosis.magnitude.factors
    named = [] if diagnosis.trail is None else [end.name for end in diagnosis.trail.ends]
    if any(factor.site is not None or factor.tensor not in named for factor in factors):
        yield "Growth", f"The size comes from {', and from '.join(map(_factor, factors))}."


def _factor(factor: Factor) -> str:
    site = factor.site
    if site is None:
        return f"{factor.tensor}, which reaches {factor.size:.3g}"
    line = _line_of(site).strip(" ()") or site.op
    if site.is_custom_backward or site.phase == "backward":
        line = f"the backward pass of {line}"
    result = ""
    if factor.argument is not None:
        source = f" of {factor.tensor}" if factor.tensor else ""
        outcome = "overflows" if factor.has_overflowed else f"is {factor.size:.3g}"
        result = f"{site.op.strip('_')}({factor.argument:.3g}){source}, which {outcome}"
    if factor.passes > 1:
        loop = f"{factor.passes} passes through {line}, with a net gain of {factor.gain:.3g} times on each"
        return f"{loop}. That line computes {result}" if result else loop
    return f"{result}, at {line}" if result else f"{line}, which multiplies it by about {factor.size:.2g}"


def _measured(diagnosis: Diagnosis) -> Iterator[Line]:
    """Yield the lines on the data, the updates and the edits. Several results share one label."""
    for label in dict(diagnosis.measurements):
        yield label, " ".join(text for other, text in diagnosis.measurements if other == label)
    trail = diagnosis.trail
    if diagnosis.patch is None:
        return
    if not diagnosis.patch.is_tested_with_loss:
        yield "Patch", "tested without the loss: the outputs and gradients are finite, and a good batch's unchanged"
    elif trail is not None and trail.is_far_outside_domain:
        yield (
            "Patch",
            f"this step is finite with it, and a good batch is unchanged. But {trail.value:.4g} is no rounding error, "
            "and the clamp only replaces it, so look at the cause first.",
        )


def _in_order(lines: list[Line]) -> tuple[Line, ...]:
    """Move the lines that matter least to the end, each with its unlabelled continuation."""
    ranked = []
    rank = 0
    for line in lines:
        if line[0]:
            rank = _LATE_LABELS.index(line[0]) + 1 if line[0] in _LATE_LABELS else 0
        ranked.append((rank, line))
    return tuple(line for _, line in sorted(ranked, key=lambda pair: pair[0]))


def _place_in_input(finding: InputFinding) -> str:
    if finding.columns:
        return f", in {'column' if len(finding.columns) == 1 else 'columns'} {some_of(finding.columns, 8)}"
    return f", first at {list(finding.first_index)}" if finding.first_index else ""


def _suspects(rows: Rows) -> list[Sample]:
    """Return the samples that may be named: those that neither a random draw nor a new fetch has cleared."""
    return [] if rows.basis is RowBasis.BY_DRAW else [s for s in rows.samples if s.is_failing is not False]


def _rows(rows: Rows) -> Iterator[Line]:
    if rows.basis is RowBasis.CONFIRMED and rows.are_failing is False:
        # The samples pass when fetched again, so don't call them confirmed.
        rows = replace(rows, basis=RowBasis.IN_INPUT)
    if rows.basis in _ROWS:
        numbers = some_of(rows.rows or (), 16)
        if rows.rows and len(rows.rows) > 4 and rows.rows == tuple(range(rows.rows[0], rows.rows[-1] + 1)):
            numbers = f"{rows.rows[0]} to {rows.rows[-1]}"
        batch = "the samples drawn for this batch" if rows.are_in_drawn_order else "this batch"
        named_rows = f"row {numbers}" if len(rows.rows or ()) == 1 else f"rows {numbers}"
        yield "Rows", _ROWS[rows.basis].format(rows=named_rows, batch=batch)
    if rows.drawn:
        # A key that is no integer, such as a path, may appear only under a label that is kept from the loggers.
        label = "Batch" if all(isinstance(key, int) for key in rows.drawn) else "Samples"
        yield label, f"the loader drew it from the dataset's samples {some_of(rows.drawn, _SHOWN_BATCH)}"
    named = [name for name in map(_sample, _suspects(rows)) if name]
    for number, name in enumerate(named[:_SHOWN_SAMPLES]):
        yield "" if number else "Sample" if len(named) == 1 else "Samples", name
    if len(named) > _SHOWN_SAMPLES:
        yield "", f"and {len(named) - _SHOWN_SAMPLES} more"
    if named and rows.are_failing is None:
        yield "", "not fetched again, so a random transform may be at fault instead"
    if rows.error:
        yield ERROR, rows.error


def _sample(sample: Sample) -> str:
    details = [
        f"{path} is {value!r:.100}" if not value.isdecimal() else f"{path} is {value}" for path, value in sample.labels
    ]
    if sample.key != sample.key_under_subsets:
        details.append(f"index {sample.key_under_subsets} of the dataset under the Subset")
    if sample.key is not None:
        place = f"dataset[{sample.key}]"
    elif sample.place_in_stream is not None:
        place = f"item {sample.place_in_stream} of this epoch's stream, counting from 0"
    elif sample.batch_in_stream is not None:
        place = f"row {sample.row} of batch {sample.batch_in_stream} of this epoch's stream, counting from 0"
    else:
        return ", ".join(details)
    return f"{place} ({', '.join(details)})" if details else place


def _reached(reach: Reach) -> str:
    return {
        "loss": "the loss",
        "gradients": f"{reach.bad} of {reach.total} gradients",
        "buffer": reach.name,
        "output": reach.name,
        "error": f"code that raised {reach.name}",
    }[reach.what]


def _op_name(origin: Origin) -> str:
    site = origin.site
    op = (origin.op or "").strip("_")
    if site is None or site.node is None:
        return "tensor" if op == "lift_fresh" else op
    if site.is_custom_backward and origin.source != "kernel":
        return f"{op} in {site.node}"
    return site.op.strip("_") if site.node in ("CopySlices", "AsStridedBackward0") else site.node


def _places(site: Site) -> Iterator[Line]:
    if site.lines:
        yield "", site.lines[0].source + _cell_of(site.lines[0])
    if site.library is not None:
        yield "", f"in library code, {site.library}  {site.library.source}"
    if site.lines[1:]:
        yield "", "called from " + ", ".join(map(str, site.lines[1:4]))


def _cell_of(line: SourceLine) -> str:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    name = getattr(getattr(shell, "compile", None), "format_code_name", lambda file: None)(line.file)
    return f"    ({' '.join(name)}, line {line.number})" if name else ""


def _why(origin: Origin) -> str:
    if origin.op == "logdet" and origin.kind == "NaN":
        return "logdet gave NaN, as it does for a negative determinant"
    if origin.source != "op":
        return f"{origin.kind} {_NOT_COMPUTED.get(origin.source, 'brought in from outside the step')}"
    operands = ", ".join(map(_operand, origin.operands[:5]))
    where = f" at {list(origin.first_index)} of" if origin.shape else " in"
    result = f"{str(origin.dtype).removeprefix('torch.')}{list(origin.shape)}"
    return f"{(origin.op or '').strip('_')}({operands}) gave {origin.kind}{where} {result}"


def _number(value: float) -> str:
    """Format a value, with all its digits if it would otherwise pass for 1."""
    return f"{value:.9g}" if 0 < abs(abs(value) - 1) < 1e-3 else f"{value:.4g}"


def _operand(operand: Operand) -> str:
    if operand.value is not None:
        return _number(operand.value)
    return operand.description + (f" in [{operand.low:.3g}, {operand.high:.3g}]" if operand.count else "")


def _where(origin: Origin) -> str:
    if origin.tensor is not None:
        return f"in {origin.tensor}"
    return f"in {_op_name(origin)}{_line_of(origin.site)}"


def _path(finding: TracedFinding) -> Iterator[Line]:
    """Show how the value got to the loss or the gradients, if it changed its kind or began as a mask on the way."""
    if finding.origin.parent is None and finding.reach.what in ("loss", "gradients", "error"):
        return
    steps = [_reached(finding.reach)]
    origin: Origin | None = finding.origin
    while origin is not None:
        steps.append(f"{'a mask of ' if origin.is_mask else ''}{origin.kind} {_where(origin)}")
        origin = origin.parent
    yield "Path", " -> ".join(reversed(steps))


def _ignored(finding: TracedFinding) -> Iterator[Line]:
    """List the infinities that a reader would find in the batch or the weights, and could take for the cause."""
    shown = [m for m in finding.masks if m.source in ("input", "parameter") and m is not finding.origin.root.parent]
    masks = list(dict.fromkeys(f"{mask.kind} {_where(mask)}" for mask in shown))
    if masks:
        yield "Ignored", "taken as masks: " + some_of(masks, 3, "; ")
