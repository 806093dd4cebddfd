"""The report and the bundle of a spike."""

import pytest
import torch
from torch import nn

from lightning_nanguard import LoopGuard, replay, watch


class Gain(nn.Module):
    """A `gate` near 0 leaves the loss as it is, and makes one block's gradient huge."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers, self.floor = nn.ModuleList([nn.Linear(3, 1), nn.Linear(3, 1)]), 0.0

    def forward(self, batch):
        x, gate = batch
        side = self.layers[1](x)
        return self.layers[0](x).square().mean() + (side - side.detach() + gate + self.floor).sqrt().mean()


def batches(bad):
    torch.manual_seed(0)
    return [(torch.rand(16, 3), torch.tensor(1e-8 if index in bad else 1.0)) for index in range(190)]


def test_gradient_spike_names_its_micro_batch_and_block_and_a_fix_is_confirmed():
    model = Gain()
    guard = LoopGuard(model, torch.optim.SGD(model.parameters(), 1e-5), spikes=True)
    for index, batch in enumerate(batches(bad=[166, 180])):
        if index % 3 == 0:
            model.zero_grad()
        guard.backward(lambda batch: model(batch) / 3, batch, accumulate=index % 3 < 2)
    first, second = guard.incidents
    assert (first.batch_idx, second.batch_idx, second.bundle) == (166, 180, None)  # which have the lowest losses
    assert (first.culprit.phase, first.culprit.op, first.culprit.module) == ("spike", None, "layers.1")
    assert replay(first.bundle, model, lambda batch: model(batch) / 3).check == "spike"
    model.floor = 1.0
    assert replay(first.bundle, model, lambda batch: model(batch) / 3) is None


def test_spike_outside_the_models_calls_is_never_called_fixed():
    model = nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), 1e-5)
    with watch(model, optimizer, spikes=True) as guard:
        for x, gate in batches(bad=[60])[:61]:
            optimizer.zero_grad()
            ((model(x).square().mean() + 1) / gate).backward()
            optimizer.step()
    with pytest.raises(ValueError, match="can't be trusted"):
        replay(guard.incidents[0].bundle, model)
