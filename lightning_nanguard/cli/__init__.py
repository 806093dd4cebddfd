"""The ``nanguard`` command."""

import argparse
import io
import json
import os
import sys
import traceback
from collections.abc import Sequence
from contextlib import redirect_stdout

from lightning_nanguard.base import text
from lightning_nanguard.base.version import __version__
from lightning_nanguard.options import PRECISIONS
from lightning_nanguard.reporting.tally import Group, Tally, offenders

SUCCESS, STILL_FAILS, COULD_NOT_RUN = 0, 1, 2
MAX_PROBLEMS = 100


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    arguments = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper) and arguments.run in (_report, _replay):
        sys.stdout.reconfigure(errors="backslashreplace")  # a console may lack the characters of the user's names
    try:
        return arguments.run(arguments)
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit would fail too
        return COULD_NOT_RUN
    except Exception as error:
        message = text.printable(" ".join(_describe(error).split()))
        if arguments.run is not _run and arguments.json:
            print(json.dumps({"status": "error", "error": message}))
        print(f"nanguard: {message}", file=sys.stderr)
        return COULD_NOT_RUN


def _describe(error: Exception) -> str:
    """Word an error. The guard's own explain themselves; any other gets its type and the line that raised it."""
    frames = traceback.extract_tb(error.__traceback__)
    is_own = frames[-1].filename.startswith(os.path.dirname(os.path.dirname(__file__)) + os.sep)
    if isinstance(error, OSError) or (is_own and isinstance(error, ValueError)):
        return str(error)
    frame = next((frame for frame in reversed(frames[2:]) if "-packages" not in frame.filename), frames[-1])
    return f"{type(error).__name__} at {frame.filename}:{frame.lineno}: {error}"


def _parser() -> argparse.ArgumentParser:
    about = "Guard a training script, and read and replay what NaNGuard found."
    parser = argparse.ArgumentParser(prog="nanguard", description=about)
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="command")

    run = commands.add_parser(
        "run",
        help="run an unedited script under the guard",
        description="Run an unedited script under the guard that suits it: Lightning, transformers or a plain loop.",
        usage="nanguard run [--options FILE] [--trace] (SCRIPT | -m MODULE) [ARGS ...]",
        epilog="The exit code is the script's. Under torchrun: torchrun -m lightning_nanguard run SCRIPT",
        allow_abbrev=False,
    )
    run.add_argument("--options", metavar="FILE", help="a YAML file of the guard's options")
    run.add_argument("--trace", action="store_true", help="trace each step of a plain loop: slower, but sees its loss")
    run.add_argument("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    run.add_argument("command", nargs=argparse.REMAINDER, metavar="SCRIPT ARGS", help="the script and its arguments")
    run.set_defaults(run=_run)

    about = "sum up a run's incidents by culprit"
    report = commands.add_parser("report", help=about, description=f"{about.capitalize()}.")
    report.add_argument(
        "path", nargs="?", default=".", help="an incidents.jsonl, or a folder or URL to search for them"
    )
    report.set_defaults(run=_report)

    replay = commands.add_parser(
        "replay",
        help="run a saved failure again with today's code",
        description="Run a saved failure again with today's code. MODULE is a module's name or the path of a .py file. "
        "It is imported, so a script must keep its training under `if __name__ == '__main__':`.",
        epilog="Exit code: 0 if the step is fixed, 1 if it still fails, 2 if it could not run.",
    )
    replay.add_argument("bundle", help="the path or URL of a .bundle file")
    replay.add_argument(
        "--model",
        required=True,
        metavar="MODULE:NAME",
        help="a class, which is built with its saved hyperparameters, a function that returns a model, or a model",
    )
    replay.add_argument(
        "--loss", metavar="MODULE:NAME", help="for a plain loop: a function of (batch) or of (model, batch)"
    )
    replay.add_argument("--precision", choices=PRECISIONS, help="replay in this precision, and not the run's")
    replay.add_argument("--pdb", action="store_true", help="stop in the debugger just before the guilty op")
    replay.set_defaults(run=_replay)
    for command in (report, replay):
        command.add_argument("--json", action="store_true", help="print JSON")
    return parser


def _run(arguments: argparse.Namespace) -> int:
    from lightning_nanguard.cli.launcher import run

    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        raise ValueError("Name the script to run, as in `nanguard run train.py --epochs 3`.")
    return run(command, arguments.is_module, arguments.options, arguments.trace)


def _report(arguments: argparse.Namespace) -> int:
    from lightning_nanguard.reporting.files import find_journals

    runs: dict[str, list[Group]] = {}
    problems: list[str] = []
    for folder, entries in find_journals(arguments.path).items():
        tally = Tally(keeps_steps=True)
        for entry in entries:
            if not isinstance(entry, str):
                tally.add(entry)
            elif len(problems) < MAX_PROBLEMS:
                problems.append(entry)
        runs[folder] = tally.groups()
    total = sum(group.count for groups in runs.values() for group in groups)
    if problems and not total:
        raise ValueError(f"Found no incident. {problems[0]}.")
    for problem in problems[:5]:
        print(f"nanguard: left out {text.printable(problem)}.", file=sys.stderr)
    if arguments.json:
        culprits = [
            {
                "run": run,
                "count": g.count,
                "steps": g.steps,
                "samples": sorted(g.samples),
                "sample_ids": list(g.sample_ids),
                "first": g.first.to_dict(),
            }
            for run, groups in runs.items()
            for g in groups
        ]
        print(json.dumps({"incidents": total, "culprits": culprits, "unreadable": problems}))
        return SUCCESS
    print(text.count(total, "incident"))
    for folder, groups in runs.items():
        _print_run(folder, groups)
    return SUCCESS


def _print_run(folder: str, groups: list[Group]) -> None:
    print(f"\nIn {text.printable(folder)}:")
    for group in groups:
        print(f"  {group}, steps {group.steps[0]} to {group.steps[-1]}")
        if group.samples:
            print(f"{'':>10}{offenders(group.samples, 1000)}")
    for group in groups:
        print(f"\n{group.first}")


def _replay(arguments: argparse.Namespace) -> int:
    from lightning_nanguard.bundles.format import load
    from lightning_nanguard.bundles.references import build_loss, build_model
    from lightning_nanguard.offline import replay_loaded

    # The user's code may print, and JSON needs stdout to itself.
    with redirect_stdout(sys.stderr if arguments.json else sys.stdout):
        bundle = load(arguments.bundle)
        model, is_built_from_class = build_model(arguments.model, bundle)
        loss_fn = arguments.loss and build_loss(arguments.loss, model, bundle)
        incident = replay_loaded(bundle, model, loss_fn, arguments.pdb, arguments.precision, is_built_from_class)
    if arguments.json:
        print(
            json.dumps({"status": "still_fails" if incident else "fixed", "incident": incident and incident.to_dict()})
        )
    elif incident is None:
        print("The step is finite now.")
    elif not arguments.pdb:
        print(incident)
    return SUCCESS if incident is None else STILL_FAILS
