"""Lightning's entry point. Every ``Trainer()`` calls it, so it imports nothing until ``NANGUARD`` is set."""

import os
from typing import Any


def guards_from_environment() -> list[Any]:
    """Return the callbacks that ``NANGUARD`` asks for."""
    setting = os.environ.get("NANGUARD", "").strip()
    if setting.lower() in ("", "0", "false", "no", "off"):
        return []
    from lightning_nanguard.callback import EnvironmentGuard

    return [EnvironmentGuard(setting)]
