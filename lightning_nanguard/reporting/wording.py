"""Putting a case into words: what was wrong, what the guard did, and what to do next."""

import textwrap
from collections.abc import Iterator, Sequence

from lightning_nanguard.base import text
from lightning_nanguard.base.batch_copies import MAX_BYTES
from lightning_nanguard.base.model import ModelIndex
from lightning_nanguard.case import Case, Plan, Reason
from lightning_nanguard.checks.failure import Failure, Poison
from lightning_nanguard.checks.history import Trend
from lightning_nanguard.checks.window import NotKept
from lightning_nanguard.diagnosis.findings import Diagnosis, Unknown
from lightning_nanguard.incident import Incident
from lightning_nanguard.options import Options
from lightning_nanguard.reporting.culprits import culprit_of
from lightning_nanguard.reporting.tally import lost
from lightning_nanguard.state.memory import GB
from lightning_nanguard.state.snapshots import Room


def incident_of(case: Case, model: ModelIndex, options: Options | None = None, ranks: int = 1) -> Incident:
    """Put a case into words."""
    noticed, damaged = case.failure or case.poison, case.poison or case.failure
    assert noticed is not None and damaged is not None
    return Incident(
        **case.position._asdict(),
        stage=case.stage,
        check=noticed.check,
        outcome="raised" if case.is_still_poisoned else case.plan.outcome if case.plan else "warned",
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
    if case.scene is not None and len(window := case.scene.window) > 1:
        first, last = (micro.position.batch_idx for micro in (window[0], window[-1]))
        if first != last:
            yield (
                "Batch",
                f"this step has batches {first} to {last}, and the report is on {case.position.batch_idx}",
            )
    if case.diagnosis.unknown is not None:
        yield "Unknown", why_unknown(case.diagnosis)
    if case.machine and case.diagnosis.finding is not None:
        yield "Rank", f"{case.diagnosis.rank} of {ranks}, on {case.machine}"
    if ranks > 1 and case.diagnosis.finding is None and case.failure is not None and case.failure.ranks:
        yield "Ranks", f"noticed on {text.some_of(case.failure.ranks, 16)}"
    # A divergence of a few steps is too short to count as growth, but it was not sudden either.
    if case.trend is not None and (
        not any(r.restore is not None for r in case.remedies) or case.trend.growing_layer is not None
    ):
        yield "Run-up", trend(case.trend)
    if case.plan is not None and options is not None:
        yield "Action", action(case.plan, case, options)
        if advice := STILL_POISONED if case.is_still_poisoned else next_step(case.plan, case):
            yield "Next", advice
    yield from (note for remedy in case.remedies for note in remedy.notes)
    if case.offer is not None:
        yield "Repair", case.offer
    yield from (("Note", difference) for difference in case.differences)
    bundle = case.bundle
    if bundle.error:
        yield "Bundle", f"not saved: {bundle.error}"
    if not bundle.has_weights:
        yield "Bundle", "leaves out the weights, since the model is sharded. A replay takes them from a checkpoint."
    if bundle.left_out:
        yield "Bundle", f"leaves out what can't be stored: {text.some_of(bundle.left_out, 2, '; ')}."
    if bundle.apply_command:
        yield text.APPLY, bundle.apply_command
    if bundle.command:
        yield text.COMMAND, bundle.command


STILL_POISONED = "The state is non-finite even after the rollback. Do not keep this model; resume from a checkpoint."
_UNKNOWN = {
    Unknown.NOT_ASKED: "not looked for, since diagnose=False.",
    Unknown.SHARDED: "this sharded model is not replayed, as the guard said at the start.",
    Unknown.ALONE: "a sharded model's evaluation steps are not replayed.",
    Unknown.REPEAT: "this repeat was not replayed, to save time.",
    Unknown.LIKE_TRACED: "it lies outside the model's calls, and looks like the fault that a trace has named.",
    Unknown.NOT_REPRODUCED: "the step was finite when replayed with the same batch, buffers and random state. That "
    "suggests a nondeterministic kernel, state outside the model, a hook that edits the gradients, or faulty hardware.",
    Unknown.OUTSIDE_MODEL: "the replay covers only the model's calls and found no fault there, so it most likely lies "
    "in the loss or other code of the loop. watch(..., trace=True) and nanguard run --trace see that code too.",
    Unknown.REPLAY_RAISED: "the replay could not run: {error}",
    Unknown.NOT_TRACED: "the replay failed too, but the value could not be traced.",
    Unknown.UNSEEN_WRITE: "the replay did not see the value being made. It came from another thread or an earlier "
    "step's graph, or a kernel outside torch's own ops wrote it in place.",
    Unknown.FAILED: "the diagnosis failed.",
    Unknown.ALREADY_APPLIED: "the update was applied, so the weights that the step saw are gone.",
    Unknown.LET_THROUGH: 'most likely the earlier bad step, which action="warn" let through.',
    Unknown.NO_OPTIMIZER: "the guard knows of no optimizer that updates it.",
}
_NOT_KEPT = {
    "iterator": "the step draws its own data from an iterator",
    "error": "the batch could not be copied ({detail})",
    "size": f"the latest batches take more than {MAX_BYTES // 2**30} GiB or half of the device's free memory, so the "
    "older ones were not kept",
    "edited": "the step edited {detail} in place, which is large and was not copied until now",
}
_REASONS = {
    Reason.ERROR: "The guard can't resume a loop that it only watches, so the error passes through.",
    Reason.POISON: "The state itself was non-finite, so a skip could not help.",
    Reason.PATIENCE: "{in_a_row} steps in a row were bad (patience).",
    Reason.WEIGHTS_CLEARED: "{in_a_row} steps in a row were bad, but replays show that a rollback would not help.",
    Reason.POISON_WITHOUT_SNAPSHOT: "The state is non-finite, and there is no snapshot to return to.",
    Reason.PATIENCE_WITHOUT_SNAPSHOT: "{in_a_row} steps in a row were bad, and there is no snapshot to return to.",
    Reason.NEVER_SUCCEEDED: "Every step so far has failed, {in_a_row} of them on finite inputs.",
    Reason.TOO_MANY_SKIPS: "{in_a_row} steps in a row were dropped (max_consecutive_skips).",
    Reason.TOO_MANY_ROLLBACKS: "{tried} (max_rollbacks={max_rollbacks}).",
}


def summary(found: Failure | Poison, error: Exception | None = None) -> str:
    """Say what was wrong, for the headline."""
    if isinstance(found, Poison):
        others = len(set(found.parameters) - {found.owner})
        return f"{found.tensor} is {found.kind}" + (f", and {others} more parameters are affected" if others else "")
    if error is not None:
        message = textwrap.shorten(str(error)[:200], 70, placeholder=" ...")
        return f"the step raised {type(error).__name__} on a non-finite value" + (f" ({message})" if message else "")
    sign, kind = found.sign, found.sign.kind or "not finite"
    if sign.spike is not None:
        return f"{sign.spike.name} jumped to {sign.spike.value:.3g} from a usual {sign.spike.usual:.3g}"
    if sign.was_there_before or sign.check in ("metric", "prediction") or (sign.check == "loss" and sign.tensor):
        return f"{sign.tensor} is {kind}"
    return {
        "loss": f"the loss is {kind}",
        "gradient": f"the gradients are {kind} although the loss is finite",
        "grad_norm": "the gradient norm overflows although every gradient is finite",
        "buffer": f"the forward pass made the buffer {sign.tensor} non-finite",
    }[sign.check]


def why_unknown(diagnosis: Diagnosis) -> str:
    assert diagnosis.unknown is not None
    error = diagnosis.error if diagnosis.not_kept is None else why_not_kept(diagnosis.not_kept)
    return _UNKNOWN[diagnosis.unknown].format(error=error)


def why_not_kept(missing: NotKept) -> str:
    return _NOT_KEPT[missing.reason].format(detail=missing.detail)


def trend(trend: Trend) -> str:
    """Say whether a failure was sudden or grew."""
    norms = "{:.3g} to {:.3g}".format(*trend.norms)
    context = "loss {:.3g} to {:.3g}, learning rate {:.3g}".format(*trend.losses, trend.learning_rate)
    if trend.growing_layer is None:
        return f"sudden: the gradient norm was {norms} for {trend.steps} steps ({context})"
    growth = f"grew over {trend.steps} steps, first in {trend.growing_layer}"
    return f"{growth}: its gradient norm went from {norms} ({context})"


def action(plan: Plan, case: Case, options: Options) -> str:
    """Say what the guard did, and why."""
    if plan.reason is Reason.REMEDY:
        words = ", and ".join(remedy.words for remedy in case.remedies)
        is_retry = plan.outcome == "repaired"
        return f"The step ran again {words}. It was finite, and its update was made." if is_retry else words
    if case.was_applied and not case.is_poisoned:
        done = "The strategy had already applied the update. The weights are finite."
    elif plan.outcome == "warned":
        done = 'Nothing was changed, as action="warn" asks.'
    elif plan.restore is not None and case.only_untrained:
        done = (
            f"No optimizer trains the non-finite tensors, so they alone got back their values of step {plan.restore}. "
            "The trained weights were kept."
        )
    elif plan.restore is not None:
        done = f"Returned to step {plan.restore}{lost(case.lost_steps)}."
        if case.has_bystanders:
            done += " The models that share no backward pass with this one keep their steps."
        if plan.outcome == "rolled_back" and options.rollback_lr_factor != 1:
            done += f" The learning rates are multiplied by {options.rollback_lr_factor:g}."
    elif case.is_poisoned:
        done = "Do not keep this model."
    else:
        done = "The step was dropped; weights, optimizer and buffers are as they were before it."
    steps = ", ".join(map(str, dict.fromkeys(plan.tried)))
    tried = f"Rolling back to step {steps} did not help" if steps else "No rollback is allowed"
    why = _REASONS.get(plan.reason, "").format(in_a_row=plan.in_a_row, tried=tried, max_rollbacks=options.max_rollbacks)
    return f"{why} {done}".strip()


def next_step(plan: Plan, case: Case) -> str | None:
    """Say what to do after the guard has given up by itself."""
    if plan.outcome != "raised" or plan.reason is Reason.ACTION:
        return None
    if case.has_bad_data and not case.is_poisoned:
        return "The batches hold NaN or Inf. Fix that, or raise max_consecutive_skips."
    if case.has_only_a_bad_loss:
        return 'The gradients are finite, so action="warn" trains on as without the guard. Or fix the cause.'
    return f"Fix the cause, and {'resume from a checkpoint' if case.position.global_step else 'start again'}."


def snapshot_trouble(trouble: Room | str) -> str:
    """Continue the sentence "NaNGuard ..." for a snapshot that didn't fit or failed."""
    if isinstance(trouble, str):
        return f"could not take a snapshot, and goes on without it: {trouble}"
    return (
        f"can't roll back, and goes on with skips alone: a snapshot needs {trouble.size / GB:.3g} GB per process, "
        f"and snapshot_memory_gb and the job's limits leave {trouble.allowed / GB:.3g} GB."
    )
