"""Questions that a few replays answer: is it the loss scale, the weights, the optimizer, or a NaN behind an error?"""

import inspect
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_nanguard._diagnosis.findings import Diagnosis, UpdateFinding
from lightning_nanguard._monitor.failure import NonFiniteState
from lightning_nanguard._replay.recorded_step import RecordedStep
from lightning_nanguard._replay.replay import Reach, ReplayConfig, ReplayResult, Status
from lightning_nanguard._replay.replayer import Replayer
from lightning_nanguard._replay.tracing.tracer import STAND_INS, Cure
from lightning_nanguard._utils.model import parameters_of, with_inner_optimizers
from lightning_nanguard._utils.step import Backward, BadOutput, Step
from lightning_nanguard._utils.tensors import nonfinite_kind
from lightning_nanguard._utils.torch_internals import without_dispatch_modes

MAX_SUSPECTS = 6
_UP_TO_THE_ERROR = ReplayConfig(trace=True, with_earlier_batches=True, runs_to_end=True, despite_effects=True)


def with_weights_of(step: int, recorded: RecordedStep) -> AbstractContextManager[None]:
    """Swap in the weights of this step's snapshot for a replay."""
    return next(snapshot for snapshot in recorded.snapshots if snapshot.step == step).swapped_in()


def with_trained_weights_of(step: int, recorded: RecordedStep) -> AbstractContextManager[None]:
    """Swap in only a snapshot's trained weights, so that targets and class weights stay as they are now."""
    names = [recorded.model.name_of(parameter) for parameter in recorded.parameters if parameter.requires_grad]
    return next(snapshot for snapshot in recorded.snapshots if snapshot.step == step).swapped_in(names)


def window_loss(replayer: Replayer, config: ReplayConfig) -> float | None:
    """Return a replay's loss, scaled to an accumulation window: infinite if it fails, ``None`` if it is unknown."""
    if config.on_good_batch and replayer.recorded.good is None:
        return None
    answer = replayer.run(config)
    return answer.loss * len(replayer.recorded.window) if answer.passed else math.inf if answer.failed else None


def fault_at_scale_one(replayer: Replayer) -> int | None:
    """Return the first micro-batch that is bad without the loss scale, or ``None`` if the scale is the cause."""
    # An outside effect may forbid further replays, so the first one is traced.
    if replayer.stops_at_effect and replayer.reproduce().failed:
        return replayer.recorded.index
    for index, micro in enumerate(replayer.recorded.window):
        answer = replayer.run(ReplayConfig(index=index))
        live = micro.live_trace
        is_beyond_scale = live is not None and live.origin.root.dtype not in (None, torch.float16)
        if answer.failed or any(replayer.ask_each("read a trace", partial(bool, is_beyond_scale))):
            return index
        if answer.own.error is not None and not answer.own.is_cut_short:
            replayer.on_error("tell an overflow of the loss scale from a fault", answer.own.error)
    return None


def first_failing_batch(replayer: Replayer) -> int:
    """Return the first micro-batch before the suspect that fails in a replay of its own, or else the suspect."""
    suspect = replayer.recorded.index
    return next((index for index in range(suspect) if replayer.run(ReplayConfig(index=index)).failed), suspect)


def blame_error(replayer: Replayer, failed: ReplayResult) -> ReplayResult | None:
    """Return ``failed`` with the origin of its error added, or ``None`` if no non-finite value is the cause.

    Whatever the error is, it has such a cause if the step gets past that point once those values are replaced.
    """

    def goes_away(cure: Cure) -> bool:
        with_finite_values = replayer.run(replace(_UP_TO_THE_ERROR, cure=cure)).own
        # An earlier error of another kind may only mean that the stand-ins don't suit.
        is_further = with_finite_values.error_site != failed.error_site and with_finite_values.ops > failed.ops
        return with_finite_values.error is None or is_further

    if not failed.suspects:
        return None
    cure = next((cure for bounds in STAND_INS if goes_away(cure := Cure(None, *bounds))), None)
    if cure is None or _raise_again(replayer).error_site != failed.error_site:  # it may have stopped by itself
        return None
    origin = failed.suspects[0]
    if len(failed.suspects) > 1:
        alone = (o for o in failed.suspects[:MAX_SUSPECTS] if goes_away(cure._replace(keys={o.root.key})))
        origin = next(alone, origin)
    reach = Reach("error", type(failed.error).__name__)
    return replace(failed, status=Status.FAILED, check="loss", origin=origin, reach=reach)


def reproduce_error(replayer: Replayer, error: Exception) -> ReplayResult | None:
    """Return a replay that blames the value behind a live step's error, or ``None`` if there is no such value."""
    failed = _raise_again(replayer)
    return blame_error(replayer, failed) if type(failed.error) is type(error) else None


def _raise_again(replayer: Replayer) -> ReplayResult:
    return replayer.run(_UP_TO_THE_ERROR).own


def with_finite_parameters(recorded: RecordedStep, names: Sequence[str]) -> RecordedStep:
    """Return a recorded step whose replays begin with zeros in the place of these parameters' non-finite values."""

    def rewind() -> None:
        recorded.rewind()
        if recorded.model.is_sharded:
            return
        for name in names:  # the sandbox restores each parameter's own data
            recorded.model.parameters[name].data = recorded.model.parameters[name].data.nan_to_num(0, 0, 0)

    return replace(recorded, rewind=rewind)


def writes_nonfinite_state(replayer: Replayer, names: Sequence[str]) -> bool:
    """Say whether the step itself makes one of these parameters non-finite, as a data-dependent initialisation can."""
    if replayer.recorded.model.is_sharded:
        return False
    answer = replayer.reproduce(watched=names)
    return bool(answer.failed) and any(replay_result.has_made_watched_nonfinite for replay_result in answer.by_rank)


def diagnose_update(replayer: Replayer, optimizer: Optimizer, nonfinite_state: NonFiniteState) -> Diagnosis | None:
    """Trace an optimizer step again, and return the op that makes the state non-finite, if any does.

    The replayer must hold the batches of that step, and one snapshot from just before it.
    """
    recorded = replayer.recorded
    last = replayer.recorded.window[-1]
    step = _StepAndUpdate(
        last.step or recorded.step, optimizer, recorded.model.parameters.get(nonfinite_state.owner or "")
    )
    replayer.recorded = replace(
        recorded, window=[*recorded.window[:-1], replace(last, step=step)], index=len(recorded.window) - 1
    )
    try:
        answer = replayer.run(ReplayConfig(trace=True, with_earlier_batches=True, change=_as_before_the_update))
    finally:
        replayer.recorded = recorded
    for rank, result in enumerate(answer.by_rank):
        if result.origin and result.origin.root.site and result.reach and result.reach.what == "output":
            return Diagnosis(UpdateFinding(result.origin, nonfinite_state), rank, reproduced=True)
    return None


def _as_before_the_update(recorded: RecordedStep) -> AbstractContextManager[None]:
    return recorded.snapshots[0].swapped_in_with_optimizers()


class _StepAndUpdate:
    """A step and then its update. It passes the parameter or state that turns non-finite to the tracer."""

    def __init__(self, step: Step, optimizer: Optimizer, parameter: Tensor | None) -> None:
        self.step = step
        self.optimizer = optimizer
        self.parameter = parameter

    @property
    def function(self) -> Callable[..., Any]:
        return self.step.function

    def settings(self) -> dict[str, Any]:
        return self.step.settings()

    def __call__(self, batch: Any, batch_idx: int, backward: Backward, is_last: bool) -> None:
        losses: list[Tensor] = []

        def noting(loss: Tensor, *args: Any, **kwargs: Any) -> None:
            losses.append(loss.detach())
            backward(loss, *args, **kwargs)

        self.step(batch, batch_idx, noting, is_last)
        with without_dispatch_modes():
            if any(p.grad is not None and nonfinite_kind(p.grad) for p in parameters_of(self.optimizer)):
                return
        # Through the class, since schedulers and the guard itself wrap the instance's step.
        make_update: Any = type(self.optimizer).step
        takes_closure = "closure" in inspect.signature(make_update).parameters
        make_update(self.optimizer, **({"closure": lambda: losses[-1]} if takes_closure else {}))
        states = [optimizer.state.get(self.parameter) or {} for optimizer in with_inner_optimizers(self.optimizer)]  # type: ignore[arg-type]
        with without_dispatch_modes():
            tensors = [self.parameter, *(value for state in states for value in state.values())]
            bad = next((t for t in tensors if isinstance(t, Tensor) and nonfinite_kind(t)), None)
        if bad is not None:
            backward(BadOutput("", bad))
