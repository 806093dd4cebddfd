"""Diagnosis outside a run: of a batch in hand, or of a saved bundle."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from lightning_nanguard.adapters.lightning.training_step import lightning_package_of, without_a_fit
from lightning_nanguard.adapters.loop.host import LossFunction, LossStep
from lightning_nanguard.base.batch_copies import BatchCopier
from lightning_nanguard.base.model import ModelIndex, ModelLike
from lightning_nanguard.base.precision import Precision
from lightning_nanguard.base.rng import RandomState
from lightning_nanguard.base.step import Position, Step
from lightning_nanguard.bundles import format as bundles
from lightning_nanguard.bundles.codec import Decoder
from lightning_nanguard.bundles.format import in_precision
from lightning_nanguard.bundles.missing_parts import LostPart, LostPartUsed, what_the_model_lacks
from lightning_nanguard.case import Case, SavedBundle
from lightning_nanguard.checks.failure import Failure, Sign
from lightning_nanguard.checks.poison import StateCheck
from lightning_nanguard.checks.window import MicroBatch
from lightning_nanguard.diagnosis.debugger import stop_at
from lightning_nanguard.diagnosis.experiments import blame_error
from lightning_nanguard.diagnosis.findings import diagnose_poison
from lightning_nanguard.diagnosis.insights import with_insight, with_state_insight
from lightning_nanguard.diagnosis.investigator import with_rows_found
from lightning_nanguard.diagnosis.reading import diagnosis_of
from lightning_nanguard.incident import Incident
from lightning_nanguard.reporting import console, wording
from lightning_nanguard.reporting.wording import incident_of
from lightning_nanguard.rerun.replay import Request
from lightning_nanguard.rerun.replayer import Replayer
from lightning_nanguard.rerun.scene import Scene


def diagnose(model: ModelLike, loss_fn: LossFunction, batch: Any) -> Incident | None:
    """Find out why a step gives NaN or Inf. The model, its gradients, the batch and the RNG stay as they are.

    Args:
        model: A module, or the bare tensors under optimisation: one, a list or a dict.
        loss_fn: Returns the loss of a batch. It is called several times.
        batch: Any object.

    Returns:
        The incident, or ``None`` if the loss, the gradients and the buffers are finite.

    Example::

        print(diagnose(model, lambda batch: F.mse_loss(model(batch[0]), batch[1]), batch))
    """
    index = ModelIndex(model)
    step = LossStep(loss_fn, index.device, Precision.current(index.device))
    rng = RandomState.capture(index.device, index.generators)
    micro = MicroBatch.capture(batch, Position(0, 0, 0), rng, BatchCopier())
    if micro.missing:
        raise ValueError(f"Can't run this step more than once: {wording.why_not_kept(micro.missing)}.")
    case = _examine(Scene(model=index, step=step, window=[micro], parameters=list(index.parameters.values())))
    return None if case is None else incident_of(case, index)


def replay(
    bundle: str | os.PathLike[str],
    model: ModelLike,
    loss_fn: LossFunction | None = None,
    *,
    debug: bool = False,
    precision: str | None = None,
) -> Incident | None:
    """Run a saved failure again with today's code. The model and the RNG stay as they are.

    Args:
        bundle: The path or URL in ``incident.bundle``.
        model: A model with the same parameters. It borrows the bundle's weights and buffers.
        loss_fn: The loss function, if the model is no LightningModule. It must use ``model``.
        debug: Open the debugger just before the guilty op, in your own frame. It honours ``PYTHONBREAKPOINT``.
        precision: One of Lightning's names, such as ``"32-true"`` or ``"bf16-mixed"``, in the place of the run's.

    Returns:
        The incident, or ``None`` if the step no longer fails.

    Raises:
        ValueError: If the bundle can't be read, or the model doesn't match it. Also in the place of ``None``, if
            the step needs something that the bundle could not store.
    """
    if bundle is None:
        raise ValueError("There is no bundle: only the first incident of each culprit has one.")
    return replay_loaded(bundles.load(bundle), model, loss_fn, debug, precision)


def load_batch(bundle: str | os.PathLike[str]) -> Any:
    """Return the guilty batch of a bundle, on the CPU. A part that could not be stored is ``None``."""
    return Decoder(torch.device("cpu"))(bundles.load(bundle)["window"][-1]["batch"])


def replay_loaded(
    contents: dict[str, Any],
    model: ModelLike,
    loss_fn: LossFunction | None,
    debug: bool,
    precision: str | None,
    is_built_from_class: bool = False,
) -> Incident | None:
    """Replay a bundle that has been read already."""
    index = bundles.index_for(contents, model)
    contents = contents if precision is None else in_precision(contents, precision)
    with _step_of(contents, index, loss_fn) as step:
        owners = (type(index.user_module), step.function)
        modules = [sys.modules[name] for owner in owners if (name := getattr(owner, "__module__", "")) in sys.modules]
        with bundles.unpacked(contents, index, step, modules) as scene:
            case = _examine(scene, debug)
        lack = None if case else what_the_model_lacks(contents, index.user_module, is_built_from_class)
        if case is None and lack is None and contents["lost_in_batch"]:
            with bundles.unpacked(contents, index, step, modules, LostPart) as scene:
                lack = _lost_part_in_use(scene)
    if lack is not None:
        advice = " Name a function that builds the whole model." if is_built_from_class else ""
        raise bundles.BundleError(f"The step is finite, but that can't be trusted: {lack}.{advice}")
    differences = tuple(bundles.differences(contents, index))
    if case is None:
        for difference in differences:
            console.say(f"NaNGuard: the replay may differ from the run: {difference}.")
        return None
    case.bundle, case.differences = SavedBundle(contents["incident"].bundle), differences
    return incident_of(case, index)


def _lost_part_in_use(scene: Scene) -> str | None:
    """Replay with a tripwire in the place of each lost part of the batch, and say if the step touches one."""
    try:
        result = Replayer(scene).run(Request()).own
    except LostPartUsed as use:
        return f"the step uses a part of the batch that was not stored ({use})"
    return None if result.error is None else "the step depends on a part of the batch that was not stored"


@contextmanager
def _step_of(contents: dict[str, Any], model: ModelIndex, loss_fn: Callable[..., Any] | None) -> Iterator[Step]:
    settings = contents["step"]
    if loss_fn is not None:
        yield LossStep(loss_fn, model.device, Precision(settings["autocast"], settings["default_dtype"]))
    elif settings["kind"] == "lightning" and lightning_package_of(model.user_module):
        with without_a_fit(model, settings, Position(*contents["window"][-1]["position"])) as step:
            yield step
    else:
        source = "a plain loop" if settings["kind"] == "loop" else "a LightningModule, which this model is not"
        raise bundles.BundleError(f"The bundle comes from {source}, so it needs a loss function (loss_fn, or --loss).")


def _examine(scene: Scene, debug: bool = False) -> Case | None:
    """Replay a step, and return what is wrong with it."""
    replayer = Replayer(scene)
    position, result = scene.suspect.position, replayer.reproduce().own
    if result.check is None and result.error is not None:
        blamed = blame_error(replayer, result)
        if blamed is None:
            raise result.error
        result = blamed
    if result.check is None:
        if result.has_loss and not result.with_gradient:
            raise ValueError("The loss does not depend on this model's parameters. `loss_fn` must use `model`.")
        if not result.has_loss:
            console.say("NaNGuard: the step gave no loss with a gradient, so no backward pass was checked.")
        poison = StateCheck(scene.model).find()
        if poison is None:
            return None
        return Case(
            position=position,
            poison=poison,
            diagnosis=with_state_insight(diagnose_poison(poison, scene.model, (), False), scene.model),
        )

    scene.raised = None if result.error is None else type(result.error)
    diagnosis = with_rows_found(diagnosis_of(result, replayer), replayer, result)
    buffer = result.reach.name if result.reach and result.check == "buffer" else None
    case = Case(
        position=position,
        failure=Failure(sign=Sign(result.check, tensor=buffer), index=scene.index, parameters=result.parameters),
        error=result.error,
        diagnosis=diagnosis if debug else with_insight(diagnosis, replayer),
    )
    if debug:
        console.show(incident_of(case, scene.model))
        site = (result.origin.root.site or result.origin.root.first_use) if result.origin else None
        if site is None:
            console.say("NaNGuard: no op is guilty, so there is nowhere to stop.")
        else:
            stop_at(replayer, site, result.fill)
    return case
