"""Every host takes the engine through the same order of events."""

import pytest

from lightning_nanguard.engine.engine import Engine
from lightning_nanguard.engine.variants import WatchEngine
from tests.support.helpers import make_batches
from tests.support.hosts import HOSTS, make_harness

VERBS = {
    Engine: ("begin_batch", "record_loss", "before_update", "retry", "after_update", "end_batch"),
    WatchEngine: ("begin_forward", "record_backward"),
}
START, END = ["begin_batch", "record_loss", "before_update"], ["after_update", "end_batch"]


@pytest.fixture
def events(monkeypatch):
    events = []

    def noting(name, verb):
        return lambda *args, **kwargs: events.append(name) or verb(*args, **kwargs)

    for kind, names in VERBS.items():
        for name in names:
            monkeypatch.setattr(kind, name, noting(name, getattr(kind, name)))
    return events


@pytest.mark.parametrize("host", HOSTS)
def test_good_step_and_then_a_bad_one(host, events):
    make_harness(host).train(make_batches(2, [1]), {})
    start = ["begin_forward", "record_backward", "before_update"] if host == "watch" else START
    assert events == [*start, *END, *start, "retry", *END]


@pytest.mark.parametrize("host", [host for host in HOSTS if host != "watch"])
def test_repaired_step(host, events):
    make_harness(host).train(make_batches(1, [0]), {"repair": ["rows"]})
    assert events == [*START, "retry", *START, *END]
