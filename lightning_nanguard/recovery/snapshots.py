"""Verified copies of the whole training state, in host memory. Each rank keeps its own shard."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_nanguard._compat.torch import buffers_of, tree_leaves
from lightning_nanguard.model import with_inner_optimizers
from lightning_nanguard.options import Options
from lightning_nanguard.recovery.copies import OptimizerCopy, TensorCopy, Vault, bring_back, size_on_host
from lightning_nanguard.recovery.learning_rates import SchedulerCopy
from lightning_nanguard.recovery.memory import GB, budget_of_rank
from lightning_nanguard.run import Run

MAX_SNAPSHOTS = 4
SPACING = 4  # of the older snapshots, in multiples of snapshot_every


class Snapshot:
    def __init__(self, run: Run, spare: Iterable[Tensor] = ()) -> None:
        self.step = run.global_step
        self.vault = vault = Vault(on_host=True, spare=spare)
        self._parameters = vault.keep(_parameters(run))
        self._by_name = {name: vault.keep(parameter) for name, parameter in run.model.parameters.items()}
        self._buffers = [(table, vault.keep(dict(table.items()))) for table in map(buffers_of, _modules(run)) if table]
        self.with_gradient = {id(p) for p in _parameters(run) if p.is_leaf and p.grad is not None}
        self._optimizers = OptimizerCopy(run.optimizers, vault)
        self._schedulers = SchedulerCopy(run.schedulers, vault)
        self._scaler = None if run.scaler is None else run.scaler.state_dict()
        self._rewind_progress = run.capture_progress()
        vault.release_spare()

    def restore(self, run: Run) -> None:
        restore_schedulers = self._schedulers.plan_restore(run.schedulers)

        def restore() -> None:
            run.model.refresh()
            bring_back(self._parameters)
            for name, parameter in run.model.parameters.items():
                if isinstance(copy := self._by_name.get(name), TensorCopy):
                    copy.restore_into_successor(parameter)
            for table, kept in self._buffers:
                for key, buffer in bring_back(kept).items():  # TorchScript's tables have no update
                    table[key] = buffer
            self._optimizers.restore(run.optimizers)
            restore_schedulers()
            if self._scaler is not None:
                run.scaler.load_state_dict(self._scaler)
            self._rewind_progress()
            torch.clear_autocast_cache()

        _finish_despite_interrupts(restore)


class Snapshots:
    """The two newest, and, memory allowing, two older ones further apart."""

    def __init__(self, run: Run, options: Options, warn: Callable[[str, str], None]) -> None:
        self.run = run
        self.every = options.snapshot_every
        self.warn = warn
        self.enabled = options.takes_snapshots and run.can_roll_back
        self.budget = budget_of_rank(options.snapshot_memory_gb, run.ranks) if self.enabled else 0.0
        self.kept: list[Snapshot] = []
        self._last_period: int | None = None
        self.needs_sizing = self.enabled

    @property
    def steps(self) -> list[int]:
        return [snapshot.step for snapshot in self.kept]

    def is_due(self) -> bool:
        # By period, since manual optimization may step over the exact multiple.
        return self.enabled and self.run.global_step // self.every != self._last_period

    def take(self) -> None:
        """Copy a state that was just verified."""
        if self.needs_sizing and any(map(nn.parameter.is_lazy, self.run.model.parameters.values())):
            return  # until the first update has made the layers that are in use
        self._last_period = self.run.global_step // self.every
        if not (capacity := self._capacity()):
            return
        spare: list[Tensor] = []
        while len(self.kept) >= capacity:
            spare = [copy.values for copy in self._evict().vault.copies.values()]
        snapshot, problem = None, None
        try:
            snapshot = Snapshot(self.run, spare)
        except Exception as error:
            problem = f"{error!r:.200}"
        if self.run.ranks.any(snapshot is None):
            problem = next(filter(None, self.run.ranks.gather(problem)))
            self.warn("snapshot", f"could not take a snapshot, and goes on without it: {problem}")
        elif snapshot is not None:
            self.kept.append(snapshot)

    def review_size(self) -> None:
        """The first update allocates the optimizer's state, and only then is a snapshot's real size known."""
        if self.needs_sizing:
            self.needs_sizing = False
            self._capacity()

    def clear(self) -> None:
        self.kept, self._last_period = [], None

    def restore(self, step: int) -> Snapshot:
        self.kept = [snapshot for snapshot in self.kept if snapshot.step <= step]
        self._last_period = step // self.every
        self.kept[-1].restore(self.run)
        return self.kept[-1]

    def _capacity(self) -> int:
        size = max(_state_size(self.run), 1)
        capacity, size, budget = min(self.run.ranks.gather((int(self.budget // size), size, self.budget)))
        if capacity == 0:
            self.enabled = self.needs_sizing = False
            self.kept.clear()
            self.warn(
                "snapshot memory",
                f"can't roll back, and goes on with skips alone: a snapshot needs {size / GB:.3g} GB per process, "
                f"and snapshot_memory_gb leaves {budget / GB:.3g} GB.",
            )
        return min(capacity, MAX_SNAPSHOTS)

    def _evict(self) -> Snapshot:
        steps = self.steps
        is_too_close = len(steps) >= 3 and steps[-2] - steps[-3] < SPACING * self.every
        return self.kept.pop(-2 if is_too_close else 0)


def _modules(run: Run) -> list[nn.Module]:
    return [*run.model.modules, *(module for average in run.averages for module in average.modules())]


def _parameters(run: Run) -> list[Tensor]:
    optimized = [p for optimizer in run.optimizers for group in optimizer.param_groups for p in group["params"]]
    averaged = [parameter for average in run.averages for parameter in average.parameters()]
    return list({id(p): p for p in (*run.model.parameters.values(), *optimized, *averaged)}.values())


def _state_size(run: Run) -> int:
    values: list[Any] = _parameters(run)
    values += [buffer for module in _modules(run) for buffer in buffers_of(module).values()]
    for optimizer in with_inner_optimizers(*run.optimizers):
        values += tree_leaves(list(optimizer.state.values()))
    tensors = {id(value): value for value in values if isinstance(value, Tensor)}
    return sum(map(size_on_host, tensors.values()))


def _finish_despite_interrupts(restore: Callable[[], None]) -> None:
    """A half-restored model is worse than either whole one, so Ctrl-C takes effect afterwards."""
    interrupt = None
    while True:
        try:
            restore()
            break
        except KeyboardInterrupt as error:
            interrupt = error
    if interrupt is not None:
        raise interrupt
