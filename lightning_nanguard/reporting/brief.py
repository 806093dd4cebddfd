"""An incident in one line, for repeats and summaries."""

from collections import Counter

from lightning_nanguard.base.text import count, printable
from lightning_nanguard.incident import Incident, headline, title


def cause(incident: Incident) -> str:
    """Name the culprit and its place, or say why there is none."""
    culprit = incident.culprit
    if culprit is None:
        reason = "not replayed" if incident.reproduced is None else "culprit unknown"
        return printable(
            f"a {incident.check}" if incident.check in ("spike", "divergence") else f"a bad {incident.check} ({reason})"
        )
    return title(culprit) + (printable(f", at {culprit.file}:{culprit.line}") if culprit.file else "")


def one_line(incident: Incident) -> str:
    """Report a repeat of a fault that has had its full report."""
    line, culprit = headline(incident), incident.culprit
    if incident.restored_step is not None:
        line += f"; returned to step {incident.restored_step} and lost {count(incident.lost_steps, 'step')}"
    if culprit is not None:
        line += f"; again {title(culprit)}"
        if culprit.samples:
            line += f", samples {list(culprit.samples[:8])}"
        elif culprit.rows:
            line += f", rows {list(culprit.rows[:8])}"
    return line


def offenders(samples: Counter[int], most: int) -> str:
    """List the samples behind the most bad steps, in a form that can be pasted into a filter."""
    shown = sorted(index for index, _ in samples.most_common(most))
    rest = f", and {len(samples) - most} more" if len(samples) > most else ""
    return f"Bad samples, as indices into the loader's dataset: {shown}{rest}"
