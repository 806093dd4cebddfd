"""How the processes of a run agree. With one process, nothing here communicates.

Every collective is reached by all ranks or by none: each branch around one depends only on values that the ranks share.
In a diagnosis one rank leads a search, while the others serve its requests.
"""

import atexit
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")
_HEARTBEAT_SECONDS = 0.5


@dataclass(frozen=True)
class Ranks:
    """This process's place among those of the run. Every rank must make the same calls, in the same order."""

    rank: int = 0
    size: int = 1
    device: torch.device | None = None
    group: Any = None

    @classmethod
    def connect(cls, device: torch.device, group: Any = None) -> "Ranks":
        """Return the ranks of a process group, or a single one if there is no group."""
        if not (dist.is_available() and dist.is_initialized()):
            return cls()
        device = _device_for(group, device)
        if f"{device.type}:gloo" in dist.get_backend_config(group):
            atexit.unregister(_let_collectives_end)
            atexit.register(_let_collectives_end)
        return cls(dist.get_rank(group), dist.get_world_size(group), device, group)

    def sum(self, values: list[float]) -> list[float]:
        if self.size == 1:
            return values
        # torch.tensor would wait for the device a second time.
        total = torch.stack([torch.full((), value, dtype=torch.float64, device=self.device) for value in values])
        return self.sum_on_device(total).tolist()

    def sum_on_device(self, values: torch.Tensor) -> torch.Tensor:
        """Sum a tensor on ``device`` in place, without waiting for the result."""
        dist.all_reduce(values, group=self.group)
        return values

    def any(self, flag: bool) -> bool:
        """Say whether the flag is true on any rank."""
        return self.sum([float(flag)])[0] > 0

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        # It sends from the current GPU, which a plain DDP script may never have set.
        with (
            torch.cuda.device(self.device) if self.device is not None and self.device.type == "cuda" else nullcontext()
        ):
            dist.all_gather_object(values, value, group=self.group)
        return values

    def run_on(self, rank: int, work: Callable[[], T]) -> T | None:
        """Have one rank do slow work, and return its result there. A collective that waited for it could time out."""
        if self.size == 1:
            return work()
        with ThreadPoolExecutor(1) as pool:
            running = [pool.submit(work)] if rank == self.rank else []
            while self.any(bool(wait(running, _HEARTBEAT_SECONDS).not_done)):
                pass
        return running[0].result() if running else None

    def union(self, values: Iterable[T]) -> set[T]:
        """Return the values of all ranks together."""
        return set[T]().union(*self.gather(list(values)))


def _let_collectives_end() -> None:
    """Pause before the process exits, so that the backend's threads can free the tensors of our last collective.

    Gloo frees them on a thread of its own, after the call has returned, and needs the GIL for that. If Python has
    begun to shut down by then, the process aborts. Torch has no call that waits for this.
    """
    time.sleep(0.2)


def _device_for(group: Any, device: torch.device) -> torch.device:
    """Return a device that a group can communicate on. An offloaded model lies on the CPU, which NCCL refuses."""
    # The back end's name doesn't tell: it is "undefined" where the script has left the choice to torch.
    needs_gpu = device.type == "cpu" and dist.get_backend_config(group) == "cuda:nccl"
    return torch.device("cuda", torch.cuda.current_device()) if needs_gpu else device
