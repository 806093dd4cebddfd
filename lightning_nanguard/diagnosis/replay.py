"""Running a recorded step again, and seeing how it fails."""

import math
import re
import traceback
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from lightning_nanguard import batches
from lightning_nanguard._compat.torch import without_dispatch_modes
from lightning_nanguard.checks.buffers import SavedBuffers
from lightning_nanguard.checks.norms import Norms, exact_norm, read
from lightning_nanguard.checks.step import overflows
from lightning_nanguard.checks.window import MicroBatch
from lightning_nanguard.diagnosis.dispatch import Lockstep, ReplayAborted, ReplayMode
from lightning_nanguard.diagnosis.origins import Origin
from lightning_nanguard.diagnosis.sandbox import other_leaves_preserved, sandbox
from lightning_nanguard.diagnosis.sites import SiteFinder
from lightning_nanguard.diagnosis.tracer import Tracer
from lightning_nanguard.incident import Check
from lightning_nanguard.model import ModelIndex
from lightning_nanguard.patches import do_nothing
from lightning_nanguard.ranks import Ranks
from lightning_nanguard.run import Backward, Step
from lightning_nanguard.tensors import can_be_nonfinite, nonfinite_kind

_INFINITIES = ("Inf", "-Inf")
_COMPLAINT = re.compile(
    r"\b(nans?|infs?|finite)\b|satisfy the constraint|within the support|should be between 0 and 1|positive.definite",
    re.I,
)


def complains_of_values(error: Exception) -> bool:
    """Say whether an error may come from a check that refuses NaN, as in ``torch.distributions``."""
    messages = [arg for arg in error.args if isinstance(arg, str)]
    return isinstance(error, ValueError | RuntimeError | AssertionError) and any(map(_COMPLAINT.search, messages))


@dataclass(kw_only=True)
class Scene:
    """All that a replay needs."""

    model: ModelIndex
    step: Step
    window: Sequence[MicroBatch]
    parameters: Sequence[Tensor]
    """Those whose gradients count."""
    outsiders: Collection[str] = ()
    """The names of others that count, which are no part of the model and can be found only in the graph."""
    index: int = 0
    """The micro-batch under suspicion."""
    rewind: Callable[[], None] = do_nothing
    """Takes buffers and module attributes back to the start of the window."""
    backward: Backward = Tensor.backward
    ranks: Ranks = field(default_factory=Ranks)
    usual_inputs: Collection[tuple[str, bool]] = ()
    good_batch: Any = None
    has_trained: bool = False
    """Whether any step has been good, which shows what is deliberate."""


@dataclass
class Attempt:
    """How one replay went."""

    check: Check | None = None
    """``None`` if it did not fail."""
    reached: str = ""
    origin: Origin | None = None
    parameters: tuple[str, ...] = ()
    largest: tuple[float, str] | None = None
    masks: list[Origin] = field(default_factory=list)
    fill: float = 0.0
    has_allocated: bool = False
    has_gradients: bool = False
    has_loss: bool = False
    error: Exception | None = None
    was_refused: bool = False
    """The step raised on a non-finite value before there was a loss."""

    @property
    def key(self) -> tuple[Any, ...] | None:
        """Equal for the same fault."""
        if self.origin is not None:
            return self.origin.root.key
        return None if self.check is None else (self.check, self.largest and self.largest[1])


@dataclass(kw_only=True)
class Variation:
    trace: bool = True
    batch: Any = None
    """In place of the recorded one."""
    with_earlier_batches: bool = False
    fill: float = 0.0
    other_draws: bool = False
    on_tick: Callable[[Tracer], None] | None = None


def attempt(scene: Scene, variation: Variation) -> Attempt:
    """Replay once. Every rank must call this equally often; an error on one of them ends it safely on all."""
    result, lockstep = Attempt(fill=variation.fill), Lockstep(scene.ranks)
    try:
        _replay(scene, variation, lockstep, result)
    except ReplayAborted:
        if result.check is None:
            result.error = RuntimeError("the ranks could not replay their collectives together")
    except Exception as error:
        traceback.clear_frames(error.__traceback__)  # they hold the activations
        result.error = error
    lockstep.finish()
    return result


def _replay(scene: Scene, variation: Variation, lockstep: Lockstep, result: Attempt) -> None:
    model, micro = scene.model, scene.window[scene.index]
    if micro.missing:
        raise RuntimeError(micro.missing)
    undo_writes = not model.is_sharded  # FSDP frees and refills its own storage in place
    with sandbox(model, scene.parameters), ExitStack() as stack:
        scene.rewind()
        for earlier in scene.window[: scene.index] if variation.with_earlier_batches else ():
            if not earlier.missing:
                mode = ReplayMode(lockstep, undo_writes)
                stack.callback(mode.undo)
                earlier.rng.restore()
                _run_step(scene, earlier, batches.clone(earlier.batch)[0], mode, scene.backward)

        batch, tensors = batches.clone(micro.batch if variation.batch is None else variation.batch)
        mode = ReplayMode(lockstep, undo_writes, variation.fill)
        if variation.trace:
            sites = SiteFinder(model, scene.step.function, _run_step.__code__)
            mode = Tracer(lockstep, undo_writes, variation.fill, sites)
            mode.on_tick = variation.on_tick
            _seed(mode, scene, tensors)
        stack.callback(mode.undo)
        buffers = SavedBuffers(model)
        buffers.capture()
        micro.rng.restore()
        if variation.other_draws:
            micro.rng.diverge()
        judge = _Judge(scene, mode, result, stack)
        try:
            _run_step(scene, micro, batch, mode, judge.backward)
        except _LossIsBad:
            pass
        except Exception as error:
            if not judge.explains(error):
                raise
        judge.finish(buffers)


def _run_step(scene: Scene, micro: MicroBatch, batch: Any, mode: ReplayMode, backward: Backward) -> None:
    with mode:
        (micro.step or scene.step)(batch, micro.position.batch_idx, backward, micro is scene.window[-1])


def _seed(tracer: Tracer, scene: Scene, inputs: dict[str, Tensor]) -> None:
    for path, tensor in inputs.items():
        is_usual = (path, False) in scene.usual_inputs
        tracer.seed(tensor, "input", path, _INFINITIES if is_usual else () if scene.has_trained else ("-Inf",))
    buffers = scene.model.buffers()
    state = {name: t for name, t in {**scene.model.parameters, **buffers}.items() if can_be_nonfinite(t)}
    for (name, tensor), norm in zip(state.items(), *read(Norms([t.detach() for t in state.values()])), strict=True):
        if not math.isfinite(norm):
            is_deliberate = scene.has_trained or name in buffers
            tracer.seed(tensor, "buffer" if name in buffers else "parameter", name, _INFINITIES * is_deliberate)


class _LossIsBad(BaseException):
    """The backward pass could add nothing."""


class _Judge:
    """Blames the origin on the loss, else on the gradients, else on the buffers."""

    def __init__(self, scene: Scene, mode: ReplayMode, result: Attempt, stack: ExitStack) -> None:
        self.scene, self.mode, self.result, self.stack = scene, mode, result, stack
        self.tracer = mode if isinstance(mode, Tracer) else None
        self.parameters = list(scene.parameters)

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        with without_dispatch_modes():
            if self.result.check is None and nonfinite_kind(loss):
                self._blame("loss", "the loss", [loss])
                if self.scene.ranks.size == 1 and not self.scene.model.is_sharded:
                    raise _LossIsBad
                if self.tracer is not None:  # the other ranks may need this one's collectives
                    self.tracer.is_tracing = False
        if loss.requires_grad:
            self.result.has_loss = True
            if not self.scene.model.is_sharded:
                known = {*self.scene.model.parameter_names, *map(id, self.parameters)}
                others = self.stack.enter_context(other_leaves_preserved(loss, known))
                self.parameters += [leaf for leaf in others if self.scene.model.name_of(leaf) in self.scene.outsiders]
            self.scene.backward(loss, *args, **kwargs)

    def explains(self, error: Exception) -> bool:
        """Blame what the step was looking at when it raised, if that is a fault."""
        if self.tracer is None or self.result.check is not None or not complains_of_values(error):
            return False
        refused = [tensor for tensor in self.tracer.last_read if nonfinite_kind(tensor)]
        origins = [origin for tensor in refused for origin in self.tracer.origins_of(tensor)]
        if all(origin.is_mask or (origin.tensor, True) in self.scene.usual_inputs for origin in origins):
            return False
        self._blame("loss", f"a check that raised {type(error).__name__}", refused)
        self.result.was_refused = True
        return True

    def finish(self, buffers: SavedBuffers) -> None:
        self.result.has_allocated = self.mode.has_allocated
        if self.result.check is not None:
            return
        self.result.has_gradients = any(parameter.grad is not None for parameter in self.parameters)
        name_of = self.scene.model.name_of
        gradients = {name_of(p): p.grad for p in self.parameters if p.grad is not None}
        norms = dict(zip(gradients, *read(Norms(list(gradients.values()))), strict=True))
        suspects = [name for name, norm in norms.items() if not math.isfinite(norm)]
        if bad := [name for name in suspects if nonfinite_kind(gradients[name])]:
            self._blame("gradient", f"{len(bad)} of {len(gradients)} gradients", [gradients[name] for name in bad])
            self.result.parameters = tuple(bad)
        elif spoiled := buffers.spoiled():
            self._blame("buffer", spoiled[0], [self.scene.model.buffers()[name] for name in spoiled])
        elif norms:
            norms |= {name: exact_norm(gradients[name]) for name in suspects}
            owners = [p for p in self.parameters if p.grad is not None]
            if overflows(math.hypot(*norms.values()), owners, list(norms.values())):
                self.result.check = "grad_norm"
                self.result.largest = max((norm, name) for name, norm in norms.items())
                self.result.parameters = self.result.largest[1:]

    def _blame(self, check: Check, reached: str, tensors: list[Tensor]) -> None:
        self.result.check, self.result.reached = check, reached
        if self.tracer is not None:
            found = {origin for tensor in tensors for origin in self.tracer.origins_of(tensor)}
            own = [origin for origin in found if origin.root.source != "remote"]
            self.result.origin = min(own, key=lambda o: (o.is_mask, o.root.number, -o.number), default=None)
            self.result.masks = [origin for origin in self.tracer.origins.all if origin.is_mask]
