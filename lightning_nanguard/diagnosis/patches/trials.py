"""Trying edits in replays. Every rank must make the same calls."""

import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import cache, partial
from itertools import islice

from lightning_nanguard.diagnosis.attempts import Attempt, Variation, attempt
from lightning_nanguard.diagnosis.findings import Patch
from lightning_nanguard.diagnosis.patches.source import SourceFile
from lightning_nanguard.diagnosis.patches.templates import edits_for, edits_for_mask
from lightning_nanguard.diagnosis.repairs import passes
from lightning_nanguard.diagnosis.tracing.origins import Origin
from lightning_nanguard.rerun.scene import Scene

MAX_EDITS = 5
MAX_GOOD_BATCH_TESTS = 2


def find_patch(origin: Origin, scene: Scene, guilty_rank: int) -> Patch | None:
    """Return an edit that makes the bad step finite, and leaves a good batch's loss and gradients as they were."""
    ranks = scene.ranks
    if ranks.any(scene.good is None) or scene.good is None:
        return None
    good_scene, source_of = replace(scene, window=[scene.good], index=0), cache(_source_of)
    candidates = list(islice(_candidates(origin, source_of), MAX_EDITS)) if ranks.rank == guilty_rank else []
    before, tests = None, 0
    for path, edited in ranks.gather(candidates)[guilty_rank]:
        source = source_of(path)
        edit = nullcontext if source is None else partial(source.running, edited)
        if not passes(scene, Variation(trace=False, with_earlier_batches=True, runs_to_end=True, with_edit=edit)):
            continue
        before = before or attempt(good_scene, Variation(trace=False, sketches_gradients=True))
        after = attempt(good_scene, Variation(trace=False, sketches_gradients=True, with_edit=edit))
        if not ranks.any(not _are_alike(before, after)):
            return ranks.gather(None if source is None else source.patch(edited))[guilty_rank]
        if (tests := tests + 1) == MAX_GOOD_BATCH_TESTS:
            break
    return None


def _source_of(path: str) -> SourceFile | None:
    with suppress(OSError, SyntaxError, ValueError):  # a notebook's cell, or a file that has changed since
        return SourceFile(path)
    return None


def _candidates(origin: Origin, source_of: Callable[[str], SourceFile | None]) -> Iterator[tuple[str, bytes]]:
    """Yield the path and the edited contents for each edit, starting with the mask if the op has misused one."""
    for place in (origin.parent, origin):
        line = place.site.lines[0] if place and place.site and place.site.lines else None
        if line is not None and (source := source_of(line.file)) is not None:
            is_mask = place is not origin
            edits = edits_for_mask(source.tree, line.number) if is_mask else edits_for(origin, source.tree, line.number)
            yield from ((line.file, source.edited(edit)) for edit in edits)


def _are_alike(before: Attempt, after: Attempt) -> bool:
    """Say whether two replays of a good batch differ by no more than rounding."""
    if any(result.check is not None or result.error is not None for result in (before, after)):
        return False
    if not math.isclose(before.loss, after.loss, rel_tol=1e-3 if before.uses_half else 1e-5):
        return False
    tolerance = 1e-2 if before.uses_half else 1e-4
    # A gradient that is 0 in exact arithmetic, such as that of a bias before BatchNorm, holds only the others' noise.
    noise = 0.1 * tolerance * math.hypot(*(value for sketch in before.sketches for value in sketch or ())) + 1e-9
    return all(
        old is new if old is None or new is None else math.dist(old, new) <= tolerance * math.hypot(*old) + noise
        for old, new in zip(before.sketches, after.sketches, strict=True)
    )
