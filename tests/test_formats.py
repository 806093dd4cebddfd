"""What earlier releases stored still opens. The files in data/ never change; a new version adds its own."""

import json
import pickle
import re

import torch

from lightning_nanguard import NaNGuard, replay
from lightning_nanguard.reporting.files import parse_journal
from tests.support.helpers import ROOT, Net, fit, make_batches

DATA = ROOT / "tests" / "data"


def test_incidents_version_1():
    contents = (DATA / "incidents-v1.jsonl").read_bytes()
    incidents, problems = parse_journal(contents)
    assert not problems
    assert [incident.outcome for incident in incidents] == ["skipped", "skipped", "rolled_back"]
    for incident, line in zip(incidents, contents.splitlines(), strict=True):
        assert incident.to_dict().items() >= json.loads(line).items()


def test_bundle_version_1():
    incident = replay(DATA / "v1.bundle", Net())
    assert (incident.batch_idx, incident.culprit.op, incident.culprit.rows) == (1, "SqrtBackward0", (3,))


def test_state_version_1():
    fit(Net(), make_batches(2)).save_checkpoint("run.ckpt")
    checkpoint = torch.load("run.ckpt", weights_only=True)
    state = checkpoint["callbacks"]["NaNGuard"] = torch.load(DATA / "state-v1.pt", weights_only=True)
    torch.save(checkpoint, "run.ckpt")
    guard = NaNGuard()
    fit(Net(), make_batches(2), guard, ckpt_path="run.ckpt")
    assert guard.state_dict().items() >= state.items()
    assert (len(guard.incidents), state["rollbacks"], state["lr_factor"]) == (3, 1, 0.5)


def test_checkpoint_of_release_0_1_0():
    guard = NaNGuard()
    trainer = fit(Net(), make_batches(2, [0]), guard, ckpt_path=DATA / "checkpoint-0.1.0.ckpt", max_epochs=2)
    assert [incident.outcome for incident in guard.incidents] == ["skipped", "rolled_back", "skipped"]
    assert (trainer.global_step, guard.state_dict()["lr_factor"]) == (6, 0.5)


def test_pickled_guard_of_release_0_1_0():
    guard = pickle.loads((DATA / "guard-0.1.0.pickle").read_bytes())
    assert (guard._options.patience, guard.incidents[0].culprit.rows) == (7, (3,))
    assert len(guard.state_dict()["spikes"][0]["the loss"]) == 7
    fit(Net(), make_batches(3, [1]), guard)
    assert [incident.outcome for incident in guard.incidents] == ["skipped", "rolled_back", "skipped"]


def test_pickle_names_no_class_but_the_guards_own():
    guard = NaNGuard(spikes=True)
    fit(Net(), make_batches(3, [1]), guard)
    assert re.findall(rb"clightning_nanguard[.\w]*\n\w+", pickle.dumps(guard, 0)) == [
        b"clightning_nanguard.callback\nNaNGuard"
    ]
