"""Labelling what is non-finite before a step begins, and telling deliberate infinities from accidents."""

import math

from torch import Tensor

from lightning_nanguard.base.tensors import can_be_nonfinite
from lightning_nanguard.checks.norms import Norms, read
from lightning_nanguard.diagnosis.tracing.tracer import Tracer
from lightning_nanguard.rerun.scene import Scene

_BOTH_INFINITIES = ("Inf", "-Inf")


def seed_origins(tracer: Tracer, scene: Scene, inputs: dict[str, Tensor]) -> None:
    """Give each non-finite input, parameter and buffer an origin of its own."""
    for path, tensor in inputs.items():
        is_usual = (path, False) in scene.usual_inputs
        tracer.seed(tensor, "input", path, _BOTH_INFINITIES if is_usual else () if scene.has_trained else ("-Inf",))
    for name, tensor in _nonfinite(scene.model.parameters).items():
        tracer.seed(tensor, "parameter", name, _BOTH_INFINITIES if scene.has_trained else ())
    for name, tensor in _nonfinite(scene.model.buffers()).items():
        tracer.seed(tensor, "buffer", name, _BOTH_INFINITIES)


def _nonfinite(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    floats = {name: tensor for name, tensor in tensors.items() if can_be_nonfinite(tensor)}
    (norms,) = read(Norms([tensor.detach() for tensor in floats.values()]))
    return {name: floats[name] for name, norm in zip(floats, norms, strict=True) if not math.isfinite(norm)}
