"""Saving one bundle for each distinct culprit of a run."""

import os
import shlex
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from numbers import Number
from pathlib import PurePosixPath
from typing import Any

from lightning_nanguard.base import batches
from lightning_nanguard.base.host import Extent
from lightning_nanguard.base.model import ModelIndex
from lightning_nanguard.base.tensors import size_in_bytes
from lightning_nanguard.bundles.format import pack, plain_attributes
from lightning_nanguard.bundles.references import (
    factory_to_complete,
    functions_to_complete,
    global_name_of,
    replay_command,
)
from lightning_nanguard.diagnosis.findings import Patch
from lightning_nanguard.incident import Incident, cause_of
from lightning_nanguard.reporting.cases import SavedBundle
from lightning_nanguard.reporting.files import Folder
from lightning_nanguard.rerun.sandbox import model_preserved
from lightning_nanguard.rerun.scene import Scene
from lightning_nanguard.state.frozen import FrozenWeights
from lightning_nanguard.state.objects import object_state
from lightning_nanguard.state.savepoint import SavedAttributes, Savepoint

MAX_WEIGHT_BYTES = 256 * 2**20
"""A model with more than this is saved without its frozen weights."""


class BundleSaver:
    """Writes bundles to a folder. The guilty rank does the writing, since it has the batch."""

    def __init__(self, model: ModelIndex, folder: Folder, earlier: Iterable[Incident], frozen: FrozenWeights) -> None:
        self.folder, self.frozen = folder, frozen
        self._saved: set[tuple[Any, ...]] = {cause_of(incident) for incident in earlier if incident.bundle}
        self._initial_attributes = plain_attributes(model, SavedAttributes(model.custom_modules).values)
        self._initial_objects = {name: value for name, value in object_state(model) if isinstance(value, Number)}

    def save(self, report: Incident, scene: Scene, savepoint: Savepoint, patch: Patch | None) -> SavedBundle:
        """Save a step with its report, if its culprit is new. Every rank gets the same answer."""
        culprit, saved = report.culprit, SavedBundle()
        if culprit is None or cause_of(report) in self._saved:
            return saved
        self._saved.add(cause_of(report))
        if scene.ranks.rank == culprit.rank:
            try:
                saved = self.write(report, scene, savepoint)
            except Exception as error:
                saved = SavedBundle(error=f"{error!s:.300}")
            if patch is not None:
                saved = replace(saved, apply_command=self._save_patch(patch, saved.path, report))
        return scene.ranks.gather(saved)[culprit.rank]

    def _save_patch(self, patch: Patch, bundle: str | None, report: Incident) -> str:
        """Write a patch beside its bundle. Return the command that applies it, if the file is a local one."""
        stem = PurePosixPath(bundle).stem if bundle else f"step-{report.global_step}"
        with suppress(Exception):  # the report shows the patch either way
            path = self.folder.save_text(f"{stem}.patch", patch.diff)
            folder = [] if os.path.realpath(".") == patch.root else ["-C", patch.root]
            return "" if "://" in path else shlex.join(["git", *folder, "apply", path])
        return ""

    def write(self, report: Incident, scene: Scene, savepoint: Savepoint) -> SavedBundle:
        model, ranks = scene.model, scene.ranks
        # Attributes that never changed are configuration, and a fix may well change them.
        attributes = {
            name: value
            for name, value in plain_attributes(model, savepoint.attributes.values).items()
            if value is not self._initial_attributes.get(name)
        }
        left_out: list[str] = []
        with model_preserved(model):
            scene.rewind()
            objects = {
                name: batches.clone_leaf(value)
                for name, value in object_state(model)
                if not (isinstance(value, Number) and value is self._initial_objects.get(name))
            }
        is_large = sum(map(size_in_bytes, model.parameters.values())) > MAX_WEIGHT_BYTES
        fingerprints = self.frozen.unchanged() if is_large else {}
        if fingerprints:
            left_out.append("the frozen weights, for their size. A replay needs a model that has them")
        contents = pack(scene, report, savepoint.buffers.values(), attributes, objects, left_out, fingerprints)
        loss_fn = scene.step.function if contents["step"]["kind"] == "loop" else None
        contents["step"]["model_global"] = loss_fn and global_name_of(model.user_module, loss_fn)
        stem = f"step-{report.global_step}" + (f"-rank-{ranks.rank}" if ranks.size > 1 else "")
        path = self.folder.save_bundle(contents, stem)
        factory = factory_to_complete(contents, model.user_module) if loss_fn is None else ()
        command = replay_command(path, model.user_module, loss_fn, needs_factory=bool(factory))
        if loss_fn is not None:
            factory = functions_to_complete(command, model.user_module, scene.suspect.extent is not Extent.WHOLE_STEP)
        return SavedBundle(
            path, command, factory, has_weights=contents["weights"] is not None, left_out=tuple(left_out[:9])
        )
