"""What is kept of each micro-batch between one optimizer step and the next."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from lightning_nanguard import batches
from lightning_nanguard.checks.norms import Norms
from lightning_nanguard.rng import RandomState
from lightning_nanguard.run import Position, Step
from lightning_nanguard.tensors import can_be_nonfinite

MAX_BATCH_BYTES = 2**30


@dataclass(slots=True, eq=False)
class MicroBatch:
    position: Position
    rng: RandomState
    batch: Any = None
    """A copy from before the step, which may edit the original in place."""
    missing: str | None = None
    """Why there is no copy."""
    step: Step | None = None
    """Its own, where that may differ from batch to batch."""
    size: int = 0
    input_paths: list[str] = field(default_factory=list)
    inputs: list[Tensor] = field(default_factory=list)
    input_norms: Norms | None = None
    losses: list[Tensor] = field(default_factory=list)
    gradient_norms: dict[int, Norms] = field(default_factory=dict)
    """By ``id(optimizer)``, as they were after this batch's last backward pass."""
    buffer_norms: tuple[list[str], Norms] | None = None

    @classmethod
    def capture(cls, batch: Any, position: Position, rng: RandomState) -> "MicroBatch":
        micro = cls(position, rng)
        if isinstance(batch, Iterator):
            micro.missing = "the step draws its own data from an iterator"
            return micro
        try:
            micro.batch, tensors = batches.clone(batch)
            for path, tensor in tensors.items():
                micro.size += tensor.numel() * tensor.element_size()
                if can_be_nonfinite(tensor) and not tensor.is_nested:
                    micro.input_paths.append(path)
                    micro.inputs.append(tensor)
        except Exception as error:
            micro.release(f"the batch could not be copied ({error!r:.200})")
        return micro

    def release(self, reason: str) -> None:
        self.batch, self.inputs, self.size, self.missing = None, [], 0, reason


class Window(list[MicroBatch]):
    """The micro-batches whose gradients the next optimizer step will use."""

    def add(self, micro: MicroBatch) -> None:
        if self:
            excess = micro.size + sum(earlier.size for earlier in self) - MAX_BATCH_BYTES
            for earlier in self:
                if excess <= 0:
                    break
                excess -= earlier.size
                earlier.release("the window's batches take more than 1 GiB, so its first ones were not kept")
        self.append(micro)

    def loss_owners(self) -> list[int]:
        """Return the micro-batch of each loss, in order."""
        return [index for index, micro in enumerate(self) for _ in micro.losses]
