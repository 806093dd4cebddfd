"""Finding the culprit of a bad step, and deciding which steps are worth replays."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import Any

from lightning_nanguard._diagnosis.culprits import diagnosis_of, in_loaded_batch, precedence, with_live_trace
from lightning_nanguard._diagnosis.fault_cache import ALWAYS_REPLAYED, FaultCache, Searches, is_worth_a_replay
from lightning_nanguard._diagnosis.findings import (
    CompiledFinding,
    Diagnosis,
    InputFinding,
    NormFinding,
    RowBasis,
    Rows,
    Ruling,
    TracedFinding,
    Unknown,
)
from lightning_nanguard._diagnosis.inputs import UNCONFIRMED_INPUT, diagnose_input, is_free_to_fetch
from lightning_nanguard._diagnosis.insights import with_insight, with_samples_tested
from lightning_nanguard._diagnosis.rows import RowFinder
from lightning_nanguard._monitor.failure import BadInput, Failure
from lightning_nanguard._monitor.window import NotKept
from lightning_nanguard._replay.recorded_step import RecordedStep
from lightning_nanguard._replay.replay import ReplayResult
from lightning_nanguard._replay.replayer import Replayer
from lightning_nanguard._utils.step import Extent
from lightning_nanguard._utils.torch_internals import is_compiled

SEARCHES = 20
"""Searches for new samples that a run may make, plus one for every ``STEPS_PER_SEARCH`` steps."""
STEPS_PER_SEARCH = 500
MAX_FRUITLESS = 2
_TASK = "finish a diagnosis"


class Investigator:
    """Diagnoses a run's bad steps. Every rank makes the same calls, and gets the same answers."""

    def __init__(self, why_no_replay: Unknown | None, fault_cache: FaultCache, searches: Searches) -> None:
        self.why_no_replay = why_no_replay
        self.fault_cache = fault_cache
        self.may_replay = why_no_replay is None
        self._searches = searches
        self._asks_loader = why_no_replay is not Unknown.NOT_ASKED
        self._is_cause: dict[str, bool] = {}
        """By the path of a non-finite input, whether a replay has traced a failure to it or to something else."""

    def diagnose(
        self, replayer: Replayer, failure: Failure, reproduced: ReplayResult | None = None, is_diverging: bool = False
    ) -> Diagnosis:
        """Return what caused a failure. ``reproduced`` is a traced replay that has been made already."""
        symptom = (failure.symptom, hash(failure.parameters))
        diagnosis, was_searched = self._from_record(replayer, failure, symptom, reproduced)
        finding = diagnosis.finding
        if isinstance(finding, InputFinding):
            if diagnosis.reproduced:
                self._is_cause[finding.path] = True
            diagnosis = self._with_samples_tested(replayer, diagnosis)
        elif finding is not None and diagnosis.reproduced and self.fault_cache.is_first("insight", finding.key):
            diagnosis = self._with_insight(replayer, diagnosis, is_diverging)
        elif was_searched:
            diagnosis = self._with_samples_tested(replayer, diagnosis)
        if was_searched:
            self._note_search(replayer, diagnosis, symptom)
        if replayer.recorded.suspect.extent is not Extent.WHOLE_STEP:
            diagnosis = self._outside_the_model(replayer, diagnosis, symptom)
        return _with_effect(diagnosis, replayer)

    def _outside_the_model(self, replayer: Replayer, diagnosis: Diagnosis, symptom: Any) -> Diagnosis:
        """Add what is known of the code around the model's calls, which a replay of such a step leaves out."""
        fault = self.fault_cache.faults[symptom]
        diagnosis = _with_called_module(with_live_trace(replayer, diagnosis), replayer)
        if self._asks_loader:
            diagnosis = in_loaded_batch(replayer, diagnosis)
        fault.was_traced_live |= diagnosis.is_from_live_trace
        is_like_traced = diagnosis.unknown is Unknown.OUTSIDE_MODEL and fault.was_traced_live
        return Diagnosis(unknown=Unknown.LIKE_TRACED) if is_like_traced else diagnosis

    def for_last_report(self, replayer: Replayer, diagnosis: Diagnosis, is_diverging: bool) -> Diagnosis:
        """Complete the diagnosis of the step that ends a run, which must not be a bare repeat."""
        if diagnosis.unknown is Unknown.REPEAT:
            diagnosis = _from_replay(replayer, replayer.reproduce().own, with_rows=False)
        if diagnosis.finding is not None and not diagnosis.has_insight:
            was_diverging = self.fault_cache.faults[diagnosis.finding.key].was_diverging
            if was_diverging is not None:  # the first report's cause and patch came from other weights and data
                diagnosis = self._with_insight(replayer, diagnosis, is_diverging or was_diverging)
        return _with_effect(diagnosis, replayer)

    def name_input(self, replayer: Replayer, found: BadInput) -> Diagnosis:
        """Blame a non-finite input without a replay."""
        on_its_batch = replayer.of(replace(replayer.recorded, index=found.index))
        return self._with_samples_tested(on_its_batch, self._of_input(on_its_batch, found))

    def _of_input(self, replayer: Replayer, found: BadInput) -> Diagnosis:
        search = partial(diagnose_input, replayer.recorded, found.rank, found.path, found.kind, self._asks_loader)
        return replayer.run_search(_TASK, search, found.rank) or Diagnosis(unknown=Unknown.FAILED)

    def _from_record(
        self, replayer: Replayer, failure: Failure, symptom: Any, reproduced: ReplayResult | None
    ) -> tuple[Diagnosis, bool]:
        """Return the diagnosis, and whether replays have searched for its rows."""
        has_trained = replayer.recorded.has_trained
        suspects = [found for found in failure.inputs if found.index == failure.index and found.is_suspect]
        # A first -inf may be a padding mask, and before the first good batch anything may be deliberate.
        likely = [found for found in suspects if found.kind != "-Inf" and has_trained and not reproduced]
        if likely:
            diagnosis, reproduced = self._from_inputs(replayer, likely)
            if diagnosis is not None:
                return diagnosis, False
            suspects = []
        if self.may_replay:
            diagnosis, was_searched = self._from_replay_or_memory(replayer, symptom, reproduced)
            if diagnosis is not None and diagnosis.reproduced is False and not (suspects and has_trained):
                diagnosis = _unless_compiled(diagnosis, failure, replayer.recorded)
            is_answer = diagnosis is not None and (diagnosis.finding or diagnosis.reproduced is not None)
            if diagnosis is not None and (is_answer or not (suspects or failure.largest)):
                return diagnosis, was_searched
        named = [found for found in suspects if has_trained or found.kind == "NaN"]
        if named:
            return _unconfirmed(self._of_input(replayer, named[0])), False
        if failure.check == "grad_norm" and failure.largest is not None:
            return Diagnosis(NormFinding(failure.largest), failure.largest.rank), False
        return Diagnosis(unknown=self.why_no_replay or Unknown.REPEAT), False

    def _from_inputs(self, replayer: Replayer, inputs: list[BadInput]) -> tuple[Diagnosis | None, ReplayResult | None]:
        """Blame one of some non-finite inputs, unless a replay shows that the step fails for another reason.

        The step may mask such a value on purpose, so each input gets a traced replay. That is returned too.
        """
        for found in inputs:
            if self._is_cause.get(found.path):
                return self._of_input(replayer, found), None
        untested = next((found for found in inputs if found.path not in self._is_cause), None)
        if untested is None:
            return None, None
        if self.may_replay and is_worth_a_replay(self.fault_cache.count("input", untested.path)):
            answer = replayer.reproduce()
            traced = Diagnosis() if answer.failed is None else _from_replay(replayer, answer.own, with_rows=False)
            if _is_conclusive(traced):
                self._is_cause |= {found.path: False for found in inputs}
                return (traced if isinstance(traced.finding, InputFinding) else None), answer.own
        return _unconfirmed(self._of_input(replayer, untested)), None

    def _from_replay_or_memory(
        self, replayer: Replayer, symptom: Any, reproduced: ReplayResult | None
    ) -> tuple[Diagnosis | None, bool]:
        """Diagnose a step unless it is a repeat that is not worth the time."""
        recorded = replayer.recorded
        count = self.fault_cache.count("symptom", symptom)
        with_rows = count <= ALWAYS_REPLAYED
        if not with_rows and not reproduced:
            recalled = replayer.ask_each(_TASK, partial(self.fault_cache.recall, recorded, symptom))
            if any(recalled):
                return next(filter(None, recalled)), False
        with_rows = with_rows or any(replayer.ask_each(_TASK, partial(self._wants_search, recorded, symptom, count)))
        if not (reproduced or with_rows or is_worth_a_replay(count) or replayer.has_ended):
            return None, False
        diagnosis = _from_replay(replayer, reproduced or replayer.reproduce().own, with_rows)
        if diagnosis.finding is not None and self.fault_cache.is_first("finding", diagnosis.finding.key):
            self.fault_cache.faults[symptom].counts["symptom"] = 1
        return diagnosis, with_rows and not replayer.has_ended

    def _wants_search(self, recorded: RecordedStep, symptom: Any, count: int) -> bool:
        """Say whether to search the ``count``-th repeat of a fault for rows that are not known yet."""
        fruitless = self.fault_cache.faults[symptom].fruitless_searches
        if self._searches == "all":
            return fruitless < 4 * MAX_FRUITLESS or count.bit_count() == 1
        batch_indices = recorded.suspect.source_batch.batch_indices
        if self._searches == "none" or batch_indices is None or batch_indices.indices is None:
            return False
        allowed = SEARCHES + recorded.suspect.position.global_step // STEPS_PER_SEARCH
        return fruitless < MAX_FRUITLESS and self.fault_cache.searches < allowed

    def _note_search(self, replayer: Replayer, diagnosis: Diagnosis, symptom: Any) -> None:
        recorded = replayer.recorded
        fault = self.fault_cache.faults[symptom]
        self.fault_cache.searches += 1
        # Until a step has been good, there may be too little to compare a sample with.
        are_rows_enough = self._searches == "all" or not recorded.has_trained
        has_found = diagnosis.rows.indices or (are_rows_enough and diagnosis.rows.rows)
        fault.fruitless_searches = 0 if has_found else fault.fruitless_searches + 1
        if diagnosis.rank == replayer.rank:
            self.fault_cache.remember_samples(diagnosis, symptom, recorded.suspect.source_batch.batch_indices)

    def _with_insight(self, replayer: Replayer, diagnosis: Diagnosis, is_diverging: bool) -> Diagnosis:
        assert diagnosis.finding is not None
        fault = self.fault_cache.faults[diagnosis.finding.key]
        search = partial(with_insight, diagnosis, replayer, is_diverging)
        found = _search_by_replay(replayer, search, diagnosis.rank)
        fault.was_diverging = found is not None and found.is_diverging
        if found is not None and found.rows.samples:
            fault.were_samples_failing[replayer.recorded.has_trained] = found.rows.are_failing
        return found or diagnosis

    def _with_samples_tested(self, replayer: Replayer, diagnosis: Diagnosis) -> Diagnosis:
        """Test whether the samples fail by themselves. For a frequent repeat, reuse the culprit's earlier result."""
        finding = diagnosis.finding
        if finding is None or diagnosis.rows.basis is RowBasis.KNOWN_BAD:
            return diagnosis
        has_trained = replayer.recorded.has_trained
        is_input = isinstance(finding, InputFinding)
        were_failing = self.fault_cache.faults[finding.key].were_samples_failing
        earlier = were_failing.get(has_trained)
        if is_input:
            is_due = is_worth_a_replay(self.fault_cache.count("fetch", (finding.key, has_trained)))
        else:
            is_due = has_trained not in were_failing

        def test() -> Diagnosis:
            if (is_due and self._asks_loader) or (
                is_input and is_free_to_fetch(replayer.recorded.suspect.source_batch.batch_indices)
            ):
                return with_samples_tested(diagnosis, replayer)
            return replace(diagnosis, rows=diagnosis.rows.with_confirmation(earlier))

        if is_input:
            tested = replayer.run_search(_TASK, test, diagnosis.rank) or diagnosis
        else:
            tested = _search_by_replay(replayer, test, diagnosis.rank) or diagnosis
        if tested.rows.samples and earlier is not False:
            were_failing[has_trained] = tested.rows.are_failing
        return tested


def _search_by_replay(replayer: Replayer, search: Callable[[], Diagnosis], rank: int) -> Diagnosis | None:
    """Run a search on one rank, unless an outside effect ends the replays first. A refused replay is no evidence."""
    if replayer.has_ended:
        return None
    found = replayer.run_search(_TASK, search, rank)
    return None if replayer.has_ended else found


def _is_conclusive(traced: Diagnosis) -> bool:
    """Say whether a traced replay has shown where the value was born, or that the whole step is finite."""
    if isinstance(traced.finding, TracedFinding):
        # An input's value may have left torch and come back, as through NumPy or `item()`.
        return traced.finding.origin.root.source not in ("external", "constant")
    return traced.finding is not None or traced.unknown is Unknown.NOT_REPRODUCED


def _with_called_module(diagnosis: Diagnosis, replayer: Replayer) -> Diagnosis:
    """Say which part of the model got a non-finite input, if the loop doesn't call the model as a whole."""
    if not isinstance(diagnosis.finding, InputFinding):
        return diagnosis
    recorded = replayer.recorded
    calls = (recorded.suspect.step or recorded.step).settings().get("calls")
    own_name = recorded.model.module_names.get(id(calls[0]["module"])) if calls else None
    name = replayer.ask_each(_TASK, lambda: own_name)[diagnosis.rank]
    note = ("Note", f"Here `batch` stands for the arguments of {name}, the first module that the step calls.")
    return replace(diagnosis, notes=(*diagnosis.notes, note)) if name else diagnosis


def _unconfirmed(diagnosis: Diagnosis) -> Diagnosis:
    return replace(diagnosis, notes=(*diagnosis.notes, UNCONFIRMED_INPUT))


def _with_effect(diagnosis: Diagnosis, replayer: Replayer) -> Diagnosis:
    """Add the line that names the step's outside effect, where replays were or would have been made."""
    is_known_input = isinstance(diagnosis.finding, InputFinding) and UNCONFIRMED_INPUT not in diagnosis.notes
    needs_no_replay = is_known_input and diagnosis.reproduced is None
    if replayer.effect is None or needs_no_replay or "Effect" in dict(diagnosis.notes):
        return diagnosis
    return replace(diagnosis, notes=(*diagnosis.notes, replayer.effect.note(replayer.stops_at_effect)))


def _unless_compiled(diagnosis: Diagnosis, failure: Failure, recorded: RecordedStep) -> Diagnosis:
    """Name the compiled code as the culprit of a step that is finite when it is replayed, which is in eager mode."""
    model = recorded.model
    names = [model.module_names[id(module)].split(".") for module in model.modules if is_compiled([module])]
    if not names or recorded.suspect.extent is not Extent.WHOLE_STEP:
        return diagnosis
    module = ".".join(parts[0] for parts in takewhile(lambda parts: len(set(parts)) == 1, zip(*names, strict=False)))
    finding = CompiledFinding(module, "backward" if failure.check in ("gradient", "grad_norm") else "forward")
    # Compiled code draws other random numbers, so a rare draw would look the same.
    is_sure = not (diagnosis.has_drawn and recorded.has_trained)
    ruling = Ruling("kernel", "The step is finite without torch.compile") if is_sure else None
    return replace(diagnosis, finding=finding, unknown=None, ruling=ruling, rank=next(iter(failure.ranks), 0))


def _from_replay(replayer: Replayer, result: ReplayResult, with_rows: bool) -> Diagnosis:
    """Choose among the ranks' results of a traced replay, and have the failing rank search for the rows."""
    is_explained = result.is_cut_short or isinstance(result.error, NotKept)
    if result.check is None and result.error is not None and not is_explained:
        replayer.on_error("replay a bad step", result.error)
    by_rank = [
        own or Diagnosis(unknown=Unknown.FAILED)
        for own in replayer.ask_each(_TASK, partial(diagnosis_of, result, replayer))
    ]
    diagnosis = replace(min(by_rank, key=precedence), uses_half=any(own.uses_half for own in by_rank))
    if diagnosis.finding is None or not with_rows:
        return diagnosis
    search = partial(with_rows_found, diagnosis, replayer, result)
    return _search_by_replay(replayer, search, diagnosis.rank) or diagnosis


def with_rows_found(diagnosis: Diagnosis, replayer: Replayer, failure: ReplayResult) -> Diagnosis:
    """Search for the failing rows by replay."""
    recorded = replayer.recorded
    if diagnosis.finding is None or diagnosis.finding.phase in ("parameter", "buffer"):
        return diagnosis
    if recorded.suspect.extent is Extent.SOME_CALLS:
        return diagnosis if diagnosis.rows.rows else replace(diagnosis, rows=Rows(RowBasis.OUTSIDE_CALL))
    rows = RowFinder(recorded).search(failure, replayer)
    return diagnosis if diagnosis.rows.rows and not rows.rows else replace(diagnosis, rows=rows)
