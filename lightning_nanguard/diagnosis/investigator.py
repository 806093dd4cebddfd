"""Finding the culprit of a bad step: when to replay, and how the ranks do so together."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from lightning_nanguard._compat.torch import is_compiled
from lightning_nanguard.checks.failure import BadInput, Failure
from lightning_nanguard.diagnosis import culprits
from lightning_nanguard.diagnosis.replay import Attempt, Scene, Variation, attempt, complains_of_values
from lightning_nanguard.diagnosis.rows import RowSearch
from lightning_nanguard.incident import Culprit

ALWAYS_REPLAYED = 3
"""Repeats of a symptom after these are replayed at the 4th, 8th, 16th and so on, without rows."""
T = TypeVar("T")

_NOT_REPRODUCED = (
    "the step was finite when replayed with the same batch, buffers and random state. That suggests a "
    "nondeterministic kernel, state outside the model, a hook that edits the gradients, or faulty hardware."
)
_ONLY_COMPILED = (
    "the step was finite when replayed in eager mode, so only the code from torch.compile shows it. Fused kernels "
    "round differently and draw other dropout masks; try this part without compiling it."
)


@dataclass(frozen=True)
class Diagnosis:
    culprit: Culprit | None = None
    reproduced: bool | None = None
    remark: str = ""
    """Why there is no culprit."""


class Investigator:
    def __init__(self, may_replay: bool, why_not: str, warn: Callable[[str, str], None]) -> None:
        self.may_replay, self.why_not, self.warn = may_replay, why_not, warn
        self._symptoms: Counter[tuple[Any, ...]] = Counter()
        self._known: set[tuple[Any, ...]] = set()

    def fault_at_scale_one(self, scene: Scene, failure: Failure, scale: float) -> Failure | None:
        """Tell a fault from a GradScaler's calibration, for which this returns ``None``."""
        for index in range(len(scene.window)) if self.may_replay else ():
            if scene.ranks.any(attempt(replace(scene, index=index), Variation(trace=False)).check is not None):
                return replace(failure, index=index)
        return failure if scale <= 1 else None

    def diagnose(self, scene: Scene, failure: Failure) -> Diagnosis:
        """Return the same diagnosis on every rank."""
        suspects = [found for found in failure.inputs if found.index == failure.index and found.is_suspect]
        # A first -inf may be a padding mask, and before the first good batch anything may be deliberate.
        certain = [found for found in suspects if found.kind != "-Inf" and scene.has_trained]
        symptom = (failure.check, failure.summary, hash(failure.parameters) if scene.ranks.size == 1 else 0)
        if not certain and self.may_replay:
            self._symptoms[symptom] += 1
            count = self._symptoms[symptom]
            if count <= ALWAYS_REPLAYED or count.bit_count() == 1:
                diagnosis = self._replay(scene, with_rows=count <= ALWAYS_REPLAYED)
                if diagnosis.culprit is not None and self._is_new(diagnosis.culprit):
                    self._symptoms[symptom] = 1
                if diagnosis.reproduced is not None or not (suspects or failure.largest):
                    return diagnosis
        return self._without_replay(scene, failure, certain or suspects)

    def name_input(self, scene: Scene, found: BadInput) -> Diagnosis:
        batch, culprit = scene.window[found.index].batch, None
        if found.rank == scene.ranks.rank:
            culprit = self._safely(lambda: culprits.of_input(batch, found.path, found.kind, found.rank))
        return Diagnosis(scene.ranks.gather(culprit)[found.rank])

    def _is_new(self, culprit: Culprit) -> bool:
        key = (culprit.phase, culprit.module, culprit.op, culprit.file, culprit.line)
        is_new = key not in self._known
        self._known.add(key)
        return is_new

    def _without_replay(self, scene: Scene, failure: Failure, inputs: list[BadInput]) -> Diagnosis:
        named = [found for found in inputs if scene.has_trained or found.kind == "NaN"]
        if named:
            return self.name_input(scene, named[0])
        if failure.check == "grad_norm" and failure.largest is not None:
            return Diagnosis(culprits.of_norm(*failure.largest, scene.model))
        return Diagnosis(remark="this repeat was not replayed, to save time." if self.may_replay else self.why_not)

    def _replay(self, scene: Scene, with_rows: bool) -> Diagnosis:
        ranks = scene.ranks
        result = reproduce(scene)
        if result.check is None and result.error is not None and not complains_of_values(result.error):
            self.warn("replay", f"could not replay a bad step, and goes on: {result.error!r:.300}")
        own = self._safely(lambda: diagnosis_of(result, scene)) or Diagnosis(remark="the diagnosis failed.")
        by_rank = ranks.gather((own, result.largest[0] if result.largest else math.inf))
        guilty = min(range(ranks.size), key=lambda rank: _precedence(*by_rank[rank]))
        diagnosis = by_rank[guilty][0]
        culprit = diagnosis.culprit
        if culprit is None or not with_rows:
            return diagnosis
        searched = None
        if ranks.rank == guilty:
            searched = self._safely(lambda: add_rows(culprit, scene, result))
            ranks.any(False)
        else:
            while ranks.any(False):  # the guilty rank wants another probe, and it may hold a collective
                attempt(scene, Variation(trace=False))
        return replace(diagnosis, culprit=ranks.gather(searched)[guilty] or culprit)

    def _safely(self, work: Callable[[], T]) -> T | None:
        try:
            return work()
        except Exception as error:
            self.warn("diagnosis", f"could not finish a diagnosis, and goes on: {error!r:.300}")
            return None


def reproduce(scene: Scene) -> Attempt:
    """Replay under the tracer. If zeros in uninitialised memory make the failure go away, try NaN there."""
    result = attempt(scene, Variation(with_earlier_batches=True))
    if scene.ranks.any(result.check is not None or result.error is not None):
        return result
    if scene.ranks.any(result.has_allocated):
        return attempt(scene, Variation(with_earlier_batches=True, fill=math.nan))
    return result


def diagnosis_of(result: Attempt, scene: Scene) -> Diagnosis:
    if result.check is None and result.error is not None:
        return Diagnosis(remark=f"the replay could not run: {result.error!r:.300}")
    if result.check is None:
        return Diagnosis(None, False, _ONLY_COMPILED if is_compiled(scene.model.modules) else _NOT_REPRODUCED)
    culprit = culprits.of_attempt(result, scene)
    return Diagnosis(culprit, True, "" if culprit else "the replay failed too, but the value could not be traced.")


def add_rows(culprit: Culprit, scene: Scene, failure: Attempt) -> Culprit:
    def probe(variation: Variation) -> Attempt:
        scene.ranks.any(True)
        return attempt(scene, replace(variation, fill=failure.fill))

    if culprit.phase in ("parameter", "buffer"):
        return culprit
    rows = RowSearch(scene.window[scene.index].batch, scene.good_batch, failure, probe).find()
    return culprit if culprit.rows and not rows.rows else culprits.with_rows(culprit, rows)


def _precedence(diagnosis: Diagnosis, norm: float) -> tuple[Any, ...]:
    """Prefer a culprit, then the earliest phase; with none, a rank that couldn't replay may be the guilty one."""
    if diagnosis.culprit is None:
        return (1, (True, None, False).index(diagnosis.reproduced))
    return (0, diagnosis.culprit.phase == "backward", -norm)
