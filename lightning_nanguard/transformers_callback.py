"""The callback for ``transformers.Trainer``."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from lightning_nanguard._compat import transformers as compat
from lightning_nanguard._compat.patching import wrapped
from lightning_nanguard.engine.engine import Engine
from lightning_nanguard.hosts.huggingface.integrations import sinks_of
from lightning_nanguard.hosts.huggingface.transformers_driver import STATE_KEY, TransformersDriver
from lightning_nanguard.hosts.huggingface.transformers_host import TransformersHost, why_not_covered
from lightning_nanguard.incident import Incident
from lightning_nanguard.ledger import Ledger
from lightning_nanguard.options import Options
from lightning_nanguard.reporting.files import Folder
from lightning_nanguard.reporting.reporter import Reporter, load_ledger

if TYPE_CHECKING or find_spec("transformers"):
    from transformers import TrainerCallback
else:
    TrainerCallback = object  # so that `from lightning_nanguard import *` works without transformers


class TransformersGuard(TrainerCallback):
    """:class:`NaNGuard` for ``transformers.Trainer`` and TRL's trainers.

    Args:
        **options: Any of :class:`NaNGuard`'s arguments. Files go to ``nanguard/`` in ``output_dir`` by default.

    Raises:
        ImportError: If transformers is not installed.

    Example::

        trainer = transformers.Trainer(model, args, train_dataset=data, callbacks=[TransformersGuard()])
    """

    def __init__(self, **options: Any) -> None:
        if not find_spec("transformers"):
            raise ImportError("TransformersGuard needs transformers: pip install transformers accelerate")
        self._options = Options.from_mapping(options)
        self._ledger = Ledger()
        self._entry: ExitStack | None = None
        """Holds the one patch that waits for the first epoch."""

    @property
    def incidents(self) -> Sequence[Incident]:
        """The incident of each bad step, oldest first."""
        return list(self._ledger.incidents)

    def on_incident(self, incident: Incident) -> None:
        """Override this to act on each incident. It is called on every rank, after the recovery."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._remove_entry()
        trainer = compat.calling_trainer(state)
        if reason := why_not_covered(trainer):
            _say_unprotected(reason)
            return
        if sum(isinstance(callback, TransformersGuard) for callback in trainer.callback_handler.callbacks) > 1:
            raise ValueError("The Trainer has more than one TransformersGuard. Keep one.")
        self._entry = ExitStack()
        self._entry.enter_context(wrapped(trainer, compat.RUNS_EPOCH, partial(self._train, trainer)))

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._entry is not None:
            self._remove_entry()
            _say_unprotected("this Trainer has replaced the training loop with its own")

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._remove_entry()

    def _remove_entry(self) -> None:
        entry, self._entry = self._entry, None
        if entry is not None:
            entry.close()

    def _train(self, trainer: Any, run_epoch: Callable[..., None], **arguments: Any) -> None:
        """Run every epoch under the guard. All else that is patched lives only as long as this call."""
        self._remove_entry()
        if self not in trainer.callback_handler.callbacks:
            return run_epoch(**arguments)
        ledger, options = self._ledger, self._options
        host = TransformersHost(trainer, self._resume(trainer.state))
        folder = Folder(options.dirpath or os.path.join(trainer.args.output_dir, "nanguard"))
        with ExitStack() as patches:
            reporter = Reporter(ledger, folder, sinks_of(trainer, patches), lambda: host.global_step, host.ranks.rank)
            engine = Engine(options, host, ledger, reporter, self.on_incident)
            patches.push(lambda error, *_: reporter.summary(has_returned=error is None))
            TransformersDriver(host, engine, ledger, options.keeps_empty_batches).run(run_epoch, **arguments)

    def _resume(self, state: Any) -> int:
        """Load the guard's part of a checkpoint, if there is one. Return the number of windows drawn so far."""
        self._ledger.forget_repairs()
        saved = state.stateful_callbacks.get(STATE_KEY)
        windows = saved.get("windows") if isinstance(saved, Mapping) and load_ledger(self._ledger, saved) else None
        return max(windows, state.global_step) if isinstance(windows, int) else state.global_step


def _say_unprotected(reason: str) -> None:
    warnings.warn(f"TransformersGuard does NOT protect this run: {reason}.", UserWarning, stacklevel=2)


def add_guard(trainer: Any, options: Options) -> None:
    """Give a Trainer a guard, unless it has one or its loop is of a kind that only ``watch`` can guard."""
    has_guard = any(isinstance(callback, TransformersGuard) for callback in trainer.callback_handler.callbacks)
    if not has_guard and compat.has_known_loop(trainer):
        trainer.add_callback(TransformersGuard(**vars(options)))
