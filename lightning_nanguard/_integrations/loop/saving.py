"""Keeping a non-finite state out of a loop's checkpoints.

A loop doesn't say when it saves. But it first takes a state dict, or pickles the model, and the guard checks then.
"""

import copy
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from traceback import walk_stack
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lightning_nanguard._engine.session import Session
from lightning_nanguard._replay.sandbox import is_replaying
from lightning_nanguard._utils.batches import tensors_in
from lightning_nanguard._utils.model import parameters_of
from lightning_nanguard._utils.patching import SharedPatches, wrapped_everywhere
from lightning_nanguard._utils.torch_internals import is_traced_or_transformed, version_of
from lightning_nanguard.incident import Incident

Work = Callable[[], Any]
_READS = ((nn.Module, "state_dict"), (nn.Module, "__getstate__"), (Optimizer, "state_dict"))
_GUARDS_OWN_WORK = ("lightning_nanguard._engine.", "lightning_nanguard._monitor.")


class SaveCheck:
    """Checks the state at the loop's first read of it after each update.

    Args:
        session: The guarded run.
        between_steps: Runs the check, or leaves it out if the loop is in the middle of a call that the guard handles.
    """

    def __init__(self, session: Session, between_steps: Callable[[Work], Any] = lambda work: work()) -> None:
        self.is_on = False
        self._run = session.run
        self._context = session.run.context
        self._engine = session.engine
        self._between_steps = between_steps
        self._thread = threading.get_ident()
        self._patches = ExitStack()
        self._is_in_call = False
        self._checked_version: tuple[int, int] | None = None
        self._has_checked_optimizers = False
        """Their state is checked only if it is read, since some loops read the model's after every step."""
        self._is_nonfinite = False
        """Whether the checked state is non-finite, and has to stay so until the ranks roll back together."""

    def turn_on(self) -> None:
        """Check the reads of the calling thread from now on."""
        self.is_on = True
        self._thread = threading.get_ident()
        if self._run.options.drops_steps:
            self._patches.enter_context(_patches.including(weakref.ref(self)))

    def turn_off(self) -> None:
        self.is_on = False
        self._patches.close()

    def on_incident(self, incident: Incident) -> None:
        """Leave the state alone once the guard has given up on it, so that the user can inspect it."""
        if incident.outcome == "raised":
            self._accept()

    def is_loops_call(self, owner: Any) -> bool:
        """Say whether the loop itself makes a call on the guarded model or optimizer, outside a step."""
        if self._is_in_call or threading.get_ident() != self._thread:
            return False
        if id(owner) not in self._context.model.module_names and owner not in self._context.optimizers:
            return False
        if is_replaying() or is_traced_or_transformed() or torch.compiler.is_compiling() or self._engine.stands_aside():
            return False
        return not any(f.f_globals.get("__name__", "").startswith(_GUARDS_OWN_WORK) for f, _ in walk_stack(None))

    def on_read(self, original: Callable[..., Any], owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Return the state that the loop reads, after any rollback."""
        read = partial(original, owner, *args, **kwargs)
        self._is_in_call = True
        try:
            is_optimizer = isinstance(owner, Optimizer)
            if self._version() != self._checked_version or (is_optimizer and not self._has_checked_optimizers):
                self._between_steps(partial(self._check, is_optimizer))
            return self._read_finite_copy(read) if self._is_nonfinite else read()
        finally:
            self._is_in_call = False

    def on_load(self, original: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Settle the state before the loop loads weights, so that no rollback replaces them afterwards."""
        if not self._is_only_process:
            return original(module, *args, **kwargs)
        self._between_steps(self._engine.return_to_best_state)
        result = original(module, *args, **kwargs)
        self._accept()
        return result

    @property
    def _is_only_process(self) -> bool:
        return self._context.ranks.size == 1 and self._context.can_take_rollback_back

    def _version(self) -> tuple[int, int]:
        """Return numbers that change with each update. ``LoopGuard`` counts an update before the loop makes it."""
        versions = (version_of(p) for optimizer in self._context.optimizers for p in parameters_of(optimizer))
        return self._run.guard_state.steps, sum(versions)

    def _accept(self) -> None:
        self._checked_version = self._version()
        self._has_checked_optimizers = True
        self._is_nonfinite = False

    def _check(self, with_optimizers: bool) -> None:
        found = None
        with self._run.reporter.catching_errors("check the state before a save"):
            self._context.model.refresh()
            found = self._run.recorder.state_check.find(self._context.optimizers if with_optimizers else ())
        # The user may have masked some weights with -inf after training.
        is_nonfinite = found is not None and found.kind != "-Inf"
        if self._is_only_process:
            if is_nonfinite:
                self._engine.before_checkpoint(is_last=True)
            self._engine.return_to_best_state()
        self._accept()
        self._has_checked_optimizers = with_optimizers
        self._is_nonfinite = is_nonfinite and not self._is_only_process

    def _read_finite_copy(self, read: Work) -> Any:
        """Read the newest snapshot's state. One rank may save alone, and must then stay in step with the others."""
        if self._context.model.is_sharded or self._context.zero is not None:
            message = "found NaN or Inf in the state that is being saved. Call guard.verify() on all ranks first."
            self._run.reporter.warn("sharded save", message)
            return read()
        with self._engine.best_state_alone(goes_on=True) as is_finite:
            if not is_finite:
                raise RuntimeError("NaNGuard: the state is non-finite, and there is no snapshot to save in its place.")
            state = read()
            plain = [tensor for tensor in tensors_in(state).values() if type(tensor) is torch.Tensor]
            on_cpu = {id(tensor): tensor.to("cpu", copy=True) for tensor in plain}  # the device may have no room
            return copy.deepcopy(state, on_cpu)


def _patch(stack: ExitStack) -> None:
    for owner, name in _READS:
        stack.enter_context(wrapped_everywhere(owner, name, partial(_on, "on_read")))
    stack.enter_context(wrapped_everywhere(nn.Module, "load_state_dict", partial(_on, "on_load")))


def _on(handler: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        for reference in _patches.users:
            if (check := reference()) is not None and check.is_loops_call(args[0]):
                original = partial(getattr(check, handler), original)
    return original(*args, **kwargs)


_patches = SharedPatches(_patch)
