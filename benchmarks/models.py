"""The models that the benchmarks and the pretrained tests use."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def blocks(count: int, width: int) -> nn.Module:
    return nn.Sequential(*(layer for _ in range(count) for layer in (nn.Linear(width, width), nn.LayerNorm(width))))


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        projection = [nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)]
        self.downsample = nn.Sequential(*projection if stride > 1 else [])

    def forward(self, x: Tensor) -> Tensor:
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_())) + self.downsample(x)).relu_()


class ResNet18(nn.Module):
    """With timm's parameter names, so that its weights load without torchvision."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(Residual(max(64, width // 2), width), Residual(width, width)) for width in (64, 128, 256, 512)
        )
        self.fc = nn.Linear(512, 1000)

    def forward(self, x: Tensor) -> Tensor:
        x = F.max_pool2d(self.bn1(self.conv1(x)).relu_(), 3, 2, 1)
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))


class Planted(nn.Module):
    """Follows a layer, and fails on the rows whose gate is -1 (forward) or 0 (backward)."""

    gate: Tensor

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor) -> Tensor:
        x = self.layer(x)
        energy = (1 + x.square().mean(-1, keepdim=True)) * self.gate.view(-1, *[1] * (x.dim() - 1))
        return x + 1e-3 * energy.sqrt()  # culprit


class Workload(NamedTuple):
    model: nn.Module
    loss_fn: Callable[[Any], Tensor]
    batch: dict[str, Tensor]
    planted_in: str

    def spoiled(self, gate: float, row: int = 2) -> dict[str, Tensor]:
        gates = self.batch["gate"].clone()
        gates[row] = gate
        return self.batch | {"gate": gates}


def _plant(model: nn.Module, name: str, loss: Callable[[Any], Tensor], batch: dict, device: torch.device) -> Workload:
    parent, _, key = name.rpartition(".")
    planted = Planted(model.get_submodule(name))
    setattr(model.get_submodule(parent), key, planted)

    def loss_fn(batch: Any) -> Tensor:
        planted.gate = batch["gate"]
        return loss(batch)

    batch["gate"] = torch.ones(len(batch["x"]))
    return Workload(model.to(device).train(), loss_fn, {key: value.to(device) for key, value in batch.items()}, name)


def small_mlp(device: torch.device) -> Workload:
    model = blocks(2, 8)
    return _plant(model, "2", lambda b: model(b["x"]).square().mean(), {"x": torch.randn(4, 8)}, device)


def resnet18(device: torch.device, rows: int = 32) -> Workload:
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    model = ResNet18()
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    batch = {"x": torch.randn(rows, 3, 224, 224), "y": torch.randint(1000, (rows,))}
    return _plant(model, "layer2.1.conv1", lambda b: F.cross_entropy(model(b["x"]), b["y"]), batch, device)


def distilgpt2(device: torch.device, rows: int = 4, tokens: int = 128) -> Workload:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    batch = {"x": torch.randint(50000, (rows, tokens))}
    return _plant(model, "transformer.h.2.mlp.c_fc", lambda b: model(b["x"], labels=b["x"]).loss, batch, device)
