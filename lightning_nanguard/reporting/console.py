"""Messages that a progress bar doesn't overwrite, through the ``lightning_nanguard`` logger."""

import logging
import sys

from tqdm import tqdm

from lightning_nanguard.base.text import COMMAND, SCRIPT_ARGUMENTS, printable, shell_command
from lightning_nanguard.incident import Incident

logger = logging.getLogger("lightning_nanguard")


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        incident = getattr(record, "incident", None)
        stored = "" if incident is None else dict(incident.notes).get(COMMAND, "")
        command = _with_script_arguments(stored)
        streams = [getattr(handler, "stream", None) for handler in logging.getLogger().handlers]
        if logger.propagate and any(stream in (sys.stdout, sys.stderr) for stream in streams):
            if command != stored:  # the application prints the rest, and may write it to files too
                print(f"NaNGuard: the command below, with its arguments:\n  {command}", file=sys.stderr, flush=True)
        elif incident is not None and _in_notebook():
            sys.modules["IPython"].display.display(
                {"text/html": incident._repr_html_(), "text/plain": str(incident)}, raw=True
            )
        else:
            print(self.format(record).replace(stored, command), file=sys.stderr, flush=True)


def _with_script_arguments(command: str) -> str:
    if not command.endswith(SCRIPT_ARGUMENTS):
        return command
    return f"{command.removesuffix(SCRIPT_ARGUMENTS)} {printable(shell_command(sys.argv[1:]))}"


def _in_notebook() -> bool:
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


def say(message: str, level: int = logging.WARNING, incident: Incident | None = None) -> None:
    """Log a message. It may hold the user's text, so control characters are spelled out."""
    try:
        with tqdm.external_write_mode(file=sys.stderr):
            logger.log(level, "%s", "\n".join(map(printable, message.split("\n"))), extra={"incident": incident})
    except (OSError, ValueError):  # a closed or broken stream leaves nowhere to complain
        pass


def show(incident: Incident) -> None:
    """Log an incident's full report."""
    say(f"\n{incident}\n", incident=incident)


logger.addHandler(_ConsoleHandler())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)
