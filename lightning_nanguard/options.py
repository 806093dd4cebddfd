"""The guard's options, validated once for code and for YAML."""

import difflib
import math
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any, Literal, cast, get_args

Action = Literal["auto", "skip", "rollback", "stop", "raise", "warn"]
Repair = Literal["rows", "precision", "learning_rate"]
LEAST_COUNTS = {"patience": 1, "max_consecutive_skips": 1, "max_rollbacks": 0, "snapshot_every": 1}


@dataclass(frozen=True, kw_only=True)
class Options:
    """A guard's options. :class:`~lightning_nanguard.NaNGuard` says what each one means."""

    action: Action = "auto"
    patience: int = 5
    max_consecutive_skips: int = 100
    max_rollbacks: int = 3
    rollback_lr_factor: float = 1.0
    snapshot_every: int = 100
    snapshot_memory_gb: float | None = None
    spikes: bool = False
    repair: bool | Repair | Sequence[Repair] = False
    diagnose: bool | Literal["auto"] = "auto"
    save_bundles: bool = True
    dirpath: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        actions = get_args(Action)
        self._require("action", self.action in actions, "one of " + ", ".join(map(repr, actions)))
        for name, least in LEAST_COUNTS.items():
            value = getattr(self, name)
            self._require(name, _is_number(value, Integral) and value >= least, f"an integer of at least {least}")
        factor, memory = self.rollback_lr_factor, self.snapshot_memory_gb
        self._require("rollback_lr_factor", _is_number(factor, Real) and factor > 0, "a finite number above 0")
        self._require(
            "snapshot_memory_gb",
            memory is None or (_is_number(memory, Real) and memory >= 0),
            "None or a finite number of at least 0",
        )
        for name in ("spikes", "save_bundles"):
            self._require(name, isinstance(getattr(self, name), bool), "True or False")
        self._require("diagnose", isinstance(self.diagnose, bool) or self.diagnose == "auto", "True, False or 'auto'")
        is_path = isinstance(self.dirpath, str | os.PathLike) and self.dirpath != ""
        self._require("dirpath", self.dirpath is None or is_path, "None, a path or a URL")
        if not isinstance(self.repair, bool):
            names = [self.repair] if isinstance(self.repair, str) else self.repair
            choices = "True, False, or a list of " + ", ".join(map(repr, get_args(Repair)))
            self._require(
                "repair", isinstance(names, Collection) and all(n in get_args(Repair) for n in names), choices
            )
            object.__setattr__(self, "repair", tuple(name for name in get_args(Repair) if name in names))
        self._require("action", self.action == "auto" or not self.repair, "'auto' when `repair` is set")

    def _require(self, name: str, holds: bool, expected: str) -> None:
        if not holds:
            raise ValueError(f"`{name}` must be {expected}, got {getattr(self, name)!r:.80}.")

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> "Options":
        """Make options from keyword arguments, naming the nearest option for an unknown one."""
        names = [field.name for field in fields(cls)]
        for name in values:
            if name not in names:
                raise TypeError(_unknown_option(name, names))
        return cls(**values)

    @property
    def repairs(self) -> tuple[Repair, ...]:
        """The repairs that are on."""
        return get_args(Repair) if self.repair is True else cast(tuple[Repair, ...], self.repair or ())

    @property
    def keeps_empty_batches(self) -> bool:
        """Whether an update goes ahead when its only fault is a NaN loss that added nothing to the gradients."""
        return self.action in ("auto", "skip")

    @property
    def takes_snapshots(self) -> bool:
        return self.action not in ("skip", "warn")


def _is_number(value: Any, kind: type) -> bool:
    return not isinstance(value, bool) and isinstance(value, kind) and -math.inf < value < math.inf  # type: ignore[operator]


def _unknown_option(name: str, names: Iterable[str]) -> str:
    (nearest,) = difflib.get_close_matches(name.lower(), names, n=1, cutoff=0)
    return f"Unknown option {name!r:.80}. Did you mean {nearest!r}? The options are {', '.join(names)}."


def require_same(by_rank: Sequence[Options]) -> None:
    """Raise ``ValueError`` unless every rank has the same options. Only ``dirpath`` may differ."""
    for rank, options in enumerate(by_rank):
        for name, value in vars(options).items():
            if name != "dirpath" and value != (first := getattr(by_rank[0], name)):
                raise ValueError(
                    f"NaNGuard needs the same options on every rank, but `{name}` is {first!r} on rank 0 "
                    f"and {value!r} on rank {rank}."
                )
