"""A failure saved in one file, from which another process can reproduce it."""

import os
import zipfile
from dataclasses import replace
from typing import Any

import fsspec
import torch

from lightning_nanguard.incident import incident_from_dict, require_version

FORMAT = "lightning-nanguard bundle"
FORMAT_VERSION = 4
"""Version 3 may have fingerprints in the place of buffers, and its names lack the prefix of ``nn.DataParallel``. It
adds a watched loop's calls, a sharded model's fingerprint and policy, the level of a spike, and the fields of a
batch of an unknown class. Version 4 adds ``launch``, which describes the process of the run, and ``draws``, the
random ops of a step that a random draw set off."""
_DEFAULTS = {
    "fingerprints": {},
    "ranks": 1,
    "sharding": None,
    "spike": None,
    "needs_example": False,
    "launch": None,
    "draws": None,
}
"""The values of the keys that earlier versions lack."""
_KEYS = {"incident", "libraries", "device", "step", "window", "ends_window", "weights", "buffers", "attributes"}
_KEYS |= {"training", "frozen", "optimized", "usual_inputs", "good_batch", "has_trained", "hparams"}
_KEYS |= {"objects", "usual_infinities", "lost_arguments", "unsaved_arguments", "lost_in_batch"}


class BundleError(ValueError):
    """A bundle can't be read, or doesn't fit the model."""


def load(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Read and validate a bundle, raising :class:`BundleError` for anything else."""
    path = os.fspath(path)
    try:
        filesystem, location = fsspec.core.url_to_fs(path)
        file = filesystem.open(location, "rb")
    except FileNotFoundError:
        raise BundleError(f"There is no bundle at {path}.") from None
    except (OSError, ValueError, ImportError) as error:
        raise BundleError(f"Could not open {path}: {error}") from error
    with file:
        if file.read(2) != b"PK":  # torch's older format is a bare pickle
            raise BundleError(f"{path} is not a bundle.")
        try:
            # torch.load ignores the checksums, and a zeroed block would pass for a batch without its NaN.
            if zipfile.ZipFile(file).testzip() is not None:
                raise zipfile.BadZipFile
            file.seek(0)
            bundle = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:
            is_foreign = type(error).__name__ == "UnpicklingError"
            raise BundleError(f"{path} is {'not a bundle' if is_foreign else 'truncated or damaged'}.") from error
    if not isinstance(bundle, dict) or bundle.get("format") != FORMAT:
        raise BundleError(f"{path} is not a bundle.")
    try:
        require_version(bundle, FORMAT_VERSION, "bundle")
        if bundle["version"] == 1:
            bundle = _from_version_1(bundle)
        bundle = _DEFAULTS | bundle
        if missing := _KEYS - bundle.keys():
            raise ValueError(f"the bundle is damaged and lacks {', '.join(sorted(missing))}")
        bundle["incident"] = replace(incident_from_dict(bundle["incident"]), bundle=path)
    except ValueError as error:
        raise BundleError(f"Could not read {path}: {error}.") from error
    return bundle


def _from_version_1(bundle: dict[str, Any]) -> dict[str, Any]:
    """Fill in what version 2 added. Version 1 did not record what it had left out."""
    added = {"objects": {}, "usual_infinities": list(bundle.get("buffers", ())), "lost_in_batch": False}
    return bundle | added | {"lost_arguments": [], "unsaved_arguments": {}}
