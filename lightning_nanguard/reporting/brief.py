"""An incident in one line, for repeats and summaries."""

from lightning_nanguard.base.text import count, printable
from lightning_nanguard.incident import Incident, headline, title


def cause(incident: Incident) -> str:
    """Name the culprit and its place, or say why there is none."""
    culprit = incident.culprit
    if culprit is None:
        reason = "not replayed" if incident.reproduced is None else "culprit unknown"
        return printable(f"a bad {incident.check} ({reason})" if incident.check != "spike" else "a spike")
    return title(culprit) + (printable(f", at {culprit.file}:{culprit.line}") if culprit.file else "")


def one_line(incident: Incident) -> str:
    """Report a repeat of a fault that has had its full report."""
    line, culprit = headline(incident), incident.culprit
    if incident.restored_step is not None:
        line += f"; returned to step {incident.restored_step} and lost {count(incident.lost_steps, 'step')}"
    if culprit is not None:
        line += f"; again {title(culprit)}" + (f", rows {list(culprit.rows[:8])}" if culprit.rows else "")
    return line
