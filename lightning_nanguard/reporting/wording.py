"""The sentences that say what the guard did, and what to do next."""

from collections.abc import Iterator

from lightning_nanguard.incident import Incident
from lightning_nanguard.options import Options
from lightning_nanguard.recovery.policy import Decision, Fault
from lightning_nanguard.reporting.text import count

STILL_POISONED = "The state is non-finite even after the rollback. Do not keep this model; resume from a checkpoint."
REFUSED = "the step raised an error on a non-finite value"
AFTER_REFUSAL = (
    ("Action", "None. An error in your step passes through unchanged."),
    (
        "Next",
        "To have such steps dropped instead, let the value reach the loss: pass validate_args=False to "
        "distributions, and use binary_cross_entropy_with_logits or cholesky_ex.",
    ),
)


def why_no_replay(options: Options) -> str:
    if options.diagnose == "auto":
        return "a sharded model is not replayed by default. Pass diagnose=True to find the op."
    return "not looked for, since diagnose=False."


def action(incident: Incident, decision: Decision, fault: Fault, options: Options) -> Iterator[tuple[str, str]]:
    if fault.was_applied and not fault.poisoned:
        done = "DeepSpeed had already applied the update. The weights are finite."
    elif decision.outcome == "warned":
        done = 'Nothing was changed, as action="warn" asks.'
    elif decision.restore is not None:
        done = f"Returned to step {decision.restore} and lost {count(incident.lost_steps, 'step')}."
        if decision.outcome == "rolled_back" and options.rollback_lr_factor != 1:
            done += f" The learning rates are multiplied by {options.rollback_lr_factor:g}."
    elif fault.poisoned:
        done = "Do not keep this model."
    else:
        done = "The step was dropped; weights, optimizer and buffers are as they were before it."
    yield "Action", f"{decision.reason} {done}".strip()
    if decision.outcome == "raised" and decision.reason:
        if fault.bad_data and not fault.poisoned:
            yield "Next", "The data is corrupt. Fix or filter it, or raise max_consecutive_skips."
        else:
            yield (
                "Next",
                "Fix the cause that the first report names, or lower the learning rate, and resume from a checkpoint.",
            )
