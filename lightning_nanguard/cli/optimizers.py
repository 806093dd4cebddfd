"""Watching the optimizers that a script makes, unless a framework's own guard takes them over."""

import os
import sys
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lightning_nanguard._compat.frames import is_called_by_lightning
from lightning_nanguard._compat.patching import do_nothing, wrapped_everywhere
from lightning_nanguard._compat.torch import running_node
from lightning_nanguard.adapters.watch.errors import speaks_of_nan
from lightning_nanguard.adapters.watch.inference import InferenceTrace
from lightning_nanguard.adapters.watch.listener import Listener
from lightning_nanguard.adapters.watch.patches import knowing_loaders
from lightning_nanguard.base.graphs import nodes_behind
from lightning_nanguard.engine import session
from lightning_nanguard.ledger import Ledger
from lightning_nanguard.options import Options
from lightning_nanguard.reporting import console
from lightning_nanguard.rerun.sandbox import is_replaying

MAX_WATCHES = 100
"""Each costs a search through the live objects."""
MAX_RETURNS = 2


class _ByHand(Optimizer):
    """Stands for an update that the script makes in its own way. Its step only has the gradients judged."""

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        pass


_BY_HAND = (
    "NaNGuard sees no torch.optim optimizer, so it guards less. After a bad backward pass it reports the cause and "
    "sets the gradients of these {} parameters to 0. The script's own update still runs, with its momentum and weight "
    "decay. Nothing is rolled back, and NaN from that update is not stopped."
)


class ScriptOptimizers(ExitStack):
    """Keeps one watch on the newest optimizers. An older one that steps again joins them."""

    def __init__(self, options: Options, trace: bool) -> None:
        super().__init__()
        self.options, self.trace, self._process = options, trace, os.getpid()
        self._newest: Callable[[], Listener | None] = do_nothing
        """A weak reference, so that the script can free its model."""
        self._ledger = Ledger()
        self._by_hand: _ByHand | None = None
        self._set_aside: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._watches = self._returns = self._steps = 0
        self._guards_before, self._has_given_up = session.guards_made, False
        self.enter_context(knowing_loaders())  # a loader may make its one iterator before there is an optimizer
        self.push(self._close)
        self.enter_context(wrapped_everywhere(Optimizer, "__init__", self._on_new))
        self.callback(register_optimizer_step_pre_hook(self._on_step).remove)
        self._without_optimizer = self.enter_context(ExitStack())
        self._without_optimizer.enter_context(wrapped_everywhere(torch.Tensor, "backward", self._on_backward))
        self._inference = self._without_optimizer.enter_context(InferenceTrace()) if trace else None
        self.push(self._end_inference)

    @property
    def _listener(self) -> Listener | None:
        return self._newest()

    @property
    def has_guarded(self) -> bool:
        if self._inference is not None and self._inference.calls and not self._watches:
            return True
        return self._steps + self._ledger.steps > 0 or session.guards_made > self._guards_before + self._watches

    def _end_inference(self, error_type: type | None, error: BaseException | None, *_: Any) -> None:
        if self._inference is not None and not self._watches:
            self._inference.end(error)

    def _on_backward(self, original: Callable[..., None], loss: torch.Tensor, *args: Any, **kwargs: Any) -> None:
        """Guard the parameters of the first backward pass, while the script has made no optimizer."""
        is_scripts = not (
            torch.compiler.is_compiling() or is_replaying() or running_node() or os.getpid() != self._process
        )
        if is_scripts and self._by_hand is None:
            if self._inference is not None:
                self._inference.close()
            leaves = (getattr(node, "variable", None) for node in nodes_behind(loss))
            if parameters := [leaf for leaf in leaves if isinstance(leaf, torch.nn.Parameter)]:
                self._by_hand = _ByHand(parameters, {})
                self._watch([self._by_hand])
                console.say(_BY_HAND.format(len(parameters)))
        original(loss, *args, **kwargs)
        adapter = self._listener.adapter if self._listener is not None else None
        if is_scripts and self._by_hand is not None and adapter is not None and adapter.host.fed:
            self._by_hand.step()

    def _on_new(self, original: Callable[..., None], optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        if isinstance(optimizer, _ByHand):
            return
        self._without_optimizer.close()
        if self._by_hand is not None:
            self._by_hand = None
            self._close(None)
        listener = self._listener
        is_inner = listener is not None and listener.thread.is_busy and not listener.is_closed
        if is_inner or os.getpid() != self._process or is_called_by_lightning():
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
        if optimizer in self._set_aside and self._listener is not None and not self._listener.thread.is_busy:
            self._set_aside.remove(optimizer)
            self._returns += 1
            self._watch([optimizer, *self._listener.optimizers])

    def _watch(self, optimizers: list[Optimizer]) -> None:
        self._close(None)
        options = self.options
        if self._by_hand is not None and options.action in ("auto", "rollback"):
            options = replace(options, action="skip", repair=False, rollback_lr_factor=1.0)
        self._watches, self._steps, self._ledger = self._watches + 1, self._steps + self._ledger.steps, Ledger()
        self._newest = weakref.ref(Listener(None, optimizers, options, self._ledger, do_nothing, self.trace))

    def _close(self, error_type: type | None, error: BaseException | None = None, *_: Any) -> None:
        listener, self._newest = self._listener, do_nothing
        if listener is not None:
            if error is not None:
                listener.explain(error)
            listener.close(has_returned=error_type in (None, SystemExit))
        elif isinstance(error, Exception) and not self.trace and not self.has_guarded and speaks_of_nan(error):
            console.say("NaNGuard: this script has not trained. `nanguard run --trace` finds a NaN at inference.")
