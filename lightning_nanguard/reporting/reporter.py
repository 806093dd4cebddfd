"""Telling people what happened, without flooding them and without ever failing."""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

from lightning_nanguard.diagnosis.history import RunUp
from lightning_nanguard.incident import Incident, cause_of
from lightning_nanguard.ledger import Ledger
from lightning_nanguard.reporting import console, figure, text
from lightning_nanguard.reporting.files import Folder
from lightning_nanguard.reporting.loggers import ALERTS, REPEATS, Alert, Sink

UNTHINNED_REPEATS = 10
HIGH_SHARE = 0.05
DROPS_FOR_A_SHARE = 10
_ADVICE = "The model never learns from that data, so fix the cause."


class Reporter:
    """Only the first rank reports. Any rank warns of its own troubles."""

    def __init__(self, folder: Folder, sinks: Sequence[Sink], log_step: Callable[[], int], rank: int) -> None:
        self.folder, self.log_step, self.rank = folder, log_step, rank
        self.sinks = sinks if rank == 0 else ()
        self._warned: set[str] = set()
        self._causes: Counter[tuple[Any, ...]] = Counter()
        self._explained: set[str] = set()
        self._recent: deque[tuple[int, int]] = deque(maxlen=DROPS_FOR_A_SHARE)

    def warn(self, topic: str, message: str) -> None:
        """Say something once. The message continues the sentence "NaNGuard ..."."""
        if topic not in self._warned:
            self._warned.add(topic)
            console.say(f"NaNGuard{f' on rank {self.rank}' * bool(self.rank)} {message}")

    def announce(self, topic: str, message: str) -> None:
        """Say once what every rank knows."""
        if self.rank == 0:
            self.warn(topic, message)

    @contextmanager
    def shielded(self, task: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.warn(task, f"could not {task}, and goes on: {error!r:.300}")

    def scalars(self, values: dict[str, float]) -> None:
        for sink in self.sinks:
            with self.shielded(f"log to {type(sink.logger).__name__}"):
                sink.scalars(values, self.log_step())

    def incident(self, incident: Incident, run_up: RunUp, ledger: Ledger) -> None:
        if self.rank != 0:
            return
        with self.shielded(f"write to {self.folder.url}"):
            self.folder.append(incident)
        self.scalars(ledger.scalars())
        self._alert(incident, run_up, ledger)
        self._warn_of_high_share(ledger)

    def _alert(self, incident: Incident, run_up: RunUp, ledger: Ledger) -> None:
        self._causes[cause_of(incident)] += 1
        count = self._causes[cause_of(incident)]
        # A repeat that wasn't replayed has no culprit, and nothing new to show.
        was_examined = incident.culprit is not None or incident.reproduced is not None
        is_new = count == 1 and (was_examined or incident.check not in self._explained)
        self._explained.add(incident.check)
        is_final = incident.outcome in ("stopped", "raised")
        if is_new or is_final:
            report = str(incident)
            console.show(incident)
        elif count <= UNTHINNED_REPEATS or count.bit_count() == 1 or incident.outcome == "rolled_back":
            report = text.one_line(incident) + f" ({count} like this so far)" * (count >= UNTHINNED_REPEATS)
            console.say(report)
        else:
            return
        picture = cache(lambda: figure.draw(incident, run_up) if is_new else None)
        is_routine = not is_new and incident.outcome in ("skipped", "warned")
        alert = Alert(REPEATS if is_routine else ALERTS, report, ledger.bad_steps, picture)
        for sink in self.sinks:
            with self.shielded(f"send an alert to {type(sink.logger).__name__}"):
                sink.alert(alert, self.log_step())

    def _warn_of_high_share(self, ledger: Ledger) -> None:
        """Look at the latest incidents only, or a long healthy past would hide a bad present."""
        self._recent.append((ledger.steps, ledger.dropped_steps))
        steps, dropped = ledger.steps - self._recent[0][0], ledger.dropped_steps - self._recent[0][1]
        if len(self._recent) == DROPS_FOR_A_SHARE and dropped > HIGH_SHARE * steps > 0:
            self.warn("share", f"dropped a high share of steps, {min(dropped, steps)} of the last {steps}. {_ADVICE}")

    def summary(self, ledger: Ledger) -> None:
        if self.rank != 0 or not self._causes:
            return
        lines = [
            f"NaNGuard dropped {ledger.dropped_steps} of {ledger.steps} steps (bad steps: {ledger.bad_steps}, "
            f"skips: {ledger.skipped_steps}, rollbacks: {ledger.rollbacks})."
        ]
        examples = {cause_of(incident): incident for incident in ledger.incidents}
        causes = [(count, examples[cause]) for cause, count in self._causes.most_common(5) if cause in examples]
        lines += [f"  {count:>5} x {text.cause(example)}" for count, example in causes]
        if ledger.dropped_steps > max(2, HIGH_SHARE * ledger.steps):
            lines.append(f"  That is a high share, {ledger.dropped_steps / ledger.steps:.0%}. {_ADVICE}")
        console.say("\n".join([*lines, f"  The reports are in {self.folder.url}"]))
