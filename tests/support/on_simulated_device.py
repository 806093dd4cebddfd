"""Run by test_device.py in a process of its own, since the simulated device changes the process for good."""

import json

import lightning as L
import torch

from lightning_nanguard import LoopGuard, NaNGuard
from tests.support import simulated_device
from tests.support.helpers import At, Net, assert_identical, fit, make_batches, state_of, without


class Bare(Net):
    """Logs nothing, so that any stall is the guard's or the optimizer's."""

    def training_step(self, batch, batch_idx):
        return self.loss(batch)


def train(model, batches, *callbacks, **kwargs):
    L.seed_everything(0, verbose=False)
    return fit(model, batches, *callbacks, strategy=simulated_device.strategy(), accelerator="auto", **kwargs)


def stalls(*guard, **kwargs):
    counted, model = {}, Bare()
    model.register_buffer("mask", torch.full((2,), -torch.inf, dtype=torch.float16))
    watch = (
        At([3], lambda *_: simulated_device.STALLS.clear()),
        At([11], lambda *_: counted.update(simulated_device.STALLS)),
    )
    train(model, make_batches(12), *guard, *watch, gradient_clip_val=1.0, **kwargs)
    return sum(counted.values())


def with_a_layer_on_the_cpu(diagnose):
    simulated_device.GENERATOR.manual_seed(0)
    model = torch.nn.ModuleList([torch.nn.Linear(1, 1), torch.nn.Linear(1, 1).to(simulated_device.DEVICE)])
    guard = LoopGuard(model, torch.optim.SGD(model[1].parameters()), diagnose=diagnose, save_bundles=False)
    for _ in range(30):
        guard.backward(lambda _: model[1]((torch.rand(1, device=simulated_device.DEVICE) - 0.1).log()).sum(), None)
    return guard.incidents


def main():
    replayed, left_alone = map(with_a_layer_on_the_cpu, (True, False))
    assert [incident.batch_idx for incident in replayed] == [incident.batch_idx for incident in left_alone]
    assert replayed[0].culprit.op == "log"

    added = {
        n: stalls(NaNGuard(spikes=True), accumulate_grad_batches=n) - stalls(accumulate_grad_batches=n) for n in (1, 4)
    }
    culprits = []
    for action, dropped in (("skip", [3]), ("rollback", [2, 3])):
        guard = NaNGuard(action=action, snapshot_every=2)
        guarded = train(Bare(), make_batches(6, [3], "backward"), guard)
        assert_identical(state_of(guarded), state_of(train(Bare(), without(make_batches(6), dropped))))
        culprits.append(guard.incidents[0])

    class Unlucky(Bare):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) + (torch.rand(8, device=self.device) - 0.03).log().sum()

    guard = NaNGuard(action="stop")
    train(Unlucky(), make_batches(30), guard)
    culprits.append(guard.incidents[0])
    print(json.dumps({"added": added, "incidents": [incident.to_dict() for incident in culprits]}))


if __name__ == "__main__":
    main()
