"""Optimizers such as LBFGS move the weights before the guard sees a gradient, so a skip needs a copy."""

import inspect

from torch.optim import SGD, Adam, AdamW, Optimizer, RMSprop

from lightning_nanguard._compat.torch import version_of
from lightning_nanguard.base.model import parameters_of
from lightning_nanguard.base.saved import restore_all
from lightning_nanguard.state.copies import SavedOptimizers, SavedTensors, Vault

_STANDARD = frozenset({Adam, AdamW, RMSprop, SGD})


class SavedStep:
    """An optimizer's weights and state, copied where they are."""

    def __init__(self, optimizer: Optimizer) -> None:
        vault = Vault(on_host=False)
        self._weights, self._state = SavedTensors(parameters_of(optimizer), vault), SavedOptimizers([optimizer], vault)

    def restore(self) -> None:
        restore_all([self._weights, self._state])


class EarlyMovers:
    """Recognises such optimizers: by a required ``closure`` argument, or by having seen a weight change early."""

    def __init__(self) -> None:
        self._moves_early: dict[int, bool] = {}
        self._version = 0

    @staticmethod
    def may_move_early(optimizer: Optimizer) -> bool:
        return type(optimizer) not in _STANDARD

    def before_step(self, optimizer: Optimizer) -> SavedStep | None:
        """Save what the step will change, if this optimizer needs that."""
        if id(optimizer) not in self._moves_early:
            closure = inspect.signature(type(optimizer).step).parameters.get("closure")
            self._moves_early[id(optimizer)] = closure is not None and closure.default is inspect.Parameter.empty
        self._version = _first_version(optimizer)
        return SavedStep(optimizer) if self._moves_early[id(optimizer)] else None

    def before_closure(self, optimizer: Optimizer) -> None:
        """Note whether the optimizer has changed a weight since its step began."""
        if _first_version(optimizer) != self._version:
            self._moves_early[id(optimizer)] = True


def _first_version(optimizer: Optimizer) -> int:
    return next((version_of(parameter) for group in optimizer.param_groups for parameter in group["params"]), 0)
