"""What a run has already seen: its faults, and the samples that are known to be bad."""

from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from lightning_nanguard.base.draws import Draw
from lightning_nanguard.diagnosis.findings import Diagnosis
from lightning_nanguard.diagnosis.rows.finder import RowFinder
from lightning_nanguard.incident import Incident, cause_of
from lightning_nanguard.rerun.scene import Scene

ALWAYS_REPLAYED = 3
SEARCHES = 20
"""Searches for new samples that a run may make, plus one for every ``STEPS_PER_SEARCH`` steps."""
STEPS_PER_SEARCH = 500
MAX_FRUITLESS = 2
MAX_OFFENDERS = 10_000
Searches = Literal["none", "some", "all"]
"""Which repeats of a fault are searched. A repair needs all of them."""


Event = Literal["symptom", "finding", "insight", "fetch", "report", "bundle", "repair", "offer"]


class FaultBook:
    """Counts what has happened for each fault, so that nothing costly or loud is done twice."""

    def __init__(self) -> None:
        self.counts: Counter[tuple[Event, Hashable]] = Counter()

    def reset(self, incidents: Iterable[Incident]) -> None:
        """Begin a run. The culprits of earlier incidents, as from before a resume, have had their full reports."""
        self.counts.clear()
        for incident in incidents:
            if incident.culprit is not None:
                self.counts.update([("insight", incident.culprit.key), ("report", cause_of(incident))])
                self.counts["bundle", cause_of(incident)] += incident.bundle is not None

    def count(self, event: Event, key: Hashable) -> int:
        """Count an event, and return how often it has happened."""
        self.counts[event, key] += 1
        return self.counts[event, key]

    def is_first(self, event: Event, key: Hashable) -> bool:
        """Count an event, and say whether it is the first."""
        return self.count(event, key) == 1


def is_worth_a_replay(count: int) -> bool:
    """Say yes for the first few repeats of a fault, and then for the 4th, 8th, 16th and so on."""
    return count <= ALWAYS_REPLAYED or count.bit_count() == 1


class _Offence(NamedTuple):
    symptom: Any
    diagnosis: Diagnosis


class Offenders:
    """This rank's bad samples in the dataset that it trains on. One that passes in a good batch is forgotten."""

    def __init__(self, searches: Searches) -> None:
        self.searches = searches
        self._dataset: int | None = None
        self._offences: dict[int, _Offence] = {}
        self._searches = 0
        self._fruitless: Counter[Any] = Counter()
        """For each symptom, the searches in a row that named no sample."""

    def wants_search(self, scene: Scene, symptom: Any, count: int) -> bool:
        """Say whether to search the ``count``-th repeat of a fault for rows that are not known yet."""
        is_promising = self._fruitless[symptom] < MAX_FRUITLESS
        if self.searches == "all":
            return self._fruitless[symptom] < 4 * MAX_FRUITLESS or count.bit_count() == 1
        allowed = SEARCHES + scene.suspect.position.global_step // STEPS_PER_SEARCH
        has_indices = (
            scene.suspect.with_samples.draw is not None and scene.suspect.with_samples.draw.indices is not None
        )
        return self.searches == "some" and has_indices and is_promising and self._searches < allowed

    def note(self, diagnosis: Diagnosis, symptom: Any, is_own: bool, scene: Scene) -> None:
        """Take note of a search."""
        self._searches += 1
        indices, draw = diagnosis.rows.indices, scene.suspect.with_samples.draw
        # Until a step has been good, there may be too little to compare a sample with.
        are_rows_enough = self.searches == "all" or not scene.has_trained
        self._fruitless[symptom] = (
            0 if indices or (are_rows_enough and diagnosis.rows.rows) else self._fruitless[symptom] + 1
        )
        if indices and is_own and draw is not None:
            if self._dataset != id(draw.loader.dataset):
                self._dataset, self._offences = id(draw.loader.dataset), {}
            if len(self._offences) < MAX_OFFENDERS:
                self._offences |= dict.fromkeys(
                    indices, _Offence(symptom, Diagnosis(diagnosis.finding, diagnosis.rank))
                )

    def recall(self, scene: Scene, symptom: Any) -> Diagnosis | None:
        """Return the earlier diagnosis of the samples in this batch that have failed in the same way before."""
        known = {
            position: offence
            for position, offence in self._offences_in(scene.suspect.with_samples.draw).items()
            if offence.symptom == symptom
        }
        if not known:
            return None
        earlier = next(iter(known.values())).diagnosis
        return replace(earlier, rows=RowFinder(scene).recall(list(known)), reproduced=None)

    def acquit(self, draw: Draw | None) -> None:
        """Forget the samples of a batch that was good."""
        if self._offences and draw is not None and draw.indices is not None:
            for position in self._offences_in(draw):
                self._offences.pop(int(draw.indices[position]), None)

    def _offences_in(self, draw: Draw | None) -> dict[int, _Offence]:
        if draw is None or draw.indices is None or self._dataset != id(draw.loader.dataset):
            return {}
        indices = draw.indices.tolist() if hasattr(draw.indices, "tolist") else draw.indices
        return {position: self._offences[index] for position, index in enumerate(indices) if index in self._offences}
