"""The check of a validation, test or prediction step: its loss, its logged values and what it returns."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from lightning_nanguard.base import batches
from lightning_nanguard.base.tensors import can_be_nonfinite, kind_of, nonfinite_kind
from lightning_nanguard.checks.failure import Sign
from lightning_nanguard.checks.norms import Norms, read
from lightning_nanguard.incident import Check


class Output(NamedTuple):
    """One result of a step, under its name in a report."""

    check: Check
    name: str
    value: Tensor | float


def outputs_of_step(returned: Any, logged: Mapping[str, Any], is_prediction: bool) -> list[Output]:
    """Return the results of a step that can be NaN, the logged ones first."""
    outputs = [
        Output("loss" if "loss" in name.lower() else "metric", name, value)
        for name, value in logged.items()
        if isinstance(value, float) or (isinstance(value, Tensor) and can_be_nonfinite(value))
    ]
    for path, tensor in batches.tensors_in(returned).items():
        if can_be_nonfinite(tensor) and not tensor.is_nested:
            is_loss = not is_prediction and tensor.dim() == 0 and path in ("batch", 'batch["loss"]')
            name = (
                "the loss" if is_loss else path.replace("batch", "the prediction" if is_prediction else "the output", 1)
            )
            outputs.append(Output("loss" if is_loss else "prediction", name, tensor))
    return outputs


def first_bad_output(outputs: list[Output]) -> tuple[Output, Sign] | None:
    """Find a NaN, or an infinite loss, with one read-back. Other infinities are often meant, as in masked logits."""
    tensors = [output.value.detach() for output in outputs if isinstance(output.value, Tensor)]
    norms = iter(read(Norms(tensors))[0] if tensors else ())
    for output in outputs:
        size = next(norms) if isinstance(output.value, Tensor) else output.value
        if math.isnan(size) or (math.isinf(size) and output.check == "loss"):
            kind = nonfinite_kind(output.value) if isinstance(output.value, Tensor) else kind_of(size)
            if kind is not None:
                return output, Sign(output.check, kind, output.name)
    return None
