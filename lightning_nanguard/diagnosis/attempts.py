"""Running a recorded step again, and seeing how it fails."""

import gc
import math
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lightning_nanguard._compat.frames import is_plumbing
from lightning_nanguard._compat.torch import local_shard, without_dispatch_modes
from lightning_nanguard.base import batches
from lightning_nanguard.base.batch_copies import copy_for_replay
from lightning_nanguard.base.host import Backward, BadOutput
from lightning_nanguard.base.saved import signals_held
from lightning_nanguard.base.tensors import nonfinite_kind
from lightning_nanguard.checks.failure import LargestGradient
from lightning_nanguard.checks.norms import Norms, read, sketch
from lightning_nanguard.checks.reading import Reading
from lightning_nanguard.checks.window import MicroBatch
from lightning_nanguard.diagnosis.findings import Reach
from lightning_nanguard.diagnosis.tracing.healer import Cure, Healer
from lightning_nanguard.diagnosis.tracing.lineage import Ancestor, Historian
from lightning_nanguard.diagnosis.tracing.origins import Origin
from lightning_nanguard.diagnosis.tracing.seeds import seed_origins
from lightning_nanguard.diagnosis.tracing.sites import SiteFinder, is_own_file
from lightning_nanguard.diagnosis.tracing.tracer import Tracer
from lightning_nanguard.incident import Check
from lightning_nanguard.rerun.dispatch import Lockstep, ReplayAborted, ReplayMode
from lightning_nanguard.rerun.float64 import Float64Mode, widened
from lightning_nanguard.rerun.offload import activations_on_host
from lightning_nanguard.rerun.sandbox import sandbox
from lightning_nanguard.rerun.scene import Scene
from lightning_nanguard.state.buffers import SavedBuffers
from lightning_nanguard.state.memory import MemoryBudget


@dataclass(kw_only=True)
class Variation:
    """How one replay differs from the recorded step."""

    trace: bool = True
    batch: Any = None
    """In place of the recorded one."""
    with_earlier_batches: bool = False
    fill: float = 0.0
    """What uninitialised memory holds."""
    other_draws: bool = False
    runs_to_end: bool = False
    """Whether to run the backward pass whatever the loss is, as the live step does."""
    cure: Cure | None = None
    history_of: Origin | None = None
    """The origin whose operands to follow back."""
    in_float64: bool = False
    sketches_gradients: bool = False
    other_weights: Callable[[], AbstractContextManager[None]] = nullcontext
    with_edit: Callable[[], AbstractContextManager[None]] = nullcontext
    on_tick: Callable[[Tracer], None] | None = None


@dataclass
class Attempt:
    """How one replay went."""

    check: Check | None = None
    """What failed. ``None`` if nothing did, or if the step raised and no NaN has been shown to be the cause."""
    reach: Reach | None = None
    origin: Origin | None = None
    parameters: tuple[str, ...] = ()
    largest: LargestGradient | None = None
    masks: list[Origin] = field(default_factory=list)
    fill: float = 0.0
    has_allocated: bool = False
    has_loss: bool = False
    loss: float = 0.0
    uses_half: bool = False
    """Whether any op gave float16 or bfloat16."""
    has_gradients: bool = False
    gradients_are_zero: bool = False
    error: Exception | None = None
    error_site: tuple[Any, ...] | None = None
    """The error's type, file and line."""
    error_module: str | None = None
    suspects: list[Origin] = field(default_factory=list)
    """The faults that a step had made when it raised, the likeliest cause first."""
    ops: int = 0
    operands: list[Ancestor | None] = field(default_factory=list)
    sketches: list[list[float] | None] = field(default_factory=list)
    """A few projections of the gradient of each of the scene's parameters."""
    is_faithful: bool = True
    """Whether a replay in float64 was one throughout, with the step's own random draws."""

    def blame(self, check: Check, reach: Reach, tensors: list[Tensor], tracer: Tracer | None) -> None:
        """Note what failed, and the earliest origin of these tensors' non-finite values."""
        self.check, self.reach = check, reach
        if tracer is not None:
            found = {origin for tensor in tensors for origin in tracer.origins_of(tensor)}
            own = [origin for origin in found if origin.root.source != "remote"]
            self.origin = min(own, key=lambda o: (o.is_mask, o.root.number, -o.number), default=None)
            self.masks = tracer.origins.masks()

    def fails_like(self, other: "Attempt") -> bool:
        """Say whether this replay shows the same fault as another."""
        if self.error is not None:
            return self.error_site == other.error_site
        if self.origin is not None and other.origin is not None:
            return self.origin.root.key == other.origin.root.key
        owners = [attempt.largest and attempt.largest.parameter for attempt in (self, other)]
        return (self.check, self.origin, owners[0]) == (other.check, other.origin, owners[1])


def attempt(scene: Scene, variation: Variation) -> Attempt:
    """Replay once. Every rank must call this equally often; an error on one of them ends it safely on all."""
    result, lockstep = Attempt(fill=variation.fill), Lockstep(scene.ranks, scene.is_alone)
    try:
        with signals_held() as interruptible:
            _Replay(scene, variation, lockstep, result, interruptible).run()
    except ReplayAborted:
        if result.check is None:
            result.error = RuntimeError("the ranks could not replay their collectives together")
            result.error_site = ()
    except Exception as error:
        result.error, result.error_site = error, _site_of(error)
        owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__))
        names = [scene.model.module_names[id(owner)] for owner in owners if id(owner) in scene.model.module_names]
        result.error_module = names[-1] if names else None
        traceback.clear_frames(error.__traceback__)  # they hold the activations
    lockstep.finish()
    return result


def _site_of(error: Exception) -> tuple[Any, ...]:
    frames = [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    places = [(c.co_filename, line) for c, line in frames if not is_plumbing(c) and not is_own_file(c.co_filename)]
    return (type(error), *places[-1:])


class _LossIsBad(BaseException):
    """Ends a replay at a non-finite loss, since the backward pass could add nothing."""


class _Replay:
    """One run of the step in a sandbox. It blames the origin on the loss, else on the gradients or buffers."""

    def __init__(
        self,
        scene: Scene,
        variation: Variation,
        lockstep: Lockstep,
        result: Attempt,
        interruptible: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self.scene, self.variation, self.lockstep, self.result = scene, variation, lockstep, result
        self.interruptible = interruptible
        self.undo_writes = not scene.model.is_sharded  # FSDP frees and refills its own storage in place
        self.tracer: Tracer | None = None

    def run(self) -> None:
        scene, variation, micro = self.scene, self.variation, self.scene.suspect
        if micro.missing:
            raise micro.missing
        with sandbox(scene.model, scene.parameters), ExitStack() as stack:
            scene.rewind()
            stack.enter_context(variation.other_weights())
            stack.enter_context(variation.with_edit())
            for earlier in scene.window[: scene.index] if variation.with_earlier_batches else ():
                if not earlier.missing:
                    mode = ReplayMode(self.lockstep, self.undo_writes)
                    stack.callback(mode.restore)
                    earlier.rng.restore()
                    self._run_step(earlier, copy_for_replay(earlier.batch).batch, mode, scene.backward)

            copy = copy_for_replay(micro.batch if variation.batch is None else variation.batch)
            mode = self._mode()
            stack.callback(mode.restore)
            buffers = SavedBuffers(scene.model)
            buffers.capture()
            if self.tracer is not None:
                seed_origins(self.tracer, scene, copy.tensors)
            if isinstance(mode, Historian):
                mode.name(copy.tensors, "input")
                mode.name(scene.model.parameters, "parameter")
                mode.name(scene.model.buffers(), "buffer")
            if variation.in_float64:
                copy.batch = batches.map_leaves(copy.batch, lambda _, leaf: widened(leaf))
            micro.rng.restore()
            if variation.other_draws:
                micro.rng.diverge()
            try:
                self._run_step(micro, copy.batch, mode, self._backward)
            except _LossIsBad:
                pass
            except Exception:
                self._note_suspects()
                raise
            finally:
                self.result.uses_half = mode.uses_half
                self.result.is_faithful = not isinstance(mode, Float64Mode) or mode.is_faithful
                self.result.operands = (mode.operands or []) if isinstance(mode, Historian) else []
            self._judge(mode, buffers)

    def _mode(self) -> ReplayMode:
        variation = self.variation
        if variation.in_float64:
            return Float64Mode(self.lockstep, self.undo_writes, variation.fill)
        if not variation.trace:
            return ReplayMode(self.lockstep, self.undo_writes, variation.fill)
        sites = SiteFinder(self.scene.model.module_names, self.scene.step.function, self._run_step.__code__)
        if variation.history_of is not None:
            self.tracer = Historian(self.lockstep, self.undo_writes, variation.fill, sites)
            self.tracer.target = variation.history_of.key
        elif variation.cure is None:
            self.tracer = Tracer(self.lockstep, self.undo_writes, variation.fill, sites)
        else:
            self.tracer = Healer(self.lockstep, self.undo_writes, variation.fill, sites)
            self.tracer.cure = variation.cure
        self.tracer.on_tick = variation.on_tick
        return self.tracer

    def _run_step(self, micro: MicroBatch, batch: Any, mode: ReplayMode, backward: Backward) -> None:
        room = self.scene.room_on_host
        with activations_on_host(mode.made_by, room) if room else nullcontext(), mode, self.interruptible():
            (micro.step or self.scene.step)(batch, micro.position.batch_idx, backward, micro is self.scene.window[-1])

    def _backward(self, loss: Tensor | BadOutput, *args: Any, **kwargs: Any) -> None:
        if isinstance(loss, BadOutput):
            with without_dispatch_modes():
                self._blame("loss", Reach("output", loss.name), [loss.tensor])
            raise _LossIsBad
        with without_dispatch_modes():
            self.result.loss += float(local_shard(loss.detach()).float().mean())
            if self.result.check is None and nonfinite_kind(loss):
                self._blame("loss", Reach("loss"), [loss])
                if not self.variation.runs_to_end:
                    if self.scene.ranks.size == 1 and not self.scene.model.is_sharded:
                        raise _LossIsBad
                    if self.tracer is not None:  # the other ranks may need this one's collectives
                        self.tracer.is_tracing = False
        self.result.has_loss |= loss.requires_grad
        if loss.requires_grad or any(parameter.requires_grad for parameter in self.scene.parameters):
            self.scene.backward(loss, *args, **kwargs)  # a NaN loss that was swapped for a constant raises here

    def _note_suspects(self) -> None:
        if self.tracer is None:
            return
        last_read = [tensor for tensor in self.tracer.last_read if nonfinite_kind(tensor)]
        seen_last = [origin for tensor in last_read for origin in self.tracer.origins_of(tensor) if not origin.is_mask]
        by_root = {origin.root: origin for origin in (*self.tracer.origins.faults(), *seen_last)}
        self.result.suspects = sorted(
            by_root.values(), key=lambda o: ((o.root.tensor, True) in self.scene.usual_inputs, o not in seen_last)
        )
        self.result.masks, self.result.ops = self.tracer.origins.masks(), self.tracer.tick

    def _judge(self, mode: ReplayMode, buffers: SavedBuffers) -> None:
        result, model = self.result, self.scene.model
        outsiders = [leaf for leaf in mode.new_gradients.values() if model.name_of(leaf) in self.scene.outsiders]
        if self.variation.in_float64:  # the copies have the gradients
            outsiders = list(mode.new_gradients.values())
        parameters = [parameter for parameter in (*self.scene.parameters, *outsiders) if parameter.grad is not None]
        gradients: list[Any] = [parameter.grad for parameter in parameters]
        reading = Reading(parameters, read(Norms(gradients))[0])
        reading.inspect_gradients(gradients)
        result.has_allocated, result.has_gradients = mode.has_allocated, bool(gradients)
        result.gradients_are_zero = self.variation.runs_to_end and reading.grad_norm == 0
        if self.variation.sketches_gradients:
            sketches = read(*(None if p.grad is None else [sketch(p.grad)] for p in self.scene.parameters))
            result.sketches = [values or None for values in sketches]
        if result.check is not None:
            return
        reading.spoiled_buffers = buffers.spoiled()
        sign = next(reading.signs(), None)
        if sign is None:
            return
        if sign.check == "gradient":
            bad = reading.bad_gradients
            self._blame("gradient", Reach("gradients", "", len(bad), len(gradients)), [gradients[i] for i in bad])
            result.parameters = tuple(model.name_of(parameters[i]) for i in bad)
        elif sign.check == "buffer":
            live = model.buffers()
            self._blame("buffer", Reach("buffer", sign.tensor or ""), [live[name] for name in reading.spoiled_buffers])
        else:
            norm, parameter = reading.largest_gradient()
            result.check, result.parameters = sign.check, (model.name_of(parameter),)
            result.largest = LargestGradient(norm, model.name_of(parameter), self.scene.ranks.rank)

    def _blame(self, check: Check, reach: Reach, tensors: list[Tensor]) -> None:
        self.result.blame(check, reach, tensors, self.tracer)


def attempt_within_memory(scene: Scene, variation: Variation) -> Attempt:
    """Replay, and if the device runs out of memory, try once more with less. The scene's later replays do so too."""
    result = attempt(scene, variation)
    if not scene.ranks.any(isinstance(result.error, torch.cuda.OutOfMemoryError)):
        return result
    del result
    gc.collect()  # the error's frames may lie in a cycle with activations
    scene.room_on_host = MemoryBudget(None, scene.ranks).total
    return attempt(scene, variation)


def reproduce(scene: Scene) -> Attempt:
    """Replay under the tracer. If zeros in uninitialised memory make the failure go away, try NaN there."""
    result = attempt_within_memory(scene, Variation(with_earlier_batches=True))
    if scene.ranks.any(result.check is not None or result.error is not None):
        return result
    if scene.ranks.any(result.has_allocated):
        return attempt(scene, Variation(with_earlier_batches=True, fill=math.nan))
    return result
