"""Each kind of package installs into a clean environment and does the main job outside the checkout."""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest
import torch

from tests.support.helpers import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


def run(*command, **kwargs):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True, **kwargs)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout + result.stderr


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    dist = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", dist, ROOT)
    return {"wheel": next(dist.glob("*.whl")), "sdist": next(dist.glob("*.tar.gz")), "git": f"git+{ROOT.as_uri()}"}


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_package_does_the_main_job(kind, sources):
    venv.create("env", with_pip=True)
    python = Path("env/bin/python").absolute()
    run(python, "-m", "pip", "install", f"torch=={torch.__version__.partition('+')[0]}")
    run(python, "-m", "pip", "install", sources[kind])
    shutil.copy(ROOT / "examples" / "quick_start.py", ".")
    assert "log, in the forward pass" in run(python, "quick_start.py")
    assert "2 incidents" in run("env/bin/nanguard", "report", "lightning_logs")
    assert list(Path("env").glob("lib/*/site-packages/lightning_nanguard/py.typed"))
    shutil.rmtree("env")
