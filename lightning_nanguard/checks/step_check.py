"""The verdict on one optimizer step: one pass over the gradients, one read-back, one small collective."""

import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_nanguard._compat.torch import local_shard, scale_of
from lightning_nanguard.base.host import ForcedStep, Host
from lightning_nanguard.base.model import is_third_party, parameters_of
from lightning_nanguard.base.tensors import can_be_nonfinite, nonfinite_kind
from lightning_nanguard.checks.buffer_check import BufferCheck
from lightning_nanguard.checks.device_asserts import explained, is_device_assert
from lightning_nanguard.checks.failure import Failure, Sign, merge_failures
from lightning_nanguard.checks.locate import locate_failure, nonfinite_inputs
from lightning_nanguard.checks.norms import NO_PLAN, Norms, Plan, read
from lightning_nanguard.checks.poison import bad_setting, readable_rates
from lightning_nanguard.checks.reading import FITS_EVERY_DTYPE, Reading, overflows
from lightning_nanguard.checks.vote import Ballot, Vote
from lightning_nanguard.checks.window import MicroBatch, UsualInput, Window


class StepCheck:
    """Measures each micro-batch on its device, and judges the whole step from one read-back."""

    def __init__(self, host: Host, buffers: BufferCheck) -> None:
        self.host = host
        self.buffers = buffers
        self.usual_inputs: set[UsualInput] = set()
        self._is_sharded = host.model.is_sharded
        self._plans: dict[int, tuple[int, Plan]] = {}
        self._masked_weights: dict[int, set[int]] = {}
        self._shares: dict[int, float] = {}
        self._vote = Vote(host.ranks)

    def record_loss(self, micro: MicroBatch, loss: Tensor) -> None:
        loss = local_shard(loss.detach())
        # A copy, since a CUDA graph reuses the memory of its outputs.
        micro.losses.append(loss.clone() if loss.numel() == 1 else loss.float().mean())

    def record_gradients(self, micro: MicroBatch) -> None:
        """Note the gradients' norms, so that a bad window can tell which of its batches spoiled them."""
        for optimizer in self.host.optimizers:
            micro.gradient_norms[id(optimizer)] = self._norms(optimizer, gradients_of(parameters_of(optimizer))[1], [])

    def record_reading(self, micro: MicroBatch, reading: Reading) -> None:
        """Do the same from norms that are on the host already."""
        norms = [torch.tensor(reading.norms, dtype=torch.float64, device="cpu") * reading.scale]
        micro.gradient_norms = {id(optimizer): norms for optimizer in self.host.optimizers}

    def record_end(self, micro: MicroBatch) -> None:
        """Note, without reading back, what a batch that doesn't end its window leaves behind."""
        buffers = {name: buffer for name, buffer in self.host.model.buffers().items() if can_be_nonfinite(buffer)}
        micro.buffer_names, micro.buffer_norms = list(buffers), Norms(list(buffers.values()))
        micro.input_norms = Norms(micro.inputs)

    def find_failure(
        self, window: Window, optimizer: Optimizer | None, reading: Reading, forced: ForcedStep | None
    ) -> Failure | None:
        """Agree with the other ranks on whether the step is bad, and on where it failed first."""
        failure = None
        if self._is_bad_anywhere(reading, optimizer):
            own = locate_failure(self.host, window, optimizer, reading, self.usual_inputs)
            failure = merge_failures(self.host.ranks.gather(own))
        if forced is not None:
            reading.grad_norm, reading.scale = forced.grad_norm, forced.loss_scale
            if failure is None and not forced.was_applied:  # only the framework saw the gradients
                return Failure(sign=Sign("gradient"), index=len(window) - 1, may_be_calibration=True)
            failure = failure and replace(failure, was_applied=forced.was_applied)
        if failure is None:
            for micro, norms in zip(window, reading.input_norms, strict=True):
                if not math.isfinite(sum(norms)):
                    self.usual_inputs.update(nonfinite_inputs(micro, norms))
        return failure

    def measure(self, window: Window, optimizer: Optimizer | None, with_other_ranks: bool = False) -> Reading:
        """Bring the step's losses and norms to the host, with one read-back."""
        try:
            return self._measure(window, optimizer, with_other_ranks and self.host.ranks.size > 1)
        except RuntimeError as error:
            if is_device_assert(error):
                raise explained(error, self.host.model) from error
            raise

    def _measure(self, window: Window, optimizer: Optimizer | None, votes: bool) -> Reading:
        host, last = self.host, window[-1]
        all_parameters = host.parameters_in_step(optimizer)
        parameters, gradients = gradients_of(all_parameters)
        buffers = self.buffers.tensors()
        scale = None if host.scaler is None else scale_of(host.scaler)
        is_scaled = scale is not None and host.gradients_are_scaled(optimizer)
        rates = [] if optimizer is None else readable_rates(optimizer)
        bad_rate = None if math.isfinite(sum(rates)) else bad_setting(host.optimizers)
        # Any other optimizer may spoil a weight that the next batches don't use, and the wrong one would be charged.
        weights = all_parameters if is_third_party(optimizer) else []
        weight_norms = Norms([weight.detach() for weight in weights]) if weights else None
        unclipped = last.gradient_norms.get(id(optimizer)) if scale is None else None
        losses = last.losses if len(window) == 1 else [loss for micro in window for loss in micro.losses]
        if votes:
            parts = [self._norms(optimizer, gradients, []), Norms(buffers), Norms(last.inputs)]
            shares = set(map(self._shard_count, parameters)) if self._is_sharded else set()
            others = [
                vector for norms in (weight_norms, unclipped) if isinstance(norms, Norms) for vector in norms.vectors
            ]
            has_doubts = bool(bad_rate or self.buffers.healed) or len(shares) > 1
            ballot = Ballot(
                parts[0].vectors, max(shares, default=1), losses, scale, is_scaled, others, parts[1].vectors, has_doubts
            )
            vote = [self._vote.cast(ballot)]
        else:
            parts, vote = [self._norms(optimizer, gradients, buffers + last.inputs)], []
        earlier_inputs = [micro.input_norms for micro in window[:-1]] if len(window) > 1 else []
        loss_values, scales, sums, weight_values, unclipped_values, *rest = read(
            losses, None if scale is None else (scale,), vote, weight_norms, unclipped, *earlier_inputs, *parts
        )
        norms = rest[-3] + rest[-2] + rest[-1] if votes else rest[-1]
        first_buffer, first_input = len(gradients), len(gradients) + len(buffers)
        input_norms = [*rest[: len(earlier_inputs)], norms[first_input:]]
        reading = Reading(parameters, norms[:first_buffer], loss_values, input_norms, bad_setting=bad_rate, vote=sums)
        reading.learning_rate = max(rates) if rates else math.nan
        if scales and scales[0] > 0:
            reading.scale = scales[0]
            reading.losses = [loss / reading.scale for loss in loss_values]
        reading.loss = sum(reading.losses)
        reading.inspect_gradients(gradients, reading.scale if is_scaled else 1.0)
        if unclipped_values and not reading.has_bad_gradients:
            reading.clipped_overflow = overflows(math.hypot(*unclipped_values), parameters)
        if buffers or self.buffers.healed:
            reading.spoiled_buffers, reading.stale_buffers = self.buffers.judge(norms[first_buffer:first_input])
        if weights:
            reading.stale_weight = self._newly_nonfinite(optimizer, weights, weight_values)
        if host.clips_by_norm and self._plans.get(id(optimizer), (0, NO_PLAN))[1].is_as_clipping:
            reading.device_norms = parts[0].vectors[0][:first_buffer]
        return reading

    def _newly_nonfinite(self, optimizer: Optimizer | None, weights: list[Tensor], norms: list[float]) -> Sign | None:
        """Return the first weight that holds NaN, or an infinity that it didn't hold at the first step."""
        suspects = [weight for weight, norm in zip(weights, norms, strict=True) if not math.isfinite(norm)]
        masks = self._masked_weights.setdefault(id(optimizer), set(map(id, suspects)))
        for weight in suspects:
            kind = nonfinite_kind(weight)
            if kind == "NaN" or (kind is not None and id(weight) not in masks):
                return Sign("parameter", kind, self.host.model.name_of(weight), was_there_before=True)
        return None

    def _norms(self, optimizer: Optimizer | None, gradients: list[Tensor], others: list[Tensor]) -> Norms:
        count, plan = self._plans.get(id(optimizer), (0, NO_PLAN))
        if count != len(gradients):
            # Only while every parameter has a gradient does the same count mean the same gradients.
            is_complete = len(gradients) == sum(p.requires_grad for p in self.host.parameters_in_step(optimizer))
            plan = Plan(gradients, self.host.clips_by_norm) if is_complete else NO_PLAN
            self._plans[id(optimizer)] = (len(gradients), plan)
        try:
            return Norms(gradients + others, plan)
        except RuntimeError:  # a gradient has changed its shape or become sparse
            self._plans[id(optimizer)] = (len(gradients), NO_PLAN)
            return Norms(gradients + others)

    def _is_bad_anywhere(self, reading: Reading, optimizer: Optimizer | None) -> bool:
        """Agree with the other ranks, and make the reading's loss and norm the global ones."""
        ranks, is_bad = self.host.ranks, reading.is_bad
        if ranks.size == 1:
            return is_bad
        if reading.vote and reading.vote[0] == 0 and reading.vote[1] <= ranks.size * FITS_EVERY_DTYPE**2:
            reading.grad_norm, reading.loss = math.sqrt(reading.vote[1] / ranks.size), reading.vote[2] / ranks.size
            return False
        if self._is_sharded:
            pairs = zip(reading.parameters, reading.norms, strict=True)
            square = sum(norm * norm * self._shard_count(parameter) for parameter, norm in pairs)
        else:
            square = reading.grad_norm * reading.grad_norm
        bad_ranks, square, loss = ranks.sum([float(is_bad), square, reading.loss])
        reading.grad_norm, reading.loss = math.sqrt(square / ranks.size), loss / ranks.size
        if not bad_ranks:
            self._vote.accept()
            reading.overflowed = overflows(reading.grad_norm, parameters_of(optimizer))
        return bad_ranks > 0 or reading.overflowed

    def _shard_count(self, parameter: Tensor) -> float:
        if id(parameter) not in self._shares:
            self._shares[id(parameter)] = self.host.model.shard_count(parameter)
        return self._shares[id(parameter)]


def gradients_of(parameters: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """Return the parameters that have a gradient, and those gradients."""
    gradients = [gradient for parameter in parameters if (gradient := parameter.grad) is not None]
    if len(gradients) != len(parameters):
        parameters = [parameter for parameter in parameters if parameter.grad is not None]
    return parameters, gradients
