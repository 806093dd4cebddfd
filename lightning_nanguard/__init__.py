"""Catch NaN and Inf in PyTorch training, undo the step, and name the op that caused it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_nanguard.base.version import __version__ as __version__
    from lightning_nanguard.callback import NaNGuard
    from lightning_nanguard.incident import Culprit, Incident, NonFiniteError
    from lightning_nanguard.loop import LoopGuard
    from lightning_nanguard.offline import diagnose, load_batch, replay
    from lightning_nanguard.rerun.sandbox import is_replaying
    from lightning_nanguard.transformers_callback import TransformersGuard
    from lightning_nanguard.watching import watch

__all__ = [
    "Culprit",
    "Incident",
    "LoopGuard",
    "NaNGuard",
    "NonFiniteError",
    "TransformersGuard",
    "diagnose",
    "is_replaying",
    "load_batch",
    "replay",
    "watch",
]

# Every Trainer() imports this package for its entry point, so names load on first use.
_MODULES = {
    "__version__": "base.version",
    "Culprit": "incident",
    "Incident": "incident",
    "LoopGuard": "loop",
    "NaNGuard": "callback",
    "NonFiniteError": "incident",
    "TransformersGuard": "transformers_callback",
    "diagnose": "offline",
    "is_replaying": "rerun.sandbox",
    "load_batch": "offline",
    "replay": "offline",
    "watch": "watching",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
