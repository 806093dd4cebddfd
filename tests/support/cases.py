"""Loading and training the files in cases/."""

import importlib.util
import sys

import torch

from lightning_nanguard import NonFiniteError
from tests.support.helpers import make_trainer


def load_case(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    case = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(case)
    return case


def tensors(model, optimizers=()):
    found = dict([*model.named_parameters(), *model.named_buffers()])
    for i, optimizer in enumerate(optimizers):
        for j, state in optimizer.state_dict()["state"].items():
            found |= {f"optimizer{i}.{j}.{key}": value for key, value in state.items() if hasattr(value, "shape")}
    return {name: tensor.detach().to_dense().cpu().clone() for name, tensor in found.items()}


def train(case, *guard, **overrides):
    model, loader, kwargs = case.build()
    before, gave_up = tensors(model), False
    for plugin in kwargs.get("plugins", ()):  # a case that has a scaler makes it for the CPU
        plugin.device = overrides.get("accelerator", "cpu")
        plugin.scaler = torch.amp.GradScaler(plugin.device, plugin.scaler.get_scale())
    trainer = make_trainer(*kwargs.pop("callbacks", []), *guard, **kwargs | overrides)
    try:
        trainer.fit(model, loader)
    except NonFiniteError:
        gave_up = True
    return before, tensors(model, trainer.optimizers), gave_up
