"""The ``nanguard`` command."""

import argparse
import json
import os
import sys
import traceback
from collections import Counter
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

from lightning_nanguard.base import text
from lightning_nanguard.base.version import __version__
from lightning_nanguard.incident import Incident, cause_of
from lightning_nanguard.reporting import brief

SUCCESS, STILL_FAILS, COULD_NOT_RUN = 0, 1, 2


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    arguments = _parser().parse_args(argv)
    try:
        return arguments.run(arguments)
    except Exception as error:
        message = text.printable(" ".join(_describe(error).split()))
        if arguments.json:
            print(json.dumps({"status": "error", "error": message}))
        print(f"nanguard: {message}", file=sys.stderr)
        return COULD_NOT_RUN


def _describe(error: Exception) -> str:
    """Word an error. The guard's own explain themselves; any other gets its type and the line that raised it."""
    frames = traceback.extract_tb(error.__traceback__)
    is_own = frames[-1].filename.startswith(os.path.dirname(__file__) + os.sep)
    if isinstance(error, OSError) or (is_own and isinstance(error, ValueError)):
        return str(error)
    frame = next((frame for frame in reversed(frames[2:]) if "-packages" not in frame.filename), frames[-1])
    return f"{type(error).__name__} at {frame.filename}:{frame.lineno}: {error}"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="nanguard", description="Read and replay what NaNGuard found in a run.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="command")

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
    replay.add_argument("--pdb", action="store_true", help="stop in the debugger just before the guilty op")
    replay.set_defaults(run=_replay)
    for command in (report, replay):
        command.add_argument("--json", action="store_true", help="print JSON")
    return parser


def _report(arguments: argparse.Namespace) -> int:
    from lightning_nanguard.reporting.files import find_journals, parse_journal

    groups: dict[tuple[Any, ...], list[Incident]] = {}
    problems = []
    for path, contents in find_journals(arguments.path):
        incidents, unreadable = parse_journal(contents)
        problems += [f"{path}: {problem}" for problem in unreadable]
        for incident in incidents:
            groups.setdefault(cause_of(incident), []).append(incident)
    if problems and not groups:
        raise ValueError(f"Found no incident. {problems[0]}.")
    for problem in problems[:5]:
        print(f"nanguard: left out {text.printable(problem)}.", file=sys.stderr)

    ordered = sorted(groups.values(), key=len, reverse=True)
    total = sum(map(len, ordered))
    if arguments.json:
        culprits = [
            {
                "count": len(group),
                "steps": [incident.global_step for incident in group],
                "samples": sorted(_samples(group)),
                "first": group[0].to_dict(),
            }
            for group in ordered
        ]
        print(json.dumps({"incidents": total, "culprits": culprits, "unreadable": problems}))
        return SUCCESS
    print(text.count(total, "incident"))
    for group in ordered:
        print(f"{len(group):>7} x {brief.cause(group[0])}, steps {group[0].global_step} to {group[-1].global_step}")
        if samples := _samples(group):
            print(f"{'':>10}{brief.offenders(samples, 1000)}")
    for group in ordered:
        print(f"\n{group[0]}")
    return SUCCESS


def _samples(incidents: list[Incident]) -> Counter[int]:
    return Counter(index for incident in incidents if incident.culprit for index in incident.culprit.samples or ())


def _replay(arguments: argparse.Namespace) -> int:
    from lightning_nanguard.bundles.format import load
    from lightning_nanguard.bundles.references import build_loss, build_model
    from lightning_nanguard.offline import replay_loaded

    # The user's code may print, and JSON needs stdout to itself.
    with redirect_stdout(sys.stderr if arguments.json else sys.stdout):
        bundle = load(arguments.bundle)
        model, is_built_from_class = build_model(arguments.model, bundle)
        loss_fn = arguments.loss and build_loss(arguments.loss, model, bundle)
        incident = replay_loaded(bundle, model, loss_fn, arguments.pdb, is_built_from_class)
    if arguments.json:
        print(
            json.dumps({"status": "still_fails" if incident else "fixed", "incident": incident and incident.to_dict()})
        )
    elif incident is None:
        print("The step is finite now.")
    elif not arguments.pdb:
        print(incident)
    return SUCCESS if incident is None else STILL_FAILS
