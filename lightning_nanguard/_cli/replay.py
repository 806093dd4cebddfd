"""``nanguard replay``: the command, and the patches that let it run a user's script safely in one process."""

import json
import multiprocessing
import multiprocessing.spawn
import os
import shutil
import signal
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from functools import partial
from types import ModuleType
from typing import Any, NoReturn

from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader

from lightning_nanguard._cli import run
from lightning_nanguard._cli.status import COULD_NOT_RUN, FOUND_FAULT, SUCCESS, fail
from lightning_nanguard._integrations.offline import ReplayOptions, replay_loaded
from lightning_nanguard._replay.file_redirection import unredirected
from lightning_nanguard._replay.scratch_folder import ScratchFolder
from lightning_nanguard._reporting.bundles import load
from lightning_nanguard._reporting.bundles.commands import build_loss, build_model, is_unchanged
from lightning_nanguard._utils.context import divert_first_step
from lightning_nanguard._utils.loaders import MAKES_ITERATOR
from lightning_nanguard._utils.model import ModelIndex
from lightning_nanguard._utils.options import PRECISIONS
from lightning_nanguard._utils.patching import after_import, patched, wrapped_everywhere
from lightning_nanguard._utils.precision import Precision
from lightning_nanguard._utils.step import Step
from lightning_nanguard.incident import Incident

# Keeping the user's code from changing the run's files and experiment trackers during ``nanguard replay``.

MAX_COPY_BYTES = 2**28
_VARIABLES = {"WANDB_MODE": "disabled", "COMET_START_ONLINE": "0", "GIT_OPTIONAL_LOCKS": "0"}


class Isolation(ExitStack):
    """A context in which writes go to a scratch folder, and those that can't are refused.

    Args:
        end_process: Ends the process with an error. If it is given, the kernel's restriction is used too, which
            can't be undone. Otherwise a refusal only raises, and :meth:`raise_if_refused` tells of it.
    """

    def __init__(self, end_process: Callable[[Exception], NoReturn] | None) -> None:
        super().__init__()
        self.files_read: set[str] = set()
        self.is_enforced = False
        self._end_process = end_process
        self._process = os.getpid()
        self._scratch = ScratchFolder()
        self._refusal = os.path.join(self._scratch.path, "refused")
        """A file, so that a refusal in a forked worker is seen here too."""
        self._unrestricted = ThreadPoolExecutor(1)

    def __enter__(self) -> "Isolation":
        self.callback(self.remove_scratch_folder)
        self.enter_context(self._unrestricted).submit(int).result()  # its thread must start before the restriction
        self.is_enforced = self._end_process is not None and self._scratch.deny_other_writes()
        for name, value in _VARIABLES.items():
            self.callback(_set_variable, name, os.environ.get(name))
            os.environ[name] = value
        self.enter_context(after_import("wandb", self._disable_wandb))
        self.enter_context(wrapped_everywhere(DataLoader, MAKES_ITERATOR, _without_spawned_workers))
        self.enter_context(wrapped_everywhere(multiprocessing.spawn, "get_preparation_data", self._refuse_spawn))
        self.enter_context(self._scratch.redirecting(self._refuse, MAX_COPY_BYTES, on_read=self._note_read))
        return self

    def run_outside(self, work: Callable[[], None]) -> None:
        """Call a function whose writes are meant to be real."""

        def run() -> None:
            with unredirected():
                work()

        self._unrestricted.submit(run).result()

    def raise_if_refused(self) -> None:
        """Raise if anything was refused, even if the user's code has caught that error."""
        with unredirected(), suppress(FileNotFoundError), open(self._refusal, encoding="utf-8") as file:
            raise ValueError(file.read())

    def remove_scratch_folder(self) -> None:
        remove = partial(shutil.rmtree, self._scratch.path, ignore_errors=True)
        try:
            self.run_outside(remove)
        except RuntimeError:  # the block has ended
            remove()

    def _note_read(self, path: str) -> None:
        if not path.startswith(self._scratch.path):
            self.files_read.add(path)

    def _refuse(self, action: str) -> NoReturn:
        message = (
            f"Your code {action}. The replay has stopped, since it can't send those writes to its scratch "
            "folder. Leave that out for the replay, or name a function that only builds the model with --model."
        )
        with unredirected(), open(self._refusal, "w", encoding="utf-8", errors="replace") as file:
            file.write(message)
        if self._end_process is not None and os.getpid() == self._process:
            self._end_process(ValueError(message))
        raise PermissionError(message)

    def _refuse_spawn(self, original: Callable[..., Any], name: str) -> NoReturn:
        self._refuse("starts a Python process that is no fork of this one")

    def _disable_wandb(self, wandb: ModuleType) -> None:
        def init(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            return original(*args, **kwargs | {"mode": "disabled"})  # an argument would override the variable

        if hasattr(wandb, "init"):  # a folder of W&B's logs can be imported too
            self.enter_context(wrapped_everywhere(wandb, "init", init))


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def _without_spawned_workers(original: Callable[..., Any], loader: DataLoader[Any]) -> Any:
    """Load in this process where the workers would not be forks, since those would run the script unredirected."""
    context = loader.multiprocessing_context or multiprocessing
    if (context.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]) == "fork":
        return original(loader)
    with patched(loader, num_workers=0, timeout=0):
        return original(loader)


# Making a script that trains on several ranks build its whole model in this one process.

_AS_UNDER_TORCHRUN = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
_SHARDERS = {"torch.distributed.fsdp": "fully_shard", "torch.distributed.tensor.parallel": "parallelize_module"}


@contextmanager
def on_one_process(ranks: int) -> Iterator[None]:
    """Keep Lightning to one device. If the run had several ``ranks``, make a world of one that shards nothing."""
    with ExitStack() as stack:

        def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
            stack.enter_context(wrapped_everywhere(owner, name, wrapper))

        for package in ("lightning.pytorch", "pytorch_lightning"):
            stack.enter_context(after_import(package, lambda module: wrap(module.Trainer, "__init__", _on_one_device)))
        if ranks > 1:
            os.environ.update(_AS_UNDER_TORCHRUN | os.environ)
            for module, name in _SHARDERS.items():
                stack.enter_context(after_import(module, partial(wrap, name=name, wrapper=_leave_whole)))
        yield


def _leave_whole(original: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
    return module


def _on_one_device(original: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
    devices = kwargs.get("devices")
    strategy: Any = kwargs.get("strategy")
    has_mesh = type(strategy).__name__ == "ModelParallelStrategy"  # `configure_model` will ask for it
    alone = {
        "devices": devices[:1] if isinstance(devices, list) else 1,
        "num_nodes": 1,
        "strategy": type(strategy)(1, 1) if has_mesh else "auto",
    }
    original(trainer, *args, **kwargs | alone)


# ``nanguard replay``: running a saved failure again, on a model that is named or that a script builds.

_NOTHING_CHANGED = (
    "The step is finite, but that shows no fix: nothing has changed since the run, in the modules and files that were "
    "read, the arguments, the environment or the precision. The failure needs something that this replay lacks, such "
    "as a later trial's settings, state that training builds up outside the model, or the run's hardware."
)
_MAY_BE_DENIED = " If it was denied a write, the library that made it is one whose writes a replay can't redirect."


def replay(arguments: Namespace) -> int:
    """Replay a bundle, and return the exit status. With ``--run``, or as a program, the process ends here."""
    return _Command(arguments).run()


class _Command:
    """One ``nanguard replay``. All of the user's code runs in isolation."""

    def __init__(self, arguments: Namespace) -> None:
        if arguments.script and arguments.script[-1] == "--pdb":  # added to the printed command
            arguments.pdb = bool(arguments.script.pop())
        if arguments.script is not None and (arguments.script in ([], ["-m"]) or arguments.loss):
            raise ValueError("--run takes the script and its arguments, and the script supplies the loss.")
        self.arguments = arguments
        self.output = sys.stdout
        # The paths are made absolute now, since the script may change the working directory.
        is_local = os.path.exists(arguments.bundle)
        self.bundle = load(os.path.abspath(arguments.bundle) if is_local else arguments.bundle)
        self.command = arguments.script and list(arguments.script)
        if self.command and os.path.isfile(self.command[0]):
            self.command[0] = os.path.abspath(self.command[0])
        self.ends_process = arguments.is_program or arguments.script is not None
        self.isolation = Isolation(self._end_with_error if self.ends_process else None)
        weights = arguments.weights and os.path.abspath(arguments.weights)
        self.options = ReplayOptions(arguments.pdb, arguments.precision, weights, self.isolation.run_outside)
        self._process = os.getpid()

    def run(self) -> int:
        work = self._replay_named_model if self.arguments.script is None else self._run_script
        # The user's code may print, and JSON needs stdout to itself.
        with self.isolation, redirect_stdout(sys.stderr if self.arguments.json else self.output):
            if self.ends_process:
                self._end_with(work)
            return self._conclude(work)

    def _conclude(self, work: Callable[[], Incident | None]) -> int:
        """Do the replay, print its result, and return the exit status."""
        try:
            incident = work()
        finally:
            self.isolation.raise_if_refused()
        if incident is None and self._is_unchanged():
            raise ValueError(_NOTHING_CHANGED)
        if self.arguments.json:
            result = {"status": "still_fails" if incident else "fixed", "incident": incident and incident.to_dict()}
            print(json.dumps(result), file=self.output)
        elif incident is None:
            print("The step no longer spikes." if self.bundle["spike"] else "The step is finite now.", file=self.output)
        elif not self.arguments.pdb:
            print(incident, file=self.output)
        return SUCCESS if incident is None else FOUND_FAULT

    def _is_unchanged(self) -> bool:
        saved = (self.bundle["step"]["autocast"], self.bundle["step"]["default_dtype"])
        if self.options.precision is not None and PRECISIONS[self.options.precision] != saved:
            return False
        references = [self.arguments.model, self.arguments.loss]
        return is_unchanged(self.bundle, self.command, references, self.isolation.files_read)

    def _replay_named_model(self) -> Incident | None:
        model, is_built_from_class = build_model(self.arguments.model, self.bundle)
        loss_fn = self.arguments.loss and build_loss(self.arguments.loss, model, self.bundle)
        return replay_loaded(self.bundle, model, loss_fn, self.options, is_built_from_class)

    def _run_script(self) -> NoReturn:
        """Run the script up to its first training step, which ends the process with the replay's result."""
        is_module = self.arguments.script[0] == "-m"
        divert_first_step(lambda *first: self._end_with(partial(self._replay_first_step, *first)))
        register_optimizer_step_post_hook(lambda *_: self._end_with_error(ValueError(_UNSEEN_TRAINING)))
        try:
            with on_one_process(self.bundle["ranks"]):
                status = run.run(self.arguments.script[is_module:], is_module, None, False, expects_training=False)
        except SystemExit as end:
            raise ValueError(f"The script exited before its first training step ({end.code}).") from end
        hint = _MAY_BE_DENIED if status and self.isolation.is_enforced else ""
        raise ValueError(f"The script ended before its first training step.{hint}")

    def _replay_first_step(self, model: ModelIndex, step: Step, batch: Any) -> Incident | None:
        saved = self.bundle["step"]
        name = getattr(step.function, "__name__", None)
        if hasattr(step, "loss_fn") and saved.get("function") not in (None, name):
            raise ValueError(
                f"The first step's loss is {name}, and the bundle's is {saved['function']}. Use --model and --loss."
            )
        own = step.settings()
        precision = Precision(own["autocast"], own["default_dtype"])
        if self.options.precision is None and precision != (saved["autocast"], saved["default_dtype"]):
            names = (name for name, value in PRECISIONS.items() if value == precision)
            self.options = self.options._replace(precision=next(names, None))  # the new precision may be the fix
        bundle = self.bundle | {"example": batch}
        return replay_loaded(bundle, model.parameters if model.root is None else model.root, step, self.options)

    def _end_with_error(self, error: Exception) -> NoReturn:
        def work() -> NoReturn:
            raise error

        self._end_with(work)

    def _end_with(self, work: Callable[[], Incident | None]) -> NoReturn:
        """End the process without unwinding, so that no ``finally`` block or ``atexit`` handler of the script runs."""
        status = COULD_NOT_RUN
        try:
            status = self._conclude(work)
        except BaseException as error:
            with redirect_stdout(self.output):
                fail(error, self.arguments.json)
        finally:
            try:
                for stream in (self.output, sys.stdout, sys.stderr):
                    with suppress(Exception):  # the script may have closed or replaced it
                        stream.flush()
                _end_workers()
                if os.getpid() == self._process:
                    self.isolation.remove_scratch_folder()
            finally:
                os._exit(status)


_UNSEEN_TRAINING = "The script trains in a way that the guard can't see, and was ended. Use --model."


def _end_workers() -> None:
    """Kill the loaders' workers, which would otherwise hold the console for some seconds."""
    if hasattr(signal, "SIGCHLD"):  # Windows has none
        with suppress(ValueError):  # only the main thread may set a handler
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # torch's handler would raise an error for each worker
    for child in multiprocessing.active_children():
        child.kill()
