"""Saving one bundle for each distinct culprit of a run."""

from dataclasses import replace
from typing import Any

from lightning_nanguard.diagnosis import bundle
from lightning_nanguard.diagnosis.replay import Scene
from lightning_nanguard.incident import Incident, cause_of, with_note
from lightning_nanguard.model import ModelIndex
from lightning_nanguard.recovery.undo import UndoPoint
from lightning_nanguard.references import global_name_of, replay_command
from lightning_nanguard.reporting import text
from lightning_nanguard.reporting.files import Folder


class Bundler:
    def __init__(self, model: ModelIndex, undo: UndoPoint, folder: Folder) -> None:
        self.undo, self.folder = undo, folder
        self._saved: set[tuple[Any, ...]] = set()
        self._initial_attributes = bundle.plain_attributes(model, [(m, vars(m)) for m in model.custom_modules])

    def save(self, incident: Incident, scene: Scene) -> Incident:
        """Return the incident, with its bundle or the reason for none. The guilty rank writes: it has the batch."""
        culprit = incident.culprit
        if culprit is None or cause_of(incident) in self._saved:
            return incident
        self._saved.add(cause_of(incident))
        if scene.ranks.rank == culprit.rank:
            try:
                incident = self.write(incident, scene)
            except Exception as error:
                incident = with_note(incident, "Bundle", f"not saved: {error!s:.300}")
        return scene.ranks.gather(incident)[culprit.rank]

    def write(self, incident: Incident, scene: Scene) -> Incident:
        model, ranks = scene.model, scene.ranks
        # Attributes that never changed are configuration, and a fix may well change them.
        attributes = {
            name: value
            for name, value in bundle.plain_attributes(model, self.undo.attributes).items()
            if value is not self._initial_attributes.get(name)
        }
        left_out: list[str] = []
        contents = bundle.pack(scene, incident, self.undo.buffers.values(), attributes, left_out)
        loss_fn = scene.step.function if contents["step"]["kind"] == "loop" else None
        contents["step"]["model_global"] = loss_fn and global_name_of(model.user_module, loss_fn)
        stem = f"step-{incident.global_step}" + f"-rank-{ranks.rank}" * (ranks.size > 1)
        path = self.folder.save_bundle(contents, stem)
        if contents["weights"] is None:
            incident = with_note(incident, "Bundle", "leaves out the weights, since the model is sharded.")
        if left_out:
            incident = with_note(incident, "Bundle", f"leaves out what can't be stored: {'; '.join(left_out[:3])}.")
        return with_note(replace(incident, bundle=path), text.COMMAND, replay_command(path, model.user_module, loss_fn))
