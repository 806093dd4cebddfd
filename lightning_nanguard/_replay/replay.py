"""Running one replay on one rank: its configuration (``ReplayConfig``) and its result (``ReplayResult``)."""

import traceback
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from lightning_nanguard._monitor.buffers import SavedBuffers
from lightning_nanguard._monitor.failure import LargestGradient
from lightning_nanguard._monitor.module_state import attribute_tensors
from lightning_nanguard._monitor.norms import Norms, nonfinite_among, read, sketch
from lightning_nanguard._monitor.step_statistics import StepStatistics
from lightning_nanguard._monitor.window import MicroBatch, NotKept
from lightning_nanguard._replay.effects import Effect, EffectMonitor, ReplayAborted
from lightning_nanguard._replay.mode import ReplayMode
from lightning_nanguard._replay.ops import OpCall
from lightning_nanguard._replay.recorded_step import RecordedStep
from lightning_nanguard._replay.sandbox import activations_on_cpu, locks_released, sandbox
from lightning_nanguard._replay.tracing.lineage import Trail, follow_back
from lightning_nanguard._replay.tracing.origins import Origin, noting_numpy_errors
from lightning_nanguard._replay.tracing.sites import SiteFinder, is_own_file
from lightning_nanguard._replay.tracing.tape import Tape
from lightning_nanguard._replay.tracing.tracer import Cure, NonFiniteReplacer, Tracer
from lightning_nanguard._utils.batches import copy_for_replay
from lightning_nanguard._utils.patching import do_nothing
from lightning_nanguard._utils.saved import signals_held
from lightning_nanguard._utils.step import Backward, BadOutput
from lightning_nanguard._utils.tensors import is_additive_mask, nonfinite_kind
from lightning_nanguard._utils.torch_internals import (
    is_plumbing,
    local_shard,
    subclassing_under_modes,
    without_dispatch_modes,
)
from lightning_nanguard.incident import Check


@dataclass(frozen=True, kw_only=True)
class ReplayConfig:
    """How a replay differs from the recorded step. It is plain data, which one rank sends to the others."""

    trace: bool = False
    index: int | None = None
    """The micro-batch to run, if not the suspect."""
    on_good_batch: bool = False
    batch: Any = None
    """A batch to use in place of the recorded one, only on the rank that asks for the replay."""
    with_earlier_batches: bool = False
    fill: float = 0.0
    """The value to put in uninitialised memory."""
    other_draws: int = 0
    """Each number above 0 gives the step other random numbers."""
    runs_to_end: bool = False
    """Whether to run the backward pass whatever the loss is, as the live step does."""
    as_function: bool = False
    """Whether to compute a stand-in loss from the model's outputs, where the loop computes the real one."""
    cure: Cure | None = None
    history_of: tuple[Any, ...] | None = None
    """The key of the origin whose failing element is followed back through the earlier ops."""
    watched: Sequence[str] = ()
    """The names of the parameters to check for non-finite values after the step."""
    sketches_gradients: bool = False
    change: Callable[[RecordedStep], AbstractContextManager[Any]] | None = None
    """Changes the model or the code during the replay. It must be a module's function, or a ``partial`` of one."""
    on_tick: Callable[[Tracer], None] | None = None
    observer: Callable[[RecordedStep, ReplayMode, Tracer, dict[str, Tensor]], AbstractContextManager[Any]] | None = None
    """Watches the ops of a traced replay, given the batch's tensors. Like ``change``, it must be picklable."""
    despite_effects: bool = False
    """Whether to run although the step has outside effects, as the run's survival depends on the answer."""

    @property
    def is_recorded_step(self) -> bool:
        """Whether the replay has the batch, the weights and the code of the live step, and so the same results."""
        has_other_batch = self.on_good_batch or self.batch is not None
        return not (has_other_batch or self.change or self.cure or self.other_draws or self.fill)


class Status(IntEnum):
    """The outcome of a replay. With several ranks, the highest value counts."""

    PASSED = 0
    BROKEN = 1
    """It raised an error that the live step didn't, and so shows nothing."""
    FAILED = 2


class Reach(NamedTuple):
    """Where a non-finite value ended up."""

    what: Literal["loss", "gradients", "buffer", "error", "output"]
    name: str = ""
    """The name of the buffer, the output, or the error's type."""
    bad: int = 0
    total: int = 0


@dataclass
class ReplayResult:
    """The result of one replay on one rank."""

    status: Status = Status.PASSED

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
    has_drawn: bool = False
    """Whether a traced replay drew random numbers."""
    draws: tuple[str, ...] = ()
    """The ops that drew them with torch, as in ``ReplayMode.draws``."""
    op_names: frozenset[str] = frozenset()
    with_gradient: tuple[str, ...] = ()
    """The names of the parameters that got a gradient."""
    grad_norm: float = 0.0
    has_own_collectives: bool = False
    has_made_watched_nonfinite: bool = False
    error: Exception | None = None
    error_site: tuple[Any, ...] | None = None
    """The error's type, file and line."""
    error_module: str | None = None
    is_out_of_memory: bool = False
    observed: Any = None
    """The value that the context manager of the request's ``observer``, or else of its ``change``, yielded."""
    suspects: list[Origin] = field(default_factory=list)
    """The non-finite values that the step had produced when it raised an error, the likeliest cause first."""
    ops: int = 0
    trail: Trail | None = None
    sketches: list[list[float] | None] = field(default_factory=list)
    """A few projections of the gradient of each of the recorded step's parameters."""
    effect: Effect | None = None
    """What the step did outside the model, or was about to do."""
    is_cut_short: bool = False
    """Whether an outside effect ended the replay before it showed anything, or kept it from starting."""

    def blame(self, check: Check, reach: Reach, tensors: list[Tensor], tracer: Tracer | None) -> None:
        """Record which check failed, and the earliest origin of these tensors' non-finite values."""
        self.check = check
        self.reach = reach
        if tracer is not None:
            found = {origin for tensor in tensors for origin in tracer.origins_of(tensor)}
            own = [origin for origin in found if origin.root.source != "remote"]
            self.origin = min(own, key=lambda o: (o.is_mask, o.root.number, -o.number), default=None)
            self.masks = tracer.origins.masks()

    def fails_like(self, other: "ReplayResult") -> bool:
        """Say whether this replay shows the same fault as another."""
        if self.error is not None:
            return self.error_site == other.error_site
        if self.origin is not None and other.origin is not None:
            return self.origin.root.key == other.origin.root.key
        owners = [replay_result.largest and replay_result.largest.parameter for replay_result in (self, other)]
        return (self.check, self.origin, owners[0]) == (other.check, other.origin, owners[1])


def replay(
    recorded: RecordedStep,
    config: ReplayConfig,
    rank: int,
    on_collective: Callable[[OpCall], None] | None,
    monitor: EffectMonitor | None = None,
) -> ReplayResult:
    """Replay on this rank. ``on_collective`` is given if the step's collectives may need other ranks."""
    result = ReplayResult(fill=config.fill)
    try:
        with signals_held() as interruptible:
            _Replay(_recorded_for(config, recorded), config, rank, on_collective, result, interruptible, monitor).run()
    except ReplayAborted as reason:
        if result.check is None:
            result.error = RuntimeError(*reason.args)
            result.error_site = ()
    except Exception as error:
        result.error = error
        result.error_site = _site_of(error)
        result.is_out_of_memory = isinstance(error, torch.cuda.OutOfMemoryError)
        owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__))
        names = [recorded.model.module_names[id(owner)] for owner in owners if id(owner) in recorded.model.module_names]
        result.error_module = names[-1] if names else None
        traceback.clear_frames(error.__traceback__)  # they hold the activations
    result.effect = None if monitor is None else monitor.effect
    if result.check is not None or (type(result.error) is recorded.raised and result.error_site):
        result.status = Status.FAILED
    elif result.error is not None:
        result.status = Status.BROKEN
    return result


def _recorded_for(config: ReplayConfig, recorded: RecordedStep) -> RecordedStep:
    if not config.on_good_batch:
        return recorded if config.index is None else replace(recorded, index=config.index)
    if recorded.good is None:
        raise NotKept("size")
    return replace(recorded, window=[recorded.good], index=0)


def _site_of(error: Exception) -> tuple[Any, ...]:
    frames = [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    places = [(c.co_filename, line) for c, line in frames if not is_plumbing(c) and not is_own_file(c.co_filename)]
    return (type(error), *places[-1:])


class _LossIsBad(BaseException):
    """Ends a replay at a non-finite loss, since the backward pass could add nothing."""


@dataclass
class _Replay:
    """One run of the step in a sandbox. It checks the loss first, and then the gradients and buffers."""

    recorded: RecordedStep
    config: ReplayConfig
    rank: int
    on_collective: Callable[[OpCall], None] | None
    result: ReplayResult
    interruptible: Callable[[], AbstractContextManager[None]]
    monitor: EffectMonitor | None
    tracer: Tracer | None = None

    def run(self) -> None:
        recorded = self.recorded
        config = self.config
        micro = self.recorded.suspect
        if micro.missing:
            raise micro.missing
        with sandbox(recorded.model, recorded.parameters) as state, ExitStack() as stack:
            stack.enter_context(recorded.setting())
            recorded.rewind()
            if self.monitor is not None:  # after the rewind, which brings back the attributes of the step's start
                stack.enter_context(state.watched_by(self.monitor))
            if config.change is not None:
                self.result.observed = stack.enter_context(config.change(recorded))
            if config.with_earlier_batches:
                self._run_earlier_batches(stack)
            copy = copy_for_replay(micro.batch if config.batch is None else config.batch)
            mode = self._mode(stack, config.fill)
            buffers = SavedBuffers(recorded.model)
            buffers.capture()
            self._add_observers(mode, copy.tensors, stack)
            micro.rng.restore()
            for _ in range(config.other_draws):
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
                self.result.op_names = frozenset(op.name for op in mode.ops)
                self.result.draws = tuple(mode.draws) if config.trace else ()
                self.result.has_drawn = config.trace and not micro.rng.is_current()
                self.result.has_made_watched_nonfinite = any(
                    nonfinite_kind(recorded.model.parameters[n]) for n in config.watched
                )
            self._judge(mode, buffers)

    def _run_earlier_batches(self, stack: ExitStack) -> None:
        for earlier in self.recorded.window[: self.recorded.index]:
            if not (earlier.missing or earlier.has_raised):
                earlier.rng.restore()
                self._run_step(earlier, copy_for_replay(earlier.batch).batch, self._mode(stack), self.recorded.backward)

    def _mode(self, stack: ExitStack, fill: float = 0.0) -> ReplayMode:
        mode = ReplayMode(True, fill, self.on_collective or do_nothing, self.recorded.model.is_sharded)
        stack.callback(mode.restore)
        return mode

    def _add_observers(self, mode: ReplayMode, inputs: dict[str, Tensor], stack: ExitStack) -> None:
        config = self.config
        result = self.result
        model = self.recorded.model
        if not config.trace:
            return
        self.tracer = Tracer(mode, SiteFinder(model.module_names, self.recorded.step.function, self._run_step.__code__))
        self.tracer.on_tick = config.on_tick
        stack.enter_context(noting_numpy_errors(self.tracer.sites, self.tracer.numpy_errors))
        seeds = seed_origins(self.tracer, self.recorded, inputs)
        if config.observer is not None:
            result.observed = stack.enter_context(config.observer(self.recorded, mode, self.tracer, inputs))
        if config.cure is not None:
            replacer = NonFiniteReplacer(mode, self.tracer, config.cure)
            for tensor in seeds:
                replacer.replace_in(tensor)
        if config.history_of is not None:
            tape = Tape(mode, self.tracer, config.history_of)
            tape.name(inputs, "input")
            tape.name(model.parameters, "parameter")
            tape.name(model.buffers(), "buffer")
            tape.name(attribute_tensors(model), "attribute")
            stack.callback(lambda: setattr(result, "trail", follow_back(tape)))

    def _run_step(self, micro: MicroBatch, batch: Any, mode: ReplayMode, backward: Backward) -> None:
        step: Any = micro.step or self.recorded.step
        step = step.as_function() if self.config.as_function else step
        room = self.recorded.room_on_cpu
        offloading = activations_on_cpu(mode.made_by, room) if room else nullcontext()
        watching = nullcontext() if self.monitor is None else self.monitor.watching()
        with locks_released(), watching, offloading, subclassing_under_modes(), mode, self.interruptible():
            step(batch, micro.position.batch_idx, backward, micro is self.recorded.window[-1])

    def _backward(self, loss: Tensor | BadOutput, *args: Any, **kwargs: Any) -> None:
        with without_dispatch_modes():
            if isinstance(loss, BadOutput):
                if self.result.check is None:
                    self._blame("loss", Reach("output", loss.name), [loss.tensor])
                return self._end_unless_needed()
            self.result.loss += float(local_shard(loss.detach()).float().mean())
            if self.result.check is None and nonfinite_kind(loss):
                self._blame("loss", Reach("loss"), [loss])
                if not self.config.runs_to_end:
                    self._end_unless_needed()
        self.result.has_loss |= loss.requires_grad
        if loss.requires_grad or any(parameter.requires_grad for parameter in self.recorded.parameters):
            self.recorded.backward(loss, *args, **kwargs)  # a NaN loss that was swapped for a constant raises here

    def _end_unless_needed(self) -> None:
        """End a replay that has shown its fault, unless the other ranks may need this one's collectives."""
        if (self.on_collective is None or self.recorded.is_alone) and not self.recorded.model.is_sharded:
            raise _LossIsBad
        if self.tracer is not None:
            self.tracer.is_tracing = False

    def _note_suspects(self) -> None:
        if self.tracer is None:
            return
        last_read = [tensor for tensor in self.tracer.last_read if nonfinite_kind(tensor)]
        seen_last = [origin for tensor in last_read for origin in self.tracer.origins_of(tensor) if not origin.is_mask]
        by_root = {origin.root: origin for origin in (*self.tracer.origins.faults(), *seen_last)}
        self.result.suspects = sorted(
            by_root.values(), key=lambda o: ((o.root.tensor, True) in self.recorded.usual_inputs, o not in seen_last)
        )
        self.result.masks = self.tracer.origins.masks()
        self.result.ops = self.tracer.tick

    def _judge(self, mode: ReplayMode, buffers: SavedBuffers) -> None:
        result = self.result
        model = self.recorded.model
        outsiders = [leaf for leaf in mode.leaves.values() if model.name_of(leaf) in self.recorded.outsiders]
        parameters = [parameter for parameter in (*self.recorded.parameters, *outsiders) if parameter.grad is not None]
        gradients: list[Any] = [parameter.grad for parameter in parameters]
        stats = StepStatistics(parameters, read(Norms(gradients))[0])
        stats.inspect_gradients(gradients)
        result.has_allocated = mode.has_allocated
        result.with_gradient = tuple(map(model.name_of, parameters))
        result.grad_norm = stats.grad_norm
        result.has_own_collectives = mode.has_own_collectives
        if self.config.sketches_gradients:
            sketches = read(*(None if p.grad is None else [sketch(p.grad)] for p in self.recorded.parameters))
            result.sketches = [values or None for values in sketches]
        if result.check is not None:
            return
        stats.nonfinite_buffers = buffers.turned_nonfinite()
        symptom = next(stats.symptoms(), None)
        if symptom is None:
            return
        if symptom.check == "gradient":
            bad = stats.bad_gradients
            self._blame("gradient", Reach("gradients", "", len(bad), len(gradients)), [gradients[i] for i in bad])
            result.parameters = tuple(model.name_of(parameters[i]) for i in bad)
        elif symptom.check == "buffer":
            live = model.buffers()
            self._blame(
                "buffer", Reach("buffer", symptom.tensor or ""), [live[name] for name in stats.nonfinite_buffers]
            )
        else:
            norm, parameter = stats.largest_gradient()
            result.check = symptom.check
            result.parameters = (model.name_of(parameter),)
            result.largest = LargestGradient(norm, model.name_of(parameter), self.rank)

    def _blame(self, check: Check, reach: Reach, tensors: list[Tensor]) -> None:
        self.result.blame(check, reach, tensors, self.tracer)


_BOTH_INFINITIES = ("Inf", "-Inf")


def seed_origins(tracer: Tracer, recorded: RecordedStep, inputs: dict[str, Tensor]) -> list[Tensor]:
    """Give each non-finite input, parameter, buffer and attribute an origin of its own. Return those tensors."""
    model = recorded.model
    parts = (inputs, model.parameters, model.buffers(), attribute_tensors(model))
    found = list(map(nonfinite_among, parts))
    inputs, parameters, buffers, attributes = found
    for path, tensor in inputs.items():
        is_usual = (path, False) in recorded.usual_inputs
        tracer.seed(tensor, "input", path, _BOTH_INFINITIES if is_usual else () if recorded.has_trained else ("-Inf",))
    for name, tensor in parameters.items():
        tracer.seed(tensor, "parameter", name, _BOTH_INFINITIES if recorded.has_trained else ())
    for name, tensor in buffers.items():
        tracer.seed(tensor, "buffer", name, _masks_in(tensor, name in recorded.usual_infinities))
    for name, tensor in attributes.items():
        if not tracer.origins.has_label(tensor):
            tracer.seed(tensor, "attribute", name, _masks_in(tensor, name in recorded.usual_infinities))
    return [tensor for part in found for tensor in part.values()]


def _masks_in(tensor: Tensor, is_usual: bool) -> tuple[str, ...]:
    """Say which infinities are deliberate. ``+inf`` must have been there in a good step, or stand among zeros."""
    return _BOTH_INFINITIES if is_usual or is_additive_mask(tensor) else ("-Inf",)
