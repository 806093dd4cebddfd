"""Making ``save_total_limit`` delete the checkpoints of undone steps first.

After a rollback those have the highest numbers, so the Trainer may take them for the newest and delete all others.
"""

import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from lightning_nanguard._compat.patching import wrapped_everywhere


class Checkpoints:
    """The steps at which one run has saved."""

    def __init__(self) -> None:
        self._steps: set[int] = set()

    def saving(self, step: int) -> AbstractContextManager[None]:
        """Return a context for saving the checkpoint of a step."""
        self._steps.add(step)
        return wrapped_everywhere(
            import_module("transformers.trainer"), "rotate_checkpoints", partial(self._rotate, step)
        )

    def _rotate(self, step: int, original: Callable[..., None], **arguments: Any) -> None:
        folder, limit = Path(arguments["output_dir"]), arguments["save_total_limit"] or 0
        undone = [folder / f"checkpoint-{later}" for later in sorted(self._steps, reverse=True) if later > step]
        best = Path(arguments["best_model_checkpoint"] or "")
        for path in undone if limit > 0 else ():
            if path != best and len(list(folder.glob("checkpoint-*"))) > limit:
                shutil.rmtree(path, ignore_errors=True)
        (folder / f"checkpoint-{step}").touch()  # one that was overwritten keeps its old time, which decides its turn
        original(**arguments)
