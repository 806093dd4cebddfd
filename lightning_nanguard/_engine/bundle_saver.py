"""Saving one bundle for each distinct culprit of a run."""

import os
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import count
from numbers import Number
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from lightning_nanguard._diagnosis.case import SavedBundle
from lightning_nanguard._diagnosis.findings import Diagnosis, Patch, SpikeFinding
from lightning_nanguard._engine.run import Run
from lightning_nanguard._monitor.module_state import ModuleState, object_state
from lightning_nanguard._monitor.savepoint import Savepoint
from lightning_nanguard._replay.recorded_step import RecordedStep
from lightning_nanguard._replay.sandbox import model_preserved
from lightning_nanguard._reporting.bundles.commands import (
    describe_launch,
    global_name_of,
    references_to,
    replay_command,
)
from lightning_nanguard._reporting.bundles.missing_parts import describe_sharding, tensors_around
from lightning_nanguard._reporting.bundles.packing import pack, plain_attributes
from lightning_nanguard._utils import batches
from lightning_nanguard._utils.tensors import size_in_bytes
from lightning_nanguard._utils.text import shell_command
from lightning_nanguard.incident import Incident, cause_of

MAX_WEIGHT_BYTES = 256 * 2**20
"""A model with more than this is saved without its frozen weights."""
_runs = count()
"""Counts the guarded runs of this process, each of which makes one saver."""


class _Packed(NamedTuple):
    contents: dict[str, Any]
    left_out: list[str]


class BundleSaver:
    """Writes bundles to a folder. The rank on which the step failed does the writing, since it has the batch."""

    def __init__(self, run: Run) -> None:
        self.folder = run.reporter.folder
        self.frozen = run.snapshots.frozen
        self.budget = run.snapshots.budget
        self.ranks = run.context.ranks
        self.fault_cache = run.guard_state.fault_cache
        model = run.context.model
        self._is_first_run = next(_runs) == 0
        self._initial_attributes = plain_attributes(model, ModuleState(model))
        self._initial_objects = {name: value for name, value in object_state(model) if isinstance(value, Number)}

    def save(self, report: Incident, recorded: RecordedStep, savepoint: Savepoint, diagnosis: Diagnosis) -> SavedBundle:
        """Save a step with its report, if its culprit is new. Every rank gets the same answer."""
        culprit = report.culprit
        saved = SavedBundle()
        if culprit is None or not self.fault_cache.is_first("bundle", cause_of(report)):
            return saved
        # The failing rank may wait long for its disk, so each disk access goes through `run_on`.
        ranks = self.ranks
        packed = None
        patch = diagnosis.patch
        more = {
            "ranks": ranks.size,
            "sharding": describe_sharding(recorded.model, ranks) if recorded.model.is_sharded else None,
            "spike": _spike_of(diagnosis.finding) if isinstance(diagnosis.finding, SpikeFinding) else None,
            "draws": list(diagnosis.draws) if diagnosis.is_set_off_by_draw else None,
        }
        try:
            marks = ranks.run_on(culprit.rank, partial(self.plan, recorded))
            packed = None if marks is None else self.pack(report, recorded, savepoint, marks)
        except Exception as error:
            saved = SavedBundle(error=f"{error!s:.300}")

        def write_files() -> SavedBundle:
            try:
                written = (
                    saved if packed is None else self.write(packed.contents | more, packed.left_out, report, recorded)
                )
            except Exception as error:
                written = SavedBundle(error=f"{error!s:.300}")
            return replace(written, apply_command=self._save_patch(patch, written.path, report)) if patch else written

        return ranks.gather(ranks.run_on(culprit.rank, write_files) or saved)[culprit.rank]

    def plan(self, recorded: RecordedStep) -> dict[str, int]:
        """Return the fingerprints of the frozen tensors to leave out. Raise ``OSError`` if the rest is too large."""
        model = recorded.model
        tensors = model.buffers() | ({} if model.is_sharded else model.parameters)
        is_large = sum(map(size_in_bytes, tensors.values())) > MAX_WEIGHT_BYTES
        marks = self.frozen.unchanged() if is_large else {}
        kept = [tensor for name, tensor in tensors.items() if name not in marks]
        self.folder.require_room(sum(map(size_in_bytes, kept)) + sum(micro.size for micro in recorded.window))
        if sum(size_in_bytes(tensor) for tensor in kept if not tensor.is_cpu) > self.budget.free() / 2:
            raise OSError("the job has too little CPU memory for a copy of the weights")
        return marks

    def _save_patch(self, patch: Patch, bundle: str | None, report: Incident) -> str:
        """Write a patch beside its bundle. Return the command that applies it, if the file is a local one."""
        stem = PurePosixPath(bundle).stem if bundle else f"step-{report.global_step}"
        with suppress(Exception):  # the report shows the patch either way
            path = self.folder.save_text(f"{stem}.patch", patch.diff)
            folder = [] if os.path.realpath(".") == patch.root else ["-C", patch.root]
            return "" if "://" in path else shell_command(["git", *folder, "apply", path])
        return ""

    def pack(self, report: Incident, recorded: RecordedStep, savepoint: Savepoint, marks: dict[str, int]) -> _Packed:
        """Collect a bundle's contents, and copy them to the CPU."""
        model = recorded.model
        # Attributes that never changed are configuration, and a fix may well change them.
        attributes = {
            name: value
            for name, value in plain_attributes(model, savepoint.state or ModuleState(model)).items()
            if value is not self._initial_attributes.get(name)
        }
        left_out: list[str] = []
        with model_preserved(model):
            recorded.rewind()
            objects = {
                name: batches.clone_leaf(value)
                for name, value in object_state(model)
                if not (isinstance(value, Number) and value is self._initial_objects.get(name))
            }
        if marks:
            left_out.append("the frozen weights, for their size. A replay needs a model that has them")
        contents = pack(recorded, report, savepoint.buffers.values(), attributes, objects, left_out, marks)
        return _Packed(contents, left_out)

    def write(
        self, contents: dict[str, Any], left_out: list[str], report: Incident, recorded: RecordedStep
    ) -> SavedBundle:
        """Write a packed bundle, and work out the command that replays it."""
        module = recorded.model.user_module
        function = recorded.step.function
        ranks = self.ranks
        contents["step"] |= {
            "model_global": global_name_of(module, function),
            "function": getattr(function, "__name__", None),
            "tensors_around": tensors_around(function) if contents["step"]["kind"] == "loop" else {},
        }
        stem = f"step-{report.global_step}" + (f"-rank-{ranks.rank}" if ranks.size > 1 else "")
        references = references_to(contents, module, function)
        contents["launch"] = describe_launch(self._is_first_run, references)
        path = self.folder.save_bundle(contents, stem)
        command = replay_command(path, contents, references)
        return SavedBundle(path, command, has_weights=contents["weights"] is not None, left_out=tuple(left_out[:9]))


def _spike_of(finding: SpikeFinding) -> dict[str, Any]:
    """Return a spike's figures on the scale of its one batch, which is all that a bundle replays."""
    spike = finding.spike
    replayed = finding.replayed
    scale = replayed / spike.value if replayed and spike.value > 0 else 1.0
    is_measured = finding.is_sure and replayed is not None and replayed > spike.limit * scale
    return {"name": spike.name, "usual": spike.usual * scale, "limit": spike.limit * scale, "is_measured": is_measured}
