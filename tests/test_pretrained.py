"""Real pretrained models, which these tests download."""

import json
import math
from pathlib import Path

import pytest
import torch

from benchmarks import models
from benchmarks.overhead import Module
from lightning_nanguard import NaNGuard
from tests.support.boards import alerts_in, events_in
from tests.support.helpers import ROOT, culprit_line, fit, is_finite, run_python, scaler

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
    culprit = json.loads(Path("finetuned/_nanguard/incidents.jsonl").read_text())["culprit"]
    assert culprit["samples"] == [2]
    assert "-100" in culprit["hint"]
    (alert,) = alerts_in(events_in(next(Path("finetuned").rglob("events.*")).parent))
    assert "dataset[2]" in alert


def test_flan_t5_trains_in_float16_with_the_precision_repair(accelerator):
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    tokenizer, name = AutoTokenizer.from_pretrained("google/flan-t5-small"), "google/flan-t5-small"
    pairs = [(f"Add {a} and {a + 3}, and say the result.", f"The result is {2 * a + 3}.") for a in range(24)]
    batches = [
        dict(tokenizer(prompts, text_target=answers, padding=True, return_tensors="pt"))
        for prompts, answers in (zip(*pairs[i : i + 2], strict=True) for i in range(0, 24, 2))
    ]

    def train(*guards, **options):
        model, losses = AutoModelForSeq2SeqLM.from_pretrained(name), []

        class Tuned(Module):
            def on_train_batch_end(self, outputs, *_):
                losses.append(float(outputs["loss"]) if outputs else math.nan)

        module = Tuned(model, lambda batch: model(**batch).loss, lambda parameters: torch.optim.AdamW(parameters, 1e-4))
        return fit(module, batches, *guards, accelerator=accelerator, **options).global_step, losses

    guard, (_, expected) = NaNGuard(repair=True), train()
    steps, losses = train(guard, **scaler(accelerator, init_scale=1.0))
    assert [incident.outcome for incident in guard.incidents][:1] == ["repaired"]
    assert steps >= len(batches) - 2
    assert losses == pytest.approx(expected, rel=0.02)


GENERATE = """
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", dtype=torch.float16)
model.transformer.h[3].mlp.c_proj.weight.data *= {factor}
torch.manual_seed(0)
print(model.generate(**tokenizer("The weather", return_tensors="pt"), do_sample=True, max_new_tokens=4).tolist())
"""


def test_overflow_in_an_unedited_generate_script_is_explained():
    Path("generate.py").write_text(GENERATE.format(factor=1))
    traced = run_python("-m", "lightning_nanguard", "run", "--trace", "generate.py")
    assert (traced.stdout, "none gave NaN" in traced.stderr) == (run_python("generate.py").stdout, True)
    Path("generate.py").write_text(GENERATE.format(factor=8000))
    result = run_python("-m", "lightning_nanguard", "run", "--trace", "generate.py", check=False)
    print(result.stderr)
    assert (result.returncode, "probability tensor contains" in result.stderr) == (1, True)
    assert "addmm, in the forward pass of transformer.h.3.mlp.c_proj" in result.stderr
    assert "float16" in result.stderr
