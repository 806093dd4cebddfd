"""The guard that ``NANGUARD`` adds to a Trainer."""

import logging
from typing import Any

from typing_extensions import override

from lightning_nanguard.callback import NaNGuard
from lightning_nanguard.options import Options
from lightning_nanguard.options_file import read_options
from lightning_nanguard.reporting import console


class EnvironmentGuard(NaNGuard):
    """Steps aside for any other guard, which it can see only once the Trainer is set up."""

    def __init__(self, setting: str) -> None:
        options = Options() if setting.lower() in ("1", "true", "yes", "on") else read_options(setting)
        super().__init__(**vars(options))
        self._setting = setting
        self._is_chosen = False

    @property
    @override
    def state_key(self) -> str:
        # Until then the key must be unique, or the Trainer refuses two guards.
        return super().state_key if self._is_chosen else f"NaNGuard-{id(self)}"

    @override
    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        guards = [callback for callback in trainer.callbacks if isinstance(callback, NaNGuard)]
        winner = next((guard for guard in guards if not isinstance(guard, EnvironmentGuard)), guards[0])
        if winner is not self:
            self._is_chosen = False
            trainer.callbacks = [callback for callback in trainer.callbacks if callback is not self]
            return
        self._is_chosen = True
        super().setup(trainer, pl_module, stage)
        if stage == "fit" and trainer.is_global_zero:
            console.say(f"NaNGuard is on (NANGUARD={self._setting}).", logging.INFO)
