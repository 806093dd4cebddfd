"""The learning rates across a rollback: rewinding schedulers, and ``rollback_lr_factor``."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lightning_nanguard.recovery.copies import Vault, bring_back, settings_of


class RateFactor:
    """Multiplies the learning rates, and steps aside for schedulers, which would overwrite or compound it."""

    def __init__(self) -> None:
        self.value = 1.0
        self._applied: dict[int, tuple[dict[str, Any], float, float]] = {}

    def apply(self, optimizers: Sequence[Optimizer]) -> None:
        if self.value == 1.0:
            return
        self.lift()
        for group in _groups(optimizers):
            base = float(group["lr"])
            _set_rate(group, base * self.value)
            self._applied[id(group)] = (group, base, float(group["lr"]))

    def lift(self) -> None:
        for group, base, scaled in self._applied.values():
            if float(group["lr"]) == scaled:  # else someone has set a rate of their own
                _set_rate(group, base)
        self._applied.clear()

    @contextmanager
    def lifted(self, optimizers: Sequence[Optimizer]) -> Iterator[None]:
        was_applied = bool(self._applied)
        self.lift()
        try:
            yield
        finally:
            if was_applied:
                self.apply(optimizers)


class SchedulerCopy:
    """Step schedulers go back with the weights. Epoch schedulers stay with the epoch, which moves on."""

    def __init__(self, schedulers: Sequence[tuple[Any, bool]], vault: Vault) -> None:
        self._states = {
            id(scheduler): (scheduler, vault.keep(scheduler.state_dict()))
            for scheduler, _ in schedulers
            if hasattr(scheduler, "state_dict")
        }

    def plan_restore(self, schedulers: Sequence[tuple[Any, bool]]) -> Callable[[], None]:
        """Note what has to survive. Call the result after the optimizers are restored."""
        rewound, epochs, rates = [], [], []
        stepping = {id(getattr(scheduler, "optimizer", None)) for scheduler, by_step in schedulers if by_step}
        for scheduler, by_step in schedulers:
            can_catch_up = hasattr(scheduler, "last_epoch") and not isinstance(scheduler, ReduceLROnPlateau)
            if id(scheduler) in self._states and (by_step or can_catch_up):
                rewound.append(self._states[id(scheduler)])
                if not by_step:
                    epochs.append((scheduler, scheduler.last_epoch))
            elif hasattr(scheduler, "optimizer") and id(scheduler.optimizer) not in stepping:
                rates += [(group, float(group["lr"])) for group in _groups([scheduler.optimizer])]

        def restore() -> None:
            for scheduler, state in rewound:
                scheduler.load_state_dict(_with_later_groups(bring_back(state), scheduler.state_dict()))
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # torch expects an optimizer step before each of these
                for scheduler, last_epoch in epochs:
                    for _ in range(last_epoch - scheduler.last_epoch):
                        scheduler.step()
            for group, rate in rates:
                if math.isfinite(rate):
                    _set_rate(group, rate)

        return restore


def hold_schedulers(schedulers: Sequence[Any]) -> Callable[[], None]:
    """Return a function that takes back the steps which these schedulers make from now on."""
    vault = Vault(on_host=False)
    states = [vault.keep(scheduler.state_dict()) for scheduler in schedulers]
    groups = _groups([scheduler.optimizer for scheduler in schedulers])
    settings = vault.keep(settings_of(groups))

    def rewind() -> None:
        for scheduler, state in zip(schedulers, states, strict=True):
            scheduler.load_state_dict(bring_back(state))
        for group, values in zip(groups, bring_back(settings), strict=True):
            group.update(values)

    return rewind


def _with_later_groups(saved: dict[str, Any], current: dict[str, Any]) -> dict[str, Any]:
    """Parameter groups that were added since the snapshot stay, so their entries in each list must too."""
    groups_then, groups_now = (len(state.get("base_lrs", ())) for state in (saved, current))
    lengths = {
        key: (len(value), len(current.get(key) or ())) for key, value in saved.items() if isinstance(value, list)
    }
    grown = [key for key in lengths if groups_then < groups_now and lengths[key] == (groups_then, groups_now)]
    return saved | {key: saved[key] + current[key][groups_then:] for key in grown}


def _groups(optimizers: Sequence[Optimizer]) -> list[dict[str, Any]]:
    return [group for optimizer in optimizers for group in optimizer.param_groups if group.get("lr") is not None]


def _set_rate(group: dict[str, Any], rate: float) -> None:
    if isinstance(group["lr"], Tensor):
        group["lr"].fill_(rate)
    else:
        group["lr"] = rate
