"""What a run has already seen: one record for each fault, and the samples that are known to be bad."""

import os
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from lightning_nanguard._diagnosis.findings import Diagnosis
from lightning_nanguard._diagnosis.rows import RowFinder
from lightning_nanguard._replay.effects import SeenEffects
from lightning_nanguard._replay.recorded_step import RecordedStep
from lightning_nanguard._utils.loaders import BatchIndices
from lightning_nanguard.incident import Incident, cause_of

ALWAYS_REPLAYED = 3
MAX_BAD_SAMPLES = 10_000
Searches = Literal["none", "some", "all"]
"""Which repeats of a fault are searched for their rows. A repair needs all of them."""
Event = Literal["symptom", "input", "finding", "insight", "fetch", "report", "bundle", "repair", "offer"]


@dataclass
class Fault:
    """What is known of one fault. It is filed under its symptom until a replay names a culprit, and then under both."""

    counts: Counter[Event] = field(default_factory=Counter)
    fruitless_searches: int = 0
    """The searches in a row that named no sample."""
    was_traced_live: bool = False
    """Whether a trace of the live step has named the culprit."""
    was_diverging: bool | None = None
    """Whether the run was diverging when the cause was looked for. ``None`` until then."""
    were_samples_failing: dict[bool, bool | None] = field(default_factory=dict)
    """Whether all its tested samples fail by themselves, by whether any step had been good at the time of the test."""


class _BadSample(NamedTuple):
    symptom: Hashable
    diagnosis: Diagnosis


class FaultCache:
    """The faults of a run, so that nothing costly or loud is done twice."""

    def __init__(self) -> None:
        self.faults: defaultdict[Hashable, Fault] = defaultdict(Fault)
        self.effects = SeenEffects()
        self.folder: str | None = None
        self.searches = 0
        self._dataset: int | None = None
        self._bad_samples: dict[int, _BadSample] = {}
        """This rank's, by their index in the dataset that it trains on."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return FaultCache, ()  # a copy of the guard starts a run of its own, and a finding may hold the user's objects

    def reset(self, incidents: Iterable[Incident], folder: str | None = None) -> None:
        """Begin a run that writes to this folder, after the incidents of earlier runs.

        Their faults are not reported in full again. But each is diagnosed once more, so that this run's journal has its
        blame, and gets a new bundle unless the folder has one.
        """
        self.faults.clear()
        self.folder = folder
        self.searches = 0
        self._bad_samples = {}
        for incident in incidents:
            if incident.culprit is not None:
                self.count("report", cause_of(incident))
                if folder is not None and incident.bundle is not None and _is_in(incident.bundle, folder):
                    self.count("bundle", cause_of(incident))

    def count(self, event: Event, key: Hashable) -> int:
        """Count an event, and return how often it has happened."""
        counts = self.faults[key].counts
        counts[event] += 1
        return counts[event]

    def is_first(self, event: Event, key: Hashable) -> bool:
        """Count an event, and say whether it is the first."""
        return self.count(event, key) == 1

    def remember_samples(self, diagnosis: Diagnosis, symptom: Hashable, batch_indices: BatchIndices | None) -> None:
        """Record the samples that a search has found, so that their next failure needs no replay."""
        if not diagnosis.rows.indices or batch_indices is None:
            return
        if self._dataset != id(batch_indices.loader.dataset):
            self._dataset = id(batch_indices.loader.dataset)
            self._bad_samples = {}
        if len(self._bad_samples) < MAX_BAD_SAMPLES:
            found = _BadSample(symptom, Diagnosis(diagnosis.finding, diagnosis.rank))
            self._bad_samples |= dict.fromkeys(diagnosis.rows.indices, found)

    def recall(self, recorded: RecordedStep, symptom: Hashable) -> Diagnosis | None:
        """Return the earlier diagnosis of the samples in this batch that have failed in the same way before."""
        in_batch = self._bad_samples_in(recorded.suspect.source_batch.batch_indices)
        known = {position: sample for position, sample in in_batch.items() if sample.symptom == symptom}
        if not known:
            return None
        earlier = next(iter(known.values())).diagnosis
        return replace(earlier, rows=RowFinder(recorded).known_bad_rows(list(known)), reproduced=None)

    def mark_as_good(self, batch_indices: BatchIndices | None) -> None:
        """Forget the samples of a batch that was good."""
        if self._bad_samples and batch_indices is not None and batch_indices.indices is not None:
            for position in self._bad_samples_in(batch_indices):
                self._bad_samples.pop(int(batch_indices.indices[position]), None)

    def _bad_samples_in(self, batch_indices: BatchIndices | None) -> dict[int, _BadSample]:
        if batch_indices is None or batch_indices.indices is None or self._dataset != id(batch_indices.loader.dataset):
            return {}
        indices = batch_indices.indices.tolist() if hasattr(batch_indices.indices, "tolist") else batch_indices.indices
        known = self._bad_samples
        return {position: known[index] for position, index in enumerate(indices) if index in known}


def _is_in(path: str, folder: str) -> bool:
    return path.startswith((folder.rstrip("/") + "/", folder + os.sep))


def is_worth_a_replay(count: int) -> bool:
    """Say yes for the first few repeats of a fault, and then for the 4th, 8th, 16th and so on."""
    return count <= ALWAYS_REPLAYED or count.bit_count() == 1
