"""Whether the weights are at fault, which is what a rollback needs to be of any use."""

from collections.abc import Sequence
from dataclasses import replace

from lightning_nanguard.diagnosis.attempts import Variation, attempt
from lightning_nanguard.rerun.scene import Scene
from lightning_nanguard.state.snapshot import Snapshot


def are_weights_at_fault(scene: Scene, snapshots: Sequence[Snapshot]) -> bool | None:
    """Say whether a good batch fails now, or the bad one passes with a snapshot. ``None`` if replays can't tell."""

    def fails(scene: Scene, variation: Variation) -> bool | None:
        result = attempt(scene, variation)
        has_failed = result.check is not None or type(result.error) is scene.raised
        failed, broken = scene.ranks.sum([float(has_failed), float(result.error is not None)])
        return True if failed else None if broken else False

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
