"""When to take a snapshot, and which ones to keep within the memory that the job has."""

import math
import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
from torch import Tensor, nn

from lightning_nanguard._monitor.copies import FrozenWeights
from lightning_nanguard._monitor.snapshot import Snapshot, size_of_snapshot
from lightning_nanguard._utils.context import FrameworkContext
from lightning_nanguard._utils.options import Options
from lightning_nanguard._utils.ranks import Ranks
from lightning_nanguard._utils.torch_internals import release_pinned_memory

# Find how much CPU memory this process can still allocate, under the tightest of its limits.

GB = 10**9


class _Controller(NamedTuple):
    """The locations of the memory limit and the memory usage in one version of Linux cgroups."""

    name: str
    folder: str
    limit_file: str
    used_key: str


_CONTROLLERS = (
    _Controller("", "sys/fs/cgroup", "memory.max", "anon"),
    _Controller("memory", "sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss"),
)


class MemoryBudget:
    """This rank's equal share of its node's memory for snapshots. All ranks must create it together."""

    def __init__(self, gigabytes: float | None, ranks: Ranks) -> None:
        nodes = ranks.gather(socket.gethostname())
        self.ranks_on_node = nodes.count(nodes[ranks.rank])
        self.total = self.free() / 4 if gigabytes is None else gigabytes * GB / self.ranks_on_node

    def free(self) -> float:
        """Return the bytes that this rank could allocate now."""
        of_node = min([psutil.virtual_memory().available, *room_in_cgroups(), *_room_in_slurm_job(self.ranks_on_node)])
        return max(min([of_node / self.ranks_on_node, *_room_in_process()]), 0)


def room_in_cgroups(root: Path = Path("/")) -> Iterator[int]:
    """Yield the free bytes in this process's cgroup and in each of its ancestors, where SLURM sets its limit."""
    own: dict[str, str] = {}
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, names, path = line.split(":", 2)
            own |= dict.fromkeys(names.split(","), path)
    for controller in _CONTROLLERS:
        group = Path(own.get(controller.name, "").lstrip("/"))
        for folder in (root / controller.folder / path for path in (group, *group.parents)):
            with suppress(OSError, ValueError, KeyError):  # The cgroup may not exist, or may have no limit.
                used = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                yield int((folder / controller.limit_file).read_text()) - int(used[controller.used_key])


def _room_in_slurm_job(ranks_on_node: int) -> Iterator[int]:
    """Yield the free bytes of the SLURM job. Inside a container, only environment variables show that limit."""

    def number(name: str) -> int:
        return int(value) if (value := os.environ.get(name, "")).isdecimal() else 0

    cpus = number("SLURM_CPUS_ON_NODE") or number("SLURM_CPUS_PER_TASK") * ranks_on_node or ranks_on_node
    if megabytes := number("SLURM_MEM_PER_NODE") or number("SLURM_MEM_PER_CPU") * cpus:
        yield megabytes * 2**20 - psutil.Process().memory_info().rss * ranks_on_node


def _room_in_process() -> Iterator[int]:
    """Yield the free bytes under ``ulimit -v`` and ``ulimit -d``."""
    if psutil.LINUX:
        process = psutil.Process()
        used = process.memory_info()
        for resource, size in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            if (limit := process.rlimit(resource)[0]) != psutil.RLIM_INFINITY:
                yield limit - size


# Decide when to take a snapshot, and which snapshots to keep within the job's memory.

MAX_SNAPSHOTS = 4
OPTIMIZER_GROWTH = 3
"""How many times larger a snapshot may become with the first update, which allocates Adam's two moments."""
SPACING = 4
"""The distance between the older snapshots, in multiples of ``snapshot_every``."""
EARLY_STEPS = 100
"""By this step the weights have moved from their initial values, but have rarely begun to diverge."""
SECONDS_BETWEEN_MEMORY_CHECKS = 0.5
NEGLIGIBLE_BYTES = 16 * 2**20
"""Snapshots that take less than this are not worth a check of the free memory."""


class Room(NamedTuple):
    """How many snapshots fit on a rank, given the ``size`` of one and the ``allowed`` total, in bytes."""

    capacity: int
    size: int
    allowed: float
    for_frozen: float = 0
    """The bytes that are left for one copy of the frozen weights."""


class Snapshots:
    """Keeps the two newest snapshots and, if memory allows, two older ones that are further apart.

    Together they never take more than half of the memory that would be free without them. A rank may free some
    snapshots on its own when memory gets short, so the ranks must call ``agree`` before they choose one.

    ``on_trouble`` is called with the :class:`Room` if no snapshot fits, or with the error text if taking one fails.
    """

    def __init__(self, context: FrameworkContext, options: Options, on_trouble: Callable[[Room | str], None]) -> None:
        self.context = context
        self.every = options.snapshot_every
        self.on_trouble = on_trouble
        self.is_enabled = options.takes_snapshots and context.can_roll_back
        self.budget = MemoryBudget(options.snapshot_memory_gb, context.ranks)
        self.kept: list[Snapshot] = []
        self.held: Snapshot | None = None
        """The most-trained state from before a rollback. It is kept until training reaches its step again."""
        self.early_weights: Snapshot | None = None
        """Weights from early in the run, which show a diagnosis what has grown. Rollbacks don't use them."""
        self.frozen = FrozenWeights(context)
        self.needs_sizing = self.is_enabled
        """Whether the size of a snapshot is still unknown, since the first update allocates the optimizer's state."""
        self.next_step: float = 0 if self.is_enabled else math.inf
        """The ``global_step`` from which the next snapshot is due."""
        self.next_memory_check = math.inf
        """The ``time.monotonic()`` at which ``give_memory_back`` is due."""
        self._first_step: int | None = None

    @property
    def steps(self) -> list[int]:
        return [snapshot.step for snapshot in self.kept]

    @property
    def size(self) -> int:
        """The bytes that all the copies take."""
        snapshots = {*self.kept, self.held, self.early_weights}
        return self.frozen.size + sum(snapshot.size for snapshot in snapshots if snapshot is not None)

    def is_due(self) -> bool:
        return self.context.global_step >= self.next_step

    def make_due(self) -> None:
        """Schedule a snapshot before the next batch."""
        self.next_step = 0 if self.is_enabled else math.inf

    def _plan_next(self, step: int) -> None:
        self.next_step = (step // self.every + 1) * self.every if self.is_enabled else math.inf

    def take(self) -> None:
        """Take a snapshot. The caller must just have checked that the state is finite."""
        if self.needs_sizing and any(map(nn.parameter.is_lazy, self.context.model.parameters.values())):
            return  # Wait until the first update has initialized the lazy layers that are in use.
        step = self.context.global_step
        self._plan_next(step)
        if self._first_step is None:
            self._first_step = step
        self.agree()
        self.frozen.review()
        room = self._room()
        capacity = room.capacity - (self.held is not None)
        self.kept = [snapshot for snapshot in self.kept if snapshot.step < step]
        spare: list[Tensor] = []
        while self.kept and len(self.kept) >= capacity:
            spare = self._retire(self._evict(), room)
        if capacity > 0 and (snapshot := self._copy(spare, room)) is not None:
            self.kept.append(snapshot)
        self.next_memory_check = 0.0

    def _copy(self, spare: list[Tensor], room: Room) -> Snapshot | None:
        """Return a new snapshot, or ``None`` if any rank has failed to take one."""
        snapshot = None
        problem = None
        try:
            self.frozen.copy(room.for_frozen)
            snapshot = Snapshot(self.context, spare, self.frozen)
        except Exception as error:
            problem = f"{error!r:.200}"
        if self.context.ranks.any(snapshot is None):
            self.on_trouble(next(filter(None, self.context.ranks.gather(problem))))
            return None
        return snapshot

    def take_extra(self) -> Snapshot | None:
        """Return an extra snapshot that this object doesn't keep, or ``None`` if any rank lacks the memory."""
        snapshot = None
        if 4 * size_of_snapshot(self.context, self.frozen.copies) < self.budget.free():
            with suppress(Exception):
                snapshot = Snapshot(self.context, frozen=self.frozen)
        return None if self.context.ranks.any(snapshot is None) else snapshot

    def hold(self, step: int, returning_to: int) -> bool:
        """Keep the current state or the snapshot of ``step``, to undo a rollback later. Return whether it fits."""
        if self.held is not None and self.held.step >= step:
            return True
        if step in self.steps:
            self.held = self.kept[self.steps.index(step)]
            return True
        room = self._room()
        if room.capacity < 2 or returning_to not in self.steps:
            return False
        self.kept = [snapshot for snapshot in self.kept if snapshot.step <= returning_to][1 - room.capacity :]
        self.held = None  # Its memory is needed, and the current state has been trained further.
        self.held = self._copy([], room)
        return self.held is not None

    def find(self, step: int) -> Snapshot:
        """Return the held state or the snapshot of this step."""
        return next(other for other in (self.held, *self.kept) if other is not None and other.step == step)

    def restore(self, step: int) -> Snapshot:
        """Return to the held state or the snapshot of this step, and forget the later snapshots."""
        snapshot = self.find(step)
        self.kept = [*(other for other in self.kept if other.step < step), snapshot]
        if snapshot is self.held:
            self.held = None
        if self.early_weights is not None and self.early_weights.step >= step:
            self.early_weights = None
        self._plan_next(step)
        snapshot.roll_back()
        return snapshot

    def review_size(self) -> None:
        """After the first update, give up on snapshots if their real size doesn't fit."""
        if self.needs_sizing:
            self.needs_sizing = False
            # The first snapshot lacks the frozen tensors that have changed.
            if self.context.ranks.any(bool(self.frozen.review())):
                self._drop_all()
            if self._room().capacity and not self.kept:
                self.make_due()

    def give_memory_back(self) -> None:
        """Free copies, the least useful first, until they take no more than the memory that remains free."""
        size = self.size
        is_negligible = size < NEGLIGIBLE_BYTES
        self.next_memory_check = math.inf if is_negligible else time.monotonic() + SECONDS_BETWEEN_MEMORY_CHECKS
        allowed = math.inf if is_negligible else (size + self.budget.free()) / 2
        if size <= allowed:
            return
        self.early_weights = None
        while self.kept and self.size > allowed:
            dropped = self._evict().size
            if not self.kept:
                self.on_trouble(Room(0, dropped, allowed))
        if self.size > allowed:
            self.held = None
            self.frozen.drop_copies()
        release_pinned_memory()

    def agree(self) -> None:
        """Keep only the snapshots that every rank still has. Every rank must call this."""
        if self.context.ranks.size > 1:
            own = (self.steps, self.held is not None, self.early_weights is not None)
            steps, are_held, are_early = zip(*self.context.ranks.gather(own), strict=True)
            self.kept = [snapshot for snapshot in self.kept if all(snapshot.step in other for other in steps)]
            self.held = self.held if all(are_held) else None
            self.early_weights = self.early_weights if all(are_early) else None

    def clear(self) -> None:
        self.make_due()
        self.frozen.forget()
        self._drop_all()

    def _drop_all(self) -> None:
        self.kept = []
        self.held = None
        self.early_weights = None
        self._first_step = None
        release_pinned_memory()

    def _room(self) -> Room:
        """Work out how many snapshots fit on the rank with the least memory.

        Memory goes first to two snapshots, then to the frozen weights, and then to two more snapshots.
        """
        frozen = self.frozen
        size = max(size_of_snapshot(self.context, frozen.copies), 1)
        allowed = self.budget.total
        if size + frozen.full_size > NEGLIGIBLE_BYTES // MAX_SNAPSHOTS:  # Querying the free memory takes a millisecond.
            allowed = min(allowed, (self.size + self.budget.free()) / 2)
        if self.context.ranks.any(frozen.size > 0 and size + frozen.size > allowed):
            frozen.drop_copies()
            self._drop_all()
        expected = OPTIMIZER_GROWTH * size if self.needs_sizing else size
        for_frozen = max(min(allowed - 2 * expected, frozen.full_size), frozen.size)
        capacity = min(int((allowed - for_frozen) // size), MAX_SNAPSHOTS)
        room = min(self.context.ranks.gather(Room(capacity, size, allowed, for_frozen)))
        if room.capacity == 0:
            # A shortage of free memory may be temporary, but a budget that is too small is permanent.
            self.is_enabled = not self.context.ranks.any(size > self.budget.total)
            self.needs_sizing = False
            self._plan_next(self.context.global_step)
            self._drop_all()
            self.on_trouble(room)
        return room._replace(for_frozen=for_frozen)

    def _retire(self, snapshot: Snapshot, room: Room) -> list[Tensor]:
        """Return an evicted snapshot's tensors for reuse. Keep its weights as ``early_weights`` if they qualify.

        They qualify if they fit in memory, and are from early in the run or there are no early weights yet.
        """
        freed = snapshot.keep_only_weights()
        is_early = snapshot.step <= (self._first_step or 0) + EARLY_STEPS
        candidate = snapshot if is_early or self.early_weights is None else self.early_weights
        left = room.allowed - room.for_frozen - MAX_SNAPSHOTS * room.size
        kept = None if self.context.ranks.any(candidate.size > left) else candidate
        unused = [other for other in (snapshot, self.early_weights) if other is not None and other is not kept]
        self.early_weights = kept
        return freed + [copy.values for other in unused for copy in other.store.copies.values()]

    def _evict(self) -> Snapshot:
        steps = self.steps
        is_too_close = len(steps) >= 3 and steps[-2] - steps[-3] < SPACING * self.every
        return self.kept.pop(-2 if is_too_close else 0)
