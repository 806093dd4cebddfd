"""Reading options from a YAML file, as people really save one."""

import json
import os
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
    # Events come one by one, so deep nesting and aliases are refused before anything is built.
    scalars: list[yaml.ScalarEvent] = []
    mappings = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        mappings += isinstance(event, yaml.MappingStartEvent)
        is_bare = isinstance(event, yaml.ScalarEvent) and not mappings and event.value != ""
        if mappings > 1 or is_bare or isinstance(event, yaml.SequenceStartEvent | yaml.AliasEvent):
            line = event.start_mark.line + 1 if event.start_mark else 1
            raise ValueError(f"It must be a flat mapping such as `action: skip`, and line {line} is not.")
        if isinstance(event, yaml.ScalarEvent) and mappings:
            scalars.append(event)
    keys = [event.value for event in scalars[::2]]
    if duplicate := next((key for position, key in enumerate(keys) if key in keys[:position]), None):
        raise ValueError(f"The key {duplicate!r:.80} appears twice.")
    loaded = yaml.safe_load(text) or {}
    written = dict(zip(keys, (event.value for event in scalars[1::2]), strict=True))
    return {key: _convert(key, written[key], loaded.get(key)) for key in keys}


def _convert(name: str, written: str, loaded: Any) -> Any:
    """Read a value by its option's type, since YAML takes ``1e-1`` for text and ``010`` for octal."""
    word = written.strip().lower()
    if loaded is None:
        return None
    if name == "dirpath":
        return written
    if word in _WORDS:
        return _WORDS[word]
    with suppress(ValueError):
        number = float(word)
        is_count = any(field.name == name and field.type is int for field in fields(Options))
        return int(number) if is_count and number.is_integer() else number
    return word
