"""Once a step is known to be bad: which micro-batch failed first, and which check."""

import math
from collections.abc import Collection, Iterator

from torch.optim import Optimizer

from lightning_nanguard.checks.failure import BadInput, Failure
from lightning_nanguard.checks.norms import norm_limit, read
from lightning_nanguard.checks.reading import Reading
from lightning_nanguard.checks.state import kind_of
from lightning_nanguard.checks.window import MicroBatch, Window
from lightning_nanguard.incident import Check
from lightning_nanguard.run import Run
from lightning_nanguard.tensors import nonfinite_kind


def locate_failure(
    run: Run, window: Window, optimizer: Optimizer | None, reading: Reading, usual_inputs: Collection[tuple[str, bool]]
) -> Failure | None:
    """Return what this rank saw by itself, if anything."""
    signs = list(_signs(window, optimizer, reading))
    scaler_may_cure = run.scaler is not None and [check for _, check, _ in signs] == ["gradient"]
    if run.scaler is not None and not scaler_may_cure:
        signs = [sign for sign in signs if sign[1] != "gradient"]  # an earlier micro-batch may only be calibration
    if not signs:
        return None
    index, check, summary = min(signs, key=lambda sign: sign[0])
    rank = run.ranks.rank
    names = tuple(run.model.name_of(reading.parameters[i]) for i in reading.bad_gradients)
    largest = None
    if reading.overflowed and reading.norms:
        norm = max(reading.norms)
        largest = (norm, run.model.name_of(reading.parameters[reading.norms.index(norm)]), rank)
    return Failure(
        check=check,
        summary=summary,
        index=index,
        parameters=names,
        buffers=tuple(reading.spoiled_buffers),
        inputs=tuple(_bad_inputs(window, reading, usual_inputs, rank)),
        largest=largest,
        ranks=(rank,),
        may_be_calibration=scaler_may_cure,
    )


def nonfinite_inputs(micro: MicroBatch, norms: list[float]) -> list[tuple[str, bool]]:
    pairs = zip(micro.input_paths, norms, strict=False)
    return [(path, math.isnan(norm)) for path, norm in pairs if not math.isfinite(norm)]


def _signs(window: Window, optimizer: Optimizer | None, reading: Reading) -> Iterator[tuple[int, Check, str]]:
    """Yield the micro-batch, check and summary of all that is wrong, in the order in which a step shows it."""
    for index, loss in zip(window.loss_owners(), reading.losses, strict=True):
        if not math.isfinite(loss):
            yield index, "loss", f"the loss is {kind_of(loss)}"
    if reading.bad_gradients:
        kind = "NaN" if any(math.isnan(reading.norms[i]) for i in reading.bad_gradients) else "Inf"
        summary = f"the gradients are {kind} although the loss is finite"
        yield _first_bad_gradient(window, optimizer, reading), "gradient", summary
    if reading.overflowed or reading.clipped_overflow:
        summary = "the gradient norm overflows although every gradient is finite"
        yield _first_bad_gradient(window, optimizer, reading), "grad_norm", summary
    if reading.spoiled_buffers:
        summary = f"the forward pass made the buffer {reading.spoiled_buffers[0]} non-finite"
        yield _first_bad_buffer(window, reading.spoiled_buffers), "buffer", summary
    if reading.stale_buffers:
        yield len(window) - 1, "buffer", f"{reading.stale_buffers[0]} is NaN"
    if reading.bad_setting:
        yield len(window) - 1, "optimizer", reading.bad_setting.summary


def _first_bad_gradient(window: Window, optimizer: Optimizer | None, reading: Reading) -> int:
    limit = max((norm_limit(parameter.dtype) for parameter in reading.parameters), default=math.inf) * reading.scale
    totals = [math.hypot(*norms) for norms in read(*(micro.gradient_norms.get(id(optimizer), ()) for micro in window))]
    return next((index for index, total in enumerate(totals) if not total <= limit), len(window) - 1)


def _first_bad_buffer(window: Window, spoiled: Collection[str]) -> int:
    for index, micro in enumerate(window):
        if micro.buffer_norms is not None:
            names, norms = micro.buffer_norms
            if any(name in spoiled and not math.isfinite(norm) for name, norm in zip(names, *read(norms), strict=True)):
                return index
    return len(window) - 1


def _bad_inputs(window: Window, reading: Reading, usual: Collection[tuple[str, bool]], rank: int) -> Iterator[BadInput]:
    owned_losses = zip(window.loss_owners(), reading.losses, strict=True)
    infinite = {index for index, loss in owned_losses if math.isinf(loss)}  # which no NaN can cause
    for index, (micro, norms) in enumerate(zip(window, reading.input_norms, strict=True)):
        tensors = dict(zip(micro.input_paths, micro.inputs, strict=False))
        for path, is_nan in nonfinite_inputs(micro, norms):
            kind = "NaN" if is_nan else nonfinite_kind(tensors[path]) if path in tensors else None
            if kind is not None and (path, is_nan) not in usual:
                yield BadInput(index, path, kind, rank, is_suspect=not (is_nan and index in infinite))
