"""Handing a script's first training step to ``nanguard replay --run``, which ends the process there."""

import os
import sys
from collections.abc import Callable
from typing import Any

from lightning_nanguard.base.host import Host
from lightning_nanguard.base.model import ModelIndex
from lightning_nanguard.base.step import Step

_PROCESS = "NANGUARD_REPLAYING_PROCESS"
"""An environment variable, so that no process that the script starts goes on to train."""
_receiver: Callable[[ModelIndex, Step, Any], None] | None = None


def divert_first_step(receiver: Callable[[ModelIndex, Step, Any], None]) -> None:
    global _receiver
    _receiver, os.environ[_PROCESS] = receiver, str(os.getpid())


def is_diverted() -> bool:
    return _PROCESS in os.environ


def hand_over(host: Host, step: Step | None, batch: Any) -> None:
    """Give the receiver a step that is about to run, and its batch. This never returns."""
    if _receiver is not None and os.environ[_PROCESS] == str(os.getpid()) and host.ranks.size == 1:
        _receiver(host.model, step or host.step_for_replay(), batch)
    print("nanguard: the script trains in other processes, where --run can't replay. Use --model.", file=sys.stderr)
    sys.stderr.flush()
    os._exit(2)
