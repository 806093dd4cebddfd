"""The public functions that work outside a run: ``diagnose``, ``replay`` and ``load_batch``, with their helpers."""

import ast
import os
import pdb
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from types import FrameType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from lightning_nanguard._diagnosis.case import Case, SavedBundle
from lightning_nanguard._diagnosis.culprits import diagnosis_of, figure_of
from lightning_nanguard._diagnosis.experiments import blame_error
from lightning_nanguard._diagnosis.findings import Diagnosis, SpikeFinding, diagnose_nonfinite_state
from lightning_nanguard._diagnosis.insights import with_insight, with_state_insight
from lightning_nanguard._diagnosis.investigator import with_rows_found
from lightning_nanguard._engine.evaluation import bad_output_in
from lightning_nanguard._integrations.lightning.context import lightning_package_of, rebuilt_step
from lightning_nanguard._integrations.lightning.internals import inside_fabric_backward
from lightning_nanguard._integrations.loop.context import LossFunction, LossStep, without_autocast
from lightning_nanguard._integrations.watch.calls import RecordedCalls
from lightning_nanguard._monitor.failure import Failure, Spike, Symptom
from lightning_nanguard._monitor.state_check import StateCheck
from lightning_nanguard._monitor.window import MicroBatch
from lightning_nanguard._replay.recorded_step import RecordedStep
from lightning_nanguard._replay.replay import ReplayConfig
from lightning_nanguard._replay.replayer import Replayer
from lightning_nanguard._replay.sandbox import replaying
from lightning_nanguard._replay.tracing.sites import Site
from lightning_nanguard._replay.tracing.tracer import Tracer
from lightning_nanguard._reporting import console, wording
from lightning_nanguard._reporting.bundles import BundleError, load, packing
from lightning_nanguard._reporting.bundles.codec import Decoder
from lightning_nanguard._reporting.bundles.missing_parts import (
    Doubt,
    LostPart,
    LostPartUsed,
    tensors_around,
    what_the_model_lacks,
)
from lightning_nanguard._reporting.wording import incident_of
from lightning_nanguard._utils import batches
from lightning_nanguard._utils.batches import BatchCopier
from lightning_nanguard._utils.model import ModelIndex, ModelLike
from lightning_nanguard._utils.precision import Precision
from lightning_nanguard._utils.rng import RandomState
from lightning_nanguard._utils.step import Backward, BadOutput, Extent, Position, Step
from lightning_nanguard._utils.tensors import can_be_nonfinite
from lightning_nanguard.incident import Incident

# Stopping a replay in the user's own frame, just before the failing op.


def stop_at(replayer: Replayer, site: Site, fill: float) -> None:
    """Replay the step, and open the debugger just before the op at ``site``."""

    def on_tick(tracer: Tracer) -> None:
        if tracer.tick == site.tick:
            frames = list(tracer.sites.frames())
            _open_debugger(next((f for f in frames if tracer.sites.is_users(f.f_code.co_filename)), frames[0]))

    replayer.run(ReplayConfig(trace=True, with_earlier_batches=True, fill=fill, on_tick=on_tick))


def _open_debugger(frame: FrameType) -> None:
    is_default = os.environ.get("PYTHONBREAKPOINT", "") in ("", "pdb.set_trace")
    if is_default and sys.breakpointhook is sys.__breakpointhook__:
        # set_trace() would stop at the next line that runs, which is the guard's.
        debugger = pdb.Pdb()
        debugger.reset()
        debugger.interaction(frame, None)
        return
    # Other debuggers stop in their caller, so call them from a frame with the user's file, line and names.
    code = ast.parse("breakpoint()\npass")
    for node in ast.walk(code):
        if hasattr(node, "lineno"):
            node.lineno = node.end_lineno = frame.f_lineno  # type: ignore[attr-defined]
    compiled = compile(code, frame.f_code.co_filename, "exec").replace(co_name=frame.f_code.co_name)
    exec(compiled, frame.f_globals, dict(frame.f_locals))


# Replaying a function that may return a loss, or else logits, images or tokens.


class AnyStep(LossStep):
    """Runs the backward pass if the function returns a loss, and otherwise passes a non-finite result to the tracer."""

    def __init__(self, loss_fn: LossFunction, model: ModelIndex) -> None:
        super().__init__(loss_fn, model.device, Precision.current(model.device))
        self._has_gradients = torch.is_grad_enabled()
        self._returns_loss: bool | None = None
        self._is_evaluating = not self._has_gradients or (model.root is not None and not model.root.training)

    @property
    def is_inference(self) -> bool:
        """Whether the function returns no loss. If it has never returned, the model's mode and the grad mode decide."""
        return self._is_evaluating if self._returns_loss is None else not self._returns_loss

    def __call__(self, batch: Any, batch_idx: int, backward: Backward, is_last: bool) -> None:
        needs_graph = self._has_gradients or self._returns_loss is not False
        module_outputs: Any = nullcontext([]) if self._returns_loss else _bad_outputs_of_calls()
        with (
            self.precision.applied(self.device),
            torch.set_grad_enabled(needs_graph),
            module_outputs as bad_outputs,
        ):
            result = self.loss_fn(batch)
        if isinstance(result, float):
            raise TypeError("`loss_fn` must return a one-element tensor for a loss, and not its `.item()`.")
        loss = result.get("loss", result) if isinstance(result, Mapping) else result
        is_loss = isinstance(loss, Tensor) and loss.numel() == 1 and loss.is_floating_point()
        self._returns_loss = is_loss or result is None
        if is_loss:
            with without_autocast(self.device), inside_fabric_backward():
                backward(loss)
        elif any(map(can_be_nonfinite, batches.tensors_in(result).values())):
            if bad := bad_output_in(result, "the output"):
                backward(bad)
        elif bad_outputs and result is not None:  # tokens and pixels can't show a NaN
            backward(bad_outputs[0])


@contextmanager
def _bad_outputs_of_calls() -> Iterator[list[BadOutput]]:
    """Yield a list that gets the first bad output of a module that is called from outside any other."""
    running: list[nn.Module] = []
    found: list[BadOutput] = []

    def after_call(module: nn.Module, args: Any, output: Any) -> None:
        running.pop()
        if not running and not found and (bad := bad_output_in(output, f"{type(module).__name__}'s output")):
            found.append(bad)

    with (
        register_module_forward_pre_hook(lambda module, args: running.append(module)),
        register_module_forward_hook(after_call, always_call=True),
    ):
        yield found


# Diagnosing a step outside a run, from a given batch or from a saved bundle.

OTHER_DRAWS = 100
SECONDS_FOR_DRAWS = 30


def diagnose(model: ModelLike, loss_fn: LossFunction, batch: Any) -> Incident | None:
    """Find out why a step gives NaN or Inf. The model, its gradients, the batch and the RNG stay as they are.

    Args:
        model: A module, or the bare tensors under optimisation: one, a list or a dict.
        loss_fn: Returns the loss of a batch. It is called several times. If it returns something else, such as logits
            or generated tokens, the outputs are checked and no backward pass is run.
        batch: Any object.

    Returns:
        The incident, or ``None`` if the loss, the gradients and the buffers are finite.

    Example::

        print(diagnose(model, lambda batch: F.mse_loss(model(batch[0]), batch[1]), batch))
    """
    index = ModelIndex(model)
    step = AnyStep(loss_fn, index)
    rng = RandomState.capture(index.device, index.generators)
    micro = MicroBatch.capture(batch, Position(0, 0, 0), rng, BatchCopier())
    if micro.missing:
        raise ValueError(f"Can't run this step more than once: {wording.why_not_kept(micro.missing)}.")
    case = _examine(RecordedStep(model=index, step=step, window=[micro], parameters=list(index.parameters.values())))
    if case is not None and step.is_inference:
        case = replace(case, stage="predict")
    return None if case is None else incident_of(case, index)


def replay(
    bundle: str | os.PathLike[str],
    model: ModelLike,
    loss_fn: LossFunction | None = None,
    *,
    debug: bool = False,
    precision: str | None = None,
    weights: str | os.PathLike[str] | None = None,
) -> Incident | None:
    """Run a saved failure again with today's code. The model and the RNG stay as they are.

    Args:
        bundle: The path or URL in ``incident.bundle``.
        model: A model with the same parameters. It borrows the bundle's weights and buffers.
        loss_fn: The loss function, for a bundle of ``LoopGuard`` or transformers. It must use ``model``.
        debug: Open the debugger just before the failing op, in your own frame. It honours ``PYTHONBREAKPOINT``.
        precision: One of Lightning's names, such as ``"32-true"`` or ``"bf16-mixed"``, in the place of the run's.
        weights: For a sharded model's bundle, which has none, the checkpoint to take them from.

    Returns:
        The incident, or ``None`` if the step no longer fails.

    Raises:
        ValueError: If the bundle can't be read, or the model doesn't match it. Also in the place of ``None``, if
            the finite step proves nothing, as when it needs something that the bundle could not store.
    """
    if bundle is None:
        raise ValueError("There is no bundle: only the first incident of each culprit has one.")
    return replay_loaded(load(bundle), model, loss_fn, ReplayOptions(debug, precision, weights))


def load_batch(bundle: str | os.PathLike[str]) -> Any:
    """Return the failing batch of a bundle, on the CPU. A part that could not be stored is ``None``."""
    return Decoder(torch.device("cpu"))(load(bundle)["window"][-1]["batch"])


class ReplayOptions(NamedTuple):
    debug: bool = False
    precision: str | None = None
    weights: str | os.PathLike[str] | None = None
    run_outside: Callable[[Callable[[], None]], None] = lambda work: work()
    """Calls a function whose writes must be real, although the command redirects all others."""


def replay_loaded(
    contents: dict[str, Any],
    model: ModelLike,
    step: Step | LossFunction | None,
    options: ReplayOptions,
    is_built_from_class: bool = False,
) -> Incident | None:
    """Replay a bundle that has been read already. ``step`` is a loss function, or the first step of a script."""
    index = packing.index_for(contents, model)
    contents = packing.with_weights(contents, index, options.weights)
    contents = contents if options.precision is None else packing.in_precision(contents, options.precision)
    with _step_of(contents, index, step) as step:
        modules = _modules_of(type(index.user_module), step.function)
        doubt = Doubt(contents, tensors_around(step.function))
        with packing.unpacked(contents, index, step, modules) as recorded:
            recorded.suspect.extent = getattr(step, "extent", Extent.WHOLE_STEP)
            case = _examine(recorded, options.debug) or _spike_in(recorded, contents["spike"])
            if case is None and contents["draws"] is not None:
                case = _with_other_draws(recorded, contents, options.debug)
        lack = None if case else what_the_model_lacks(contents, index.user_module, is_built_from_class)
        if case is None and lack is None and contents["lost_in_batch"]:
            with packing.unpacked(contents, index, step, modules, LostPart) as recorded:
                lack = _lost_part_in_use(recorded)
    if lack is not None:
        advice = " Name a function that builds the whole model, or use --run." if is_built_from_class else ""
        raise BundleError(f"The step is finite, but that can't be trusted: {lack}.{advice}")
    differences = tuple(packing.differences(contents, index))
    if case is not None:
        saved_culprit = contents["incident"].culprit
        if saved_culprit is not None and saved_culprit.blame == "weights" and case.diagnosis.blame == "code":
            # The run could try earlier weights, and so knew better.
            case = replace(case, diagnosis=replace(case.diagnosis, ruling=None))
        bundle = SavedBundle(contents["incident"].bundle)
        notes = (*case.differences, *differences, *_out_of_reach(contents["incident"]))
        case = replace(case, bundle=bundle, differences=notes)
        incident = incident_of(case, index)
        if _symptom_of(incident) == _symptom_of(contents["incident"]):
            options.run_outside(doubt.note_failure)
        return incident
    if doubt.remains():
        raise BundleError(
            f"The step is finite, but that can't be trusted: {doubt.reason}. Replay it once without your fix: if it "
            "fails then, a later replay can confirm the fix."
        )
    for difference in differences:
        console.say(f"NaNGuard: the replay may differ from the run: {difference}.")
    return None


def _out_of_reach(saved: Incident) -> Iterator[str]:
    """Yield a note if the likely fix is one that a replay can't test."""
    culprit = saved.culprit
    if culprit is not None and culprit.blame == "weights":
        yield "the run's own report blamed the weights, by comparison with earlier ones that a bundle doesn't hold"
    if culprit is not None and culprit.blame == "loader":
        yield "the run's own report blamed the loader, which a replay doesn't run"
    if culprit is not None and (culprit.blame in ("sample", "loader") or culprit.phase == "input"):
        yield "the bundle brings its own batch, so a fix of the data or the loader shows only when you train again"
    elif culprit is not None and culprit.blame == "state":
        yield "the bundle brings its own weights and buffers, so a fix of those shows only when you train again"


def _modules_of(*definitions: object) -> list[ModuleType]:
    """Return the modules in which to look for the classes of a batch."""
    return [sys.modules[name] for owner in definitions if (name := getattr(owner, "__module__", "")) in sys.modules]


def _symptom_of(incident: Incident) -> tuple[Any, ...]:
    culprit = incident.culprit
    return (incident.check,) if culprit is None else (culprit.phase, culprit.op, culprit.tensor)


def _spike_in(recorded: RecordedStep, saved: dict[str, Any] | None) -> Case | None:
    """Return the case of a spike's bundle, if the figure is still too high."""
    if saved is None or not recorded.suspect.extent.has_loss:
        return None
    value = figure_of(Replayer(recorded).run(ReplayConfig()).own, saved["name"])
    if value <= saved["limit"]:
        return None
    spike = Spike(saved["name"], value, saved["usual"], saved["limit"])
    return Case(
        position=recorded.suspect.position,
        failure=Failure(symptom=Symptom("spike", spike=spike), index=recorded.index),
        diagnosis=Diagnosis(SpikeFinding(spike, spike.name, value, None), reproduced=True),
    )


def _with_other_draws(recorded: RecordedStep, contents: dict[str, Any], debug: bool) -> Case | None:
    """Test a fix of a failure that a random draw set off, since a change of the draws alone can make the step finite.

    Return the case of the first other draw that fails. Raise if none does, but the run's own draw was not tested.
    """
    replayer = Replayer(recorded)
    result = replayer.reproduce().own
    if not result.has_drawn:
        return None
    micro = recorded.suspect
    deadline = time.monotonic() + SECONDS_FOR_DRAWS
    tried = 0
    while tried < OTHER_DRAWS and time.monotonic() < deadline:
        with replaying(recorded.model):
            micro.rng = micro.rng.diverged()
        tried += 1
        if replayer.run(ReplayConfig()).failed and (case := _examine(recorded, debug)):
            note = "the step is finite with the run's random state, and fails with another"
            return replace(case, differences=(note,))
    saved = tuple(contents["draws"])
    if result.draws[: len(saved)] != saved or contents["device"] != recorded.model.device.type:
        raise BundleError(
            f"The step is finite, also with {tried} other random states, but that can't be trusted: a random draw set "
            "the failure off, and this replay draws other numbers than the run did. Confirm the fix by training again."
        )
    return None


def _lost_part_in_use(recorded: RecordedStep) -> str | None:
    """Replay with placeholders that raise for the parts of the batch that were not stored. Say if one is used."""
    try:
        result = Replayer(recorded).run(ReplayConfig()).own
    except LostPartUsed as use:
        return f"the step uses a part of the batch that was not stored ({use})"
    return None if result.error is None else "the step depends on a part of the batch that was not stored"


@contextmanager
def _step_of(contents: dict[str, Any], model: ModelIndex, given: Any) -> Iterator[Step]:
    settings = contents["step"]
    position = Position(*contents["window"][-1]["position"])
    precision = Precision(settings["autocast"], settings["default_dtype"])
    is_loss = given is not None and not hasattr(given, "settings")
    if is_loss or (isinstance(given, LossStep) and settings["kind"] == "loop" and not settings.get("calls")):
        yield LossStep(given if is_loss else given.loss_fn, model.device, precision)
    elif settings["kind"] == "lightning" and lightning_package_of(model.user_module):
        with rebuilt_step(model, settings, position, getattr(given, "trainer", None)) as step:
            yield step
    elif settings.get("calls"):
        yield RecordedCalls.rebuilt(settings, packing.calls_in(contents, model, _modules_of(type(model.user_module))))
    elif hasattr(given, "move_to") and settings["kind"] == "loop":
        given.move_to(position, settings)
        yield given
    else:
        source = "a plain loop" if settings["kind"] == "loop" else "a LightningModule, which this model is not"
        raise BundleError(f"The bundle comes from {source}, so it needs a loss function (loss_fn, or --loss).")


def _examine(recorded: RecordedStep, debug: bool = False) -> Case | None:
    """Replay a step, and return what is wrong with it."""
    replayer = Replayer(recorded)
    position = recorded.suspect.position
    result = replayer.reproduce().own
    if result.check is None and result.error is not None:
        blamed = blame_error(replayer, result)
        if blamed is None:
            raise result.error
        result = blamed
    if result.check is None:
        if result.has_loss and not result.with_gradient and recorded.suspect.extent is Extent.WHOLE_STEP:
            raise ValueError("The loss does not depend on this model's parameters. `loss_fn` must use `model`.")
        if not result.has_loss and not getattr(recorded.step, "is_inference", False):
            console.say("NaNGuard: the step gave no loss with a gradient, so no backward pass was checked.")
        nonfinite_state = StateCheck(recorded.model).find()
        if nonfinite_state is None:
            return None
        return Case(
            position=position,
            nonfinite_state=nonfinite_state,
            diagnosis=with_state_insight(
                diagnose_nonfinite_state(nonfinite_state, recorded.model, (), False), recorded.model
            ),
        )

    recorded.raised = None if result.error is None else type(result.error)
    diagnosis = with_rows_found(diagnosis_of(result, replayer), replayer, result)
    symptom = Symptom(result.check, tensor=result.reach.name if result.reach and result.check == "buffer" else None)
    if getattr(recorded.step, "is_inference", False) and result.check == "loss":
        symptom = Symptom("prediction", tensor=result.reach and result.reach.name)
    case = Case(
        position=position,
        failure=Failure(symptom=symptom, index=recorded.index, parameters=result.parameters),
        error=result.error,
        diagnosis=diagnosis if debug else with_insight(diagnosis, replayer),
    )
    if debug:
        console.show(incident_of(case, recorded.model))
        site = (result.origin.root.site or result.origin.root.first_use) if result.origin else None
        if site is None:
            console.say("NaNGuard: no op was identified as the culprit, so there is nowhere to stop.")
        else:
            stop_at(replayer, site, result.fill)
    return case
