"""Finding the op inside an optimizer that turned finite gradients into poison."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_nanguard._compat.torch import without_dispatch_modes
from lightning_nanguard.base.host import Backward, BadOutput, Step
from lightning_nanguard.base.model import parameters_of, with_inner_optimizers
from lightning_nanguard.base.tensors import nonfinite_kind
from lightning_nanguard.checks.failure import Poison
from lightning_nanguard.diagnosis.attempts import Variation, attempt
from lightning_nanguard.diagnosis.findings import Diagnosis, UpdateFinding
from lightning_nanguard.rerun.scene import Scene
from lightning_nanguard.state.snapshot import Snapshot


@dataclass
class RecordedUpdate:
    """An update that can be made again, since a snapshot was taken just before it."""

    scene: Scene
    optimizer: Optimizer
    before: Snapshot


def diagnose_update(update: RecordedUpdate, poison: Poison) -> Diagnosis | None:
    """Make an update again under the tracer, and return the op that made the poison, if it does so again."""
    scene, last = update.scene, update.scene.window[-1]
    parameter = scene.model.parameters.get(poison.owner or "")
    step = _StepAndUpdate(last.step or scene.step, update.optimizer, parameter)
    scene = replace(scene, window=[*scene.window[:-1], replace(last, step=step)], index=len(scene.window) - 1)
    result = attempt(scene, Variation(with_earlier_batches=True, other_weights=update.before.lent_with_optimizers))
    own = None
    if result.origin and result.origin.root.site and result.reach and result.reach.what == "output":
        own = Diagnosis(UpdateFinding(result.origin, poison), scene.ranks.rank, reproduced=True)
    return next(filter(None, scene.ranks.gather(own)), None)


class _StepAndUpdate:
    """A step, followed by its optimizer's update. It hands over the parameter or state that goes bad."""

    def __init__(self, step: Step, optimizer: Optimizer, parameter: Tensor | None) -> None:
        self.step, self.optimizer, self.parameter = step, optimizer, parameter

    @property
    def function(self) -> Callable[..., Any]:
        return self.step.function

    def settings(self) -> dict[str, Any]:
        return self.step.settings()

    def __call__(self, batch: Any, batch_idx: int, backward: Backward, is_last: bool) -> None:
        losses: list[Tensor] = []

        def noting(loss: Tensor, *args: Any, **kwargs: Any) -> None:
            losses.append(loss.detach())
            backward(loss, *args, **kwargs)

        self.step(batch, batch_idx, noting, is_last)
        with without_dispatch_modes():
            if any(p.grad is not None and nonfinite_kind(p.grad) for p in parameters_of(self.optimizer)):
                return
        # Through the class, since schedulers and the guard itself wrap the instance's step.
        make_update: Any = type(self.optimizer).step
        takes_closure = "closure" in inspect.signature(make_update).parameters
        make_update(self.optimizer, **({"closure": lambda: losses[-1]} if takes_closure else {}))
        states = [optimizer.state.get(self.parameter) or {} for optimizer in with_inner_optimizers(self.optimizer)]  # type: ignore[arg-type]
        with without_dispatch_modes():
            tensors = [self.parameter, *(value for state in states for value in state.values())]
            bad = next((t for t in tensors if isinstance(t, Tensor) and nonfinite_kind(t)), None)
        if bad is not None:
            backward(BadOutput("", bad))
