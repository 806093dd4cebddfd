"""torch.compile with the real inductor back end."""

import pytest
import torch
from torch._dynamo.utils import counters

from lightning_nanguard import LoopGuard, NaNGuard, watch
from tests.support.helpers import Net, assert_identical, fit, make_batches, state_of, without

pytestmark = [pytest.mark.long, pytest.mark.skipif(not hasattr(torch.compiler, "set_stance"), reason="needs torch 2.6")]
compiled_calls = torch.zeros(())


class Unlogged(Net):
    """Dynamo fails on self.log, with or without a guard."""

    def training_step(self, batch, batch_idx):
        return self.loss(batch)


class Manual(Unlogged):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.optimizers().step()


class Counting(Unlogged):
    def forward(self, batch):
        if torch.compiler.is_compiling():
            compiled_calls.add_(1)
        return super().forward(batch)


def whole():
    return torch.compile(Counting())


def parts():
    model = Counting()
    model.body, model.root = torch.compile(model.body), torch.compile(model.root)
    model.forward = torch.compile(model.forward)
    return model


def manual():
    return torch.compile(Manual(), backend="aot_eager")


def train(make, batches, *guard):
    torch.compiler.reset()
    counters.clear()
    compiled_calls.zero_()
    state = state_of(fit(make(), batches, *guard))
    return state, counters["stats"]["unique_graphs"], sum(counters["graph_break"].values())


@pytest.mark.parametrize("make", [whole, parts, manual])
def test_skip_under_compile(make):
    guard = NaNGuard()
    guarded = train(make, make_batches(8, [3], "backward"), guard)
    assert make is manual or compiled_calls == 8  # still compiled after the replay
    plain = train(make, without(make_batches(8), [3]))
    assert_identical(guarded[0], plain[0])
    assert 0 < guarded[1] <= plain[1]
    assert make is manual or guarded[2] <= plain[2]  # there, Lightning breaks the graph at every hook anyway
    culprit = guard.incidents[0].culprit
    assert (culprit.module, culprit.op, culprit.rows) == ("root", "SqrtBackward0", (3,))
    assert "body.0.weight" in guard.incidents[0].parameters


def test_failure_that_only_compiled_code_shows():
    class Miscompiled(Unlogged):
        def forward(self, batch):
            return super().forward(batch if torch.compiler.is_compiling() else batch | {"gate": batch["gate"].abs()})

    guard = NaNGuard()
    fit(torch.compile(Miscompiled(), backend="aot_eager"), make_batches(4, [2], "forward"), guard)
    assert (guard.incidents[0].reproduced, guard.incidents[0].culprit.blame) == (False, "kernel")


def test_loop_guard_inside_a_compiled_function():
    model = Unlogged()
    optimizer = torch.optim.SGD(model.parameters())
    guard = LoopGuard(model, optimizer)

    @torch.compile(backend="aot_eager")
    def step(batch):
        optimizer.zero_grad()
        if guard.backward(model.loss, batch).ok:
            optimizer.step()

    for batch in make_batches(4, [2], "backward"):
        step(batch)
    assert [(incident.batch_idx, incident.culprit.op) for incident in guard.incidents] == [(2, "SqrtBackward0")]


def test_code_is_compiled_again_after_traces_that_end_in_any_order():
    says_if_compiled = torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager")
    guards = [watch(model, torch.optim.SGD(model.parameters()), trace=True) for model in (Net(), Net())]
    assert says_if_compiled(torch.zeros(())) == 0
    for guard in guards:
        guard.close()
    assert says_if_compiled(torch.zeros(())) == 1
