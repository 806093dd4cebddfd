"""Replaying with a plain implementation, or in float32, to see which switch cures a step."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from lightning_nanguard._compat.patching import wrapped
from lightning_nanguard.base.precision import in_float32
from lightning_nanguard.rerun.replay import Request
from lightning_nanguard.rerun.replayer import Replayer
from lightning_nanguard.rerun.scene import Scene


class Switch(NamedTuple):
    """A setting that makes torch use a plainer implementation."""

    code: str
    """What the user writes."""
    ops: tuple[str, ...]
    """Parts of the names of the ops that it changes."""
    applied: Callable[[], AbstractContextManager[Any]]
    needs_cuda: bool = False


@contextmanager
def _set(read: Callable[[], Any], write: Callable[[Any], Any], value: Any) -> Iterator[None]:
    before = read()
    write(value)
    try:
        yield
    finally:
        write(before)


def _off(owner: Any, name: str) -> AbstractContextManager[None]:
    return _set(partial(getattr, owner, name), partial(setattr, owner, name), False)


_backends = torch.backends
SWITCHES = (
    Switch(
        "torch.nn.attention.sdpa_kernel(SDPBackend.MATH)",
        ("scaled_dot_product",),
        partial(sdpa_kernel, SDPBackend.MATH),
    ),
    Switch(
        "torch.backends.mha.set_fastpath_enabled(False)",
        ("transformer_encoder_layer", "native_multi_head_attention"),
        partial(_set, _backends.mha.get_fastpath_enabled, _backends.mha.set_fastpath_enabled, False),
    ),
    Switch(
        'torch.set_float32_matmul_precision("highest")',
        ("mm",),
        partial(_set, torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "highest"),
        needs_cuda=True,
    ),
    Switch(
        "torch.backends.cudnn.allow_tf32 = False", ("conv", "cudnn"), partial(_off, _backends.cudnn, "allow_tf32"), True
    ),
    Switch("torch.backends.cudnn.enabled = False", ("conv", "cudnn"), partial(_off, _backends.cudnn, "enabled"), True),
)


def find_switch(replayer: Replayer, op_names: frozenset[str], module: str | None) -> tuple[Switch, str | None] | None:
    """Return a switch with which a step that ran these ops is finite, and the smallest module that needs it."""
    on_cuda = replayer.scene.model.device.type == "cuda"
    for number, switch in enumerate(SWITCHES):
        is_used = any(part in name for part in switch.ops for name in op_names) and (on_cuda or not switch.needs_cuda)
        if is_used and replayer.run(Request(change=partial(_switched, number, None))).passed:
            return switch, _smallest_module(replayer, partial(_switched, number), module)
    return None


def passes_in_float32(replayer: Replayer) -> bool:
    """Say whether the step is finite with the whole model in float32."""
    model = replayer.scene.model
    return model.root is not None and not model.is_sharded and replayer.run(Request(change=_all_in_float32)).passed


def _smallest_module(replayer: Replayer, change: Callable[..., Any], name: str | None) -> str | None:
    """Climb from the culprit's module to the first one in which alone a change cures the step."""
    while name and not replayer.run(Request(change=partial(change, name))).passed:
        name = name.rpartition(".")[0]
    return name or None


def _switched(number: int, name: str | None, scene: Scene) -> AbstractContextManager[Any]:
    applied, model = SWITCHES[number].applied, scene.model
    module = next((module for module in model.modules if model.module_names[id(module)] == name), None)
    if module is None:
        return applied()

    def forward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with applied():
            return original(*args, **kwargs)

    return wrapped(module, "forward", forward)


def _all_in_float32(scene: Scene) -> AbstractContextManager[Any]:
    # The root's children too, for a step that calls them itself.
    return in_float32(scene.model, {name: True for name in scene.model.module_names.values() if "." not in name})
