"""Turning a recorded step into the plain values and tensors of a bundle, and a loaded bundle back into a step."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lightning_nanguard._monitor.copies import fingerprints
from lightning_nanguard._monitor.module_state import ModuleState
from lightning_nanguard._monitor.window import MicroBatch, UsualInput
from lightning_nanguard._replay.recorded_step import RecordedStep
from lightning_nanguard._replay.sandbox import model_preserved
from lightning_nanguard._reporting.bundles import FORMAT, FORMAT_VERSION, BundleError
from lightning_nanguard._reporting.bundles.codec import Decoder, encode, has_known_class, is_lost, shaped_like, to_cpu
from lightning_nanguard._reporting.bundles.commands import running_script
from lightning_nanguard._reporting.bundles.missing_parts import (
    apply_policy,
    as_in_the_run,
    lost_arguments,
    sum_of_bits,
    unsaved_arguments,
    weights_from,
)
from lightning_nanguard._reporting.wording import why_not_kept
from lightning_nanguard._utils import __version__
from lightning_nanguard._utils.batches import BatchCopy, is_record
from lightning_nanguard._utils.frameworks import hyperparameters_of, loaded_versions
from lightning_nanguard._utils.model import ModelIndex, ModelLike
from lightning_nanguard._utils.options import PRECISIONS
from lightning_nanguard._utils.precision import dtype_name
from lightning_nanguard._utils.rng import RandomState
from lightning_nanguard._utils.step import Position, Step
from lightning_nanguard._utils.torch_internals import buffers_of, tree_map
from lightning_nanguard.incident import Incident

# Turning a recorded step into the plain values and tensors of a bundle.

_SCALARS = (int, float, bool, str, type(None))


def pack(
    recorded: RecordedStep,
    incident: Incident,
    buffers: Mapping[str, Tensor],
    attributes: Mapping[str, Any],
    objects: Mapping[str, Any],
    left_out: list[str],
    marks: Mapping[str, int],
) -> dict[str, Any]:
    """Return a recorded step as plain values and tensors, with fingerprints in the place of the tensors in ``marks``.

    ``left_out`` gets a line for each part that can't be stored.
    """
    model = recorded.model
    failing = recorded.window[recorded.index]
    earlier = len(left_out)
    weights = {name: tensor for name, tensor in model.parameters.items() if name not in marks}
    tensors = model.parameters | model.buffers()
    if failing.missing:
        raise BundleError(why_not_kept(failing.missing))
    # Only pickled code could rebuild such a batch by itself. But `--run` gets another of its class from the script.
    needs_example = is_record(failing.batch) and not has_known_class(failing.batch) and bool(running_script())
    window = [
        _packed_batch(micro, left_out, needs_example)
        for micro in recorded.window[: recorded.index + 1]
        if not micro.missing and _code_of(micro) is _code_of(failing)  # a replay gets one loss function
    ]
    if is_lost(window[-1]["batch"]):
        raise BundleError(f"{window[-1]['batch'][1]}, which only pickled code could rebuild")
    settings = recorded.step.settings()
    settings["calls"] = [_packed_call(call, model, left_out) for call in settings.get("calls", ())]
    lost_in_batch = len(left_out) > earlier
    hparams = hyperparameters_of(model.user_module)
    return {
        "format": FORMAT,
        "version": FORMAT_VERSION,
        "incident": incident.to_dict(),
        "libraries": {"lightning_nanguard": __version__} | loaded_versions(),
        "device": model.device.type,
        "step": settings,
        "window": window,
        "needs_example": needs_example,
        "ends_window": failing is recorded.window[-1],
        "weights": None if model.is_sharded else {name: to_cpu(tensor) for name, tensor in weights.items()},
        "fingerprints": {name: [mark, dtype_name(tensors[name].dtype)] for name, mark in marks.items()},
        "buffers": {name: to_cpu(tensor) for name, tensor in buffers.items() if name not in marks},
        "attributes": {name: encode(value, name, []) for name, value in attributes.items()},
        "objects": {name: encode(value, name, []) for name, value in objects.items()},
        "usual_infinities": sorted(recorded.usual_infinities),
        "lost_in_batch": lost_in_batch,
        "lost_arguments": lost_arguments(model.user_module),
        "unsaved_arguments": unsaved_arguments(model.user_module),
        "training": {model.module_names[id(module)]: module.training for module in model.modules},
        "frozen": [name for name, parameter in model.parameters.items() if not parameter.requires_grad],
        "optimized": [model.name_of(parameter) for parameter in recorded.parameters],
        "usual_inputs": [list(usual) for usual in recorded.usual_inputs],
        "good_batch": encode(recorded.good and recorded.good.batch, "batch", [], needs_example),
        "has_trained": recorded.has_trained,
        "hparams": {str(key): encode(value, f"hparams.{key}", left_out) for key, value in hparams.items()},
    }


def _packed_batch(micro: MicroBatch, left_out: list[str], with_fields: bool = False) -> dict[str, Any]:
    return {
        "position": list(micro.position),
        "batch": encode(micro.batch, "batch", [] if with_fields else left_out, with_fields),
        "rng": encode([micro.rng.cpu, micro.rng.on_device, micro.rng.python, micro.rng.numpy], "rng", left_out),
        "generators": encode([state for _, state in micro.rng.generators], "rng", left_out),
    }


def _packed_call(call: dict[str, Any], model: ModelIndex, left_out: list[str]) -> dict[str, Any]:
    """Pack one of a watched loop's calls. The first call's inputs are the batch, so they are not stored again."""
    return call | {
        "module": model.module_names[id(call["module"])],
        "gradients": {path: to_cpu(gradient) for path, gradient in call["gradients"].items()},
        "micro": call["micro"] and _packed_batch(call["micro"], left_out),
    }


def _code_of(micro: MicroBatch) -> object:
    return micro.step and getattr(micro.step.function, "__code__", micro.step.function)


def plain_attributes(model: ModelIndex, state: ModuleState) -> dict[str, Any]:
    """Pick the public attributes that are state, such as an annealed temperature or an RNN's carry."""

    def is_state(value: Any) -> bool:
        is_tensors = isinstance(value, tuple) and all(isinstance(item, Tensor) for item in value)
        return is_tensors or isinstance(value, Tensor) or type(value) in _SCALARS

    return {
        model.path(module, key): value
        for module, values in state.attributes
        for key, value in values.items()
        if id(module) in model.module_names and not key.startswith("_") and key != "training" and is_state(value)
    }


# Putting a loaded bundle onto a model, as a step that can be replayed.


def with_weights(
    bundle: dict[str, Any], model: ModelIndex, checkpoint: str | os.PathLike[str] | None
) -> dict[str, Any]:
    """Give a sharded model's bundle a checkpoint's weights or the model's own, and note their fingerprint."""
    if bundle["weights"] is not None:
        if checkpoint is not None:
            raise BundleError("This bundle holds its own weights, so it takes none from a checkpoint.")
        return bundle
    if model.is_sharded:
        raise BundleError("A bundle is replayed on one process, so the model must not be sharded.")
    sharding = bundle["sharding"] or {"fingerprint": None, "dtype": None, "units": {}}
    frozen = {*bundle["frozen"], *(name for name, parameter in model.parameters.items() if not parameter.requires_grad)}
    weights = model.parameters if checkpoint is None else weights_from(checkpoint, model, frozen)
    weights = as_in_the_run(weights, sharding)
    is_flat = not model.parameters.keys() >= set(bundle["optimized"])  # FSDP1 has names of its own
    return bundle | {
        "weights": weights,
        "optimized": list(weights) if is_flat else bundle["optimized"],
        "sharding": sharding | {"given": str(sum_of_bits(weights.values()))},
    }


def index_for(bundle: dict[str, Any], model: ModelLike) -> ModelIndex:
    """Index a model under the names that a bundle uses."""
    return ModelIndex(model) if bundle["version"] >= 3 else ModelIndex(model, wrappers=(DistributedDataParallel,))


@contextmanager
def unpacked(
    bundle: dict[str, Any],
    model: ModelIndex,
    step: Step,
    modules: Sequence[ModuleType],
    lost: Callable[[str], Any] = lambda reason: None,
) -> Iterator[RecordedStep]:
    """Swap the bundle's weights and buffers into a model during a block, and yield the recorded step."""
    left_out = _frozen_weights(bundle, model)
    buffers = bundle["buffers"] | {name: left_out.pop(name) for name in left_out.keys() - model.parameters.keys()}
    weights = bundle["weights"] | left_out
    _require_match(weights, model)
    decode = Decoder(model.device, bundle["device"] != "cpu", modules, lost)
    with ExitStack() as stack:
        stack.enter_context(model_preserved(model))
        frozen = set(bundle["frozen"])
        for name, parameter in model.parameters.items():
            stack.callback(_set_parameter, parameter, parameter.data, parameter.requires_grad, parameter.grad)
            is_trained = name not in frozen and (parameter.requires_grad or not bundle["sharding"])
            _set_parameter(parameter, weights[name].to(parameter.device), is_trained, None)
        if bundle["sharding"] and "cast_to" not in bundle:
            apply_policy(bundle["sharding"]["units"], model, stack)
        owners = {model.module_names[id(module)]: module for module in model.modules}
        for name, buffer in buffers.items():
            owner, _, key = name.rpartition(".")
            if owner in owners and key in (table := buffers_of(owners[owner])):
                table[key] = buffer.to(getattr(table[key], "device", model.device))
        for name, value in bundle["attributes"].items():
            owner, _, key = name.rpartition(".")
            if owner in owners and not key.startswith("_"):
                vars(owners[owner])[key] = decode(value)
        holders = dict(model.held_objects())
        for name, value in bundle["objects"].items():
            owner, _, key = name.rpartition(".")
            if owner in holders and not is_lost(value):
                vars(holders[owner])[key] = decode(value)
        for module in model.modules:
            module.training = bundle["training"].get(model.module_names[id(module)], module.training)

        window = [_micro_batch(saved, decode, model, bundle) for saved in bundle["window"]]
        good = _batch(bundle["good_batch"], decode, bundle)
        yield RecordedStep(
            model=model,
            step=step,
            window=window if bundle["ends_window"] else [*window, replace(window[-1])],
            index=len(window) - 1,
            parameters=[model.parameters[name] for name in bundle["optimized"] if name in model.parameters],
            outsiders=_outsiders(bundle, model),
            usual_inputs={UsualInput(*usual) for usual in bundle["usual_inputs"]},
            good=None if good is None else replace(window[-1], kept=BatchCopy(good, {})),
            usual_infinities=bundle["usual_infinities"],
            has_trained=bundle["has_trained"],
        )


def differences(bundle: dict[str, Any], model: ModelIndex) -> Iterator[str]:
    """Yield the reasons why this replay may not go as the run did."""
    if bundle["device"] != model.device.type:
        yield f"it was saved on {bundle['device']}, not {model.device.type}, so rounding and random draws differ"
    if bundle["libraries"]["torch"].partition("+")[0] != torch.__version__.partition("+")[0]:
        yield f"it was saved with torch {bundle['libraries']['torch']}, and this is {torch.__version__}"
    if len(bundle["step"].get("calls", ())) > 1:
        yield "the step makes several calls of the model, and each gets its saved inputs, not an earlier output"
    if _outsiders(bundle, model):
        yield "the optimizer had tensors outside the model, whose values are not saved"


def _outsiders(bundle: dict[str, Any], model: ModelIndex) -> set[str]:
    return set(bundle["optimized"]) - model.parameters.keys()


def _micro_batch(saved: dict[str, Any], decode: Decoder, model: ModelIndex, bundle: dict[str, Any]) -> MicroBatch:
    device = bundle["device"]
    decode_on_cpu = Decoder(torch.device("cpu"))
    cpu, on_device, python, numpy = decode_on_cpu(saved["rng"])
    generators = list(zip(model.generators, decode_on_cpu(saved["generators"]), strict=False))
    rng = RandomState(cpu, model.device, on_device if device == model.device.type else None, python, numpy, generators)
    return MicroBatch(Position(*saved["position"]), rng, BatchCopy(_batch(saved["batch"], decode, bundle), {}))


def _batch(encoded: Any, decode: Decoder, bundle: dict[str, Any]) -> Any:
    if not bundle["needs_example"]:
        return decode(encoded)
    if "example" not in bundle:
        raise BundleError("Only the script can make a batch of this bundle's class. Use `nanguard replay --run`.")
    return shaped_like(bundle["example"], decode(encoded))


def _set_parameter(parameter: Tensor, values: Tensor, requires_grad: bool, gradient: Tensor | None) -> None:
    parameter.grad = None
    parameter.data = values
    parameter.requires_grad_(requires_grad)
    parameter.grad = gradient


def _frozen_weights(bundle: dict[str, Any], model: ModelIndex) -> dict[str, Tensor]:
    """Take the weights that a bundle left out from the model, after checking that they are the run's."""
    found = {}
    tensors = model.parameters | model.buffers()
    for name, (mark, dtype) in bundle["fingerprints"].items():
        own = tensors.get(name)
        values = None if own is None else own.detach().to(getattr(torch, dtype)).contiguous()
        if values is None or fingerprints([values]) != [mark]:
            raise BundleError(
                f"The bundle leaves out the frozen weights, and this model's {name} is not the run's. "
                "Pass a model that has loaded them, or name a function that returns one."
            )
        found[name] = values.to(getattr(torch, bundle.get("cast_to", dtype))) if values.is_floating_point() else values
    return found


def _require_match(weights: Mapping[str, Tensor], model: ModelIndex) -> None:
    for name in {**weights, **model.parameters}:
        saved = weights.get(name)
        own = model.parameters.get(name)
        if saved is None or own is None:
            problem = f"only the {'model' if saved is None else 'bundle'} has the parameter {name}"
        elif nn.parameter.is_lazy(own):
            problem = f"{name} is not initialised yet; run one forward pass first"
        elif saved.shape != own.shape:
            problem = f"{name} is {list(own.shape)} in the model and {list(saved.shape)} in the bundle"
        else:
            continue
        raise BundleError(f"The model doesn't match the bundle: {problem}.")


def in_precision(bundle: dict[str, Any], precision: str) -> dict[str, Any]:
    """Return a bundle with its floats cast, and its step set to run under one of Lightning's precisions."""
    if precision not in PRECISIONS:
        raise ValueError(f"`precision` must be one of {', '.join(map(repr, PRECISIONS))}, got {precision!r:.80}.")
    autocast, dtype = PRECISIONS[precision]

    def cast(value: Any) -> Any:
        return value.to(getattr(torch, dtype)) if isinstance(value, Tensor) and value.is_floating_point() else value

    tensors = {
        key: tree_map(cast, bundle[key]) for key in ("weights", "buffers", "attributes", "objects", "good_batch")
    }
    window = [saved | {"batch": tree_map(cast, saved["batch"])} for saved in bundle["window"]]
    return (
        bundle
        | tensors
        | {"window": window, "cast_to": dtype, "step": bundle["step"] | {"autocast": autocast, "default_dtype": dtype}}
    )


def calls_in(bundle: dict[str, Any], model: ModelIndex, modules: Sequence[ModuleType]) -> list[dict[str, Any]]:
    """Return the calls of a watched loop's bundle, as calls of this model."""
    decode = Decoder(model.device, bundle["device"] != "cpu", modules)
    owners = {model.module_names[id(module)]: module for module in model.modules}
    if missing := {call["module"] for call in bundle["step"]["calls"]} - owners.keys():
        raise BundleError(f"The model doesn't match the bundle: it has no module {min(missing)}.")
    return [
        call
        | {
            "module": owners[call["module"]],
            "gradients": {path: gradient.to(model.device) for path, gradient in call["gradients"].items()},
            "micro": _micro_batch(call["micro"] or bundle["window"][-1], decode, model, bundle),
        }
        for call in bundle["step"]["calls"]
    ]
