"""Finding out by replay whether a repair would save a step. Every rank must make the same calls."""

import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

from lightning_nanguard.base.float32 import HALF, in_float32
from lightning_nanguard.base.model import ModelIndex
from lightning_nanguard.checks.growth import Growth
from lightning_nanguard.checks.window import MicroBatch
from lightning_nanguard.diagnosis.attempts import Attempt, Variation, attempt
from lightning_nanguard.rerun.scene import Scene
from lightning_nanguard.state.snapshot import Snapshot

MAX_PRECISION_ROUNDS = 64
_SUDDEN = 5  # how many times its loss with earlier weights a batch must have now


def passes(scene: Scene, variation: Variation) -> bool:
    """Say whether a replay is finite on every rank."""
    result = attempt(scene, variation)
    return not scene.ranks.any(result.check is not None or result.error is not None)


def passes_with_batch(scene: Scene, micro: MicroBatch, must_be_finite: bool) -> bool:
    """Say whether the step runs with another batch in the suspect's place.

    Unless it ``must_be_finite``, a further fault may show, which then gets a repair of its own.
    """
    window = [micro if other is scene.suspect else other for other in scene.window]
    result = attempt(replace(scene, window=window), Variation(trace=False))
    is_broken = result.error is not None and type(result.error) is not scene.raised
    return not scene.ranks.any(is_broken or (must_be_finite and (result.check is not None or result.error is not None)))


def passes_in_float32(scene: Scene) -> bool:
    """Say whether the step is finite with the whole model in float32."""
    if scene.model.root is None:
        return False
    everything = dict.fromkeys(_outermost(scene.model), True)
    return passes(scene, Variation(trace=False, other_weights=partial(in_float32, scene.model, everything)))


def _has_half_weights(model: ModelIndex) -> bool:
    return any(parameter.dtype in HALF for parameter in model.parameters.values())


def _outermost(model: ModelIndex) -> list[str]:
    """Name the root and, for a step that calls them itself, its children."""
    return [name for name in set(model.module_names.values()) if "." not in name]


def find_float32_modules(scene: Scene) -> dict[str, bool] | None:
    """Return the fewest further modules that make the step finite in float32, as ``Float32Modules.chosen``."""
    model, stays_wide = scene.model, not _has_half_weights(scene.model)
    chosen: dict[str, bool] = {}
    for _ in range(MAX_PRECISION_ROUNDS):
        overflowed: set[str] = set()
        result = attempt(scene, Variation(other_weights=partial(in_float32, model, chosen, overflowed)))
        if not scene.ranks.any(result.check is not None or result.error is not None):
            return _fewest(scene, chosen) if chosen else None
        before = dict(chosen)
        if overflowed := scene.ranks.union(overflowed):  # what comes after these must take float32 too
            chosen |= dict.fromkeys(overflowed, True)
        for name in sorted(scene.ranks.union(_guilty_module(result, model))) if chosen == before else ():
            inside = [other for other in chosen if _contains(other, name)]
            name = min(inside, key=len).rpartition(".")[0] if inside else name
            chosen = {other: wide for other, wide in chosen.items() if not (name and _contains(name, other))}
            chosen[name] = stays_wide or not name
        if chosen == before:
            break
    return None


def _guilty_module(result: Attempt, model: ModelIndex) -> list[str]:
    """Return the module that made a replay's non-finite value, or that refused float32 operands."""
    origin = result.origin or next(iter(result.suspects), None)
    if origin is not None:
        site = origin.root.site
        return [] if site is None or site.module is None else [site.module]
    return [] if result.error_module is None else [result.error_module]


def _contains(outer: str, inner: str) -> bool:
    return not outer or f"{inner}.".startswith(f"{outer}.")


def _fewest(scene: Scene, chosen: Mapping[str, bool]) -> dict[str, bool]:
    """Leave out each module that later choices have made needless."""
    chosen = dict(chosen)
    for name in list(chosen)[:-1]:
        others = {other: wide for other, wide in chosen.items() if other != name}
        if passes(scene, Variation(trace=False, other_weights=partial(in_float32, scene.model, others))):
            chosen = others
    return chosen


def loss_in_replay(scene: Scene, snapshot: Snapshot | None = None) -> float | None:
    """Return the suspect batch's loss, scaled to a window: infinite if it fails, ``None`` if there is no telling."""
    result = attempt(scene, Variation(trace=False, other_weights=snapshot.lent if snapshot else nullcontext))
    has_failed = result.check is not None or bool(result.error is not None and scene.raised is type(result.error))
    failed, broken, total = scene.ranks.sum([float(has_failed), float(result.error is not None), result.loss])
    return math.inf if failed else None if broken else total / scene.ranks.size * scene.batches_per_step


def snapshot_before_growth(
    scene: Scene, growth: Growth, high: float, loss: float, snapshots: Sequence[Snapshot]
) -> int | None:
    """Return the step of the newest snapshot from before a rise, with whose weights the batch is as usual.

    There is none if the batch itself is the cause.
    """
    for snapshot in reversed([s for s in snapshots if s.step <= growth.onset] or snapshots[:1]):
        then = loss_in_replay(scene, snapshot)
        if then is not None and then <= high and loss > _SUDDEN * then:
            return snapshot.step
    return None
