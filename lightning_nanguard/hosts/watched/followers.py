"""Holding back what follows a dropped step in a loop that doesn't know of the drop."""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from lightning_nanguard.hosts.watched.discovery import schedules
from lightning_nanguard.hosts.watched.watch_host import WatchHost


class Followers:
    """Stands between the loop and its schedulers, loss scale and weight averages."""

    def __init__(self, host: WatchHost) -> None:
        self.host = host
        self.are_held = False
        """True from a dropped step until the next backward pass."""
        self._expected: set[int] = set()
        """The ``id`` of each scheduler that the loop has not called since its optimizer stepped."""
        self._own: dict[tuple[int, int], bool] = {}

    def after_step(self, optimizer: Optimizer) -> None:
        for scheduler in self.host.schedulers:
            if (key := (id(scheduler), id(optimizer))) not in self._own:
                self._own[key] = schedules(scheduler, [optimizer])
            if self._own[key]:
                self.host.steps_seen[id(scheduler)] += 1
                self._expected.add(id(scheduler))

    def step_scheduler(self, run: Callable[[], Any], scheduler: Any) -> Any:
        host = self.host
        if id(scheduler) in self._expected:
            self._expected.remove(id(scheduler))
            host.scheduler_steps[id(scheduler)] += 1
        elif not any(scheduler is known for known in host.schedulers):  # its constructor makes the first call
            host.schedulers += [scheduler] if schedules(scheduler, host.optimizers) else []
            return run()
        is_held = self.are_held and host.steps_seen[id(scheduler)] > 0 and host.follows_steps(scheduler)
        return None if is_held else run()

    def update_scaler(self, original: Callable[..., None], scaler: Any, new_scale: Any) -> None:
        is_held = self.are_held and scaler is self.host.scaler and new_scale is None
        original(scaler, scaler.get_scale() if is_held else new_scale)

    def holds_average_of(self, model: Any) -> bool:
        return self.are_held and id(model) in self.host.model.module_names
