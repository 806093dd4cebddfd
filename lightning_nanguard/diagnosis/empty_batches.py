"""Micro-batches whose loss is NaN but whose gradients are exactly 0, as when every label is ignored."""

from dataclasses import replace

from torch.optim import Optimizer

from lightning_nanguard.checks.locate import left_norms_unchanged, micro_batches_with_bad_loss
from lightning_nanguard.checks.reading import Reading
from lightning_nanguard.checks.window import Window
from lightning_nanguard.diagnosis.attempts import Variation, attempt
from lightning_nanguard.rerun.scene import Scene


def only_empty_batches_failed(
    scene: Scene, window: Window, reading: Reading, optimizer: Optimizer, may_replay: bool
) -> bool:
    """Say whether a window has good batches, and each one with a bad loss added exactly nothing to them."""
    ranks, bad = scene.ranks, micro_batches_with_bad_loss(window, reading)
    if not ranks.any(bool(set(window.loss_owners()) - set(bad))):
        return False
    return all(
        # With several ranks the norms may hold the others' gradients too.
        (ranks.size == 1 and left_norms_unchanged(window, index, optimizer, reading))
        or (may_replay and _adds_no_gradient(replace(scene, index=index), index in bad))
        for index in sorted(ranks.union(bad))
    )


def _adds_no_gradient(scene: Scene, is_own: bool) -> bool:
    """Say whether the backward pass of the suspect batch gives exactly zeros, on each rank where it ``is_own``."""
    result = attempt(scene, Variation(trace=False, runs_to_end=True))
    is_shown = result.check == "loss" and result.has_loss and result.gradients_are_zero
    return not scene.ranks.any(is_own and not is_shown)
