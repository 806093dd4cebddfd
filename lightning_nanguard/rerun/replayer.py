"""The one owner of a diagnosis's replays and collectives, so that its searches read as single-process code."""

import gc
import math
import re
import zlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from lightning_nanguard._compat.torch import group_size_among
from lightning_nanguard.base.ranks import Ranks
from lightning_nanguard.rerun.fence import ReplayAborted
from lightning_nanguard.rerun.ops import OpCall, tensors_of
from lightning_nanguard.rerun.replay import Attempt, Request, Status, replay
from lightning_nanguard.rerun.scene import Scene
from lightning_nanguard.state.memory import MemoryBudget

_MAY_BE_UNEVEN = re.compile("(all)?gather_|(reduce_)?scatter_|all_?to_?all.*")
T = TypeVar("T")
OnError = Callable[[str, Exception], None]
"""Gets a task, such as "find the rows", and the error that ended it."""


class Answer(NamedTuple):
    """What one replay showed."""

    own: Attempt
    by_rank: list[Attempt]
    """These lack the errors themselves, and the trails."""

    @property
    def status(self) -> Status:
        return max(attempt.status for attempt in self.by_rank)

    @property
    def passed(self) -> bool:
        return self.status is Status.PASSED

    @property
    def failed(self) -> bool | None:
        """Whether the step was bad again. ``None`` if the replay broke, and can't tell."""
        return None if self.status is Status.BROKEN else self.status is Status.FAILED

    @property
    def loss(self) -> float:
        """The mean over the ranks."""
        return sum(attempt.loss for attempt in self.by_rank) / len(self.by_rank)


class _End(NamedTuple):
    result: Any


def _raise(task: str, error: Exception) -> None:
    raise error


class Replayer:
    """Replays one scene. A step may hold collectives, so the ranks always replay together.

    Either all of them make a call, or one ``leads`` a search while the others serve its requests.
    """

    def __init__(self, scene: Scene, ranks: Ranks | None = None, on_error: OnError = _raise) -> None:
        self.scene, self.on_error = scene, on_error
        self._ranks = ranks or Ranks()
        self.rank = self._ranks.rank
        self._is_leading = self._is_over = False

    def of(self, scene: Scene) -> "Replayer":
        """Return a replayer of another scene, on the same ranks."""
        return Replayer(scene, self._ranks, self.on_error)

    def run(self, request: Request) -> Answer:
        """Replay once. If a device runs out of memory, try once more with less, as all later replays then do."""
        if self._is_leading:
            self._ranks.gather(replace(request, batch=None))
        answer = self._replay(request)
        if not self.scene.room_on_cpu and any(attempt.is_out_of_memory for attempt in answer.by_rank):
            gc.collect()  # the error's frames may lie in a cycle with activations
            self.scene.room_on_cpu = MemoryBudget(None, self._ranks).total + 1
            return self._replay(request)
        return answer

    def reproduce(self) -> Answer:
        """Replay under the tracer. If zeros in uninitialised memory make the failure go away, try NaN there."""
        answer = self.run(Request(trace=True, with_earlier_batches=True))
        if answer.passed and any(attempt.has_allocated for attempt in answer.by_rank):
            return self.run(Request(trace=True, with_earlier_batches=True, fill=math.nan))
        return answer

    def leads(self, task: str, search: Callable[[], T], rank: int = 0) -> T | None:
        """Run a search on one rank, and return its result on all. That is ``None`` if the search raised."""
        if self.rank != rank:
            while not isinstance(message := self._ranks.gather(None)[rank], _End):
                self.run(message)  # type: ignore[arg-type]
            return message.result
        self._is_leading = True
        try:
            result = self._safely(task, search)
        finally:
            self._is_leading = False
        self._ranks.gather(_End(result))
        return result

    def ask_each(self, task: str, work: Callable[[], T]) -> list[T | None]:
        """Return what some work without replays gives on each rank. That is ``None`` where it raised."""
        return self._ranks.gather(self._safely(task, work))

    def _safely(self, task: str, work: Callable[[], T]) -> T | None:
        try:
            return work()
        except Exception as error:
            self.on_error(task, error)
            return None

    def _replay(self, request: Request) -> Answer:
        self._is_over = self.scene.is_alone
        has_company = self._ranks.size > 1 or self.scene.is_alone
        own = replay(self.scene, request, self.rank, self._vote_on_collective if has_company else None)
        if not self._is_over:
            self._vote(goes_on=False)
        return Answer(own, self._ranks.gather(replace(own, error=None, trail=None)))

    def _vote_on_collective(self, call: OpCall) -> None:
        """Let no rank wait in one of the step's collectives for a rank that has ended, or has reached another."""
        is_point_to_point = "send" in call.info.name or "recv" in call.info.name
        if self._is_over or not self._vote(not is_point_to_point, _signature(call, self._ranks.size)):
            raise ReplayAborted("the ranks could not replay their collectives together")

    def _vote(self, goes_on: bool, signature: int = 0) -> bool:
        """Say whether all ranks go on to the same collective. The first vote in which they don't is a replay's last."""
        ending, total, squares = self._ranks.sum([float(not goes_on), signature, signature**2])
        self._is_over = ending > 0 or int(total) ** 2 != self._ranks.size * int(squares)  # only equal ones don't vary
        return not self._is_over


def _signature(call: OpCall, ranks: int) -> int:
    """Return a number that is the same on all ranks for collectives that fit each other."""
    name = call.info.name
    # Groups of some ranks may each have sizes of their own, and so may the ranks of a gather, scatter or all-to-all.
    has_sizes = not _MAY_BE_UNEVEN.fullmatch(name) and group_size_among(call.args) == ranks
    tensors = [(tensor.dtype, tensor.numel()) for tensor in tensors_of(call.args)] if has_sizes else []
    return zlib.crc32(repr((name, tensors)).encode()) % 2**16
