"""How much host memory the snapshots of a node may take."""

import socket
from contextlib import suppress
from pathlib import Path

import psutil

from lightning_nanguard.ranks import Ranks

GB = 10**9
_CGROUP_FILES = (
    ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory.stat", "anon"),
    ("/sys/fs/cgroup/memory/memory.limit_in_bytes", "/sys/fs/cgroup/memory/memory.stat", "total_rss"),
)


def budget_of_rank(gigabytes: float | None, ranks: Ranks) -> float:
    """Return this rank's equal share, in bytes, of its node's budget."""
    nodes = ranks.gather(socket.gethostname())
    per_node = available_memory() / 4 if gigabytes is None else gigabytes * GB
    return per_node / nodes.count(nodes[ranks.rank])


def available_memory() -> int:
    available = psutil.virtual_memory().available
    # psutil sees the machine, but a container is killed at its own limit.
    for limit_file, stat_file, used_key in _CGROUP_FILES:
        with suppress(OSError, ValueError, KeyError):
            used = dict(line.split() for line in Path(stat_file).read_text().splitlines())[used_key]
            available = min(available, int(Path(limit_file).read_text()) - int(used))
    return max(available, 0)
