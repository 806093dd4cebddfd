"""A watched loop, as the engine sees it."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_nanguard.base.host import Schedule
from lightning_nanguard.base.model import ModelLike, parameters_of
from lightning_nanguard.hosts.plain.loop_host import LoopHost
from lightning_nanguard.hosts.watched.discovery import LiveObjects


class WatchHost(LoopHost):
    """The parts of a loop that has any number of optimizers. Those that one backward pass feeds step as one."""

    sees_whole_step = False

    def __init__(self, model: ModelLike, optimizers: Sequence[Optimizer], objects: LiveObjects) -> None:
        if objects.has_deepspeed_engine():
            raise ValueError("DeepSpeed makes its updates in a way that can't be watched.")
        super().__init__(model, optimizers[0], objects.schedulers_of(optimizers), None, None)
        self._optimizers, self._averages = optimizers, objects.averages_of(self.model)
        self.fed: list[Optimizer] = []
        """Those that the open window's backward passes have given gradients."""
        self.scheduler_steps: Counter[int] = Counter()
        """By the scheduler's ``id``, the optimizer steps after which the loop has called it."""
        self.steps_seen: Counter[int] = Counter()
        """By the same, all the steps of its optimizer since it has been known."""
        is_one_of_many = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        self.may_reduce_by_hand = is_one_of_many and self.ranks.size == 1

    @property
    def optimizers(self) -> Sequence[Optimizer]:
        return self._optimizers

    @property
    def averages(self) -> Sequence[nn.Module]:
        return self._averages

    def follows_steps(self, scheduler: Any) -> bool:
        """Say whether a scheduler moves with the optimizer's steps, and not with the epochs. Only its pace tells."""
        seen = self.steps_seen[id(scheduler)]
        return seen == 0 or 2 * self.scheduler_steps[id(scheduler)] > seen

    @property
    def schedules(self) -> Sequence[Schedule]:
        lists = (
            value for outer in self.schedulers for value in vars(outer).values() if isinstance(value, list | tuple)
        )
        inner = {id(item) for items in lists for item in items}  # as in SequentialLR, which saves and steps its own
        return [Schedule(s, self.follows_steps(s)) for s in self.schedulers if id(s) not in inner]

    def parameters_in_step(self, optimizer: Optimizer | None) -> list[Tensor]:
        if len(self.fed) < 2:
            return parameters_of(optimizer)
        return list({id(p): p for optimizer in self.fed for p in parameters_of(optimizer)}.values())
