"""Telling whether an error from a loop's own code may be about a NaN, since that code can't be run again."""

import re
import traceback

from torch import Tensor

from lightning_nanguard._compat.frames import is_plumbing
from lightning_nanguard.base.tensors import nonfinite_kind
from lightning_nanguard.rerun.tracing.sites import is_own_file, tensors_in_reach


def nan_beside(error: Exception) -> Tensor | None:
    """Return a tensor with NaN that the function which raised an error was holding, if there is one."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    raiser = [f for f in frames if not is_own_file(f.f_code.co_filename) and not is_plumbing(f.f_code)][-1:]
    is_script = any(frame.f_locals is frame.f_globals for frame in raiser)  # which holds all that there is
    return None if is_script else next((t for t in tensors_in_reach(raiser) if nonfinite_kind(t) == "NaN"), None)


def speaks_of_nan(error: Exception) -> bool:
    """Say whether an error may well be about a NaN."""
    return bool(re.search(r"\b(nan|inf|non-finite)\b", str(error), re.IGNORECASE)) or nan_beside(error) is not None
