"""No order of callbacks can make two ranks wait for each other in different places."""

import random
import signal

import pytest
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, TQDMProgressBar
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_nanguard import NaNGuard
from tests.support.helpers import At, ManualNet, Net, assert_identical, damage_weight, fit, is_finite, make_batches
from tests.support.ranks import assert_same_on_both, batches_of_rank, on_two_ranks

pytestmark = pytest.mark.long


def synced(base):
    class Synced(base):
        def training_step(self, batch, batch_idx):
            self.log("synced", batch["y"].mean(), on_epoch=True, sync_dist=True, prog_bar=True, batch_size=8)
            return super().training_step(batch, batch_idx)

        def validation_step(self, batch, batch_idx):
            self.log("val_loss", self.loss(batch), sync_dist=True, prog_bar=True, batch_size=8)

    return Synced()


def rank_trains_in_random_orders(rank, seed):
    rng = random.Random(seed)
    for fault in (None, "batch", "weight", "last weight", "validation"):
        guard = NaNGuard(snapshot_every=3)
        saver = ModelCheckpoint("ckpt", **rng.choice([{"every_n_train_steps": 4}, {"monitor": "val_loss"}, {}]))
        stopper = EarlyStopping("val_loss", patience=99, check_finite=False)
        guilty = rng.randrange(2)
        after = {"weight": [rng.randrange(19)], "last weight": [19]}.get(fault, [])
        callbacks = [guard, TQDMProgressBar(), saver, stopper, At(after if rank == guilty else [], damage_weight)]
        rng.shuffle(callbacks)
        bad = [rng.choice([0, 4, 9])]
        is_manual = rng.random() < 0.3
        trainer = fit(
            synced(ManualNet if is_manual else Net),
            batches_of_rank(rank, bad=bad if (fault, rank) == ("batch", guilty) else ()),
            *callbacks,
            val=make_batches(2, [1] if (fault, rank) == ("validation", guilty) else [], "forward"),
            devices=2,
            strategy="ddp",
            max_epochs=2,
            val_check_interval=rng.choice([3, 5, 1.0]),
            accumulate_grad_batches=1 if is_manual else rng.choice([1, 2]),
            enable_progress_bar=True,
            enable_checkpointing=True,
        )
        assert_same_on_both(guard)
        assert bool(guard.incidents) == (fault not in (None, "validation"))
        assert is_finite(trainer.lightning_module.state_dict())


@pytest.mark.parametrize("seed", range(3))
def test_guard_at_random_places_among_other_callbacks(seed):
    on_two_ranks(rank_trains_in_random_orders, seed)


def rank_is_requeued(rank):
    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            collectives.extend([op.__name__] if op.namespace == "c10d" else [])
            return op(*args, **(kwargs or {}))

    def requeue(trainer, model):
        signal.signal(signal.SIGUSR1, lambda *_: trainer.save_checkpoint("hpc.ckpt"))
        with Counting():
            signal.raise_signal(signal.SIGUSR1)

    runs = []
    for guards in ([], [NaNGuard()]):
        collectives = []
        fit(Net(), batches_of_rank(rank), At([3], requeue), *guards, devices=2, strategy="ddp")
        runs.append(collectives)
    assert runs[0] == runs[1] != []


def test_checkpoint_from_a_signal_handler_adds_no_collective():
    on_two_ranks(rank_is_requeued)


def rank_has_an_empty_micro_batch(rank):
    class Masked(Net):
        def training_step(self, batch, batch_idx):
            return (self(batch) - batch["y"])[batch["gate"] == 1].square().mean()

    batches, guard = batches_of_rank(rank), NaNGuard()
    batches[2 + 3 * rank]["gate"] += 1
    options = {"devices": 2, "strategy": "ddp", "accumulate_grad_batches": 2}
    assert_identical(
        *(fit(Masked(), batches, *guards, **options).lightning_module.state_dict() for guards in ([guard], []))
    )
    assert [(i.batch_idx, i.outcome, i.culprit.rank) for i in guard.incidents] == [(2, "warned", 0), (5, "warned", 1)]


def test_empty_micro_batch_on_one_rank_keeps_its_window():
    on_two_ranks(rank_has_an_empty_micro_batch)


def rank_has_a_cluster_of_bad_batches(rank):
    guard = NaNGuard(patience=2)
    fit(Net(), batches_of_rank(rank, bad=range(3, 9) if rank else ()), guard, devices=2, strategy="ddp")
    assert [incident.outcome for incident in guard.incidents] == ["skipped"] * 6


def test_ranks_clear_the_weights_together():
    on_two_ranks(rank_has_a_cluster_of_bad_batches)
