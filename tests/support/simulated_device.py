"""A pretend accelerator, for catching without a GPU the mistakes that only a GPU would show.

Values are real and live on the CPU. Like CUDA, it refuses to mix devices, has its own RNG and runs
backward on another thread. `STALLS` counts, by source line, whatever would make the host wait, and
foreach calls that would take the slow path. It has no kernels, streams, pinning or autocast casts.
Importing it changes the process for good, so use it in a subprocess:

    trainer = Trainer(strategy=simulated_device.strategy(), ...)
"""

import collections
import traceback

import torch
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.optim.optimizer import _foreach_supported_types as optimizer_foreach_types
from torch.utils._foreach_utils import _foreach_supported_types as foreach_types
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

aten = torch.ops.aten
GENERATOR = torch.Generator()
STALLS = collections.Counter()
READ_BACKS = (aten._local_scalar_dense.default, aten.equal.default, aten.nonzero.default, aten.masked_select.default)


class Backend(_DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_rng_state(self, device=None):
        return GENERATOR.get_state()

    def set_rng_state(self, state, device=None):
        GENERATOR.set_state(state)

    def manual_seed_all(self, seed):
        GENERATOR.manual_seed(seed)


_setup_privateuseone_for_python_backend("sim", Backend())
DEVICE = torch.device("sim", 0)


def stall(kind):
    frame = [f for f in traceback.extract_stack() if f.filename != __file__][-1]
    STALLS[f"{kind} {'/'.join(frame.filename.split('/')[-2:])}:{frame.lineno}"] += 1


class SimTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls,
            values.shape,
            strides=values.stride(),
            storage_offset=values.storage_offset(),
            dtype=values.dtype,
            device=DEVICE,
        )
        tensor.host_values = values
        return tensor

    def __repr__(self):
        return f"SimTensor({self.host_values})"

    def tolist(self):
        stall("tolist")
        return self.host_values.tolist()

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return run(op, args, kwargs or {})


def apply_device_rules(op, args, kwargs, tensors):
    """Count stalls, refuse mixed devices, and say whether the result lives on the device."""
    if op is aten._to_copy.default:
        to_device = torch.device(kwargs.get("device") or args[0].device).type == "sim"
        if to_device != isinstance(args[0], SimTensor) and not kwargs.get("non_blocking"):
            stall("copy")
        return to_device
    if op is aten.copy_.default:
        if isinstance(args[0], SimTensor) != isinstance(args[1], SimTensor) and not any(args[2:]):
            stall("copy")
    elif op is not aten.index.Tensor and any(not isinstance(t, SimTensor) and t.dim() for t in tensors):
        raise RuntimeError(f"{op}: expected all tensors on the same device")
    if op in READ_BACKS:
        stall(op.__name__)
    if op.__name__.startswith("_foreach") and len({(t.device, t.dtype) for t in args[0]}) > 1:
        stall("slow foreach")
    return True


def unwrap(value):
    if isinstance(value, SimTensor):
        return value.host_values
    return torch.device("cpu") if isinstance(value, torch.device) else value


def compute(op, args, kwargs):
    args, kwargs = tree_map(unwrap, (args, kwargs))
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return op(*args, **kwargs)
    with torch.random.fork_rng(devices=[], device_type="cpu"):
        torch.set_rng_state(GENERATOR.get_state())
        result = op(*args, **kwargs)
        GENERATOR.set_state(torch.get_rng_state())
    return result


def run(op, args, kwargs):
    tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
    on_device = apply_device_rules(op, args, kwargs, tensors)
    operands = {id(unwrap(t)): t for t in tensors}

    def wrap(value):
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) in operands:
            return operands[id(value)]
        return SimTensor(value) if on_device else value

    result = tree_map(wrap, compute(op, args, kwargs))
    return return_and_correct_aliasing(op, args, kwargs, result) if op.is_view and on_device else result


def copy_from(source, target, non_blocking=False):
    run(aten.copy_.default, (target, source, non_blocking), {})
    return target


fallbacks, overrides = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
fallbacks.fallback(lambda op, *args, **kwargs: run(op, args, kwargs), "PrivateUse1")
fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
overrides.impl("_copy_from", copy_from, "PrivateUse1")
foreach_types.append(SimTensor)
optimizer_foreach_types.append(SimTensor)


class SimAccelerator(Accelerator):
    setup_device = teardown = lambda self, *args: None
    parse_devices = staticmethod(lambda devices: 1)
    get_parallel_devices = staticmethod(lambda devices: [DEVICE])
    auto_device_count = staticmethod(lambda: 1)
    is_available = staticmethod(lambda: True)
    name = staticmethod(lambda: "sim")


def strategy():
    return SingleDeviceStrategy(DEVICE, accelerator=SimAccelerator())
