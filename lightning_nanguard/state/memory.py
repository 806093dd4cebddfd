"""How much CPU memory this process can still take: the least that any limit on it allows."""

import os
import socket
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from lightning_nanguard.base.ranks import Ranks

GB = 10**9


class _Controller(NamedTuple):
    """The files of one version of Linux's control groups."""

    name: str
    folder: str
    limit_file: str
    used_key: str


_CONTROLLERS = (
    _Controller("", "sys/fs/cgroup", "memory.max", "anon"),
    _Controller("memory", "sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss"),
)


class MemoryBudget:
    """This rank's equal share of its node's memory for snapshots. Every rank must make one together."""

    def __init__(self, gigabytes: float | None, ranks: Ranks) -> None:
        nodes = ranks.gather(socket.gethostname())
        self.ranks_on_node = nodes.count(nodes[ranks.rank])
        self.total = self.free() / 4 if gigabytes is None else gigabytes * GB / self.ranks_on_node

    def free(self) -> float:
        """Return the bytes that this rank could allocate now."""
        of_node = min([psutil.virtual_memory().available, *room_in_cgroups(), *_room_in_slurm_job(self.ranks_on_node)])
        return max(min([of_node / self.ranks_on_node, *_room_in_process()]), 0)


def room_in_cgroups(root: Path = Path("/")) -> Iterator[int]:
    """Yield what is left in this process's control group and in each one above it, where SLURM puts its limit."""
    own: dict[str, str] = {}
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, names, path = line.split(":", 2)
            own |= dict.fromkeys(names.split(","), path)
    for controller in _CONTROLLERS:
        group = Path(own.get(controller.name, "").lstrip("/"))
        for folder in (root / controller.folder / path for path in (group, *group.parents)):
            with suppress(OSError, ValueError, KeyError):  # no such group, or no limit on it
                used = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                yield int((folder / controller.limit_file).read_text()) - int(used[controller.used_key])


def _room_in_slurm_job(ranks_on_node: int) -> Iterator[int]:
    """Yield what is left of the job's memory. Inside a container only the environment shows that limit."""

    def number(name: str) -> int:
        return int(value) if (value := os.environ.get(name, "")).isdecimal() else 0

    cpus = number("SLURM_CPUS_ON_NODE") or number("SLURM_CPUS_PER_TASK") * ranks_on_node or ranks_on_node
    if megabytes := number("SLURM_MEM_PER_NODE") or number("SLURM_MEM_PER_CPU") * cpus:
        yield megabytes * 2**20 - psutil.Process().memory_info().rss * ranks_on_node


def _room_in_process() -> Iterator[int]:
    """Yield what ``ulimit -v`` and ``ulimit -d`` leave."""
    if psutil.LINUX:
        process = psutil.Process()
        used = process.memory_info()
        for resource, size in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            if (limit := process.rlimit(resource)[0]) != psutil.RLIM_INFINITY:
                yield limit - size
