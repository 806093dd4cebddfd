"""The incident folder: ``incidents.jsonl`` and the bundles, on any fsspec file system."""

import json
import os
import posixpath
import shutil
import uuid
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

import fsspec
import torch
from fsspec.implementations.local import LocalFileSystem

from lightning_nanguard._compat.torch import tree_leaves
from lightning_nanguard.incident import Incident, incident_from_dict
from lightning_nanguard.tensors import size_in_bytes

JOURNAL = "incidents.jsonl"
BUNDLE_SUFFIX = ".bundle"
MAX_BUNDLES = 10
MAX_BUNDLE_BYTES = 20 * 10**9
# A checkpoint with Adam's state is three times the weights, and is written before the old one goes.
FREE_SPACE_FACTOR = 6
FREE_SPACE_BYTES = 10**8


class Folder:
    """Nothing is created until there is something to write."""

    def __init__(self, url: str | os.PathLike[str]) -> None:
        self.url = os.fspath(url)
        if "://" not in self.url:
            self.url = os.path.abspath(os.path.expanduser(self.url))
        self._ends_in_newline = False

    @cached_property
    def _location(self) -> tuple[Any, str]:
        return (LocalFileSystem(), self.url) if "://" not in self.url else fsspec.core.url_to_fs(self.url)

    def append(self, incident: Incident) -> None:
        filesystem, root = self._location
        path = posixpath.join(root, JOURNAL)
        line = json.dumps(incident.to_dict(), allow_nan=False).encode() + b"\n"
        filesystem.makedirs(root, exist_ok=True)
        exists = filesystem.exists(path)
        if exists and not self._ends_in_newline and filesystem.size(path) and filesystem.cat_file(path, -1) != b"\n":
            line = b"\n" + line  # a crash cut the last line short
        self._ends_in_newline = False
        if isinstance(filesystem, LocalFileSystem):
            with filesystem.open(path, "ab") as file:
                file.write(line)
        else:  # object stores can't append
            filesystem.pipe_file(path, (filesystem.cat_file(path) if exists else b"") + line)
        self._ends_in_newline = True

    def save_bundle(self, bundle: dict[str, Any], stem: str) -> str:
        """Write atomically, within the limits, and return the path."""
        filesystem, root = self._location
        filesystem.makedirs(root, exist_ok=True)
        sizes = {
            posixpath.basename(entry["name"]): entry["size"]
            for entry in filesystem.ls(root, detail=True)
            if entry["name"].endswith(BUNDLE_SUFFIX)
        }
        size = sum(size_in_bytes(leaf) for leaf in tree_leaves(bundle) if isinstance(leaf, torch.Tensor))
        if len(sizes) >= MAX_BUNDLES or sum(sizes.values()) + size > MAX_BUNDLE_BYTES:
            raise OSError(f"the folder is limited to {MAX_BUNDLES} bundles and {MAX_BUNDLE_BYTES // 10**9} GB")
        is_local = isinstance(filesystem, LocalFileSystem)
        if is_local and shutil.disk_usage(root).free < (1 + FREE_SPACE_FACTOR) * size + FREE_SPACE_BYTES:
            raise OSError("it would leave too little of the disk for checkpoints")

        names = (f"{stem}{f'-v{version}' * bool(version)}{BUNDLE_SUFFIX}" for version in range(MAX_BUNDLES + 1))
        name = next(name for name in names if name not in sizes)
        partial = posixpath.join(root, f".{uuid.uuid4().hex}.partial")
        try:
            with filesystem.open(partial, "wb") as file:
                torch.save(bundle, file)
            filesystem.mv(partial, posixpath.join(root, name))
        except BaseException:
            with suppress(Exception):
                filesystem.rm(partial)
            raise
        return posixpath.join(self.url, name)


def find_journals(url: str) -> Iterator[tuple[str, bytes]]:
    """Yield the path and contents of a journal, or of every journal below a folder."""
    filesystem, root = Folder(url)._location
    if not filesystem.exists(root):
        raise FileNotFoundError(f"There is nothing at {url}.")
    found = [path for path in filesystem.find(root) if path == root or posixpath.basename(path) == JOURNAL]
    if not found:
        raise FileNotFoundError(f"There is no {JOURNAL} in {url}.")
    return ((path, filesystem.cat_file(path)) for path in found)


def parse_journal(contents: bytes) -> tuple[list[Incident], list[str]]:
    """Return the incidents, and what is wrong with each line that holds none."""
    incidents, problems = [], []
    for number, line in enumerate(contents.splitlines(), 1):
        try:
            if line.strip():
                incidents.append(incident_from_dict(json.loads(line)))
        except (json.JSONDecodeError, UnicodeDecodeError, RecursionError):
            problems.append(f"line {number} is cut short or is not JSON")
        except ValueError as error:
            problems.append(f"line {number}: {error}")
    return incidents, problems
