"""The incident folder: ``incidents.jsonl`` and the bundles, on any fsspec file system."""

import json
import os
import posixpath
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import groupby
from typing import Any

import fsspec
import torch
from fsspec.implementations.local import LocalFileSystem

from lightning_nanguard._utils.tensors import size_in_bytes
from lightning_nanguard._utils.torch_internals import tree_leaves
from lightning_nanguard.incident import Incident, incident_from_dict

JOURNAL = "incidents.jsonl"
EVALUATION_JOURNAL = "eval_incidents.jsonl"
MAX_PART_BYTES = 32 * 1024
BUNDLE_SUFFIX = ".bundle"
MAX_BUNDLES = 10
MAX_BUNDLE_BYTES = 20 * 10**9
# A checkpoint with Adam's state is three times the size of the weights, and is written before the old one is deleted.
FREE_SPACE_FACTOR = 6
FREE_SPACE_BYTES = 10**8


class Folder:
    """Where a run's journal and bundles go. Nothing is created until there is something to write."""

    def __init__(self, url: str | os.PathLike[str], journal: str = JOURNAL) -> None:
        self.url = os.fspath(url)
        self.journal = journal
        if "://" not in self.url:
            self.url = os.path.abspath(os.path.expanduser(self.url))
        self._part: int | None = None

    @cached_property
    def _location(self) -> tuple[Any, str]:
        return (LocalFileSystem(), self.url) if "://" not in self.url else fsspec.core.url_to_fs(self.url)

    def _create(self) -> None:
        """Create the folder. Only a new one gets a ``.gitignore``, since an existing one may hold the user's files."""
        filesystem, root = self._location
        is_new = isinstance(filesystem, LocalFileSystem) and not filesystem.exists(root)
        filesystem.makedirs(root, exist_ok=True)
        if is_new:
            filesystem.pipe_file(posixpath.join(root, ".gitignore"), b"# NaNGuard's files hold training data.\n*\n")

    def append(self, incident: Incident) -> None:
        """Append an incident to the journal, which is the folder's JSON Lines file."""
        filesystem, root = self._location
        line = json.dumps(incident.to_dict(), allow_nan=False).encode() + b"\n"
        self._create()
        if isinstance(filesystem, LocalFileSystem):
            with open(os.path.join(root, self.journal), "ab+") as file:
                file.seek(max(file.tell() - 1, 0))
                file.write(_line_break_after(file.read(1)) + line)
            return
        # Object stores can't append, so the journal is written in parts that stay small enough to upload whole.
        if self._part is None:
            self._part = max((_part_number(name, self.journal) or 0 for name in self._sizes()), default=0)
        path = posixpath.join(root, _part_name(self._part, self.journal))
        filesystem.invalidate_cache(root)
        earlier = filesystem.cat_file(path) if filesystem.exists(path) else b""
        if len(earlier) >= MAX_PART_BYTES:
            self._part = self._part + 1
            earlier = b""
            path = posixpath.join(root, _part_name(self._part, self.journal))
        filesystem.pipe_file(path, earlier + _line_break_after(earlier) + line)

    def _sizes(self) -> dict[str, int]:
        """Return the size of each file by name. An object store has no folder until there is a file in it."""
        filesystem, root = self._location
        filesystem.invalidate_cache(root)
        entries = filesystem.ls(root, detail=True) if filesystem.exists(root) else []
        return {posixpath.basename(entry["name"]): entry["size"] for entry in entries}

    def save_text(self, name: str, text: str) -> str:
        """Write a small file, and return its path."""
        filesystem, root = self._location
        self._create()
        filesystem.pipe_file(posixpath.join(root, name), text.encode())
        return posixpath.join(self.url, name)

    def require_room(self, size: int) -> None:
        """Raise ``OSError`` unless a bundle of this many bytes stays within the limits."""
        filesystem, root = self._location
        self._create()
        sizes = [size for name, size in self._sizes().items() if name.endswith(BUNDLE_SUFFIX)]
        if len(sizes) >= MAX_BUNDLES or sum(sizes) + size > MAX_BUNDLE_BYTES:
            raise OSError(f"the folder is limited to {MAX_BUNDLES} bundles and {MAX_BUNDLE_BYTES // 10**9} GB")
        is_local = isinstance(filesystem, LocalFileSystem)
        if is_local and shutil.disk_usage(root).free < (1 + FREE_SPACE_FACTOR) * size + FREE_SPACE_BYTES:
            raise OSError("it would leave too little of the disk for checkpoints")

    def save_bundle(self, bundle: dict[str, Any], stem: str) -> str:
        """Write a bundle atomically, and return its path. Raise ``OSError`` if it would exceed the limits."""
        self.require_room(sum(size_in_bytes(leaf) for leaf in tree_leaves(bundle) if isinstance(leaf, torch.Tensor)))
        filesystem, root = self._location
        taken = self._sizes()
        stems = [stem, *(f"{stem}-v{version}" for version in range(1, MAX_BUNDLES + 1))]
        name = next(stem + BUNDLE_SUFFIX for stem in stems if stem + BUNDLE_SUFFIX not in taken)
        partial = posixpath.join(root, f".{uuid.uuid4().hex}.partial")
        try:
            with filesystem.open(partial, "wb") as file, _with_checksums():
                torch.save(bundle, file)
            filesystem.mv(partial, posixpath.join(root, name))
        except BaseException:
            with suppress(Exception):
                filesystem.rm(partial)
            raise
        return posixpath.join(self.url, name)


@contextmanager
def _with_checksums() -> Iterator[None]:
    """Make ``torch.save`` write the checksums that a bundle is verified by, even if the script has turned them off."""
    are_off = hasattr(torch.serialization, "get_crc32_options") and not torch.serialization.get_crc32_options()
    if are_off:
        torch.serialization.set_crc32_options(True)
    try:
        yield
    finally:
        if are_off:
            torch.serialization.set_crc32_options(False)


def _line_break_after(earlier: bytes) -> bytes:
    """Return the line break that is missing where a crash cut the last line short."""
    return b"" if earlier[-1:] in (b"", b"\n") else b"\n"


def _part_name(number: int, journal: str) -> str:
    return journal.replace(".", f".{number}.") if number else journal


def _part_number(path: str, journal: str) -> int | None:
    match = re.fullmatch(journal.replace(".", r"(?:\.(\d+))?\."), posixpath.basename(path))
    return match and int(match[1] or 0)


def _sort_key(path: str) -> tuple[int, int] | None:
    """Return a journal's sort key, or ``None`` for any other file. Training comes before evaluation."""
    numbers = enumerate(_part_number(path, journal) for journal in (JOURNAL, EVALUATION_JOURNAL))
    return next(((journal, number) for journal, number in numbers if number is not None), None)


def find_journals(url: str) -> dict[str, Iterator[Incident | str]]:
    """Return a reader for each run's journals below a folder or URL, by the run's folder. See :func:`read_journal`."""
    filesystem, root = Folder(url)._location
    if not filesystem.exists(root):
        raise FileNotFoundError(f"There is nothing at {url}.")
    found = [path for path in filesystem.find(root) if path == root or _sort_key(path) is not None]
    if not found:
        raise FileNotFoundError(f"There is no {JOURNAL} in {url}. A guarded run writes one at its first bad step.")

    def read(paths: list[str]) -> Iterator[Incident | str]:
        for path in paths:
            with filesystem.open(path, "rb") as file:
                yield from (f"{path}: {item}" if isinstance(item, str) else item for item in read_journal(file))

    found.sort(key=lambda path: (posixpath.dirname(path), _sort_key(path) or (0, 0)))
    return {folder: read(list(paths)) for folder, paths in groupby(found, posixpath.dirname)}


def read_journal(lines: Iterable[bytes]) -> Iterator[Incident | str]:
    """Yield each line's incident, or what is wrong with the line."""
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                yield incident_from_dict(json.loads(line))
        except (json.JSONDecodeError, UnicodeDecodeError, RecursionError):
            yield f"line {number} is cut short or is not JSON"
        except ValueError as error:
            yield f"line {number}: {error}"
