"""Reading options from a YAML file, as people really save one."""

import json
import os
from collections import Counter
from contextlib import suppress
from dataclasses import fields
from typing import Any

import yaml

from lightning_nanguard.options import Options

MAX_BYTES = 64 * 1024
_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False, "none": None, "null": None}


def read_options(path: str) -> Options:
    """Read a small flat mapping of options. Anything else raises ``ValueError``, naming the file and the cause."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ValueError(f"It is larger than {MAX_BYTES // 1024} KiB.")
        return Options.from_mapping(_flat_mapping(_decode(data).replace("\t", " ").replace("\xa0", " ").rstrip("\x1a")))
    except OSError as error:
        cause = f"{error.strerror}."
    except (ValueError, TypeError, yaml.YAMLError) as error:
        cause = " ".join(str(error).split())
    raise ValueError(f"Could not read NaNGuard's options from {path!r}: {cause}")


def _decode(data: bytes) -> str:
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        raise ValueError("It is not Unicode text. Save it as UTF-8.") from None


def _flat_mapping(text: str) -> dict[str, Any]:
    """Parse a mapping of plain values, in which only ``repair`` may be a list."""
    # Events come one by one, so deep nesting and aliases are refused before anything is built.
    scalars: list[str] = []
    mappings, is_in_list = 0, False
    for event in yaml.parse(text, yaml.SafeLoader):
        is_repair_list = isinstance(event, yaml.SequenceStartEvent) and len(scalars) % 2 and scalars[-1] == "repair"
        if isinstance(event, yaml.MappingStartEvent):
            mappings += 1
        is_bare = isinstance(event, yaml.ScalarEvent) and not mappings and event.value != ""
        is_nested = isinstance(event, yaml.SequenceStartEvent | yaml.AliasEvent) and not is_repair_list
        if mappings > 1 or is_bare or is_nested:
            line = event.start_mark.line + 1 if event.start_mark else 1
            raise ValueError(f"It must be a flat mapping such as `action: skip`, and line {line} is not.")
        if is_repair_list or isinstance(event, yaml.SequenceEndEvent):
            is_in_list = not is_in_list
            scalars += [""] if is_in_list else []
        elif isinstance(event, yaml.ScalarEvent) and is_in_list:
            scalars[-1] += f"{event.value},"
        elif isinstance(event, yaml.ScalarEvent) and mappings:
            scalars.append(event.value)
    keys = scalars[::2]
    if duplicate := next((key for key, times in Counter(keys).items() if times > 1), None):
        raise ValueError(f"The key {duplicate!r:.80} appears twice.")
    loaded = yaml.safe_load(text) or {}
    return {key: _convert(key, written, loaded.get(key)) for key, written in zip(keys, scalars[1::2], strict=True)}


def _convert(name: str, written: str, loaded: Any) -> Any:
    """Read a value by its option's type, since YAML takes ``1e-1`` for text and ``010`` for octal."""
    word = written.strip().lower()
    if loaded is None:
        return None
    if name == "dirpath":
        return written
    if word in _WORDS:
        return _WORDS[word]
    if name == "repair":
        return word.replace(",", " ").split()
    with suppress(ValueError):
        number = float(word)
        is_count = any(field.name == name and field.type is int for field in fields(Options))
        return int(number) if is_count and number.is_integer() else number
    return word
