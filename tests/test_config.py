"""Switching the guard on without code, and the examples, each in a process of its own."""

import codecs
import json
import re
import runpy
from pathlib import Path

import hydra
import jsonargparse
import pytest

from lightning_nanguard import NaNGuard
from lightning_nanguard._utils.options import Options, read_options
from tests.support.helpers import QUIET, ROOT, L, Net, fit, loader, make_batches, run_python
from tests.support.stacks import fresh_accelerate

EXAMPLES, README = ROOT / "examples", ROOT / "README.md"
CLEAN = "action: skip\nrollback_lr_factor: 0.1\npatience: 10\nspikes: true\ndiagnose: false\n"
EXPECTED = Options(action="skip", rollback_lr_factor=0.1, patience=10, spikes=True, diagnose=False)


def outcomes():
    (journal,) = Path().rglob("incidents.jsonl")
    return [json.loads(line)["outcome"] for line in journal.read_text().splitlines()]


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (["rollback.py"], ["skipped", "rolled_back", "skipped", "skipped"]),
        (["ddp.py"], ["skipped"] * 2),
        (["lightning_cli.py", "fit", "--config", EXAMPLES / "lightning_cli.yaml"], ["skipped"] * 2),
        (["hydra_app.py", "trainer.callbacks.0.action=stop"], ["stopped"]),
    ],
    ids=lambda value: value[0],
)
@pytest.mark.long
def test_example(command, expected):
    run_python(EXAMPLES / command[0], *command[1:])
    assert outcomes() == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("repair.py", {"repaired", "rolled_back"}),
        ("accelerate_loop.py", {"skipped"}),
        ("watched_loop.py", {"skipped"}),
    ],
)
def test_example_in_this_process(name, expected, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    fresh_accelerate()
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    assert set(outcomes()) == expected


@pytest.mark.long
def test_demo():
    result = run_python(EXAMPLES / "demo.py")
    output = result.stdout
    plain, guarded, repaired = map(float, re.findall(r"^Accuracy.* ([\d.]+)%", output, re.MULTILINE))
    assert plain < 20 < 90 < min(guarded, repaired)
    assert re.search(r"repair=True: .*, 0 steps dropped", output)
    assert [line in result.stderr for line in lines_in_readme(0)] == [True] * 7


def lines_in_readme(report):
    """Return the labelled lines of one of the README's reports."""
    block = re.findall(r"```text\n(.*?)```", README.read_text(), re.DOTALL)[report]
    return re.findall(r"^  [A-Z].*", block, re.MULTILINE)


def test_drift_example_gives_the_report_in_the_readme(caplog):
    runpy.run_path(str(EXAMPLES / "drift.py"), run_name="__main__")
    lines = [line for line in lines_in_readme(1) if not line.startswith("  Drift")]  # its numbers depend on rounding
    assert [line in caplog.text for line in lines] == [True] * 4


@pytest.mark.long
def test_lightning_cli_prints_and_explains_each_option():
    script, config = EXAMPLES / "lightning_cli.py", EXAMPLES / "lightning_cli.yaml"
    printed = run_python(script, "fit", "--config", config, "--print_config").stdout
    assert all(f"{name}:" in printed for name in vars(Options()))
    explained = " ".join(
        run_python(script, "fit", "--trainer.callbacks.help=lightning_nanguard.NaNGuard").stdout.split()
    )
    assert all(name in explained for name in vars(Options()))
    assert "multiplies the learning rates" in explained


UNTOUCHED_SCRIPT = """
import sys, torch
import {package} as pl

class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
    def training_step(self, batch):
        return (self.weight * batch).log().sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

model = Model()
trainer = pl.Trainer(max_epochs=1, accelerator="cpu", enable_progress_bar=False, enable_model_summary=False)
trainer.fit(model, torch.tensor([[1.0], [0.0], [1.0]]))
print(bool(model.weight.isfinite()), sorted(name for name in sys.modules if "lightning_nanguard." in name)[:2])
"""


@pytest.mark.parametrize(
    ("package", "setting", "outcome"),
    [("lightning.pytorch", "1", "skipped"), ("pytorch_lightning", "options.yaml", "stopped")],
)
@pytest.mark.long
def test_environment_variable_guards_an_untouched_script(package, setting, outcome):
    Path("options.yaml").write_text("action: stop")
    result = run_python("-c", UNTOUCHED_SCRIPT.format(package=package), env={"NANGUARD": setting})
    assert result.stderr.count(f"NaNGuard is on (NANGUARD={setting}).") == 1
    assert result.stdout.startswith("True")
    assert outcomes() == [outcome]


@pytest.mark.long
def test_installing_enables_and_imports_nothing():
    result = run_python("-c", UNTOUCHED_SCRIPT.format(package="lightning.pytorch"))
    assert result.stdout.strip() == "False ['lightning_nanguard.environment']"


@pytest.mark.long
def test_importing_the_guard_loads_no_plotting_library():
    code = "import sys, lightning; before = set(sys.modules); from lightning_nanguard import *\n"
    assert (
        run_python("-c", code + "print([m for m in set(sys.modules) - before if 'matplotlib' in m])").stdout == "[]\n"
    )


@pytest.mark.parametrize("setting", ["0", "", " "])
def test_zero_or_empty_means_off(setting, monkeypatch):
    monkeypatch.setenv("NANGUARD", setting)
    assert not any(isinstance(callback, NaNGuard) for callback in fit(Net(), make_batches(1)).callbacks)


def test_guard_in_code_wins(monkeypatch, caplog):
    monkeypatch.setenv("NANGUARD", "1")
    guard = NaNGuard(action="stop")
    assert fit(Net(), make_batches(4, [1]), guard).callbacks == [guard]
    assert outcomes() == ["stopped"]
    assert "is on" not in caplog.text


def test_shared_callback_list_and_a_resume_into_code(monkeypatch):
    monkeypatch.setenv("NANGUARD", "1")
    shared = [L.Callback()]
    L.Trainer(**QUIET, callbacks=shared)
    trainer = L.Trainer(**QUIET, callbacks=shared, max_epochs=1, accelerator="cpu")
    trainer.fit(Net(), loader(make_batches(3, [1])))
    trainer.save_checkpoint("run.ckpt")
    guard = NaNGuard()
    fit(Net(), make_batches(3), guard, ckpt_path="run.ckpt", max_epochs=2)
    assert len(guard.incidents) == 1


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode(),
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-be"),
        f"# réglages\n---\n{CLEAN}".encode(),
        CLEAN.encode("utf-32"),
        b"action: Skip  # note\nrollback_lr_factor: 1e-1\npatience: '10'\nspikes: yes\ndiagnose: off",
        b'{"action": "SKIP", "rollback_lr_factor": "0.1", "patience": 010, "spikes": "On", "diagnose": "no"}',
        CLEAN.encode() + b"dirpath:\nsnapshot_memory_gb: None\nsnapshot_every: 1e2",
        CLEAN.replace(": ", ":\t").replace("\n", "\t\n").encode(),
    ],
)
def test_options_file_as_people_save_it(data):
    Path("options.yaml").write_bytes(data)
    assert read_options("options.yaml") == EXPECTED


@pytest.mark.parametrize("text", ["", "\n", "# nothing yet\n", "---\n", "{}"])
def test_empty_options_file(text):
    Path("options.yaml").write_text(text)
    assert read_options("options.yaml") == Options()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "No such file"),
        ("patiense: 3", "Did you mean 'patience'"),
        ("action: skip\naction: stop", "'action' appears twice"),
        ("patience: many", "`patience` must be an integer"),
        ("patience: 2.5", "`patience` must be an integer"),
        ("- action", "flat mapping"),
        ("action=skip", "flat mapping"),
        ("nanguard:\n  action: skip", "flat mapping"),
        ("a: &a x\nb: *a", "flat mapping"),
        ("a: " + "[" * 5000, "flat mapping"),
        ("action: !!python/name:os.system ''", "could not determine a constructor"),
        ("action: 'skip", "quoted scalar"),
        ("#" * 70000, "larger than 64 KiB"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_options_file_names_the_file_and_the_cause(text, cause):
    if text is not None:
        Path("options.yaml").write_text(text)
    with pytest.raises(ValueError, match=rf"'options\.yaml'.*{cause}"):
        read_options("options.yaml")


def test_options_file_in_a_legacy_code_page_is_refused():
    Path("options.yaml").write_bytes(f"# réglages\n{CLEAN}".encode("cp1252"))
    with pytest.raises(ValueError, match="Save it as UTF-8"):
        read_options("options.yaml")


@pytest.mark.parametrize("text", ["[precision, Rows]", "\n  - rows\n  - precision", "rows, precision"])
def test_repairs_in_the_options_file(text):
    Path("options.yaml").write_text(f"repair: {text}\npatience: 3")
    assert read_options("options.yaml") == Options(repair=["rows", "precision"], patience=3)


def test_repairs_from_lightning_cli_and_hydra():
    parser = jsonargparse.ArgumentParser(exit_on_error=False)
    parser.add_argument("--guard", type=NaNGuard)
    from_cli = parser.instantiate_classes(parser.parse_args(["--guard=NaNGuard", "--guard.repair=[rows]"])).guard
    from_hydra = hydra.utils.instantiate({"_target_": "lightning_nanguard.NaNGuard", "repair": ["rows"]})
    assert from_cli._options == from_hydra._options == Options(repair=["rows"])
