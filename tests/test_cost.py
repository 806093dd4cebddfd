"""Ceilings on what the guard adds to a healthy step. They are counts, so no busy machine can break them.

To raise one, first show with `make bench` that the step has not become dearer.
"""

import sys
from pathlib import Path

import pytest
from torch.utils._python_dispatch import TorchDispatchMode

import lightning_nanguard
from tests.support.helpers import make_batches
from tests.support.hosts import make_harness

PACKAGE = str(Path(lightning_nanguard.__file__).parent)
SHORT, LONG = 18, 24
CEILINGS = {  # of the guard's Python calls and of tensor ops, for each batch
    "automatic": (245, 24),
    "manual": (345, 33),
    "loop": (220, 25),
    "transformers": (230, 24),
    "watch": (420, 25),
}


class Counter(TorchDispatchMode):
    calls = ops = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops += 1
        return op(*args, **(kwargs or {}))

    def count_call(self, frame, event, _):
        self.calls += event == "call" and frame.f_code.co_filename.startswith(PACKAGE)


def count(host, steps, guard):
    harness, batches = make_harness(host), make_batches(steps)
    with Counter() as counter:
        sys.setprofile(counter.count_call)
        try:
            harness.train(batches, guard)
        finally:
            sys.setprofile(None)
    return counter


@pytest.mark.parametrize("host", CEILINGS)
def test_healthy_step_stays_under_its_ceilings(host):
    count(host, 1, {})  # fills the caches
    short, long, plain_short, plain_long = (count(host, n, guard) for guard in ({}, None) for n in (SHORT, LONG))
    calls = (long.calls - short.calls) / (LONG - SHORT)
    ops = (long.ops - short.ops - (plain_long.ops - plain_short.ops)) / (LONG - SHORT)
    assert 0 < calls <= CEILINGS[host][0] and 0 < ops <= CEILINGS[host][1], (calls, ops)
