"""Letting an update go ahead whose only fault is a NaN loss with gradients of exactly 0, as when no label counts."""

import math

from lightning_nanguard.case import Case, Remedy
from lightning_nanguard.checks.reading import left_norms_unchanged, micro_batches_with_bad_loss
from lightning_nanguard.checks.window import MicroBatch, Window
from lightning_nanguard.repairs.repair import Repair
from lightning_nanguard.rerun.replay import Request

_WORDS = "This batch added nothing to the gradients, so the update went ahead with the other batches."


class EmptyBatches(Repair):
    """Changes no update, and so is on by default."""

    has_seen_one = False

    def may_apply(self, case: Case, window: Window) -> bool:
        """Say whether a case looks like this, before any replay. Its gradients must then be kept."""
        is_loss_only = case.failure is not None and case.failure.is_loss_only and case.error is None
        return self.run.options.keeps_empty_batches and is_loss_only and len(window) > 1

    def has_bad_loss(self, batch: MicroBatch) -> bool:
        """Say whether a batch has a non-finite loss, in a window that may yet go ahead without it."""
        # On an accelerator the look costs a stall, so it waits until the run is known to have such batches.
        is_free = (loss for loss in batch.losses if loss.is_cpu or self.has_seen_one)
        return self.run.options.keeps_empty_batches and not all(map(math.isfinite, is_free))

    def propose(self, case: Case, earlier: Remedy | None) -> Remedy | None:
        replayer, reading, optimizer = case.replayer, case.reading, case.optimizer
        if replayer is None or reading is None or optimizer is None:
            return None
        window = Window(replayer.scene.window)
        if not self.may_apply(case, window):
            return None
        by_rank = self.run.host.ranks.gather((micro_batches_with_bad_loss(window, reading), window.loss_owners()))
        if not any(set(owners) - set(bad) for bad, owners in by_rank):
            return None

        def added_nothing(index: int) -> bool:
            # With several ranks the norms may hold the others' gradients too.
            if len(by_rank) == 1 and left_norms_unchanged(window, index, optimizer, reading):
                return True
            if self.run.why_no_replay:
                return False
            results = replayer.run(Request(index=index, runs_to_end=True)).by_rank
            guilty = (result for result, (bad, _) in zip(results, by_rank, strict=True) if index in bad)
            return all(
                result.check == "loss" and result.with_gradient and result.error is None and result.grad_norm == 0
                for result in guilty
            )

        if not all(map(added_nothing, sorted({index for bad, _ in by_rank for index in bad}))):
            return None
        self.has_seen_one = True
        return Remedy(words=_WORDS)
