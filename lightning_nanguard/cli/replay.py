"""``nanguard replay``: running a saved failure again, on a model that is named or that a script builds."""

import json
import multiprocessing
import os
import signal
import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from typing import Any, NoReturn, TextIO

from torch.optim.optimizer import register_optimizer_step_post_hook

from lightning_nanguard.base.model import ModelIndex
from lightning_nanguard.base.precision import Precision
from lightning_nanguard.base.step import Step
from lightning_nanguard.bundles.format import load
from lightning_nanguard.bundles.references import build_loss, build_model
from lightning_nanguard.cli import launcher
from lightning_nanguard.cli.one_process import on_one_process
from lightning_nanguard.cli.status import COULD_NOT_RUN, FOUND_FAULT, SUCCESS, fail
from lightning_nanguard.engine.first_step import divert_first_step
from lightning_nanguard.incident import Incident
from lightning_nanguard.offline import ReplayOptions, replay_loaded
from lightning_nanguard.options import PRECISIONS


def replay(arguments: Namespace) -> int:
    """Replay a bundle, and return the exit status. With ``--run`` the process ends here."""
    output, bundle = sys.stdout, load(arguments.bundle)
    if arguments.script and arguments.script[-1] == "--pdb":  # added to the printed command
        arguments.pdb = bool(arguments.script.pop())
    options = ReplayOptions(
        arguments.pdb, arguments.precision, arguments.weights and os.path.abspath(arguments.weights)
    )
    # The user's code may print, and JSON needs stdout to itself.
    with redirect_stdout(sys.stderr if arguments.json else output):
        if arguments.script is not None:
            _ScriptReplay(bundle, options, arguments, output).run()
        model, is_built_from_class = build_model(arguments.model, bundle)
        loss_fn = arguments.loss and build_loss(arguments.loss, model, bundle)
        incident = replay_loaded(bundle, model, loss_fn, options, is_built_from_class)
    return _print_result(incident, arguments, bundle["spike"] is not None)


def _print_result(incident: Incident | None, arguments: Namespace, is_spike: bool) -> int:
    if arguments.json:
        print(
            json.dumps({"status": "still_fails" if incident else "fixed", "incident": incident and incident.to_dict()})
        )
    elif incident is None:
        print("The step no longer spikes." if is_spike else "The step is finite now.")
    elif not arguments.pdb:
        print(incident)
    return SUCCESS if incident is None else FOUND_FAULT


class _ScriptReplay:
    """Runs a script up to its first training step, and replays in the place of that."""

    def __init__(self, bundle: dict[str, Any], options: ReplayOptions, arguments: Namespace, output: TextIO) -> None:
        self.bundle, self.options, self.arguments, self.output = bundle, options, arguments, output

    def run(self) -> NoReturn:
        is_module = self.arguments.script[:1] == ["-m"]
        command = self.arguments.script[is_module:]
        if not command or self.arguments.loss:
            raise ValueError("--run takes the script and its arguments, and the script supplies the loss.")
        divert_first_step(lambda *first: self._end_with(partial(self._replay, *first)))
        register_optimizer_step_post_hook(lambda *_: self._end_with(_refuse_unguarded_step))
        try:
            with on_one_process(self.bundle["ranks"]):
                launcher.run(command, is_module, options_file=None, trace=False, expects_training=False)
        except SystemExit as end:
            raise ValueError(f"The script exited before its first training step ({end.code}).") from end
        raise ValueError("The script ended before its first training step.")

    def _end_with(self, work: Callable[[], Incident | None]) -> NoReturn:
        """End the process without unwinding, since a ``finally`` or ``atexit`` of the script may save over a file."""
        status = COULD_NOT_RUN
        try:
            incident = work()
            with redirect_stdout(self.output):
                status = _print_result(incident, self.arguments, self.bundle["spike"] is not None)
        except BaseException as error:
            with redirect_stdout(self.output):
                fail(error, self.arguments.json)
        finally:
            try:
                for stream in (self.output, sys.stdout, sys.stderr):
                    stream.flush()
                _end_workers()
            finally:
                os._exit(status)

    def _replay(self, model: ModelIndex, step: Step, batch: Any) -> Incident | None:
        saved, own = self.bundle["step"], step.settings()
        name, saved_name = getattr(step.function, "__name__", None), saved.get("function")
        if hasattr(step, "loss_fn") and saved_name not in (None, name):
            raise ValueError(
                f"The first step's loss is {name}, and the bundle's is {saved_name}. Use --model and --loss."
            )
        precision = Precision(own["autocast"], own["default_dtype"])
        options, has_changed = self.options, precision != (saved["autocast"], saved["default_dtype"])
        if options.precision is None and has_changed:  # that may be the fix
            options = options._replace(precision=next((k for k, v in PRECISIONS.items() if v == precision), None))
        bundle = self.bundle | {"example": batch}
        return replay_loaded(bundle, model.parameters if model.root is None else model.root, step, options)


def _end_workers() -> None:
    """Kill the loaders' workers, which would otherwise hold the console for some seconds."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # torch's handler would raise over each
    for child in multiprocessing.active_children():
        child.kill()


def _refuse_unguarded_step() -> NoReturn:
    raise ValueError("The script trains in a way that the guard can't see, and was ended. Use --model.")
