import contextlib
import gc
import importlib
import logging
import os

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
