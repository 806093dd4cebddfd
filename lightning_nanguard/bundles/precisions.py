"""A bundle as it would be had the run used another precision."""

from typing import Any

import torch
from torch import Tensor

from lightning_nanguard._compat.torch import tree_map

# The dtype of autocast, and that of the weights and the batch.
_PRECISIONS = {
    "32-true": (None, "float32"),
    "64-true": (None, "float64"),
    "16-true": (None, "float16"),
    "bf16-true": (None, "bfloat16"),
    "16-mixed": ("float16", "float32"),
    "bf16-mixed": ("bfloat16", "float32"),
}


def in_precision(bundle: dict[str, Any], precision: str) -> dict[str, Any]:
    """Return a bundle with its floats cast, and its step set to run under one of Lightning's precisions."""
    if precision not in _PRECISIONS:
        raise ValueError(f"`precision` must be one of {', '.join(map(repr, _PRECISIONS))}, got {precision!r:.80}.")
    autocast, dtype = _PRECISIONS[precision]

    def cast(value: Any) -> Any:
        return value.to(getattr(torch, dtype)) if isinstance(value, Tensor) and value.is_floating_point() else value

    tensors = {
        key: tree_map(cast, bundle[key]) for key in ("weights", "buffers", "attributes", "objects", "good_batch")
    }
    window = [saved | {"batch": tree_map(cast, saved["batch"])} for saved in bundle["window"]]
    return (
        bundle
        | tensors
        | {"window": window, "cast_to": dtype, "step": bundle["step"] | {"autocast": autocast, "default_dtype": dtype}}
    )
