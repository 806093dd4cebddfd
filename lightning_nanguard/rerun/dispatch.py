"""The dispatch mode under every replay. It takes back in-place writes and keeps the ranks in step."""

import traceback
import weakref
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_nanguard._compat import torch as compat
from lightning_nanguard._compat.frames import is_plumbing, tensor_subclass_being_made
from lightning_nanguard.base.float32 import HALF
from lightning_nanguard.base.ranks import Ranks
from lightning_nanguard.base.tensors import overwrite, real_values
from lightning_nanguard.rerun.asserts import refuse_invalid_arguments

_ALLOCATORS = frozenset({"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"})


class ReplayAborted(BaseException):
    """Ends a replay early. It is no ``Exception``, so that the user's own handlers let it through."""


class OpInfo(NamedTuple):
    """What the guard needs to know of an op."""

    name: str
    arguments: list[str]
    written: frozenset[str]
    is_view: bool = False
    is_pointwise: bool = False
    is_random: bool = False
    is_collective: bool = False

    @property
    def allocates(self) -> bool:
        return self.name in _ALLOCATORS


@cache
def inspect_op(op: Any) -> OpInfo:
    if not compat.is_operator(op):
        return OpInfo(op.name(), [], frozenset())
    name = op.__name__.partition(".")[0]
    communicates = op.namespace in compat.COLLECTIVE_NAMESPACES
    passes_through = communicates and ("wait" in name or "wrap" in name)
    return OpInfo(
        name=name,
        arguments=compat.argument_names(op),
        written=compat.written_arguments(op),
        is_view=op.is_view or passes_through or torch.Tag.inplace_view in op.tags,
        is_pointwise=torch.Tag.pointwise in op.tags or name in ("_to_copy", "copy_"),
        is_random=torch.Tag.nondeterministic_seeded in op.tags,
        is_collective=communicates and not passes_through,
    )


def tensors_of(value: Any) -> Iterator[Tensor]:
    """Yield the tensors in a value, and in nested lists and tuples."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_of(item)


def generators_given(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Generator]:
    """Return the random generators among an op's arguments."""
    return [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Generator)]


def written_tensors(info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """Return the arguments that this call of an op writes to."""
    if not info.written:
        return []
    named = (*zip(info.arguments, args, strict=False), *kwargs.items())
    return list(tensors_of([value for name, value in named if name in info.written]))


def storage_of(tensor: Tensor) -> torch.UntypedStorage | None:
    """Return the memory behind a tensor, if it has any that can be named."""
    try:
        return real_values(tensor).untyped_storage()
    except (RuntimeError, NotImplementedError):  # opaque layouts and functorch's wrappers have none
        return None


def _as_wanted_subclass(alias: Tensor) -> Tensor:
    """``Subclass(tensor)`` takes an alias and gives it a class, which fails if a mode has given it another first."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    caller = next(f for f in frames if not is_plumbing(f.f_code) and f.f_globals is not globals())
    kind = tensor_subclass_being_made(caller)
    return alias if kind is None else alias.as_subclass(kind)


class Lockstep:
    """Lets no rank wait in a collective for one whose replay has ended or failed.

    Each rank votes before every collective and once at its end. The first vote with an end in it is the last.
    """

    def __init__(self, ranks: Ranks, is_alone: bool = False) -> None:
        self.ranks = ranks
        self.is_over = is_alone
        """True from the start for a replay that the other ranks take no part in."""

    def before_collective(self, name: str) -> None:
        is_point_to_point = "send" in name or "recv" in name
        if self.is_over or self.ranks.any(is_point_to_point):
            self.is_over = True
            raise ReplayAborted

    def finish(self) -> None:
        """Tell the other ranks that this one's replay has ended."""
        if not self.is_over:
            self.is_over = True
            self.ranks.any(True)


class ReplayMode(compat.TorchDispatchMode):
    """Runs a replay's ops, and notes what ``restore`` has to take back."""

    supports_higher_order_operators = True

    def __init__(self, lockstep: Lockstep, undo_writes: bool, fill: float = 0.0) -> None:
        super().__init__()
        self.lockstep = lockstep
        self.undo_writes = undo_writes
        self.fill = fill
        """What uninitialised memory holds, since its real contents can't be had again."""
        self.has_allocated = self.uses_half = False
        self.made_by: weakref.WeakKeyDictionary[torch.UntypedStorage, str] = weakref.WeakKeyDictionary()
        self._overwritten: dict[tuple[Any, ...], tuple[Tensor, Tensor]] = {}
        self._generators: dict[Any, Tensor] = {}
        self.new_gradients: dict[int, Tensor] = {}
        """By ``id``, the tensors that got their first gradient in this replay, such as a criterion's weights."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(compat.is_distributed_wrapper, types)):
            return NotImplemented  # it comes back as ops on local tensors
        kwargs = kwargs or {}
        info = inspect_op(op)
        # Walking the graph would find these too, but crashes the process on one that is thousands of nodes deep.
        if (leaf := compat.accumulating_leaf()) is not None and self.undo_writes and leaf.grad is None:
            self.new_gradients[id(leaf)] = leaf
        if info.is_collective:
            self.lockstep.before_collective(info.name)
        for generator in generators_given(args, kwargs) if info.is_random else ():
            self._generators.setdefault(generator, generator.get_state())
        written = written_tensors(info, args, kwargs)
        if self.undo_writes and not info.is_view:
            for tensor in written:
                self._save(tensor)
        result = self.run(op, info, args, kwargs, written)
        if info.name == "alias":
            return _as_wanted_subclass(result)
        if not info.is_view:
            for tensor in tensors_of(result):
                self.uses_half |= tensor.dtype in HALF
                storage = storage_of(tensor)
                if storage is not None and (not written or storage in self.made_by):
                    self.made_by[storage] = info.name
        return result

    def run(self, op: Any, info: OpInfo, args: Any, kwargs: dict[str, Any], written: list[Tensor]) -> Any:
        """Run one op. Subclasses watch it here."""
        refuse_invalid_arguments(op, info.name, args, kwargs)
        result = op(*args, **kwargs)
        if info.allocates and result.is_floating_point() and result.layout == torch.strided and result.numel():
            self.has_allocated = True
            result.fill_(self.fill)
        return result

    def _save(self, tensor: Tensor) -> None:
        storage = storage_of(tensor)
        if storage is not None and storage not in self.made_by and tensor.layout == torch.strided:
            key = (id(storage), tensor.storage_offset(), tensor.shape, tensor.stride())
            if key not in self._overwritten:
                self._overwritten[key] = (tensor, tensor.detach().clone())

    def restore(self) -> None:
        """Take back the replay's writes, random draws and new gradients."""
        for leaf in self.new_gradients.values():
            leaf.grad = None
        for tensor, before in reversed(self._overwritten.values()):
            overwrite(tensor, before)
        for generator, state in reversed(self._generators.items()):
            generator.set_state(state)
        self._overwritten.clear()
