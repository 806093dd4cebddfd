"""The private names of torch that the guard relies on. Each has a test that fails when it changes."""

import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from operator import attrgetter
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.nn.utils.prune import BasePruningMethod
from torch.utils._foreach_utils import _has_foreach_support
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _pop_mode, _push_mode
from torch.utils._pytree import tree_leaves, tree_map

from lightning_nanguard._utils.patching import Wrapper, wrapped_everywhere

# Private torch APIs.

__all__ = ["TorchDispatchMode", "tree_leaves", "tree_map"]

without_dispatch_modes = _disable_current_modes
foreach_norm = torch._foreach_norm
foreach_copy = torch._foreach_copy_

WRAPPED_CHILDREN = frozenset(
    {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module", "_original_module"}
)
FSDP_MARKS = ("_fsdp_flattened", "_is_flat_param")
COLLECTIVE_NAMESPACES = frozenset({"c10d", "_c10d_functional", "c10d_functional", "_dtensor"})


def group_by_device_and_dtype(tensors: list[Tensor]) -> Iterator[tuple[torch.dtype, list[Tensor], list[int]]]:
    """Group tensors for foreach ops. Yield each group's dtype, its tensors and their indices in the list."""
    if tensors:
        groups: Any = torch._C._group_tensors_by_device_and_dtype([tensors], True)  # type: ignore[list-item]
        for (_, dtype), ((group,), indices) in groups.items():
            yield dtype, group, indices


def children_of(module: nn.Module) -> dict[str, nn.Module | None]:
    """Return the module's own dict of submodules, not a copy."""
    return module._modules


def buffers_of(module: nn.Module) -> dict[str, Tensor | None]:
    """Return the module's own dict of buffers, not a copy."""
    return module._buffers


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter | None]:
    return module._parameters


def is_persistent(module: nn.Module, buffer_name: str) -> bool:
    return buffer_name not in module._non_persistent_buffers_set


version_of: Callable[[Tensor], int] = attrgetter("_version")
"""Returns a tensor's version counter, which every in-place write increments."""


def is_symbolic_zero(tensor: Tensor) -> bool:
    """Return whether a tensor is an autograd ZeroTensor. It has no memory, and segfaults under a dispatch mode."""
    return tensor._is_zerotensor()


def sparse_values(tensor: Tensor) -> Tensor:
    """Return the stored values without coalescing, which would copy them."""
    return tensor._values() if tensor.is_sparse else tensor.values()


def is_dtensor_type(kind: type) -> bool:
    return kind.__name__ == "DTensor"  # Importing the class would take most of a second.


def is_distributed_wrapper(kind: type) -> bool:
    return kind.__name__ in ("DTensor", "AsyncCollectiveTensor")


def local_shard(tensor: Any) -> Tensor:
    """Return this rank's part of a distributed tensor, and any other tensor as it is."""
    while type(tensor) is not Tensor and is_distributed_wrapper(type(tensor)):
        tensor = tensor._local_tensor if is_dtensor_type(type(tensor)) else tensor.wait()
    return tensor


def is_flattened_by_fsdp(parameter: Tensor) -> bool:
    return any(vars(parameter).get(mark) for mark in FSDP_MARKS)


def communication_states(wrapper: Any) -> list[object]:
    """Return the state objects of a DDP wrapper's communication hooks."""
    return [state for _, state in wrapper._comm_hooks]


def is_joining(wrapper: Any) -> bool:
    """Return whether a DDP wrapper has been put under ``join``, for uneven inputs."""
    return wrapper._join_config.enable


def is_replicated_in_place(module: nn.Module) -> bool:
    """Return whether a module uses the composable form of DDP, which has no wrapper."""
    return any(kind.__module__ == "torch.distributed._composable.replicate" for kind in type(module).__mro__)


def scale_of(scaler: Any) -> Tensor | None:
    """Return a GradScaler's scale without synchronizing, or ``None`` before its first use."""
    return scaler._scale


def unscales_in_step(optimizer: object) -> bool:
    """Return whether a GradScaler leaves the unscaling to this optimizer, as it does for fused ones."""
    return hasattr(optimizer, "_step_supports_amp_scaling") and optimizer._step_supports_amp_scaling


def next_node_number() -> int:
    """Return the sequence number that this thread's next autograd node will get."""
    return torch.autograd._get_sequence_nr()


def running_node() -> tuple[str, int] | None:
    """Return the name and sequence number of the autograd node that is running, if any."""
    node = torch._C._current_autograd_node()
    return None if node is None else (node.name().rpartition("::")[2], node._sequence_nr())


def argument_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def written_arguments(op: Any) -> frozenset[str]:
    """Return the names of the arguments that an op writes to."""
    names = {arg.name for arg in op._schema.arguments if arg.alias_info is not None and arg.alias_info.is_write}
    if "batch_norm" in op.__name__ and "backward" not in op.__name__:
        names |= {"running_mean", "running_var"}  # The op writes to these, but its schema doesn't say so.
    if op.__name__.startswith("_cudnn_rnn."):
        names.add("dropout_state")
    return frozenset(names)


def is_operator(op: object) -> bool:
    """Return whether an op is an ordinary one, rather than a higher-order op such as ``torch.cond``."""
    return isinstance(op, torch._ops.OpOverload)


_eager_stance = ExitStack()
_eager_blocks = 0


@contextmanager
def force_eager() -> Iterator[None]:
    """Run compiled code eagerly during a block. Before torch 2.6 this does nothing.

    These blocks may end in any order, as they do when two optimizers are traced. The last one to end restores the
    compiler's stance.
    """
    global _eager_blocks
    if "torch._dynamo" not in sys.modules or not hasattr(torch.compiler, "set_stance"):
        yield
        return
    if _eager_blocks == 0:
        _eager_stance.enter_context(torch.compiler.set_stance("force_eager"))
    _eager_blocks += 1
    try:
        yield
    finally:
        _eager_blocks -= 1
        if _eager_blocks == 0:
            _eager_stance.close()


def is_compiler_running() -> bool:
    """Return whether ``torch.compile`` is compiling on this thread. It then runs ops on tensors without values."""
    return torch._guards.TracingContext.try_get() is not None


def is_compiled(modules: Sequence[nn.Module]) -> bool:
    """Return whether ``torch.compile`` has been applied to any of these modules, in any of its forms."""
    return any(
        "_orig_mod" in module._modules
        or module._compiled_call_impl is not None
        or getattr(module, "_compiler_ctx", None) is not None
        or any(hasattr(getattr(module, name, None), "_torchdynamo_orig_callable") for name in _STEP_METHODS)
        for module in modules
    )


_STEP_METHODS = ("forward", "training_step")


def reapply_pruning(modules: Sequence[nn.Module]) -> None:
    """Recompute each pruned weight, which ``torch.nn.utils.prune`` does only at the next forward pass."""
    for module in modules:
        for hook in module._forward_pre_hooks.values():
            if isinstance(hook, BasePruningMethod):
                hook(module, ())


def accumulating_leaf() -> Tensor | None:
    """Return the tensor whose ``grad`` autograd is writing at this moment, if any."""
    node = torch._C._current_autograd_node()
    return node.variable if isinstance(node, torch._C._functions.AccumulateGrad) else None  # type: ignore[attr-defined]


def frames_of_other_threads() -> Iterator[FrameType]:
    for thread, innermost in sys._current_frames().items():
        if thread != threading.get_ident():
            yield from (frame for frame, _ in traceback.walk_stack(innermost))


MODULE_BOOKKEEPING = frozenset(vars(nn.Module()))
"""The attributes that every module has, such as its dicts of parameters, buffers, submodules and hooks."""


def is_in_function_transform() -> bool:
    """Return whether the caller runs under ``vmap``, ``grad`` or another of ``torch.func``'s transforms."""
    return torch._C._are_functorch_transforms_active()


def is_traced_or_transformed() -> bool:
    """Return whether the caller runs under ``torch.jit.trace`` or one of ``torch.func``'s transforms."""
    return torch._C._is_tracing() or torch._C._are_functorch_transforms_active()


def scripting_past_wrappers() -> AbstractContextManager[None]:
    """Return a context in which TorchScript compiles the original methods, not the guard's wrappers around them."""

    def make_stub(original: Callable[..., Any], method: Any, name: str) -> Any:
        while isinstance(method, Wrapper):
            method = method.__wrapped__
        return original(method, name)

    return wrapped_everywhere(torch.jit._recursive, "make_stub", make_stub)


_ended_modes: list[TorchDispatchMode] = []
"""torch takes a mode off the stack while it handles an op, and then puts it back. The garbage collector can end the
mode's block in between, so a later change of the stack has to remove it. Until then this list keeps it alive, since
torch 2.4 crashes when it pops a mode that nothing else refers to."""


@contextmanager
def outermost_mode(mode: TorchDispatchMode) -> Iterator[None]:
    """Put a dispatch mode at the bottom of the stack, so that the user's modes can start and end in any order.

    If the block may start or end inside the user's ``inference_mode``, it also needs :func:`modes_across_inference`.
    """

    def set_modes(first: list[TorchDispatchMode]) -> None:
        present = [_pop_mode() for _ in range(torch._C._len_torch_dispatch_stack())]
        others = [other for other in reversed(present) if other is not mode and other not in _ended_modes]
        _ended_modes[:] = [ended for ended in _ended_modes if ended not in (*present, *first)]
        for kept in (*first, *others):
            _push_mode(kept)

    set_modes([mode])
    try:
        yield
    finally:
        _ended_modes.append(mode)
        set_modes([])


def modes_across_inference() -> AbstractContextManager[None]:
    """Let a dispatch mode start or end inside an ``inference_mode`` that is entered during this block.

    On exit, ``inference_mode`` restores the flag that says whether any dispatch mode is active. Without this fix, a
    mode that started inside would see no more ops, and the next op after a mode that ended inside would crash.
    """
    spare = TorchDispatchMode()  # torch 2.4 crashes when it pops a mode that nothing else refers to.

    def refresh_flag() -> None:
        with without_dispatch_modes():  # Only the first push sets the flag, and only the last pop clears it.
            _push_mode(spare)
            _pop_mode()

    def enter(original: Callable[..., None], context: Any) -> None:
        original(context)
        ending = ExitStack()
        ending.callback(refresh_flag)
        ending.push(context._inference_mode_context.__exit__)
        context._inference_mode_context = ending

    return wrapped_everywhere(torch.inference_mode, "__enter__", enter)


def subclassing_under_modes() -> AbstractContextManager[None]:
    """Let ``as_subclass`` work under a dispatch mode, where it raises before torch 2.7."""

    def as_subclass(original: Callable[..., Tensor], tensor: Tensor, cls: type) -> Tensor:
        with without_dispatch_modes():
            return original(tensor, cls)

    return wrapped_everywhere(Tensor, "as_subclass", as_subclass) if torch.__version__ < "2.7" else nullcontext()


def inner_tensors(tensor: Tensor) -> list[Tensor]:
    """Return the tensors in which a subclass, such as a quantised one, really keeps its values."""
    flatten = getattr(type(tensor), "__tensor_flatten__", None)
    return [] if flatten is None or tensor.is_nested else [getattr(tensor, name) for name in flatten(tensor)[0]]


def release_pinned_memory() -> None:
    """Return freed pinned memory to the operating system. torch would otherwise cache it."""
    if torch.cuda.is_initialized():
        public = getattr(getattr(torch, "accelerator", None), "empty_host_cache", None)
        empty_cache = public or vars(torch._C).get("_host_emptyCache")
        if empty_cache is not None:  # torch 2.4 has neither function.
            with suppress(RuntimeError):  # If the device has failed, don't hide the user's own error about that.
                empty_cache()


def clips_with_foreach(gradient: Tensor) -> bool:
    """Return whether ``clip_grad_norm_`` takes the norms of such gradients with ``_foreach_norm``."""
    return _has_foreach_support([gradient], gradient.device)


CLIPPING = (torch.nn.utils.clip_grad, "_group_tensors_by_device_and_dtype")
"""A function that all of torch's gradient clipping calls first, however the script has imported the clipping."""


def clipping_would_raise() -> bool:
    """Return whether the running call of torch's clipping has ``error_if_nonfinite=True``."""
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_filename == CLIPPING[0].__file__)
    return any(frame.f_locals.get("error_if_nonfinite") for frame in frames)


def is_from_compiled_code(node: Any) -> bool:
    """Return whether an autograd node is the backward pass of a graph from ``torch.compile``."""
    return node.name() == "CompiledFunctionBackward"


def group_size_among(arguments: Sequence[Any]) -> int | None:
    """Return the number of ranks in a collective op with these arguments, or ``None`` if they name no group."""
    for argument in reversed(arguments):
        if isinstance(argument, torch.ScriptObject) and "ProcessGroup" in argument._type().name():  # type: ignore[attr-defined]
            return torch.distributed.ProcessGroup.unbox(argument).size()
        if isinstance(argument, str):
            return torch.distributed.distributed_c10d._resolve_process_group(argument).size()  # type: ignore[arg-type]
    return None


# Recognise the frames of torch and other frameworks on the Python stack.

TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep


def _in_torch(*paths: str) -> tuple[str, ...]:
    return tuple(TORCH_FOLDER + path.replace("/", os.sep) for path in paths)


_ENGINE = _in_torch("autograd/graph.py", "autograd/__init__.py")
_FUNCTION, _CHECKPOINT = _in_torch("autograd/function.py", "utils/checkpoint.py")
_TRANSFORMS = _in_torch("_functorch/eager_transforms.py")
_PLUMBING = _in_torch("_dynamo", "_compile", "_ops", "_tensor", "overrides", "utils", "nn/modules/module.py")


def starts_backward(code: CodeType) -> bool:
    return code.co_filename in _ENGINE


def applies_custom_function(code: CodeType) -> bool:
    return code.co_filename == _FUNCTION and code.co_name == "apply"


def differentiates_function(code: CodeType) -> bool:
    """Return whether code is part of a ``torch.func`` transform such as ``grad``.

    Under such a transform, a dispatch mode sees unwrapped tensors that don't require gradients.
    """
    return code.co_filename in _TRANSFORMS


def recomputes_forward(code: CodeType) -> bool:
    """Return whether a frame inside a backward pass recomputes the forward pass.

    A module call at that point means activation checkpointing, whichever library implements it.
    """
    return code.co_name == "_call_impl" or (code.co_filename == _CHECKPOINT and code.co_name != "__torch_dispatch__")


def is_plumbing(code: CodeType) -> bool:
    """Return whether code is torch's own and only forwards a call, so that its frame is of no use in a report."""
    return code.co_filename.startswith(_PLUMBING)


def custom_function_of(frame: FrameType) -> str | None:
    """Return the name of the ``autograd.Function`` whose ``forward`` or ``backward`` runs in a frame, if one does."""
    code = frame.f_code
    if code.co_name not in ("forward", "backward") or not code.co_argcount:
        return None
    context: Any = frame.f_locals.get(code.co_varnames[0])
    return context._forward_cls.__name__ if issubclass(type(context), BackwardCFunction) else None


def tensor_subclass_being_made(frame: FrameType) -> type[torch.Tensor] | None:
    """Return the tensor subclass that a frame may be constructing, as in ``Subclass(tensor)``."""
    names = ["cls"] if frame.f_code.co_name == "__new__" else [*frame.f_code.co_names, *frame.f_code.co_freevars]
    values = (frame.f_locals.get(name, frame.f_globals.get(name)) for name in names)
    kinds = {value for value in values if isinstance(value, type) and issubclass(value, torch.Tensor)}
    kinds -= {torch.Tensor, torch.nn.Parameter}
    return kinds.pop() if len(kinds) == 1 else None


def is_called_by_sharding() -> bool:
    """Return whether the running op was called by FSDP or DeepSpeed itself, rather than by the wrapped model."""
    for frame, _ in traceback.walk_stack(None):
        module = frame.f_globals.get("__name__", "")
        if module.startswith(("torch.distributed.fsdp", "deepspeed.")):
            return True
        if module.startswith("torch.nn.") or module.partition(".")[0] not in ("torch", "lightning_nanguard"):
            return False
    return False


def is_called_by_lightning() -> bool:
    callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return any(name.startswith(("lightning.pytorch.", "pytorch_lightning.")) for name in callers)
