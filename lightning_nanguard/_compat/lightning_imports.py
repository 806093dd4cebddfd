"""Importing both of Lightning's packages without changing which of its messages the user sees.

The two share one module of helpers, and each import points that module's ``log`` at its own logger.
"""

import logging
import sys
from importlib import import_module
from typing import Any

from lightning_utilities.core import rank_zero

_PACKAGES = ("pytorch_lightning", "lightning.pytorch")


def callback_classes() -> tuple[Any, ...]:
    """Return the ``Callback`` class of ``lightning.pytorch`` and that of ``pytorch_lightning``."""
    was_imported = any(name in sys.modules for name in _PACKAGES)
    logger = rank_zero.log
    older, newer = map(import_module, _PACKAGES)
    if was_imported:
        rank_zero.log = logger
    else:  # the script may go on to use either package, and to silence it under that name
        other = logging.getLogger("pytorch_lightning.utilities.rank_zero")
        rank_zero.log.addFilter(lambda record: other.isEnabledFor(record.levelno))
    return newer.Callback, older.Callback
