"""The global generators' states, which are exported only while something draws from them."""

import random

import numpy as np
import pytest
import torch

from lightning_nanguard import LoopGuard
from lightning_nanguard._utils.rng import QUIET_STEPS, RandomState


@pytest.mark.parametrize("generator", [random, np.random], ids=["python", "numpy"])
@pytest.mark.parametrize("first_draw", [0, 3 * QUIET_STEPS + 5], ids=["on every step", "for the first time"])
def test_replay_gets_the_same_draw(generator, first_draw):
    weight, draws = torch.ones(1, requires_grad=True), []
    guard, last = LoopGuard(weight, torch.optim.SGD([weight])), 3 * QUIET_STEPS + 5

    def loss_fn(step):
        draws.append(generator.random() if step >= first_draw else 0)
        return (weight * (last - step)).log().sum()

    for step in range(last + 1):
        guard.backward(loss_fn, step)
    assert draws[last + 1] == draws[last]


def test_other_draws_share_no_number_with_the_first():
    own = [torch.Generator(), np.random.default_rng(0), np.random.RandomState(0), random.Random(0)]

    def draw():
        from_torch = [torch.rand(2000, dtype=torch.float64, generator=generator) for generator in (None, own[0])]
        others = [[generator.random() for _ in range(2000)] for generator in (*own[1:], random, np.random)]
        return [set(map(float, numbers)) for numbers in (*from_torch, *others)]

    state = RandomState.capture(torch.device("cpu"), own)
    first = draw()
    state.diverged()
    assert all(before.isdisjoint(after) for before, after in zip(first, draw(), strict=True))
