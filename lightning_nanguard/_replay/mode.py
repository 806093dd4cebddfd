"""The dispatch mode under every replay. It undoes in-place writes, and passes each op to its observers."""

import traceback
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_nanguard._replay.ops import OpCall, OpInfo, inspect_op, launch_safely, tensors_of
from lightning_nanguard._utils import torch_internals as compat
from lightning_nanguard._utils.patching import do_nothing
from lightning_nanguard._utils.precision import HALF
from lightning_nanguard._utils.tensors import overwrite, real_values
from lightning_nanguard._utils.torch_internals import is_called_by_sharding, is_plumbing, tensor_subclass_being_made

RunOp = Callable[[OpCall], Any]
Observer = Callable[[OpCall, RunOp], Any]
"""Gets each op and the function that runs it, and returns the op's result."""


def storage_of(tensor: Tensor) -> torch.UntypedStorage | None:
    """Return a tensor's storage, or ``None`` if it exposes none."""
    try:
        return real_values(tensor).untyped_storage()
    except (RuntimeError, NotImplementedError):  # opaque layouts and functorch's wrappers have none
        return None


def is_freed(tensor: Tensor) -> bool:
    """Say whether a tensor has lost its memory, as a weight does that FSDP has gathered and then resharded."""
    return tensor.numel() > 0 and (storage := storage_of(tensor)) is not None and storage.nbytes() == 0


def _as_wanted_subclass(alias: Tensor) -> Tensor:
    """Give an alias the class that ``Subclass(tensor)`` is about to give it, which fails under a mode otherwise."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    caller = next(f for f in frames if not is_plumbing(f.f_code) and f.f_globals is not globals())
    kind = tensor_subclass_being_made(caller)
    return alias if kind is None else alias.as_subclass(kind)


class ReplayMode(compat.TorchDispatchMode):
    """Passes a replay's ops to its observers, and records what ``restore`` has to undo."""

    supports_higher_order_operators = True

    def __init__(
        self,
        undo_writes: bool,
        fill: float = 0.0,
        on_collective: Callable[[OpCall], None] = do_nothing,
        is_sharded: bool = False,
    ) -> None:
        super().__init__()
        self.undo_writes = undo_writes
        self.on_collective = on_collective
        self.is_sharded = is_sharded
        self.has_own_collectives = False
        """Whether the step itself communicates, apart from its sharding."""
        self.fill = fill
        """The value to put in uninitialised memory, since its contents in the live step are not known."""
        self.has_allocated = False
        self.uses_half = False
        self.ops: set[OpInfo] = set()
        self.draws: list[str] = []
        """The name of each op that has drawn random numbers, with their count."""
        self.made_by: weakref.WeakKeyDictionary[torch.UntypedStorage, str] = weakref.WeakKeyDictionary()
        self.leaves: dict[int, Tensor] = {}
        """By ``id``, the tensors that got a gradient in this replay, including those outside the model."""
        self._had_no_gradient: list[Tensor] = []
        self._overwritten: dict[tuple[Any, ...], tuple[Tensor, Tensor]] = {}
        self._generators: dict[Any, Tensor] = {}
        self._run: RunOp = self.launch

    @property
    def is_in_charge(self) -> bool:
        """Whether nothing else uses the step's tensors meanwhile, as a live loop or FSDP may."""
        return self.undo_writes and not self.is_sharded

    def observe(self, observer: Observer) -> None:
        """Add an observer. It sees each op before those that were added earlier, and its result after them."""
        inner = self._run
        self._run = lambda call: observer(call, inner)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(compat.is_distributed_wrapper, types)):
            return NotImplemented  # it comes back as ops on local tensors
        call = OpCall(op, info := inspect_op(op), args, kwargs or {})
        # Walking the graph would find these too, but crashes the process on one that is thousands of nodes deep.
        if (leaf := compat.accumulating_leaf()) is not None and id(leaf) not in self.leaves and self.is_in_charge:
            self.leaves[id(leaf)] = leaf
            if leaf.grad is None:
                self._had_no_gradient.append(leaf)
        self.ops.add(info)
        if info.is_collective:
            self.has_own_collectives |= not is_called_by_sharding()
            self.on_collective(call)
        if info.is_random:
            for generator in call.generators:
                self._generators.setdefault(generator, generator.get_state())
        written = call.written
        if self.undo_writes and not info.is_view:
            for tensor in written:
                self.save(tensor)
        result = self._run(call)
        if info.is_random and "is_layer" not in info.facts:
            drawn = next(tensors_of(result), None)
            self.draws.append(f"{info.name} {0 if drawn is None else drawn.numel()}")
        if info.name == "alias":
            return _as_wanted_subclass(result)
        if not info.is_view:
            for tensor in tensors_of(result):
                self.uses_half |= tensor.dtype in HALF
                storage = storage_of(tensor)
                if storage is not None and (not written or storage in self.made_by):
                    self.made_by[storage] = info.name
        return result

    def launch(self, call: OpCall) -> Any:
        """Run an op, and fill any uninitialised memory that it returns."""
        result = launch_safely(call)
        is_blank = "allocates" in call.info.facts and result.is_floating_point()
        if is_blank and result.layout == torch.strided and result.numel():
            self.has_allocated = True
            result.fill_(self.fill)
        return result

    def save(self, tensor: Tensor) -> None:
        """Copy a tensor that is older than the replay, before an op writes to it."""
        storage = storage_of(tensor)
        if storage is not None and storage not in self.made_by and tensor.layout == torch.strided:
            key = (id(storage), tensor.storage_offset(), tensor.shape, tensor.stride())
            # FSDP frees and refills its own memory in place.
            if key not in self._overwritten and not (self.is_sharded and is_called_by_sharding()):
                self._overwritten[key] = (tensor, torch.clone(tensor.detach()))

    def restore(self) -> None:
        """Undo the replay's writes, random draws and new gradients."""
        for leaf in self._had_no_gradient:
            leaf.grad = None
        for tensor, before in reversed(self._overwritten.values()):
            if not is_freed(tensor):
                overwrite(tensor, before)
        for generator, state in reversed(self._generators.items()):
            generator.set_state(state)
        self._overwritten.clear()
        self._run = self.launch  # the observers hold tensors, and their cycle would wait for the garbage collector
