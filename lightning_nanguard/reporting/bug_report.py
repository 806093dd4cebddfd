"""A run's culprits as Markdown for a bug tracker, without the user's data, machines or folders."""

import os
import platform
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from importlib.metadata import distributions
from pathlib import Path

from lightning_nanguard.base import text
from lightning_nanguard.base.version import __version__
from lightning_nanguard.incident import Incident
from lightning_nanguard.reporting.tally import Group

_LIBRARIES = ("torch", "lightning", "pytorch-lightning", "transformers", "accelerate", "deepspeed", "numpy")
_PRIVATE = (text.COMMAND, text.APPLY, text.FACTORY, "Bundle", "Rank")
_ID = re.compile(r"""batch\S*(?:\b|_)(?:ids?|idx|index|uu?id)\W* is (?:\d+|'[\w.:-]+')(?=,|\)|$)""", re.IGNORECASE)
_QUOTED_ERROR = re.compile(r"(?<=non-finite value) \(.*|(?<=could not run): .*|(?<=fetched again): .*|(?<=instead): .*")


def bug_report(runs: list[list[Group]]) -> str:
    """Return the first report of each culprit in each run, and the versions that are installed."""
    installed = {name: found.version for name in _LIBRARIES for found in distributions(name=name)}
    versions = {"Python": platform.python_version(), "lightning-nanguard": __version__} | installed
    parts = ["## NaNGuard report", "Installed: " + ", ".join(f"{name} {version}" for name, version in versions.items())]
    for run, groups in enumerate(runs, 1):
        parts += [f"## Run {run} of {len(runs)}"] if len(runs) > 1 else []
        for number, group in enumerate(groups, 1):
            parts.append(f"### Culprit {number}: {text.count(group.count, 'incident')}, from step {group.steps[0]} on")
            parts.append(text.as_markdown(str(_public(group.first))))
    return "\n\n".join(parts)


def _public(incident: Incident) -> Incident:
    culprit = incident.culprit
    if culprit is not None:
        file = culprit.file and _relative(culprit.file)
        culprit = replace(culprit, file=file, evidence=tuple(_public_lines(culprit.evidence)))
    notes = tuple(_public_lines(incident.notes))
    return replace(incident, culprit=culprit, notes=notes, summary=_QUOTED_ERROR.sub("", incident.summary))


def _public_lines(lines: Iterable[text.Line]) -> Iterator[text.Line]:
    """Leave out paths, host names, a sample's texts, and errors' messages, which may quote the data."""
    section = ""
    for label, line in lines:
        section = label or section
        if section in ("Sample", "Samples") and (start := re.search(r"(^| \()batch\S* is ", line)):
            line = " ".join([line[: start.start()], *_ID.findall(line)]).strip() or "(its text is left out)"
        if section not in _PRIVATE:
            yield label, _QUOTED_ERROR.sub("", line)


def _relative(file: str) -> str:
    _, is_installed, inside_package = file.rpartition(f"-packages{os.sep}")
    if is_installed:
        return inside_package
    return str(Path(file).relative_to(Path.cwd())) if Path(file).is_relative_to(Path.cwd()) else Path(file).name
