"""Watching the optimizers that a script makes, unless a framework's own guard takes them over."""

import os
import sys
import traceback
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lightning_nanguard._compat.patching import do_nothing, wrapped_everywhere
from lightning_nanguard.engine import claims
from lightning_nanguard.options import Options

if TYPE_CHECKING:
    from lightning_nanguard.hosts.watched.watcher import Watcher

MAX_WATCHES = 100
"""Each costs a search through the live objects."""
MAX_RETURNS = 2
_LIGHTNING = ("lightning.pytorch.", "pytorch_lightning.")


class OptimizerWatch(ExitStack):
    """Keeps one watch on the newest optimizers. An older one that steps again joins them."""

    def __init__(self, options: Options, trace: bool) -> None:
        super().__init__()
        self.options, self.trace, self._process = options, trace, os.getpid()
        self._watcher: Watcher | None = None
        self._set_aside: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._watches = self._returns = self._steps = 0
        self._guards_before, self._has_given_up = claims.guards_made, False
        self.push(self._close)
        self.enter_context(wrapped_everywhere(Optimizer, "__init__", self._on_new))
        self.callback(register_optimizer_step_pre_hook(self._on_step).remove)

    @property
    def has_guarded(self) -> bool:
        steps = self._steps + (0 if self._watcher is None else self._watcher.ledger.steps)
        return steps > 0 or claims.guards_made > self._guards_before + self._watches

    def _on_new(self, original: Callable[..., None], optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        watcher = self._watcher
        callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
        is_inner = watcher is not None and watcher.is_busy and not watcher.is_closed
        if is_inner or os.getpid() != self._process or any(name.startswith(_LIGHTNING) for name in callers):
            return
        if watcher is None or watcher.is_closed:
            self._watch([optimizer])
        elif watcher.driver is None:  # nothing has trained yet
            self._watch([*watcher.optimizers, optimizer])
        elif self._watches < MAX_WATCHES and self._returns < MAX_RETURNS:
            self._set_aside.update(watcher.optimizers)
            self._watch([optimizer])
        elif not self._has_given_up:
            self._has_given_up = True
            print("nanguard: the script keeps making optimizers, and further ones are not guarded.", file=sys.stderr)

    def _on_step(self, optimizer: Optimizer, *_: Any) -> None:
        if optimizer in self._set_aside and self._watcher is not None and not self._watcher.is_busy:
            self._set_aside.remove(optimizer)
            self._returns += 1
            self._watch([optimizer, *self._watcher.optimizers])

    def _watch(self, optimizers: list[Optimizer]) -> None:
        from lightning_nanguard.hosts.watched.watcher import Watcher
        from lightning_nanguard.ledger import Ledger

        self._close(None)
        self._watches += 1
        self._watcher = Watcher(None, optimizers, self.options, Ledger(), do_nothing, self.trace)

    def _close(self, error_type: type | None, *_: Any) -> None:
        watcher, self._watcher = self._watcher, None
        if watcher is not None:
            self._steps += watcher.ledger.steps
            watcher.close(has_returned=error_type in (None, SystemExit))
