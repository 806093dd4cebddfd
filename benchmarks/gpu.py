"""Time the guard on a GPU, and run the tests that use one: ``python -m benchmarks.gpu [timing] [tests]``.

Nothing is installed or downloaded: the models are ResNet-50 and GPT-2 small with random weights. Without a GPU the
same code runs on a small share of the work.
"""

import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel, ResNetConfig, ResNetForImageClassification

from benchmarks.overhead import Module, adamw, added, side_by_side
from benchmarks.timing import DEVICE, Row, cost, duration, run_suites

IS_FULL_SIZE = DEVICE.type == "cuda"
TESTS = ("tests/device", "tests/test_promises.py", "tests/test_cases.py")


def resnet50() -> tuple[str, nn.Module, dict[str, Any]]:
    rows, size = (128, 224) if IS_FULL_SIZE else (2, 32)
    batch = {"pixel_values": torch.randn(rows, 3, size, size), "labels": torch.randint(1000, (rows,))}
    return (
        f"ResNet-50, {rows} images of {size} pixels",
        ResNetForImageClassification(ResNetConfig(num_labels=1000)),
        batch,
    )


def gpt2_small() -> tuple[str, nn.Module, dict[str, Any]]:
    rows, tokens, layers = (8, 1024, 12) if IS_FULL_SIZE else (1, 8, 1)
    ids = torch.randint(50000, (rows, tokens))
    name = f"GPT-2 of {layers} layers, {rows} by {tokens} tokens"
    return name, GPT2LMHeadModel(GPT2Config(n_layer=layers)), {"input_ids": ids, "labels": ids}


def random_models() -> Iterator[Row]:
    rounds, steps, precision = (12, 8, "bf16-mixed") if IS_FULL_SIZE else (5, 1, "32-true")
    for make in (resnet50, gpt2_small):
        name, model, batch = make()
        batch = {key: value.to(DEVICE) for key, value in batch.items()}
        module = Module(model, lambda batch, model=model: model(**batch).loss, adamw)
        times = side_by_side(module, batch, ["floor", "hand"], rounds, steps, precision=precision)
        row = cost(name, added(times, "guard"), times["plain"], 0.01 if IS_FULL_SIZE else None)
        yield row if IS_FULL_SIZE else row._replace(holds=True)
        floor, hand = (duration(statistics.median(added(times, other))) for other in ("floor", "hand"))
        yield Row(f"{name}, without the guard", f"{floor} for the floor, {hand} for the hand-written check")


def timing() -> bool:
    return all(row.holds for row in run_suites([random_models]))


def tests() -> bool:
    command = [sys.executable, "-m", "pytest", *TESTS, "-k", "cuda", "--numprocesses", "auto", "--maxprocesses", "12"]
    return subprocess.run(command, cwd=Path(__file__).parent.parent).returncode == 0


def main(names: list[str]) -> int:
    parts = {"timing": timing, "tests": tests}  # the timing comes first, while nothing else has used the GPU
    if not parts.keys() >= set(names):
        sys.exit(f"The parts are: {' '.join(parts)}")
    results = [part() for name, part in parts.items() if name in names or not names]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
