"""Labelling what is non-finite before a step begins, and telling deliberate infinities from accidents."""

import math

from torch import Tensor

from lightning_nanguard.base.model import ModelIndex
from lightning_nanguard.base.tensors import can_be_nonfinite, comparable
from lightning_nanguard.checks.norms import Norms, read
from lightning_nanguard.diagnosis.tracing.tracer import Tracer
from lightning_nanguard.rerun.scene import Scene
from lightning_nanguard.state.objects import attribute_tensors

_BOTH_INFINITIES = ("Inf", "-Inf")


def seed_origins(tracer: Tracer, scene: Scene, inputs: dict[str, Tensor]) -> None:
    """Give each non-finite input, parameter, buffer and attribute an origin of its own."""
    for path, tensor in inputs.items():
        is_usual = (path, False) in scene.usual_inputs
        tracer.seed(tensor, "input", path, _BOTH_INFINITIES if is_usual else () if scene.has_trained else ("-Inf",))
    for name, tensor in _nonfinite(scene.model.parameters).items():
        tracer.seed(tensor, "parameter", name, _BOTH_INFINITIES if scene.has_trained else ())
    for name, tensor in _nonfinite(scene.model.buffers()).items():
        tracer.seed(tensor, "buffer", name, _masks_in(tensor, name in scene.usual_infinities))
    for name, tensor in _nonfinite(attribute_tensors(scene.model)).items():
        if not tracer.origins.has_label(tensor):
            tracer.seed(tensor, "attribute", name, _masks_in(tensor, name in scene.usual_infinities))


def usual_infinities(model: ModelIndex) -> set[str]:
    """Name the buffers and attributes that are non-finite now, for a moment when a step has just been good."""
    return set(_nonfinite(model.buffers() | attribute_tensors(model)))


def _masks_in(tensor: Tensor, is_usual: bool) -> tuple[str, ...]:
    """Say which infinities are deliberate. ``+inf`` must have been there in a good step, or stand among zeros."""
    values = comparable(tensor.detach())
    is_zero = values == 0
    is_additive_mask = bool(is_zero.any() and (is_zero | values.isinf()).all())
    return _BOTH_INFINITIES if is_usual or is_additive_mask else ("-Inf",)


def _nonfinite(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    floats = {name: tensor for name, tensor in tensors.items() if can_be_nonfinite(tensor)}
    (norms,) = read(Norms([tensor.detach() for tensor in floats.values()]))
    return {name: floats[name] for name, norm in zip(floats, norms, strict=True) if not math.isfinite(norm)}
