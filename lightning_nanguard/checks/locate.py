"""Once a step is known to be bad: which micro-batch failed first, and which check."""

import math
from collections.abc import Collection, Iterator

import torch
from torch.optim import Optimizer

from lightning_nanguard.base.host import Host
from lightning_nanguard.base.tensors import nonfinite_kind
from lightning_nanguard.checks.failure import BadInput, Failure, LargestGradient, Sign
from lightning_nanguard.checks.norms import norm_limit, read
from lightning_nanguard.checks.reading import Reading
from lightning_nanguard.checks.window import MicroBatch, UsualInput, Window


def locate_failure(
    host: Host, window: Window, optimizer: Optimizer | None, reading: Reading, usual_inputs: Collection[UsualInput]
) -> Failure | None:
    """Return what this rank saw by itself, if anything."""
    signs = list(reading.signs())
    if not signs:
        return None
    is_loss_only = [sign.check for sign in signs] == ["loss"]
    real_faults = [sign for sign in signs if host.scaler is None or not _may_come_from_scale(sign, window, reading)]
    # Beside a real fault, an overflow in an earlier micro-batch may be only the scaler's calibration.
    located = [(_first_showing(sign, window, optimizer, reading), sign) for sign in real_faults or signs]
    index, sign = min(located, key=lambda pair: pair[0])
    rank, largest = host.ranks.rank, None
    if reading.overflowed and reading.norms:
        norm, parameter = reading.largest_gradient()
        largest = LargestGradient(norm, host.model.name_of(parameter), rank)
    return Failure(
        sign=sign,
        index=index,
        parameters=tuple(host.model.name_of(reading.parameters[i]) for i in reading.bad_gradients),
        buffers=tuple(reading.spoiled_buffers),
        inputs=tuple(_bad_inputs(window, reading, usual_inputs, rank)),
        largest=largest,
        ranks=(rank,),
        may_be_calibration=not real_faults,
        is_loss_only=is_loss_only,
    )


def nonfinite_inputs(micro: MicroBatch, norms: list[float]) -> list[UsualInput]:
    """Return the inputs of a micro-batch whose norms are not finite."""
    pairs = zip(micro.input_paths, norms, strict=False)
    return [UsualInput(path, math.isnan(norm)) for path, norm in pairs if not math.isfinite(norm)]


def _first_showing(sign: Sign, window: Window, optimizer: Optimizer | None, reading: Reading) -> int:
    """Return the micro-batch in which a sign first showed."""
    if sign.check == "loss":
        return micro_batches_with_bad_loss(window, reading)[0]
    if sign.was_there_before:
        return len(window) - 1
    if sign.check == "buffer":
        return _first_bad_buffer(window, reading.spoiled_buffers)
    return _first_bad_gradient(window, optimizer, reading)


def _may_come_from_scale(sign: Sign, window: Window, reading: Reading) -> bool:
    """Say whether the loss scale alone could explain a sign. A float16 loss that keeps its dtype can overflow too."""
    if sign.check != "loss":
        return sign.check == "gradient"
    pairs = zip((loss for micro in window for loss in micro.losses), reading.losses, strict=True)
    return all(math.isfinite(value) or (math.isinf(value) and loss.dtype == torch.float16) for loss, value in pairs)


def micro_batches_with_bad_loss(window: Window, reading: Reading) -> list[int]:
    owned_losses = zip(window.loss_owners(), reading.losses, strict=True)
    return sorted({index for index, loss in owned_losses if not math.isfinite(loss)})


def left_norms_unchanged(window: Window, index: int, optimizer: Optimizer | None, reading: Reading) -> bool:
    """Say whether each gradient had the very same norm after a micro-batch as before it."""

    def norms_after(last: int) -> list[float] | None:
        if last < 0:
            return []
        if last == len(window) - 1:
            return sorted(norm * reading.scale for norm in reading.norms if norm)
        recorded = window[last].gradient_norms.get(id(optimizer))
        return None if recorded is None else sorted(norm for norm in read(recorded)[0] if norm)

    after = norms_after(index)
    return after is not None and after == norms_after(index - 1)


def _first_bad_gradient(window: Window, optimizer: Optimizer | None, reading: Reading) -> int:
    limit = max((norm_limit(parameter.dtype) for parameter in reading.parameters), default=math.inf) * reading.scale
    totals = [math.hypot(*norms) for norms in read(*(micro.gradient_norms.get(id(optimizer), ()) for micro in window))]
    return next((index for index, total in enumerate(totals) if not total <= limit), len(window) - 1)


def _first_bad_buffer(window: Window, spoiled: Collection[str]) -> int:
    for index, micro in enumerate(window):
        if micro.buffer_norms is not None:
            norms = zip(micro.buffer_names, *read(micro.buffer_norms), strict=True)
            if any(name in spoiled and not math.isfinite(norm) for name, norm in norms):
                return index
    return len(window) - 1


def _bad_inputs(window: Window, reading: Reading, usual: Collection[UsualInput], rank: int) -> Iterator[BadInput]:
    owned_losses = zip(window.loss_owners(), reading.losses, strict=True)
    infinite = {index for index, loss in owned_losses if math.isinf(loss)}  # which no NaN can cause
    for index, (micro, norms) in enumerate(zip(window, reading.input_norms, strict=True)):
        tensors = dict(zip(micro.input_paths, micro.inputs, strict=False))
        for path, is_nan in nonfinite_inputs(micro, norms):
            kind = "NaN" if is_nan else nonfinite_kind(tensors[path]) if path in tensors else None
            if kind is not None and (path, is_nan) not in usual:
                yield BadInput(index, path, kind, rank, is_suspect=not (is_nan and index in infinite))
