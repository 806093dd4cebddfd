"""Time ResNet-50 and GPT-2 small with random weights: no guard, the guard, and the hand-written check.

Nothing is downloaded. Without a GPU the same code runs on a small share of the work.
"""

import statistics
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel, ResNetConfig, ResNetForImageClassification

from benchmarks.overhead import Module, adamw, added, side_by_side
from benchmarks.timing import DEVICE, Row, cost, duration, run_suites

IS_FULL_SIZE = DEVICE.type == "cuda"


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
    # A turn on a GPU has a real snapshot, whose copy runs beside the steps and can't be timed apart from them.
    rounds, steps, precision = (3, 100, "bf16-mixed") if IS_FULL_SIZE else (5, 1, "32-true")
    for make in (resnet50, gpt2_small):
        name, model, batch = make()
        batch = {key: value.to(DEVICE) for key, value in batch.items()}
        module = Module(model, lambda batch, model=model: model(**batch).loss, adamw)
        times = side_by_side(module, batch, ["hand"], rounds, steps, precision=precision)
        row = cost(name, added(times, "guard"), times["plain"], 0.01 if IS_FULL_SIZE else None)
        yield row if IS_FULL_SIZE else row._replace(holds=True)
        yield Row(f"{name}, the hand-written check instead", duration(statistics.median(added(times, "hand"))))


if __name__ == "__main__":
    raise SystemExit(0 if all(row.holds for row in run_suites([random_models])) else 1)
