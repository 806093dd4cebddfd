"""Whether the weights are at fault, which is what a rollback needs to be of any use."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace

from lightning_nanguard.base.host import Extent
from lightning_nanguard.diagnosis.attempts import Variation, attempt
from lightning_nanguard.rerun.scene import Scene
from lightning_nanguard.state.snapshot import Snapshot

GROWTH = 1000


def are_weights_at_fault(scene: Scene, snapshots: Sequence[Snapshot]) -> bool | None:
    """Say whether a good batch fails now, or the bad one passes with a snapshot. ``None`` if replays can't tell."""

    def fails(scene: Scene, variation: Variation) -> bool | None:
        result = attempt(scene, variation)
        has_failed = result.check is not None or type(result.error) is scene.raised
        failed, broken = scene.ranks.sum([float(has_failed), float(result.error is not None)])
        return True if failed else None if broken else False

    if scene.suspect.extent is not Extent.WHOLE_STEP and fails(scene, Variation(trace=False)) is False:
        return bool(snapshots) and _have_outputs_grown(scene, snapshots[0])
    is_unsure = False
    if not scene.ranks.any(scene.good is None) and scene.good is not None:
        good_fails = fails(replace(scene, window=[scene.good], index=0), Variation(trace=False))
        if good_fails:
            return True
        is_unsure = good_fails is None
    for snapshot in reversed(snapshots):
        bad_fails = fails(scene, Variation(trace=False, other_weights=snapshot.lent))
        if bad_fails is False:
            return True
        is_unsure |= bad_fails is None
    return None if is_unsure else False


def _have_outputs_grown(scene: Scene, snapshot: Snapshot) -> bool:
    """Judge a step that fails outside the model's calls. The "loss" of their replay is the size of the outputs."""
    now, then = (attempt(scene, Variation(trace=False, other_weights=w)).loss for w in (nullcontext, snapshot.lent))
    return scene.ranks.any(abs(now) > GROWTH * max(abs(then), 1))
