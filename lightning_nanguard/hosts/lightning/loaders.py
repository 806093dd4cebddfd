"""Following a Trainer's loaders, so that a bad row can be traced to its sample."""

import weakref
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from functools import partial
from typing import Any

from lightning_nanguard._compat import lightning as compat
from lightning_nanguard._compat.loaders import batches_delivered, record_indices, recorded_indices, stop_recording
from lightning_nanguard._compat.patching import wrapped
from lightning_nanguard.base.draws import Draw


class LoaderWatch:
    """Records the indices of each loader that a Trainer sets up. Workers start loading before training starts."""

    def __init__(self, trainer: compat.Trainer, patches: ExitStack) -> None:
        self.trainer = trainer
        self.has_transfer_hooks = compat.has_transfer_hooks(trainer)
        self._patched: weakref.WeakSet[Any] = weakref.WeakSet()  # a loader that is replaced must be freed
        patches.callback(self._unpatch)
        patches.enter_context(wrapped(trainer.strategy, "process_dataloader", self._process))
        for loader in compat.loaders_in_use(trainer):
            self._patch(loader)

    def current_draw(self) -> Draw | None:
        """Return how the running batch was made, if one loader collated it from samples."""
        source = compat.fetching(self.trainer)
        delivered = source and batches_delivered(source.iterator, source.loader)
        if source is None or not delivered:
            return None
        number = delivered - source.waiting - 1
        transfer = partial(compat.transfer_batch, self.trainer, source.loader_idx)
        return Draw(source.loader, number, recorded_indices(source.iterator, number), transfer, self.has_transfer_hooks)

    def _process(self, original: Callable[[Any], Any], loader: Any) -> Any:
        return self._patch(original(loader))

    def _patch(self, loader: Any) -> Any:
        if isinstance(loader, Hashable) and record_indices(loader):
            self._patched.add(loader)
        return loader

    def _unpatch(self) -> None:
        while self._patched:
            stop_recording(self._patched.pop())
