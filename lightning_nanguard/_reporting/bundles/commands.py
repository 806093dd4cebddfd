"""The command that replays a bundle: building it, resolving its names, and comparing it with the run's launch."""

import ast
import hashlib
import inspect
import os
import re
import secrets
import shutil
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial, reduce
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from threading import main_thread
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn

from lightning_nanguard._reporting.bundles.codec import Decoder
from lightning_nanguard._utils.context import loss_from_model
from lightning_nanguard._utils.frameworks import loaded_versions
from lightning_nanguard._utils.step import unknown_loss
from lightning_nanguard._utils.text import CALL, SCRIPT_ARGUMENTS, shell_command

# Building the command that replays a bundle. It must run as it is printed, and must never train.


class References(NamedTuple):
    """The ``MODULE:NAME`` of a step's model and of its loss function."""

    model: str | None
    loss: str | None


def references_to(bundle: dict[str, Any], model: nn.Module | None, loss_fn: Callable[..., Any]) -> References:
    """Return the ``--model`` and ``--loss`` that rebuild a step, or ``None`` for both if it takes the script."""
    needs_loss = _needs_loss(bundle)
    function = plain_function(loss_fn)
    model_name = _reference(type(model)) if _is_buildable(model, bundle) else None
    if needs_loss and (instance := bundle["step"]["model_global"]):
        model_name = model_name or _reference(function, instance)
    loss_name = _reference(function) if needs_loss and function is not unknown_loss else None
    is_complete = model_name and (loss_name or not needs_loss) and not bundle["needs_example"]
    return References(model_name, loss_name) if is_complete else References(None, None)


def _needs_loss(bundle: dict[str, Any]) -> bool:
    return bundle["step"]["kind"] == "loop" and not bundle["step"].get("calls")


def replay_command(path: str, bundle: dict[str, Any], references: References) -> str:
    """Return the command for a bundle that has been written to ``path``, or a call where there is no script."""
    program = ["nanguard"] if shutil.which("nanguard") else [sys.executable, "-m", "lightning_nanguard"]
    start = [*program, "replay", path, *(["--weights", "CHECKPOINT"] if bundle["weights"] is None else [])]
    if references.model:
        loss = ["--loss", references.loss] if references.loss else []
        return shell_command([*start, "--model", references.model, *loss])
    if script := running_script():
        return shell_command([*start, "--run", *script]) + (SCRIPT_ARGUMENTS if sys.argv[1:] else "")
    more = (", loss_fn" if _needs_loss(bundle) else "") + (", weights=checkpoint" if bundle["weights"] is None else "")
    return f"{CALL}{path!r}, model{more})"


def running_script() -> list[str]:
    """Return the script's path, or ``-m`` and its module. A notebook or an interactive prompt has neither."""
    main = sys.modules["__main__"]
    if "IPython" in sys.modules and sys.modules["IPython"].get_ipython() is not None:
        return []
    if (spec := getattr(main, "__spec__", None)) is not None:
        return ["-m", spec.name.removesuffix(".__main__")]
    return [os.path.abspath(file)] if os.path.isfile(file := getattr(main, "__file__", "")) else []


def _is_buildable(model: nn.Module | None, bundle: dict[str, Any]) -> bool:
    """Say whether the model's class and its saved hyperparameters give the same model."""
    if model is None or bundle["lost_arguments"] or bundle["unsaved_arguments"] or bundle["fingerprints"]:
        return False
    optional = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    arguments = [p for p in inspect.signature(type(model)).parameters.values() if p.kind not in optional]
    return all(p.default is not p.empty or p.name in bundle["hparams"] for p in arguments)


def global_name_of(model: object, loss_fn: Callable[..., Any]) -> str | None:
    """Return the name by which a loss function that takes only the batch finds its model."""
    names = getattr(plain_function(loss_fn), "__globals__", {})
    return next((name for name, value in names.items() if value is model and model is not None), None)


def plain_function(loss_fn: Callable[..., Any]) -> Callable[..., Any]:
    return inspect.unwrap(loss_fn.func if isinstance(loss_fn, partial) else getattr(loss_fn, "__func__", loss_fn))


def _reference(definition: Any, name: str | None = None) -> str | None:
    """Return ``module:name`` for a name in the module of a class or function, if that is safe to import."""
    if isinstance(definition, type):  # FSDP2 swaps in a subclass of its own
        definition = next(kind for kind in definition.__mro__ if not kind.__module__.startswith("torch.distributed"))
    name = name or str(getattr(definition, "__qualname__", "<unnamed>"))
    module = sys.modules.get(getattr(definition, "__module__", ""))
    file = getattr(module, "__file__", None)
    if module is None or file is None or "<" in name or module.__name__.startswith("torch."):
        return None
    if not _is_safe_to_import(module, name.partition(".")[0]):
        return None
    if getattr(module, "__package__", None) and module.__spec__ is not None:
        return f"{module.__spec__.name}:{name}"
    return f"{os.path.abspath(file)}:{name}"


def _is_safe_to_import(module: ModuleType, name: str) -> bool:
    """Say whether an import defines a name and doesn't train. A module that is still running is training now."""
    stack = traceback.walk_stack(sys._current_frames()[main_thread().ident or 0])
    running = [line for frame, line in stack if frame.f_globals is vars(module) and frame.f_code.co_name == "<module>"]
    if not running:
        return True
    try:
        statements = ast.parse(inspect.getsource(module)).body
    except (OSError, SyntaxError):  # the file has been moved or edited since the start
        return False
    imported = [s for s in statements if not (isinstance(s, ast.If) and "__name__ ==" in ast.unparse(s.test))]
    names = {
        node.id if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) else getattr(node, "name", None)
        for statement in imported
        for node in (ast.walk(statement) if isinstance(statement, ast.Assign) else [statement])
    }
    return name in names and not any(s.lineno <= running[0] <= (s.end_lineno or 0) for s in imported)


# Resolving the ``module:name`` references of ``nanguard replay``.

_STORED_DEFAULT_LOSS = "lightning_nanguard.base.host:loss_from_model"
"""The commands in stored reports use this name, wherever the function lies today."""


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
        raise ValueError(f"Can't build {reference}: {error}. Name a function that returns it, or use --run.") from error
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
        getattr(plain_function(function), "__globals__", {})[name] = model
    return function


def _resolve(reference: str) -> Any:
    if reference == _STORED_DEFAULT_LOSS:
        return loss_from_model
    source, _, name = reference.rpartition(":")
    if not source or not name:
        raise ValueError(f"Expected MODULE:NAME, such as model:Net or train.py:Net, got {reference!r}.")
    is_file = source.endswith(".py")
    if is_file and not os.path.isfile(source):
        raise ValueError(f"There is no file {source}.")
    sys.path[:0] = [str(Path(source).resolve().parent), os.getcwd()] if is_file else [os.getcwd()]
    arguments = sys.argv
    sys.argv = [source]  # a script may parse its own arguments on import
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


# How a run was launched, and whether anything has changed between that run and a replay.

_STARTED = time.time()
_IGNORED_VARIABLES = re.compile(
    r"_|SHLVL|(OLD)?PWD|COLUMNS|LINES|DISPLAY|HOSTNAME|LS_COLORS|STY|WINDOW.*|(COLOR)?TERM.*|TMUX.*|LC_CTYPE"
    r"|(SSH|XDG|DBUS|VSCODE|SLURM|PBS|TORCHELASTIC|MASTER|PYTEST|NANGUARD).*|(\w+_)?(RANK|WORLD_SIZE)|ROLE_NAME"
    r"|OMP_NUM_THREADS|.*(KEY|TOKEN|SECRET|PASSW|CREDENTIAL).*"
)
"""Matches what differs between two shells or launchers without being a fix, and what may be a secret."""


def _initial_environment() -> list[str]:
    """Return the variables that the process began with. Outside Linux, those that the script has set are among them."""
    try:
        entries = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
    except OSError:
        entries = [f"{name}={value}" for name, value in os.environ.items()]
    return sorted(entry for entry in entries if entry and not _IGNORED_VARIABLES.fullmatch(entry.partition("=")[0]))


_ENVIRONMENT = _initial_environment()


def describe_launch(is_first_run: bool, references: Sequence[str | None]) -> dict[str, Any]:
    """Return what a bundle records of its process.

    Args:
        is_first_run: Whether no other guarded run came earlier in this process, such as another trial or fold.
        references: The ``--model`` and ``--loss`` that stand for the run's own code, where there are any.
    """
    salt = secrets.token_hex(8)
    return {
        "is_first_run": is_first_run,
        "started": _STARTED,
        "salt": salt,
        "command": _digest(salt, [*running_script(), *sys.argv[1:]]),
        "references": _digest(salt, map(_without_folder, references)),
        "environment": _digest(salt, _ENVIRONMENT),
    }


_CHECKPOINTS = (".ckpt", ".pt", ".pth", ".pth.tar", ".bin", ".safetensors", ".distcp", "trainer_state.json")


def is_unchanged(
    bundle: Mapping[str, Any], command: Sequence[str] | None, references: Sequence[str | None], files: Iterable[str]
) -> bool:
    """Say whether a replay is known to have had just the code, files, arguments and environment of the run.

    Args:
        bundle: The loaded bundle.
        command: What follows ``--run``, if that was used.
        references: Otherwise the ``--model`` and ``--loss``.
        files: Those that the replay has read, apart from its modules.
    """
    launch = bundle["launch"]
    if launch is None or launch["started"] == _STARTED:  # in the run's own process, code can change in memory
        return False
    given = {"command": command} if command else {"references": list(map(_without_folder, references))}
    if any(
        launch[key] != _digest(launch["salt"], words) for key, words in {**given, "environment": _ENVIRONMENT}.items()
    ):
        return False
    if any(bundle["libraries"].get(name, version) != version for name, version in loaded_versions().items()):
        return False
    paths = {*files, *map(_file_of, list(sys.modules.values()))}
    own = os.path.realpath(bundle["incident"].bundle)
    # The run writes checkpoints itself, and the bundle's weights replace any that the script loads.
    sources = [path for path in paths if path and not path.startswith(own) and not path.endswith(_CHECKPOINTS)]
    return not any(_is_newer(path, launch["started"]) for path in sources)


def _digest(salt: str, words: Iterable[str]) -> str:
    """Return a digest that shows a change, and is too short to confirm a guess at a password among the words."""
    return hashlib.sha256(ascii([salt, *words]).encode()).hexdigest()[:6]


def _without_folder(reference: str | None) -> str:
    """Give ``/project/train.py:Net`` and ``train:Net`` the same form."""
    source, _, name = (reference or "").rpartition(":")
    module = re.split(r"[./\\]", source.removesuffix(".py"))[-1]
    return f"{module}:{name}"


def _file_of(module: object) -> str | None:
    with suppress(AttributeError):
        file = object.__getattribute__(module, "__dict__").get("__file__")  # a lazy module stays unloaded
        return file if isinstance(file, str) else None
    return None


def _is_newer(path: str, started: float) -> bool:
    if path.startswith(("/proc/", "/sys/", "/dev/")) or not os.path.isfile(path):
        return False
    # The time of the last change of status also shows an older file that has been moved or linked into place.
    return any(max(status.st_mtime, status.st_ctime) > started for status in (os.stat(path), os.lstat(path)))
