import contextlib
import gc
import importlib
import logging
import os
import re

import pytest
import torch

torch.set_num_threads(1)
os.environ.pop("NANGUARD", None)
os.environ["OMP_NUM_THREADS"] = "1"
for name in ("lightning", "lightning.pytorch", "lightning.fabric", "pytorch_lightning"):
    logging.getLogger(name).setLevel(logging.ERROR)

ACCELERATORS = ["cpu"] + ["cuda"] * torch.cuda.is_available() + ["mps"] * torch.backends.mps.is_available()


def freeze_libraries():
    """Hide the libraries' millions of objects from each search of the heap, which `watch` and patches make."""
    for name in ("lightning", "pytorch_lightning", "torch._dynamo", "transformers.trainer"):
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    gc.freeze()


freeze_libraries()


def pytest_addoption(parser):
    parser.addoption("--simulated", action="store_true", help="use the simulated device as the only accelerator")


def pytest_configure(config):
    if config.getoption("simulated"):
        importlib.import_module("tests.support.simulated_device")
        os.environ["ACCELERATE_TORCH_DEVICE"] = "sim:0"
        ACCELERATORS[:] = ["sim"]


def pytest_generate_tests(metafunc):
    if "accelerator" in metafunc.fixturenames:
        metafunc.parametrize("accelerator", ACCELERATORS)


def pytest_unconfigure():
    logging.disable()  # each LoopGuard that had an incident would print its summary as the process ends


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def no_unexpected_trouble(request, tmp_path):
    """Fail a test in which the guard says that it "could not" do something, also on another rank."""
    said, logger = [], logging.getLogger("lightning_nanguard")

    def note(record):
        said.append(record.getMessage())
        return True

    logger.addFilter(note)
    yield
    logger.removeFilter(note)
    said += [path.read_text() for path in tmp_path.glob("error-*.txt")]
    expected = tuple(task for mark in request.node.iter_markers("could_not") for task in mark.args)
    troubles = re.findall(r"NaNGuard (?:on rank \d+ )?could not (.*)", "\n".join(said))
    assert not [trouble for trouble in troubles if not trouble.startswith(expected)]


@pytest.fixture
def no_other_writers():
    """Close the TensorBoard writers that earlier tests left open, which ``watch`` would take for the loop's."""
    for writer in [thing for thing in gc.get_objects() if type(thing).__name__ == "SummaryWriter"]:
        writer.close()
