"""Turning a case into the public ``Incident``, with the sentences on the failure and on the action."""

import textwrap
from collections.abc import Iterator, Sequence

from lightning_nanguard._diagnosis.case import Case, Plan, Reason, Result
from lightning_nanguard._diagnosis.findings import Diagnosis, InputFinding
from lightning_nanguard._monitor.failure import Failure, NonFiniteState
from lightning_nanguard._monitor.snapshots import GB, Room
from lightning_nanguard._monitor.window import NotKept
from lightning_nanguard._reporting.culprits import culprit_of
from lightning_nanguard._reporting.tally import lost
from lightning_nanguard._utils import text
from lightning_nanguard._utils.batches import MAX_BYTES
from lightning_nanguard._utils.model import ModelIndex
from lightning_nanguard._utils.options import Options
from lightning_nanguard._utils.text import Line, some_of
from lightning_nanguard.incident import Incident

# Saying what the guard did about a bad step, and what the user should do next.


def action_lines(plan: Plan, case: Case, options: Options) -> Iterator[Line]:
    """Yield the report's "Action" line, the notes on it and, if the guard has given up, the "Next" line."""
    yield "Action", " ".join(_action(plan, case, options))
    if case.failure is not None and (scale := case.failure.scale_before_collapse) is not None:
        restored = f" The scale is {scale:g} again." if case.drops_step and plan.restore is None else ""
        yield (
            "Note",
            f"The loss scale collapsed from {scale:g}: the scaler took earlier steps for overflows and skipped them. "
            f"This step fails without a scale too, so it is a real fault.{restored}",
        )
    if case.is_still_nonfinite or (plan.outcome == "raised" and plan.reason is not None):
        yield "Next", f"{_what_to_fix(case)} {_where_to_resume(case)}"


def _action(plan: Plan, case: Case, options: Options) -> Iterator[str]:
    """Yield the sentences on why the guard acted, and on what it did."""
    if plan.reason is not None:
        yield plan.reason.value.format(in_a_row=plan.in_a_row, max_rollbacks=options.max_rollbacks)
    if plan.tried:
        yield f"Rolling back to step {', '.join(map(str, dict.fromkeys(plan.tried)))} did not help."
    if case.remedies:
        words = ", and ".join(remedy.words for remedy in case.remedies)
        is_retry = plan.outcome == "repaired"
        yield f"The step ran again {words}. It was finite, and its update was made." if is_retry else words
        if plan.restore is not None:
            yield from _what_was_restored(case.result)
    elif case.was_applied and not case.has_nonfinite_state:
        yield "The strategy had already applied the update. The weights are finite."
    elif plan.outcome == "warned":
        yield 'Nothing was changed, as action="warn" asks.'
    elif plan.restore is not None:
        yield from _rollback(plan, plan.restore, case, options)
    elif case.has_nonfinite_state:
        yield "Do not keep this model."
    else:
        optimizer = f"optimizer {case.number}" if case.result.has_other_optimizers else "the optimizer"
        yield f"The step was skipped: {optimizer} made no update, and the buffers were restored."
        if case.result.written_weights:
            yield f"Your own code changes {some_of(case.result.written_weights, 2)}, and a skip does not undo that."


def _rollback(plan: Plan, step: int, case: Case, options: Options) -> Iterator[str]:
    if case.only_untrained:
        yield f"No optimizer trains the non-finite tensors, so they alone got back their values of step {step}."
        yield "The trained weights were kept."
        return
    if step > case.step:
        yield f"Returned to step {step}, the furthest that the run had got."
    else:
        yield f"Returned to step {step}{lost(case.lost_steps)}."
    if plan.hold is not None:
        yield f"The state of step {plan.hold} is kept, and comes back unless the run gets further than that."
    if plan.outcome == "rolled_back" and options.rollback_lr_factor != 1:
        yield f"The learning rates are multiplied by {options.rollback_lr_factor:g}."
    yield from _what_was_restored(case.result)


def _what_was_restored(result: Result) -> Iterator[str]:
    registered = f", and the registered {some_of(result.restored_objects, 4)}" if result.restored_objects else ""
    yield f"This restored the weights, buffers, optimizer state and schedulers{registered}."
    if result.has_unrelated_models:
        yield "The models that share no backward pass with this one keep their steps."
    if result.missed_objects:
        yield f"The registered {some_of(result.missed_objects, 4)} could not be restored from that snapshot."
    yield "Other state, such as an EMA average in an object of your own, is restored only after guard.register(obj)."


def _what_to_fix(case: Case) -> str:
    if case.is_still_nonfinite:
        return "The state is non-finite even after the rollback, so do not keep this model."
    if case.has_bad_data and not case.has_nonfinite_state:
        has_skipped_too_often = case.plan is not None and case.plan.reason is Reason.TOO_MANY_SKIPS
        alternative = ", or raise max_consecutive_skips" if has_skipped_too_often else ""
        return f"The batches hold NaN or Inf. Fix that{alternative}."
    if case.has_only_a_bad_loss:
        return 'Fix the cause. The gradients are finite, so action="warn" would train on as without the guard.'
    return "Fix the cause."


def _where_to_resume(case: Case) -> str:
    if case.result.checkpoint is not None:
        return f"Then resume from {case.result.checkpoint}"
    if case.result.knows_checkpoints:
        return "There is no checkpoint to resume from."
    return "The guard knows of no checkpoint to resume from; `nanguard inspect` checks one of your own."


def snapshot_trouble(trouble: Room | str) -> str:
    """Continue the sentence "NaNGuard ..." for a snapshot that didn't fit or has failed."""
    if isinstance(trouble, str):
        return f"could not take a snapshot, and goes on without it: {trouble}"
    return (
        f"can't roll back, and goes on with skips alone: a snapshot needs {trouble.size / GB:.3g} GB per process, "
        f"and snapshot_memory_gb and the job's limits leave {trouble.allowed / GB:.3g} GB."
    )


# Putting a case into words: what was wrong, what the guard did, and what to do next.


def incident_of(case: Case, model: ModelIndex, options: Options | None = None, ranks: int = 1) -> Incident:
    """Put a case into words."""
    noticed = case.failure or case.nonfinite_state
    damaged = case.nonfinite_state or case.failure
    assert noticed is not None and damaged is not None
    return Incident(
        **case.position._asdict(),
        stage=case.stage,
        check=noticed.check,
        outcome="raised" if case.is_still_nonfinite else case.plan.outcome if case.plan else "warned",
        restored_step=case.restored_step,
        lost_steps=case.lost_steps,
        parameters=damaged.parameters,
        culprit=culprit_of(case.diagnosis, model),
        reproduced=case.diagnosis.reproduced,
        bundle=case.bundle.path,
        summary=summary(damaged, case.error),
        notes=(*_affected(damaged.parameters, model), *_notes(case, options, ranks)),
    )


def _affected(names: Sequence[str], model: ModelIndex) -> Iterator[text.Line]:
    if names and {name for name, parameter in model.parameters.items() if parameter.requires_grad}.difference(names):
        yield "Affected", text.some_of(names, 4)


def _notes(case: Case, options: Options | None, ranks: int) -> Iterator[text.Line]:
    if case.error is not None and str(case.error):
        yield text.ERROR, textwrap.shorten(str(case.error)[:400], 200, placeholder=" ...")
    if case.recorded is not None and len(window := case.recorded.window) > 1:
        first, last = (micro.position.batch_idx for micro in (window[0], window[-1]))
        if first != last:
            yield (
                "Batch",
                f"this step has batches {first} to {last}, and the report is on {case.position.batch_idx}",
            )
    if case.diagnosis.unknown is not None:
        yield from _why_unknown(case.diagnosis)
    yield from case.diagnosis.notes
    if case.machine and case.diagnosis.finding is not None:
        yield "Rank", f"{case.diagnosis.rank} of {ranks}, on {case.machine}"
    if ranks > 1 and case.diagnosis.finding is None and case.failure is not None and case.failure.ranks:
        yield "Ranks", f"noticed on {text.some_of(case.failure.ranks, 16)}"
    yield from _run_up(case)
    if case.plan is not None and options is not None:
        yield from action_lines(case.plan, case, options)
    yield from (note for remedy in case.remedies for note in remedy.notes)
    if case.offer is not None:
        yield "Repair", case.offer
    yield from (("Note", difference) for difference in case.differences)
    bundle = case.bundle
    if bundle.error:
        yield "Bundle", "not saved"
        yield text.ERROR, bundle.error
    if not bundle.has_weights:
        yield "Bundle", "leaves out the weights, since the model is sharded. A replay takes them from a checkpoint."
    if bundle.left_out:
        yield "Bundle", f"leaves out what can't be stored: {text.some_of(bundle.left_out, 2, '; ')}."
    if case.diagnosis.is_from_live_trace and options is not None and options.save_bundles:
        yield "Bundle", "none, since the fault lies outside the model's calls. Confirm a fix by training again."
    is_in_data = case.diagnosis.blame in ("sample", "loader") or isinstance(case.diagnosis.finding, InputFinding)
    if bundle.command and is_in_data:
        yield "Bundle", "holds the batch as it was, so confirm a fix of the data or the loader by training again."
    if bundle.apply_command:
        yield text.APPLY, bundle.apply_command
    if bundle.command:
        yield text.COMMAND, bundle.command


_NOT_KEPT = {
    "iterator": "the step draws its own data from an iterator",
    "error": "the batch could not be copied",
    "size": f"the latest batches take more than {MAX_BYTES // 2**30} GiB or half of the device's free memory, so the "
    "older ones were not kept",
    "edited": "the step edited {detail} in place, which is large and was not copied until now",
}


def summary(found: Failure | NonFiniteState, error: Exception | None = None) -> str:
    """Say what was wrong, for the headline."""
    if isinstance(found, NonFiniteState):
        others = len(set(found.parameters) - {found.owner})
        return f"{found.tensor} is {found.kind}" + (
            f", along with {text.count(others, 'more parameter')}" if others else ""
        )
    if error is not None:
        return f"the step raised {type(error).__name__} on a non-finite value"
    symptom = found.symptom
    kind = found.symptom.kind or "not finite"
    if symptom.spike is not None:
        return f"{symptom.spike.name} jumped to {symptom.spike.value:.3g} from a usual {symptom.spike.usual:.3g}"
    if (
        symptom.was_there_before
        or symptom.check in ("metric", "prediction")
        or (symptom.check == "loss" and symptom.tensor)
    ):
        return f"{symptom.tensor} is {kind}"
    return {
        "loss": f"the loss is {kind}",
        "gradient": f"the gradients are {kind} although the loss is finite",
        "grad_norm": "the gradient norm overflows although every gradient is finite",
        "buffer": f"the forward pass made the buffer {symptom.tensor} non-finite",
    }[symptom.check]


def _why_unknown(diagnosis: Diagnosis) -> Iterator[text.Line]:
    assert diagnosis.unknown is not None
    missing = diagnosis.not_kept
    reason = "it raised an error." if missing is None else why_not_kept(missing)
    yield "Unknown", diagnosis.unknown.value.format(error=reason)
    message = missing.detail if missing is not None and missing.reason == "error" else diagnosis.error
    if message:
        yield text.ERROR, message


def why_not_kept(missing: NotKept) -> str:
    """Say why the guard has no copy of a batch."""
    return _NOT_KEPT[missing.reason].format(detail=missing.detail)


def _run_up(case: Case) -> Iterator[text.Line]:
    """Give the gradient norms of the last good steps, unless the report shows a drift instead."""
    trend = case.trend
    drift = case.diagnosis.drift
    if trend is None or (drift is not None and drift.series):
        return
    norms = "{:.3g} to {:.3g}".format(*trend.norms)
    context = "loss {:.3g} to {:.3g}, learning rate {:.3g}".format(*trend.losses, trend.learning_rate)
    if trend.growing_layer is not None:
        steps = f"in the last {trend.steps} steps"
        yield "Run-up", f"the gradient norm of {trend.growing_layer} went from {norms} {steps} ({context})"
    elif drift is None and case.diagnosis.blame is not None:
        return  # steady gradients add nothing to the blame
    elif not any(remedy.restore is not None for remedy in case.remedies):  # a short divergence leaves no trend
        # Steady gradients don't show that nothing else grew. Only replays with earlier weights do.
        check_result = "" if drift is None else "sudden: "
        yield "Run-up", f"{check_result}the gradient norm was {norms} for {trend.steps} steps ({context})"
