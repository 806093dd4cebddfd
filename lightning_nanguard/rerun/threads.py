"""Keeping a replay on one thread. A dispatch mode sees no other, and ``nn.DataParallel`` would start some."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import nn
from torch.nn.parallel import parallel_apply

from lightning_nanguard._compat.patching import patched
from lightning_nanguard.base.model import ModelIndex


def stay_on_this_thread(model: ModelIndex, stack: ExitStack) -> None:
    """Make each ``nn.DataParallel`` run its replicas one after another, until the stack is closed."""
    for wrapper in model.threaded_wrappers:
        if type(wrapper).forward is nn.DataParallel.forward:
            stack.enter_context(patched(wrapper, parallel_apply=partial(_in_turn, wrapper, model.module_names, stack)))
        else:  # there is no telling how a subclass starts its threads
            stack.enter_context(patched(wrapper, forward=wrapper.module))


def _in_turn(
    wrapper: Any, names: dict[int, str], stack: ExitStack, replicas: Sequence[nn.Module], inputs: Any, kwargs: Any
) -> list[Any]:
    """Run each replica on its own device and share of the batch, under the names of the model's own modules."""
    outputs = []
    for replica, args, keywords, device in zip(replicas, inputs, kwargs, wrapper.device_ids, strict=False):
        for copy, module in zip(replica.modules(), wrapper.module.modules(), strict=False):
            names[id(copy)] = names[id(module)]
            stack.callback(_forget, names, copy)
        outputs += parallel_apply([replica], [args], [keywords], [device])  # it starts no thread for only one
    return outputs


def _forget(names: dict[int, str], copy: nn.Module) -> None:
    names.pop(id(copy), None)
