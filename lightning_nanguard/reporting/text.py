"""An incident as text, Markdown and HTML. Names and source lines are the user's, and stay text in all three."""

import html
import re
import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lightning_nanguard.incident import Culprit, Incident

WIDTH = 110
COMMAND = "Replay"
"""The label of the note that holds a shell command. It comes last, on a line of its own."""
_PROSE = ("Why", "Ignored", "Fix", "Unknown", "Run-up", "Action", "Next", "Bundle", "Note")
_VERBS = {
    "skipped": "skipped step",
    "rolled_back": "rolled back at step",
    "stopped": "stopped at step",
    "raised": "gave up at step",
    "warned": "found a bad step",
}


def printable(text: str) -> str:
    """Spell out control characters, so that no name can move the cursor or start a line."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def headline(incident: "Incident") -> str:
    position = f"{incident.global_step} (epoch {incident.epoch}, batch {incident.batch_idx})"
    return printable(f"NaNGuard {_VERBS.get(incident.outcome, incident.outcome)} {position}: {incident.summary}")


def title(culprit: "Culprit") -> str:
    if culprit.op is not None:
        owner = "" if culprit.module is None else f" of {culprit.module or 'the root module'}"
        text = f"{culprit.op}, in the {culprit.phase} pass{owner}"
    else:
        roles = {"input": "the input {}", "grad_norm": "the gradient of {}", "optimizer": "{}, in the optimizer's step"}
        text = roles.get(culprit.phase, f"the {culprit.phase} {{}}").format(culprit.tensor)
    return printable(text + (f", on rank {culprit.rank}" if culprit.rank else ""))


def place(culprit: "Culprit") -> str:
    return "" if culprit.file is None else printable(f"{culprit.file}:{culprit.line}")


def cause(incident: "Incident") -> str:
    culprit = incident.culprit
    if culprit is None:
        reason = "not replayed" if incident.reproduced is None else "culprit unknown"
        return printable(f"a bad {incident.check} ({reason})" if incident.check != "spike" else "a spike")
    return title(culprit) + (f", at {place(culprit)}" if culprit.file else "")


def one_line(incident: "Incident") -> str:
    line, culprit = headline(incident), incident.culprit
    if incident.restored_step is not None:
        line += f"; returned to step {incident.restored_step} and lost {count(incident.lost_steps, 'step')}"
    if culprit is not None:
        line += f"; again {title(culprit)}" + (f", rows {list(culprit.rows[:8])}" if culprit.rows else "")
    return line


def rows(incident: "Incident") -> Iterator[tuple[str, str]]:
    culprit = incident.culprit
    if culprit is not None:
        yield "Culprit", title(culprit)
        if culprit.file is not None:
            yield "", place(culprit)
        yield from ((label, printable(text)) for label, text in culprit.evidence)
        yield "Fix", printable(culprit.hint)
    if incident.parameters:
        more = len(incident.parameters) - 4
        yield "Affected", printable(", ".join(incident.parameters[:4])) + (f" and {more} more" if more > 0 else "")
    yield from ((label, printable(text)) for label, text in incident.notes)


def report(incident: "Incident") -> str:
    lines = [headline(incident), ""]
    for label, text in rows(incident):
        if label == COMMAND:
            lines += ["", "  To replay it (add --pdb to stop at the culprit):", f"  {text}"]
            continue
        parts = [text]
        if label in _PROSE:
            parts = textwrap.wrap(text, WIDTH - 12, break_long_words=False, break_on_hyphens=False) or parts
        elif label == "Path" and len(text) > WIDTH - 12:
            parts = text.replace(" -> ", "\n-> ").split("\n")
        lines += [f"  {printable(label) if i == 0 else '':<10}{part}" for i, part in enumerate(parts)]
    return "\n".join(lines).rstrip()


def markdown(text: str) -> str:
    """Fence the text with more backticks than it holds, so that nothing in it is markup."""
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}\n{text}\n{fence}"


def html_report(incident: "Incident") -> str:
    cell = "text-align:left;vertical-align:top;padding:2px 8px"
    body = "".join(
        f'<tr style="background:none"><th style="{cell}">{html.escape(label)}</th>'
        f'<td style="{cell};white-space:pre-wrap">{_html_cell(label, text)}</td></tr>'
        for label, text in rows(incident)
    )
    return (
        # The classes keep MathJax away from dollar signs.
        '<div class="tex2jax_ignore mathjax_ignore" style="border-left:4px solid #d9534f;padding:4px 12px">'
        f"<strong>{html.escape(headline(incident))}</strong><table>{body}</table></div>"
    )


def _html_cell(label: str, text: str) -> str:
    return html.escape(text) if label in _PROSE else f"<code>{html.escape(text)}</code>"
