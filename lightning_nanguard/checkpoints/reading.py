"""The tensors of a torch, Lightning, safetensors or ``torch.distributed.checkpoint`` checkpoint, by name."""

import io
import os
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_nanguard._compat.checkpoints import MODULE_TABLES, tensors_in_metadata
from lightning_nanguard.checkpoints import unpickling

MAX_DEPTH = 64
Named = Iterator[tuple[str, Tensor]]


def tensors_in(path: str | os.PathLike[str]) -> Named:
    """Yield each tensor, under its keys joined by dots. Raise ``ValueError`` if the checkpoint can't be read."""
    path = Path(path)
    if not path.exists():
        raise ValueError(f"There is no checkpoint at {path}.")
    try:
        if (path / ".metadata").is_file():
            yield from _distributed(path)
        elif path.is_dir():
            for file in sorted(path.glob("*.safetensors")):
                yield from _safetensors(file)
        else:
            yield from _safetensors(path) if path.suffix == ".safetensors" else _walk(_load(path), (), set())
    except ImportError as error:
        raise ValueError(f"Reading {path} needs `pip install {error.name}`.") from error
    except Exception as error:
        raise ValueError(f"{path} is no checkpoint, or is cut short or damaged ({error!s:.120}).") from error


def _load(path: Path) -> Any:
    with path.open("rb") as file:
        start = file.read(2)
    if start == b"PK":
        with zipfile.ZipFile(path) as archive:
            if any(name.endswith("constants.pkl") for name in archive.namelist()):
                raise ValueError("it is a TorchScript program")  # which torch.load would run
    elif not start.startswith(b"\x80"):
        raise ValueError("it is of no known format")
    return torch.load(str(path), "cpu", unpickling, weights_only=False, mmap=start == b"PK")


def _walk(value: Any, keys: tuple[str, ...], seen: set[int]) -> Named:
    if isinstance(value, Tensor):
        yield ".".join(keys), value
    elif isinstance(value, dict | list | tuple) and id(value) not in seen:
        if len(keys) > MAX_DEPTH:
            raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
        seen.add(id(value))
        given = enumerate(value.arguments) if isinstance(value, unpickling.Inert) else ()
        for key, item in (*(value.items() if isinstance(value, dict) else enumerate(value)), *given):
            yield from _walk(item, keys if key in MODULE_TABLES else (*keys, str(key)), seen)


def _safetensors(path: Path) -> Named:
    from safetensors import safe_open

    with safe_open(path, "pt") as file:
        for name in file.keys():  # noqa: SIM118 (it is no dict)
            yield name, file.get_tensor(name)


def _distributed(folder: Path) -> Named:
    with (folder / ".metadata").open("rb") as file:
        metadata = unpickling.load(file)
    for name, shape, pieces in tensors_in_metadata(metadata):
        whole = None
        for piece in pieces:
            with (folder / piece.file).open("rb") as file:
                file.seek(piece.start)
                part = torch.load(io.BytesIO(file.read(piece.length)), "cpu", unpickling, weights_only=False)
            whole = part.new_zeros(shape) if whole is None else whole
            whole[tuple(slice(start, start + size) for start, size in zip(piece.corner, part.shape, strict=True))] = (
                part
            )
        if whole is not None:
            yield name, whole
