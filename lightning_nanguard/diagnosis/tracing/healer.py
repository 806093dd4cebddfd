"""A replay in which chosen faults never happen, to see whether an error goes away without them."""

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_nanguard.base.tensors import nonfinite, nonfinite_kind, real_values
from lightning_nanguard.diagnosis.tracing.origins import Source
from lightning_nanguard.diagnosis.tracing.provenance import outputs_of
from lightning_nanguard.diagnosis.tracing.tracer import Tracer
from lightning_nanguard.rerun.dispatch import OpInfo, tensors_of


class Cure(NamedTuple):
    """Which origins to heal, by key or else all, and the range of the numbers that take their place."""

    keys: Collection[tuple[Any, ...]] | None
    low: float
    high: float


# A stand-in must also pass the check that refused the NaN. Rising ones suit the corners of a box, in either unit.
STAND_INS = ((0.5, 0.5), (0.1, 0.9), (0.0, 0.0), (1e3, 2e3))


class Healer(Tracer):
    """Overwrites the non-finite elements of some origins as soon as they appear. Masks stay as they are."""

    cure: Cure

    def seed(self, tensor: Tensor, source: Source, name: str, masks: tuple[str, ...]) -> None:
        super().seed(tensor, source, name, masks)
        self._heal(tensor)

    def run(self, op: Any, info: OpInfo, args: Any, kwargs: dict[str, Any], written: list[Tensor]) -> Any:
        if self._taints(info, args, kwargs):  # labels what came from outside the step
            for operand in tensors_of(args):
                self._heal(operand)
        result = super().run(op, info, args, kwargs, written)
        for output in () if info.is_view else outputs_of(result, written):
            self._heal(output)
        return result

    def _heal(self, tensor: Tensor) -> None:
        if nonfinite_kind(tensor) is None:
            return
        keys, low, high = self.cure
        for origin in self.origins_of(tensor):
            if not origin.is_mask and (keys is None or origin.root.key in keys):
                self._save(tensor)
                values = real_values(tensor.data)
                chosen = nonfinite(values) & (self.origins.label_of(values) == origin.number)
                stand_ins = torch.linspace(low, high, int(chosen.sum()), device=values.device, dtype=torch.float32)
                values[chosen] = stand_ins.to(values.dtype)
