"""Optimizers such as LBFGS move the weights before the guard sees a gradient, so a skip needs a copy."""

import inspect
from collections.abc import Callable

from torch.optim import SGD, Adam, AdamW, Optimizer, RMSprop

from lightning_nanguard._compat.torch import version_of
from lightning_nanguard.model import parameters_of
from lightning_nanguard.recovery.copies import OptimizerCopy, Vault, bring_back

_STANDARD = frozenset({Adam, AdamW, RMSprop, SGD})


class EarlyMovers:
    """Knows them by a required ``closure`` argument, or by having seen a weight change early."""

    def __init__(self) -> None:
        self._moves_early: dict[int, bool] = {}
        self._version = 0

    @staticmethod
    def never_moves_early(optimizer: Optimizer) -> bool:
        return type(optimizer) in _STANDARD

    def before_step(self, optimizer: Optimizer) -> Callable[[], None] | None:
        """Return a function that takes the step back, if this optimizer needs one."""
        if id(optimizer) not in self._moves_early:
            closure = inspect.signature(type(optimizer).step).parameters.get("closure")
            self._moves_early[id(optimizer)] = closure is not None and closure.default is inspect.Parameter.empty
        self._version = _first_version(optimizer)
        if not self._moves_early[id(optimizer)]:
            return None
        vault = Vault(on_host=False)
        weights, state = vault.keep(parameters_of(optimizer)), OptimizerCopy([optimizer], vault)

        def take_back() -> None:
            bring_back(weights)
            state.restore()

        return take_back

    def before_closure(self, optimizer: Optimizer) -> None:
        if _first_version(optimizer) != self._version:
            self._moves_early[id(optimizer)] = True


def _first_version(optimizer: Optimizer) -> int:
    parameters = optimizer.param_groups[0]["params"]
    return version_of(parameters[0]) if parameters else 0
