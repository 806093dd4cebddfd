"""Real pretrained models, which these tests download."""

import json
from pathlib import Path

import pytest
import torch

from benchmarks import models
from benchmarks.overhead import Module
from lightning_nanguard import NaNGuard
from tests.support.helpers import ROOT, culprit_line, fit, is_finite, run_python

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("gate", "phase", "op"), [(-1, "forward", "sqrt"), (0, "backward", "SqrtBackward0")])
@pytest.mark.parametrize("make", [models.distilgpt2, models.resnet18])
def test_planted_fault_is_named_by_layer_and_line(make, gate, phase, op, accelerator):
    workload, guard = make(torch.device("cpu"), rows=4), NaNGuard()
    module = Module(workload.model, workload.loss_fn, lambda parameters: torch.optim.AdamW(parameters, 1e-5))
    fit(module, [workload.batch, workload.spoiled(gate)], guard, accelerator=accelerator)
    culprit = guard.incidents[0].culprit
    assert (culprit.phase, culprit.op, culprit.module, culprit.rows) == (
        phase,
        op,
        f"model.{workload.planted_in}",
        (2,),
    )
    assert (culprit.file, culprit.line) == (models.__file__, culprit_line(models.__file__))
    assert is_finite(module.state_dict())


def test_fine_tuning_example():
    run_python(ROOT / "examples" / "finetune_language_model.py")
    incident = json.loads(next(Path().rglob("incidents.jsonl")).read_text())
    assert (incident["batch_idx"], incident["culprit"]["module"]) == (2, "language_model")
    assert "every target is ignored" in incident["culprit"]["hint"]
