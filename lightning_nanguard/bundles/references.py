"""``module:name`` references: writing them into the command that replays a bundle, and resolving them again."""

import inspect
import os
import shutil
import sys
from collections.abc import Callable
from functools import partial, reduce
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lightning_nanguard.base.step import unknown_loss
from lightning_nanguard.base.text import shell_command
from lightning_nanguard.bundles.codec import Decoder


def replay_command(
    bundle: str, model: nn.Module | None, loss_fn: Callable[..., Any] | None, needs_factory: bool
) -> str:
    """Return the shell command that replays a bundle, with a placeholder for what has no name to import."""
    program = ["nanguard"] if shutil.which("nanguard") else [sys.executable, "-m", "lightning_nanguard"]
    if loss_fn is None:
        model_name = None if needs_factory else _reference(type(model))
        return shell_command([*program, "replay", bundle, "--model", model_name or "MODULE:FACTORY"])
    function, instance = _plain_function(loss_fn), global_name_of(model, loss_fn)
    model_name = _reference(type(model)) if _needs_no_arguments(type(model)) else None
    model_name = model_name or (instance and _reference(function, instance)) or "MODULE:FACTORY"
    loss_name = (None if function is unknown_loss else _reference(function)) or "MODULE:FUNCTION"
    return shell_command([*program, "replay", bundle, "--model", model_name, "--loss", loss_name])


def factory_to_complete(bundle: dict[str, Any], model: nn.Module | None) -> tuple[str, ...]:
    """Return the lines of a function that builds the model, if its class and saved hyperparameters are not enough."""
    kind = type(model)
    optional = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    arguments = [p for p in inspect.signature(kind).parameters.values() if p.kind not in optional]
    missing = [p.name for p in arguments if p.default is p.empty and p.name not in bundle["hparams"]]
    unsaved = bundle["unsaved_arguments"] if missing or bundle["lost_arguments"] else ()
    missing = list(dict.fromkeys([*missing, *bundle["lost_arguments"], *unsaved]))
    if not missing and _reference(kind):
        return ()
    saved = ["..."] if set(bundle["hparams"]) - set(missing) else []
    call = f"{kind.__name__}({', '.join([*saved, *(f'{name}=...' for name in missing)])})"
    return (
        "",
        "The model can't be built from the bundle. Complete this, and name it in the command:",
        "def build():",
        f"    return {call}",
    )


def functions_to_complete(command: str, model: nn.Module | None, is_model_input: bool) -> tuple[str, ...]:
    """Return the lines of a function for each placeholder in the command of a plain loop."""
    lines = []
    if "MODULE:FACTORY" in command:
        built = "...  # the tensors" if model is None else f"{type(model).__name__}(...)  # built as in the run"
        lines += ["def build():  # --model FILE.py:build", f"    return {built}"]
    if "MODULE:FUNCTION" in command:
        loss = (
            "model(batch).sum()  # the bundle's batch is the model's input, without labels" if is_model_input else "..."
        )
        lines += ["def loss_fn(model, batch):  # --loss FILE.py:loss_fn", f"    return {loss}"]
    return ("", "Complete this in a file of your own, and name it in the command below:", *lines) if lines else ()


def global_name_of(model: object, loss_fn: Callable[..., Any]) -> str | None:
    """Return the name by which a loss function that takes only the batch finds its model."""
    names = getattr(_plain_function(loss_fn), "__globals__", {})
    return next((name for name, value in names.items() if value is model and model is not None), None)


def _plain_function(loss_fn: Callable[..., Any]) -> Callable[..., Any]:
    return inspect.unwrap(loss_fn.func if isinstance(loss_fn, partial) else getattr(loss_fn, "__func__", loss_fn))


def _needs_no_arguments(kind: type) -> bool:
    try:
        inspect.signature(kind).bind()
    except (TypeError, ValueError):
        return False
    return True


def _reference(definition: Any, name: str | None = None) -> str | None:
    """Return ``module:name`` for a name in the module of a class or function."""
    if isinstance(definition, type):  # FSDP2 swaps in a subclass of its own
        definition = next(kind for kind in definition.__mro__ if not kind.__module__.startswith("torch.distributed"))
    name = name or getattr(definition, "__qualname__", "<unnamed>")
    module = sys.modules.get(getattr(definition, "__module__", ""))
    file = getattr(module, "__file__", None)
    if module is None or file is None or "<" in str(name) or module.__name__.startswith("torch."):
        return None
    if getattr(module, "__package__", None) and module.__spec__ is not None:
        return f"{module.__spec__.name}:{name}"
    return f"{os.path.abspath(file)}:{name}"


def build_model(reference: str, bundle: dict[str, Any]) -> tuple[Any, bool]:
    """Return the model that a reference names, and whether that is a class, built with the saved hyperparameters."""
    target = _resolve(reference)
    if isinstance(target, nn.Module) or not callable(target):
        return target, False
    decode = Decoder(torch.device("cpu"))
    hparams = {name: decode(value) for name, value in bundle["hparams"].items()} if isinstance(target, type) else {}
    signature = inspect.signature(target)
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values()):
        hparams = {name: value for name, value in hparams.items() if name in signature.parameters}
    try:
        signature.bind(**hparams)
    except TypeError as error:
        raise ValueError(f"Can't build {reference}: {error}. Name a function that returns the model.") from error
    model = target(**hparams)
    is_here = bundle["device"] != "cpu" and getattr(getattr(torch, bundle["device"], None), "is_available", bool)()
    return model.to(bundle["device"]) if is_here and isinstance(model, nn.Module) else model, isinstance(target, type)


def build_loss(reference: str, model: Any, bundle: dict[str, Any]) -> Callable[[Any], Any]:
    """Return the loss that a reference names, as a function of the batch alone."""
    function = _resolve(reference)
    try:
        inspect.signature(function).bind("batch")
    except TypeError:
        return partial(function, model)
    if name := bundle["step"].get("model_global"):  # a script may make its model only when it is run
        getattr(_plain_function(function), "__globals__", {})[name] = model
    return function


def _resolve(reference: str) -> Any:
    source, _, name = reference.rpartition(":")
    if not source or not name:
        raise ValueError(f"Expected MODULE:NAME, such as model:Net or train.py:Net, got {reference!r}.")
    is_file = source.endswith(".py")
    if is_file and not os.path.isfile(source):
        raise ValueError(f"There is no file {source}.")
    sys.path[:0] = [str(Path(source).resolve().parent), os.getcwd()] if is_file else [os.getcwd()]
    arguments, sys.argv = sys.argv, [source]  # a script may parse its own arguments on import
    try:
        module = _import_file(Path(source).resolve()) if is_file else import_module(source)
    except (ImportError, SystemExit) as error:
        raise ValueError(f"Can't import {source}: {error!r}.") from error
    finally:
        sys.argv = arguments
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError:
        raise ValueError(f"{source} has no {name}.") from None


def _import_file(path: Path) -> Any:
    for module in list(sys.modules.values()):
        if getattr(module, "__dict__", {}).get("__file__") == str(path):
            return module
    name = path.stem if path.stem not in sys.modules else f"{path.stem}_of_user"
    spec: Any = spec_from_file_location(name, path)
    module = sys.modules[name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
