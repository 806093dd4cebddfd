"""The benchmarks that reach into the engine still run. No time is judged here."""

import pytest

from benchmarks import incidents, models, overhead
from benchmarks.timing import DEVICE


def diagnosis(make):
    return incidents.diagnosis_of_model("MLP", make(DEVICE))


@pytest.mark.parametrize(("suite", "rows"), [(incidents.snapshots, 2), (incidents.bundles, 1), (diagnosis, 3)])
def test_benchmark_of_incidents_gives_its_rows(suite, rows):
    assert len(list(suite(models.small_mlp))) == rows


def test_each_variant_of_a_healthy_step_gets_its_turns():
    times = overhead.of_blocks("Tiny", ["floor", "hand", "anomaly"], rounds=2, steps=2)
    assert {name: len(turns) for name, turns in times.items()} == dict.fromkeys(
        ["guard", "plain", "floor", "hand", "anomaly"], 2
    )
