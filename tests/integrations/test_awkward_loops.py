"""Healthy loops with unusual habits end with the same bits under `watch`, traced or not."""

import copy
import io
import pickle
import threading
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from lightning_nanguard import watch

LOOPS = {}


def loop(function):
    LOOPS[function.__name__] = function
    return function


def descend(optimizer, loss, **kwargs):
    optimizer.zero_grad()
    loss.backward(**kwargs)
    optimizer.step()


def with_loss(loss_of):
    """Register a plain loop whose only oddity is how it gets its loss."""
    LOOPS[loss_of.__name__] = lambda model, optimizer, x: descend(optimizer, loss_of(model, x))


@with_loss
def calls_forward_itself(model, x):
    return model.forward(x).square().mean()


@with_loss
def calls_the_layers_one_by_one(model, x):
    for layer in model:
        x = layer(x)
    return x.square().mean()


@with_loss
def calls_the_model_twenty_times(model, x):
    return sum(model(x + shift).square().mean() for shift in range(20))


@with_loss
def edits_the_output_in_place(model, x):
    return model(x).mul_(2).relu_().mean()


@with_loss
def edits_the_batch_in_place(model, x):
    return model(x.div_(3)).square().mean()


@with_loss
def penalises_the_gradient(model, x):
    (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
    return slope.square().mean()


@with_loss
def checkpoints_reentrantly(model, x):
    return checkpoint(model, x.requires_grad_(), use_reentrant=True).square().mean()


@with_loss
def checkpoints(model, x):
    return checkpoint(model, x, use_reentrant=False).square().mean()


@with_loss
def makes_its_own_targets(model, x):
    with torch.no_grad():
        target = model(x.flip(0))
    return F.mse_loss(model(x), target)


@with_loss
def evaluates_in_inference_mode(model, x):
    with torch.inference_mode():
        model.eval()(x)
    return model.train()(x + 1).square().mean()


@with_loss
def labels_a_tensor(model, x):
    return model(x).as_subclass(type("Labelled", (torch.Tensor,), {})).square().mean()


@with_loss
def evaluates_with_gradients(model, x):
    model.eval()(x)
    return model.train()(x).square().mean()


@with_loss
def maps_over_rows(model, x):
    return torch.func.vmap(model[0])(x).square().mean()


@with_loss
def takes_a_jacobian(model, x):
    return torch.func.jacrev(model[0])(x[0]).square().sum() + model(x).mean()


@with_loss
def calls_with_other_weights(model, x):
    weights = {name: 2 * weight for name, weight in model[0].named_parameters()}
    return torch.func.functional_call(model[0], weights, x).square().mean()


@with_loss
def traces_with_the_jit(model, x):
    torch.jit.trace(model[0], x)
    return model(x).square().mean()


@with_loss
def copies_and_pickles_the_model(model, x):
    return F.mse_loss(model(x), pickle.loads(pickle.dumps(copy.deepcopy(model)))(x + 1).detach())


@with_loss
def uses_autocast(model, x):
    with torch.autocast("cpu", torch.bfloat16):
        return model(x).float().square().mean()


@with_loss
def masks_with_infinity(model, x):
    return model(x).masked_fill(torch.tensor([True, False]), -torch.inf).logsumexp(1).mean()


@with_loss
def hides_a_harmless_nan(model, x):
    return model(x).square().mean() + (x * 0 / 0).nan_to_num().sum()


@with_loss
def computes_in_complex_numbers(model, x):
    return torch.fft.rfft(model(x), dim=0).abs().square().mean()


@with_loss
def previews_on_another_thread(model, x):
    (thread := threading.Thread(target=model[0], args=[x])).start()
    thread.join()
    return model(x).square().mean()


@with_loss
def catches_its_own_error(model, x):
    with pytest.raises(RuntimeError, match="shapes"):
        model(x[:, :3])
    return model(x).square().mean()


@with_loss
def compiles_its_loss(model, x):
    return COMPILED_LOSS(model(x))


COMPILED_LOSS = torch.compile(lambda y: y.square().mean(), backend="eager")


@loop
def runs_backward_twice(model, optimizer, x):
    output = model(x)
    output.mean().backward(retain_graph=True)
    output.square().mean().backward()
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)


@loop
def gives_backward_a_gradient(model, optimizer, x):
    descend(optimizer, model(x), gradient=torch.ones(8, 2))


@loop
def sets_gradients_by_hand(model, optimizer, x):
    gradients = torch.autograd.grad(model(x).square().mean(), list(model.parameters()))
    for parameter, gradient in zip(model.parameters(), gradients, strict=True):
        parameter.grad = gradient
    optimizer.step()


@loop
def steps_twice(model, optimizer, x):
    descend(optimizer, model(x).square().mean())
    optimizer.step()


@loop
def throws_gradients_away(model, optimizer, x):
    model(x).mean().backward()
    descend(optimizer, model(x).square().mean())


@loop
def looks_ahead_as_sam_does(model, optimizer, x):
    def shift(sign):
        for parameter, direction in zip(model.parameters(), directions, strict=True):
            parameter.data.add_(direction, alpha=0.05 * sign)

    optimizer.zero_grad()
    model(x).square().mean().backward()
    directions = [parameter.grad.clone() for parameter in model.parameters()]
    shift(1)
    optimizer.zero_grad()
    model(x).square().mean().backward()
    shift(-1)
    optimizer.step()


@loop
def steps_with_a_closure(model, optimizer, x):
    optimizer.zero_grad()
    optimizer.step(lambda: model(x).square().mean().backward())


@loop
def clips_and_adds_noise(model, optimizer, x):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.1, error_if_nonfinite=True)
    model[0].weight.grad += torch.randn(8, 4)
    optimizer.step()


@loop
def freezes_and_thaws_a_layer(model, optimizer, x):
    model[0].requires_grad_(not model[0].weight.requires_grad)
    descend(optimizer, model(x).square().mean())


@loop
def trains_on_another_thread(model, optimizer, x):
    (thread := threading.Thread(target=lambda: descend(optimizer, model(x).square().mean()))).start()
    thread.join()


@loop
def reloads_its_own_checkpoint(model, optimizer, x):
    descend(optimizer, model(x).square().mean())
    torch.save((model.state_dict(), optimizer.state_dict()), file := io.BytesIO())
    for part, state in zip((model, optimizer), torch.load(io.BytesIO(file.getvalue())), strict=True):
        part.load_state_dict(state)


@loop
def has_an_inner_optimizer(model, optimizer, x):
    noise = torch.zeros_like(x, requires_grad=True)
    descend(torch.optim.SGD([noise], 0.1), -model(x + noise).square().mean())
    descend(optimizer, model(x + noise.detach()).square().mean())


def train(step, guard):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 2))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    with guard(model, optimizer) as watching:
        for x in DataLoader(torch.randn(32, 4), 8, shuffle=True):
            step(model, optimizer, x)
    assert watching is None or not watching.incidents
    return [*model.state_dict().values(), torch.get_rng_state()]


@pytest.mark.parametrize("name", LOOPS)
def test_watch_changes_nothing(name):
    plain = train(LOOPS[name], lambda *_: nullcontext())
    for trace in (False, True):
        watched = train(LOOPS[name], lambda *parts, trace=trace: watch(*parts, trace=trace))
        assert all(map(torch.equal, plain, watched))


def test_evaluation_without_no_grad_does_not_leave_its_mode_to_a_replay_or_a_skip():
    class FailsInTraining(nn.Linear):
        def forward(self, x):
            return super().forward(x.log() if self.training else x)

    model = FailsInTraining(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with watch(model, optimizer) as guard:
        for value in (1.0, 1.0, -1.0, 1.0):
            model.train()
            optimizer.zero_grad()
            model(torch.full((4, 2), value)).mean().backward()
            optimizer.step()
            assert model.training
            model.eval()
            model(torch.ones(4, 2))
    (incident,) = guard.incidents
    assert (incident.culprit.op, incident.reproduced) == ("log", True)


def test_report_says_which_module_got_a_nan_input_and_which_optimizer_was_skipped():
    model = nn.ModuleDict({"encoder": nn.Linear(2, 2), "decoder": nn.Linear(2, 1)})
    optimizers = [torch.optim.SGD(part.parameters(), lr=0.01) for part in model.values()]
    with watch(model, optimizers) as guard:
        for value in (1.0, float("nan")):
            model.zero_grad()
            model.decoder(model.encoder(torch.full((4, 2), value))).mean().backward()
            for optimizer in optimizers:
                optimizer.step()
    report = " ".join(str(guard.incidents[0]).split())
    assert "the arguments of encoder" in report
    assert "optimizer 0 made no update" in report
