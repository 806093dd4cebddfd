"""The code blocks of the README and the docs run, and their links lead somewhere."""

import re
from pathlib import Path

import hydra
import jsonargparse
import lightning as L
import pytest
import yaml

from lightning_nanguard import NaNGuard
from lightning_nanguard.base.options_file import read_options
from lightning_nanguard.options import Options
from tests.support.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_python_blocks_run(page, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    scope = {}
    for block in blocks(page, "python"):
        exec(compile(block, page.name, "exec"), scope)
    assert any("lightning_nanguard" in getattr(value, "__module__", "") for value in scope.values() if callable(value))


def test_yaml_blocks_make_a_guard():
    cli, hydra_config, flat = blocks(ROOT / "docs" / "options.md", "yaml")
    parser = jsonargparse.ArgumentParser(exit_on_error=False)
    parser.add_argument("--trainer.callbacks", type=list[L.Callback])
    assert parser.instantiate_classes(parser.parse_string(cli)).trainer.callbacks[0]._options.action == "skip"
    trainer = hydra.utils.instantiate(yaml.safe_load(hydra_config)["trainer"], _convert_="all")
    assert isinstance(trainer.callbacks[0], NaNGuard)
    Path("options.yaml").write_text(flat)
    assert read_options("options.yaml") == Options(rollback_lr_factor=0.5, spikes=True)


def test_options_page_has_each_default():
    page = (ROOT / "docs" / "options.md").read_text()
    for name, default in vars(Options()).items():
        assert f"| `{name}` | `{default!r}` |".replace("'", '"') in page


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_make_targets_exist(page):
    for target in re.findall(r"\]\(([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target
    for target in re.findall(r"(?:`|^)make ([a-z-]+)", page.read_text(), re.MULTILINE):
        assert f"\n{target}:" in (ROOT / "Makefile").read_text()
