"""The life of a validation, test or prediction batch. A bad one is reported, and nothing else happens.

Ranks may have different numbers of such batches, so each checks and replays its own, with no collective.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from lightning_nanguard.base.batch_copies import BatchCopier
from lightning_nanguard.base.draws import Draw
from lightning_nanguard.base.host import Position, Step
from lightning_nanguard.base.model import ModelIndex
from lightning_nanguard.base.rng import GlobalGenerators, RandomState
from lightning_nanguard.checks.failure import Failure, Sign
from lightning_nanguard.checks.outputs import Output, first_bad_output
from lightning_nanguard.checks.window import MicroBatch, make_room
from lightning_nanguard.diagnosis.findings import Unknown
from lightning_nanguard.diagnosis.investigator import Investigator
from lightning_nanguard.incident import Incident, Stage, cause_of
from lightning_nanguard.options import Options
from lightning_nanguard.reporting.cases import Case, incident_of
from lightning_nanguard.reporting.reporter import Reporter
from lightning_nanguard.rerun.scene import Scene


class Evaluation:
    """Watches the evaluation batches of one run, and reports each culprit once."""

    def __init__(
        self, options: Options, model: ModelIndex, reporter: Reporter, on_incident: Callable[[Incident], None]
    ) -> None:
        self._model, self._reporter, self._on_incident = model, reporter, on_incident
        # A sharded model can't run on one rank alone.
        why_no_replay = Unknown.NOT_ASKED if not options.diagnose else Unknown.ALONE if model.is_sharded else None
        self._investigator = Investigator(why_no_replay, reporter.failed, searches="none")
        self._copier, self._generators = BatchCopier(model.devices), GlobalGenerators()
        self._batch: MicroBatch | None = None
        self._good: MicroBatch | None = None
        self._reported: set[tuple[Any, ...]] = set()
        self._signs: set[tuple[Stage, Sign]] = set()

    def begin_batch(self, batch: Any, position: Position, draw: Draw | None) -> None:
        rng = RandomState.capture(self._model.device, self._model.generators, self._generators)
        self._batch = MicroBatch.capture(batch if self._investigator.may_replay else None, position, rng, self._copier)
        self._batch.draw = draw
        good = [] if self._good is None else [self._good]
        self._copier.review_limit(sum(micro.size for micro in (self._batch, *good)))
        make_room(self._batch.size, good, self._copier.limit)

    def end_batch(self, stage: Stage, outputs: list[Output], step: Step) -> None:
        batch, self._batch = self._batch, None
        assert batch is not None
        self._copier.edited_paths.update(batch.check_loans())
        bad = first_bad_output(outputs)
        if bad is None:
            self._good = batch
            return
        self._model.refresh()
        scene = Scene(model=self._model, step=step, window=[batch], parameters=(), is_alone=True, good=self._good)
        failure = Failure(sign=bad[1], index=0)
        diagnosis = replace(self._investigator.diagnose(scene, failure), rank=self._reporter.rank)
        incident = incident_of(
            Case(position=batch.position, stage=stage, failure=failure, diagnosis=diagnosis), self._model
        )
        is_news = (stage, *cause_of(incident)) not in self._reported
        if is_news and (incident.culprit is not None or (stage, failure.sign) not in self._signs):
            self._reported.add((stage, *cause_of(incident)))
            self._on_incident(incident)
            self._reporter.evaluation_incident(incident)
        self._signs.add((stage, failure.sign))

    def forget_batches(self) -> None:
        """Free the copy of the last good batch at the end of a pass."""
        self._good = None
