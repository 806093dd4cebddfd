"""A plain loop never saves a state that its last update has ruined, although it doesn't say when it saves."""

import copy
import gc
import io

import pytest
import torch
from torch import nn

from lightning_nanguard import LoopGuard, NonFiniteError, watch
from tests.support.helpers import INF, Net, assert_identical, is_finite, make_batches
from tests.support.ranks import on_two_ranks

RUINING_STEP = 5


class Ruinous(torch.optim.SGD):
    """Overflows in one update, from finite gradients."""

    updates = 0

    def step(self):
        super().step()
        self.updates += 1
        if self.updates == RUINING_STEP:
            self.param_groups[0]["params"][0].data.fill_(INF)


class Training:
    def __init__(self, kind, wrap=lambda model: model, **options):
        self.net = Net(norm=nn.LayerNorm)
        self.model = wrap(self.net)
        self.optimizer = Ruinous(self.net.parameters(), lr=0.01, momentum=0.9)
        self.guard = kind and kind(self.model, self.optimizer, snapshot_every=3, **options)

    def loss(self, batch):
        return (self.model(batch) - batch["y"]).square().mean()

    def run(self, steps, after_step=lambda: None):
        for batch in make_batches(steps):
            self.optimizer.zero_grad()
            if not isinstance(self.guard, LoopGuard):
                self.loss(batch).backward()
            elif not self.guard.backward(self.loss, batch).ok:
                continue
            self.optimizer.step()
            after_step()
        return self


def saved(value):
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)


def patched_methods():
    return nn.Module.state_dict, nn.Module.load_state_dict, nn.Module.__getstate__, torch.optim.Optimizer.state_dict


@pytest.fixture(params=[LoopGuard, watch])
def kind(request):
    return request.param


@pytest.mark.parametrize(
    "save",
    [
        lambda run: saved(run.net.state_dict()),
        lambda run: saved({"optimizer": run.optimizer.state_dict(), "model": run.net.state_dict()})["model"],
        lambda run: {
            f"body.{name}": value for name, value in saved({"part": run.net.body})["part"].state_dict().items()
        },
        lambda run: copy.deepcopy(run.net).state_dict(),
    ],
    ids=["state dict", "optimizer first", "pickle of a part", "deep copy"],
)
def test_save_after_a_ruinous_update_holds_the_last_snapshot(kind, save):
    run = Training(kind).run(RUINING_STEP)
    state = save(run)
    run.guard.close()
    (incident,) = run.guard.incidents
    assert (incident.outcome, incident.restored_step) == ("rolled_back", 3)
    expected = Training(None).run(3).net.state_dict()
    assert_identical(dict(state), {name: expected[name] for name in state})


def test_optimizers_state_is_checked_when_it_is_read(kind):
    run = Training(kind).run(RUINING_STEP - 1)
    run.optimizer.state[run.net.head.weight]["momentum_buffer"].fill_(INF)
    checkpoint = saved([run.net.state_dict(), run.optimizer.state_dict()])
    run.guard.close()
    expected = Training(None).run(3)
    assert_identical(checkpoint, [expected.net.state_dict(), expected.optimizer.state_dict()])


def test_without_a_snapshot_the_save_raises_and_the_state_can_then_be_inspected(kind):
    run = Training(kind, action="skip").run(RUINING_STEP)
    with pytest.raises(NonFiniteError):
        run.net.state_dict()
    assert not is_finite(run.net.state_dict())
    run.guard.__exit__(NonFiniteError) if kind is watch else run.guard.close()


def test_loop_that_reads_its_state_after_each_step_is_untouched(kind):
    run = Training(kind)
    run.run(RUINING_STEP - 1, after_step=run.net.state_dict)
    run.guard.close()
    assert not run.guard.incidents
    assert_identical(run.net.state_dict(), Training(None).run(RUINING_STEP - 1).net.state_dict())


@pytest.mark.parametrize("edit", ["mask", "load"])
def test_what_the_user_puts_into_the_weights_after_training_is_kept(edit):
    run = Training(LoopGuard).run(RUINING_STEP - 1)
    if edit == "mask":
        run.net.head.bias.data.fill_(-INF)
    else:
        run.net.load_state_dict({"head.bias": torch.tensor([INF])}, strict=False)
    assert run.net.state_dict()["head.bias"].isinf().all()
    assert not run.guard.incidents


def test_patches_end_with_verify_and_with_the_guard():
    gc.collect()
    before = patched_methods()
    run = Training(LoopGuard).run(1)
    run.guard.verify()
    assert patched_methods() == before
    run.run(1)
    del run
    gc.collect()
    assert patched_methods() == before


def rank_saves_alone(rank, kind):
    torch.distributed.init_process_group("gloo")
    run = Training(kind, wrap=nn.parallel.DistributedDataParallel).run(RUINING_STEP)
    if rank == 0:
        expected = Training(None).run(3)
        assert_identical(saved(run.net.state_dict()), expected.net.state_dict())
        assert_identical(saved(run.optimizer.state_dict()), expected.optimizer.state_dict())
    run.run(3)
    assert [incident.outcome for incident in run.guard.incidents] == ["rolled_back"]
    both = [None, None]
    torch.distributed.all_gather_object(both, run.net.state_dict())
    assert_identical(*both)


@pytest.mark.long
def test_one_rank_saves_a_finite_state_and_stays_in_step(kind):
    on_two_ranks(rank_saves_alone, kind)
