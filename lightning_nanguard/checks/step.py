"""The verdict on one optimizer step: one pass over the gradients, one read-back, one small collective."""

import math

from torch import Tensor
from torch.optim import Optimizer

from lightning_nanguard._compat.torch import local_shard, scale_of
from lightning_nanguard.checks.buffers import BufferCheck
from lightning_nanguard.checks.failure import merge_failures
from lightning_nanguard.checks.locate import locate_failure, nonfinite_inputs
from lightning_nanguard.checks.norms import NO_PLAN, Norms, Plan, exact_norm, norm_limit, read
from lightning_nanguard.checks.reading import Reading
from lightning_nanguard.checks.state import bad_setting
from lightning_nanguard.checks.window import MicroBatch, Window
from lightning_nanguard.model import parameters_of
from lightning_nanguard.run import Run
from lightning_nanguard.tensors import can_be_nonfinite, nonfinite_kind

_FITS_EVERY_DTYPE = 6e4


class StepCheck:
    def __init__(self, run: Run, buffers: BufferCheck) -> None:
        self.run = run
        self.buffers = buffers
        self.usual_inputs: set[tuple[str, bool]] = set()
        """The path of each input that is non-finite in good batches too, and whether it is NaN."""
        self._is_sharded = run.model.is_sharded
        self._plans: dict[int, tuple[int, Plan]] = {}
        self._shares: dict[int, float] = {}

    def record_loss(self, micro: MicroBatch, loss: Tensor) -> None:
        loss = local_shard(loss.detach())
        micro.losses.append(loss if loss.numel() == 1 else loss.float().mean())

    def record_gradients(self, micro: MicroBatch) -> None:
        for optimizer in self.run.optimizers:
            micro.gradient_norms[id(optimizer)] = self._measure(optimizer, gradients_of(optimizer)[1], [])

    def record_end(self, micro: MicroBatch) -> None:
        """Note, without reading back, what a batch that doesn't end its window leaves behind."""
        buffers = {name: buffer for name, buffer in self.run.model.buffers().items() if can_be_nonfinite(buffer)}
        micro.buffer_norms = (list(buffers), Norms(list(buffers.values())))
        micro.input_norms = Norms(micro.inputs)
        micro.losses = [loss.clone() for loss in micro.losses]  # a CUDA graph reuses the memory of its outputs

    def judge(self, window: Window, optimizer: Optimizer | None, still_scaled: bool) -> Reading:
        reading = self._read(window, optimizer, still_scaled)
        if self._is_bad_anywhere(reading, optimizer):
            own = locate_failure(self.run, window, optimizer, reading, self.usual_inputs)
            reading.failure = merge_failures(self.run.ranks.gather(own))
        else:
            for micro, norms in zip(window, reading.input_norms, strict=True):
                if not math.isfinite(sum(norms)):
                    self.usual_inputs.update(nonfinite_inputs(micro, norms))
        return reading

    def _read(self, window: Window, optimizer: Optimizer | None, still_scaled: bool) -> Reading:
        last = window[-1]
        parameters, gradients = gradients_of(optimizer)
        buffers = self.buffers.tensors()
        scale = None if self.run.scaler is None else scale_of(self.run.scaler)
        norms, losses, scales, unclipped, *input_norms = read(
            self._measure(optimizer, gradients, buffers + last.inputs),
            [loss for micro in window for loss in micro.losses],
            () if scale is None else (scale,),
            last.gradient_norms.get(id(optimizer), ()) if scale is None else (),
            *[micro.input_norms or () for micro in window[:-1]],
        )
        first_buffer, first_input = len(gradients), len(gradients) + len(buffers)
        reading = Reading(parameters, norms[:first_buffer], losses, [*input_norms, norms[first_input:]])
        reading.grad_norm = math.hypot(*reading.norms)
        if not math.isfinite(reading.grad_norm):
            _inspect_gradients(reading, gradients)
        if scales and scales[0] > 0:
            reading.scale = scales[0]
            reading.losses = [loss / reading.scale for loss in losses]
            if still_scaled:
                reading.norms = [norm / reading.scale for norm in reading.norms]
                reading.grad_norm /= reading.scale
        reading.loss = sum(reading.losses)
        if parameters and not reading.bad_gradients and (unclipped or reading.grad_norm > _FITS_EVERY_DTYPE):
            reading.overflowed = overflows(reading.grad_norm, parameters, reading.norms)
            reading.clipped_overflow = not reading.overflowed and overflows(math.hypot(*unclipped), parameters)
        if buffers or self.buffers.healed:
            reading.spoiled_buffers, reading.stale_buffers = self.buffers.judge(norms[first_buffer:first_input])
        reading.bad_setting = None if optimizer is None else bad_setting([optimizer])
        return reading

    def _measure(self, optimizer: Optimizer | None, gradients: list[Tensor], others: list[Tensor]) -> Norms:
        count, plan = self._plans.get(id(optimizer), (0, NO_PLAN))
        if count != len(gradients):
            # Only while every parameter has a gradient does the same count mean the same gradients.
            plan = Plan(gradients) if len(gradients) == len(parameters_of(optimizer)) else NO_PLAN
            self._plans[id(optimizer)] = (len(gradients), plan)
        try:
            return Norms(gradients + others, plan)
        except RuntimeError:  # a gradient has changed its shape or become sparse
            self._plans[id(optimizer)] = (len(gradients), NO_PLAN)
            return Norms(gradients + others)

    def _is_bad_anywhere(self, reading: Reading, optimizer: Optimizer | None) -> bool:
        """Agree with the other ranks, and make the reading's loss and norm the global ones."""
        ranks = self.run.ranks
        if ranks.size == 1:
            return reading.is_bad
        if self._is_sharded:
            pairs = zip(reading.parameters, reading.norms, strict=True)
            square = sum(norm * norm * self._shard_count(parameter) for parameter, norm in pairs)
        else:
            square = reading.grad_norm * reading.grad_norm
        bad_ranks, square, loss = ranks.sum([float(reading.is_bad), square, reading.loss])
        reading.grad_norm, reading.loss = math.sqrt(square / ranks.size), loss / ranks.size
        if not bad_ranks:
            reading.overflowed = overflows(reading.grad_norm, parameters_of(optimizer))
        return bad_ranks > 0 or reading.overflowed

    def _shard_count(self, parameter: Tensor) -> float:
        if id(parameter) not in self._shares:
            self._shares[id(parameter)] = self.run.model.shard_count(parameter)
        return self._shares[id(parameter)]


def gradients_of(optimizer: Optimizer | None) -> tuple[list[Tensor], list[Tensor]]:
    parameters = parameters_of(optimizer)
    gradients = [gradient for parameter in parameters if (gradient := parameter.grad) is not None]
    if len(gradients) != len(parameters):
        parameters = [parameter for parameter in parameters if parameter.grad is not None]
    return parameters, gradients


def overflows(total: float, parameters: list[Tensor], norms: list[float] | None = None) -> bool:
    """Say whether clipping would compute Inf, for the total or for one tensor in its own dtype."""
    if total <= _FITS_EVERY_DTYPE:
        return False
    limits = [norm_limit(parameter.dtype) for parameter in parameters]
    return total > max(limits) or any(norm > limit for norm, limit in zip(norms or (), limits, strict=False))


def _inspect_gradients(reading: Reading, gradients: list[Tensor]) -> None:
    """Tell non-finite gradients from those whose norm merely overflowed, and correct the latter."""
    bad = reading.bad_gradients = []
    for i, norm in enumerate(reading.norms):
        if math.isnan(norm) or (math.isinf(norm) and nonfinite_kind(gradients[i])):
            bad.append(i)
        elif math.isinf(norm):
            reading.norms[i] = exact_norm(gradients[i])
    reading.grad_norm = math.hypot(*reading.norms)
