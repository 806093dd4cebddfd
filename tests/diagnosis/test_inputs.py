"""A non-finite input is blamed only if it causes the failure, or else with a note that nothing has confirmed it."""

import pytest

from lightning_nanguard import NaNGuard, is_replaying
from tests.support.helpers import NAN, Net, fit, make_batches

UNCONFIRMED = ("Note", "No replay has confirmed that this input is the cause.")


class FillsGaps(Net):
    """Has a field `extra` whose missing values do no harm."""

    def training_step(self, batch, batch_idx):
        if is_replaying():
            replays.append(batch_idx)
        return self.loss(batch) + 0 * batch["extra"].nan_to_num().sum()


replays = []


def train(batches, with_gap=(), **options):
    replays.clear()
    for index, batch in enumerate(batches):
        batch["extra"] = batch["y"] * (NAN if index in with_gap else 1)
    fit(FillsGaps(), batches, guard := NaNGuard(**options))
    return guard.incidents


@pytest.mark.parametrize(("kind", "op"), [("forward", "sqrt"), ("backward", "SqrtBackward0")])
def test_harmless_nan_that_first_comes_with_another_fault_is_not_blamed(kind, op):
    (incident,) = train(make_batches(4, [2], kind), with_gap=[2])
    assert (incident.culprit.op, incident.culprit.rows) == (op, (3,))
    assert "extra" not in str(incident)


def test_it_is_not_blamed_for_the_repeats_either():
    bad = range(2, 24, 2)
    incidents = train(make_batches(24, bad, "forward"), with_gap=bad)
    assert {incident.culprit and incident.culprit.op for incident in incidents} == {"sqrt", None}


def test_of_two_nan_inputs_the_harmful_one_is_blamed():
    batches = make_batches(6)
    for index in (2, 4):
        batches[index] = {"extra": None} | batches[index]  # so that it is found first
        batches[index]["y"][3] = NAN
    incidents = train(batches, with_gap=[2, 4])
    assert [incident.culprit.tensor for incident in incidents] == ['batch["y"]'] * 2


def test_only_the_first_step_with_a_harmful_input_is_replayed():
    first, *repeats = train(make_batches(9, [2, 4, 6, 8]))
    assert set(replays) == {2}
    assert (first.culprit.tensor, first.culprit.rows, first.reproduced) == ('batch["x"]', (3,), True)
    assert {(repeat.culprit.tensor, repeat.reproduced) for repeat in repeats} == {('batch["x"]', None)}
    assert not any(UNCONFIRMED in incident.notes for incident in (first, *repeats))


def test_input_that_no_replay_has_tested_is_named_with_a_note():
    (incident,) = train(make_batches(4, [2]), diagnose=False)
    assert (incident.culprit.tensor, replays) == ('batch["x"]', [])
    assert UNCONFIRMED in incident.notes
