"""Deciding whether a NaN or Inf caused an error, whatever the error's type or message.

It did if the step raises again in a replay, and gets past that point once the non-finite values are replaced.
"""

from dataclasses import replace

from lightning_nanguard.diagnosis.attempts import Attempt, Variation, attempt, attempt_within_memory
from lightning_nanguard.diagnosis.findings import Reach
from lightning_nanguard.diagnosis.tracing.healer import STAND_INS, Cure
from lightning_nanguard.rerun.scene import Scene

MAX_SUSPECTS = 6


def reproduce_error(scene: Scene, error: Exception) -> Attempt | None:
    """Return a replay that blames the value behind a live step's error, or ``None`` if there is no such value."""
    failed = attempt_within_memory(scene, Variation(with_earlier_batches=True, runs_to_end=True))
    return blame_error(scene, failed) if type(failed.error) is type(error) else None


def blame_error(scene: Scene, failed: Attempt) -> Attempt | None:
    """Return a replay that raised with its cause filled in, or ``None`` if no non-finite value is the cause."""

    def goes_away(cure: Cure) -> bool:
        healed = attempt(scene, Variation(with_earlier_batches=True, runs_to_end=True, cure=cure))
        # An earlier error of another kind may only mean that the stand-ins don't suit.
        return healed.error is None or (healed.error_site != failed.error_site and healed.ops > failed.ops)

    if not failed.suspects:
        return None
    cure = next((cure for bounds in STAND_INS if goes_away(cure := Cure(None, *bounds))), None)
    if cure is None:
        return None
    origin = failed.suspects[0]
    if len(failed.suspects) > 1:
        alone = (o for o in failed.suspects[:MAX_SUSPECTS] if goes_away(cure._replace(keys={o.root.key})))
        origin = next(alone, origin)
    return replace(failed, check="loss", origin=origin, reach=Reach("error", type(failed.error).__name__))
