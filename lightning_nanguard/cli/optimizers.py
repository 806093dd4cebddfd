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
from lightning_nanguard.engine import session
from lightning_nanguard.options import Options

if TYPE_CHECKING:
    from lightning_nanguard.adapters.watch.listener import Listener

MAX_WATCHES = 100
"""Each costs a search through the live objects."""
MAX_RETURNS = 2
_LIGHTNING = ("lightning.pytorch.", "pytorch_lightning.")


class ScriptOptimizers(ExitStack):
    """Keeps one watch on the newest optimizers. An older one that steps again joins them."""

    def __init__(self, options: Options, trace: bool) -> None:
        super().__init__()
        self.options, self.trace, self._process = options, trace, os.getpid()
        self._listener: Listener | None = None
        self._set_aside: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._watches = self._returns = self._steps = 0
        self._guards_before, self._has_given_up = session.guards_made, False
        self.push(self._close)
        self.enter_context(wrapped_everywhere(Optimizer, "__init__", self._on_new))
        self.callback(register_optimizer_step_pre_hook(self._on_step).remove)

    @property
    def has_guarded(self) -> bool:
        steps = self._steps + (0 if self._listener is None else self._listener.ledger.steps)
        return steps > 0 or session.guards_made > self._guards_before + self._watches

    def _on_new(self, original: Callable[..., None], optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        listener = self._listener
        callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
        is_inner = listener is not None and listener.is_busy and not listener.is_closed
        if is_inner or os.getpid() != self._process or any(name.startswith(_LIGHTNING) for name in callers):
            return
        if listener is None or listener.is_closed:
            self._watch([optimizer])
        elif listener.adapter is None:  # nothing has trained yet
            self._watch([*listener.optimizers, optimizer])
        elif self._watches < MAX_WATCHES and self._returns < MAX_RETURNS:
            self._set_aside.update(listener.optimizers)
            self._watch([optimizer])
        elif not self._has_given_up:
            self._has_given_up = True
            print("nanguard: the script keeps making optimizers, and further ones are not guarded.", file=sys.stderr)

    def _on_step(self, optimizer: Optimizer, *_: Any) -> None:
        if optimizer in self._set_aside and self._listener is not None and not self._listener.is_busy:
            self._set_aside.remove(optimizer)
            self._returns += 1
            self._watch([optimizer, *self._listener.optimizers])

    def _watch(self, optimizers: list[Optimizer]) -> None:
        from lightning_nanguard.adapters.watch.listener import Listener
        from lightning_nanguard.ledger import Ledger

        self._close(None)
        self._watches += 1
        self._listener = Listener(None, optimizers, self.options, Ledger(), do_nothing, self.trace)

    def _close(self, error_type: type | None, *_: Any) -> None:
        listener, self._listener = self._listener, None
        if listener is not None:
            self._steps += listener.ledger.steps
            listener.close(has_returned=error_type in (None, SystemExit))
