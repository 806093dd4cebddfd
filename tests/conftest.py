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


def pytest_unconfigure():
    logging.disable()  # each LoopGuard that had an incident would print its summary as the process ends


@pytest.fixture(params=ACCELERATORS)
def accelerator(request):
    return request.param


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
