"""Each private name that the guard relies on, so that a release which moves one fails here first."""

import gc
import inspect
import threading
import traceback
import weakref
from contextlib import ExitStack
from functools import partial

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, StochasticWeightAveraging
from torch import nn
from torch.nn.utils import prune
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torchmetrics import CatMetric, SumMetric

from lightning_nanguard._integrations.lightning import internals
from lightning_nanguard._integrations.lightning import internals as trainers
from lightning_nanguard._monitor.savepoint import SavedMetric
from lightning_nanguard._utils import frameworks, torch_internals
from lightning_nanguard._utils import torch_internals as compat
from lightning_nanguard._utils.patching import wrapped
from lightning_nanguard._utils.tensors import nonfinite_kind
from tests.support.helpers import NAN, At, ManualNet, Net, ema, fit, loader, make_batches, make_trainer

aten = torch.ops.aten


def test_compiler_is_seen_to_run():
    seen = []

    def backend(graph, inputs):
        seen.append(compat.is_compiler_running())
        return graph

    torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
    assert (seen, compat.is_compiler_running()) == ([True], False)


def test_foreach_and_grouping():
    a, b, c = torch.ones(4), torch.ones(1, dtype=torch.half), torch.zeros(4)
    groups = {dtype: indices for dtype, _, indices in compat.group_by_device_and_dtype([a, b, c])}
    assert groups == {torch.float32: [0, 2], torch.float16: [1]}
    compat.foreach_copy([c], [a])
    assert compat.foreach_norm([c])[0] == 2
    assert compat.version_of(c) == 1


def test_module_tables_and_wrappers():
    layer = nn.BatchNorm1d(2)
    layer.register_buffer("scratch", torch.ones(1), persistent=False)
    assert compat.buffers_of(layer)["running_mean"] is layer.running_mean
    assert compat.own_parameters(layer)["bias"] is layer.bias
    assert [compat.is_persistent(layer, name) for name in ("running_mean", "scratch")] == [True, False]
    compiled = torch.compile(layer, backend="eager")
    assert dict(compiled.named_children()).keys() <= compat.WRAPPED_CHILDREN
    assert (compat.is_compiled([compiled]), compat.is_compiled([layer])) == (True, False)


def test_sparse_values_share_memory():
    tensor = torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], (2,))
    compat.sparse_values(tensor).zero_()
    assert tensor.to_dense().sum() == 0


def test_symbolic_zeros():
    zeros = (torch._efficientzerotensor(2), torch.zeros(2))
    assert list(map(compat.is_symbolic_zero, zeros)) == [True, False]


def test_scaler_and_fused_optimizer():
    scaler, weight = torch.amp.GradScaler("cpu", 4.0), nn.Parameter(torch.ones(1))
    assert compat.scale_of(scaler) is None
    scaler.scale(weight)
    assert compat.scale_of(scaler) == 4
    assert [compat.unscales_in_step(torch.optim.Adam([weight], fused=fused)) for fused in (True, False)] == [
        True,
        False,
    ]


def test_autograd_nodes():
    number, seen = compat.next_node_number(), []
    result = torch.ones((), requires_grad=True).exp()
    result.grad_fn.register_prehook(lambda _: seen.append(compat.running_node()))
    result.backward()
    assert (seen, compat.running_node()) == ([("ExpBackward0", number)], None)


def test_schemas():
    assert compat.argument_names(aten.add_.Tensor) == ["self", "other", "alpha"]
    assert compat.written_arguments(aten.add_.Tensor) == {"self"}
    assert "running_var" in compat.written_arguments(aten.native_batch_norm.default)
    assert (compat.is_operator(aten.add.Tensor), compat.is_operator(torch.ops.higher_order.cond)) == (True, False)


def test_dispatch_modes_can_be_paused():
    class Refusing(compat.TorchDispatchMode):
        def __torch_dispatch__(self, *args, **kwargs):
            raise AssertionError

    with Refusing(), compat.without_dispatch_modes():
        assert torch.ones(1) == 1


def test_storage_object_lives_as_long_as_its_memory():
    tensor = torch.ones(4)
    storage, view = weakref.ref(tensor.untyped_storage()), tensor[1:]
    del tensor
    gc.collect()
    assert storage() is view.untyped_storage()
    del view
    assert storage() is None


@pytest.mark.parametrize("kind", [SumMetric, CatMetric])
def test_metric_state(kind):
    metric = kind()
    metric.update(torch.tensor([2.0]))
    state = SavedMetric(metric)
    metric.update(torch.tensor([3.0]))
    metric.compute()
    state.restore()
    assert (metric.compute(), metric.update_count) == (2, 1)


def test_position_in_the_loop():
    seen = []

    def look(trainer, model):
        functions = (trainers.is_accumulating, trainers.logger_step, trainers.should_log)
        counters = trainers.FitCounters(trainer)
        batch_idx = counters.batches.current.ready - 1
        assert counters.epochs.current.processed == trainer.current_epoch
        assert counters.steps.completed == trainer.global_step
        seen.append((batch_idx, *(function(trainer) for function in functions), trainers.current_hook(model)))
        assert not trainers.runs_forward_only(trainer)
        assert callable(getattr(*trainers.scheduler_updates(trainer)))

    fit(Net(), make_batches(4), At([0, 3], look), accumulate_grad_batches=2, log_every_n_steps=2)
    assert seen == [(0, True, 0, False, "on_train_batch_end"), (3, False, 1, True, "on_train_batch_end")]


@pytest.mark.parametrize("make", [Net, ManualNet])
def test_global_step(make):
    trainer = fit(make(), make_batches(3))
    trainers.set_global_step(trainer, 7)
    trainers.cancel_next_increment(trainer)
    assert trainer.global_step == 6


def test_logged_values():
    def log_and_forget(trainer, model):
        saved = internals.SavedLogs(trainer)
        model.log("extra", NAN)
        saved.restore()
        trainers.callback_metrics(trainer)["mine"] = torch.ones(())
        trainers.progress_bar_metrics(trainer)["mine"] = 1

    trainer = fit(Net(), make_batches(2), At([1], log_and_forget))
    assert "extra" not in trainer.callback_metrics
    assert trainer.callback_metrics["mine"] == trainer.progress_bar_metrics["mine"] == 1


def test_callbacks_that_remember_a_step():
    saved, saver, swa = [], ModelCheckpoint("ckpt"), StochasticWeightAveraging(0.01, 1)
    capture = At([1], lambda trainer, model: saved.append(internals.SavedAveraging(swa, model)))
    trainer = fit(Net(scheduler=False), make_batches(3), capture, swa, saver, max_epochs=3, enable_checkpointing=True)
    saved[0].before_rollback()
    saved[0].restore()
    trainers.rewind_checkpoint_callbacks(trainer, 2)
    assert (saver._last_global_step_saved, saved[0].count, swa.n_averaged) == (2, 1, 3)
    assert len(internals.averaged_models(trainer)) == 1


def test_step_of_weight_averaging():
    averaging = ema()
    model = fit(Net(), make_batches(3), averaging).lightning_module
    saved = internals.SavedAveraging(averaging, model)
    assert (saved.step, saved.count) == (3, 3)


def test_loop_methods_lie_around_the_hooks():
    events, stack = [], ExitStack()

    def note(name, original, *args):
        events.append(name)
        return original(*args)

    class Noting(L.Callback):
        def on_train_start(self, trainer, model):
            for name, (owner, method) in trainers.loop_methods(trainer)._asdict().items():
                stack.enter_context(wrapped(owner, method, partial(note, name)))

    class Validated(Net):
        def validation_step(self, batch):
            pass

    hooks = ("on_train_batch_start", "on_train_batch_end", "on_validation_start", "on_train_epoch_end", "on_train_end")
    model = Validated()
    for hook in hooks:
        setattr(model, hook, lambda *_, hook=hook: events.append(hook))
    with stack:
        fit(model, make_batches(1), Noting(), val=make_batches(1), num_sanity_val_steps=0)
    assert events == [
        *("before_batch", hooks[0], hooks[1], "after_batch"),
        *("before_validation", hooks[2], "before_batch", "after_batch"),
        *("before_epoch_end", hooks[3], "before_train_end", hooks[4]),
    ]


def test_marks_that_torch_leaves_on_its_objects():
    from torch.distributed.fsdp import _common_utils, _flat_param

    sources = inspect.getsource(_common_utils) + inspect.getsource(_flat_param)
    assert all(mark in sources for mark in compat.FSDP_MARKS)
    assert "self._comm_hooks" in (source := inspect.getsource(nn.parallel.DistributedDataParallel))
    assert "_join_config" in source
    assert {"_buffers", "_forward_hooks"} <= compat.MODULE_BOOKKEEPING
    assert frameworks.hyperparameters_of(Net()) == {}


def test_pruning_is_applied_afresh():
    layer = prune.l1_unstructured(nn.Linear(2, 1), "weight", 1)
    layer.weight_orig.data.fill_(3)
    compat.reapply_pruning([layer])
    assert sorted(layer.weight[0].tolist()) == [0, 3]


def test_leaf_that_gets_its_gradient_and_the_frames_around_it():
    class Watching(compat.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            leaves.append(compat.accumulating_leaf())
            codes.extend(frame.f_code for frame, _ in traceback.walk_stack(None))
            return op(*args, **(kwargs or {}))

    leaves, codes, weight = [], [], torch.ones(2, requires_grad=True)
    with Watching():
        checkpoint(torch.exp, weight, use_reentrant=False).sum().backward()
    assert (leaves[0], leaves[-1] is weight) == (None, True)
    assert all(
        any(map(test, codes))
        for test in (torch_internals.starts_backward, torch_internals.recomputes_forward, torch_internals.is_plumbing)
    )


def test_frames_of_other_threads():
    done = threading.Event()
    thread = threading.Thread(target=done.wait)
    thread.start()
    names = [frame.f_code.co_name for frame in compat.frames_of_other_threads()]
    done.set()
    assert "run" in names
    assert "test_frames_of_other_threads" not in names


def test_manual_optimization_and_attaching():
    model = ManualNet()
    trainer = fit(model, make_batches(1))
    model.toggle_optimizer(trainer.optimizers[0])
    assert list(trainers.untoggled_flags(model).values()) == [True] * 6
    assert trainers.optimizer_wrappers(trainer) == [model.optimizers()]
    fresh = Net()
    with trainers.attached(fresh, make_trainer(), epoch=2, step=9):
        assert (fresh.current_epoch, fresh.global_step) == (2, 9)


def test_fabric():
    fabric, layer = L.Fabric(accelerator="cpu", precision="bf16-mixed"), nn.Linear(1, 1)
    optimizer = torch.optim.SGD(layer.parameters())
    model, wrapped = fabric.setup(layer, optimizer)
    assert trainers.unwrap_fabric_optimizer(wrapped) is trainers.unwrap_fabric_optimizer(optimizer) is optimizer
    with trainers.inside_fabric_backward():
        model(torch.ones(1)).backward()
    assert layer.bias.grad == 1


@pytest.mark.parametrize("raises", [False, True])
def test_clipping_shows_whether_it_would_raise(raises):
    seen, weight = [], nn.Parameter(torch.ones(2))
    weight.sum().backward()

    def spy(original, *args, **kwargs):
        seen.append(compat.clipping_would_raise())
        return original(*args, **kwargs)

    with wrapped(*compat.CLIPPING, spy):
        nn.utils.clip_grad_norm_([weight], 1.0, error_if_nonfinite=raises)
    assert seen[0] is raises


def test_evaluation_ends_before_its_last_hooks():
    events = []

    class Validated(Net):
        def validation_step(self, batch, batch_idx):
            events.append("batch")

        def on_validation_epoch_end(self):
            events.append("hook")

    trainer = make_trainer()
    with ExitStack() as stack:
        for owner, name in trainers.evaluation_ends(trainer):
            stack.enter_context(wrapped(owner, name, lambda original: events.append("end") or original()))
        trainer.validate(Validated(), iter(make_batches(2)), verbose=False)
    assert events == ["batch", "batch", "end", "hook"]


def test_mode_whose_block_ends_inside_an_op_leaves_the_stack_with_the_next_change():
    class Ending(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            block.close()
            return op(*args, **(kwargs or {}))

    block = ExitStack()
    block.enter_context(compat.outermost_mode(Ending()))
    torch.ones(1)
    assert torch._C._len_torch_dispatch_stack() == 1
    with compat.outermost_mode(Ending()):
        pass
    assert torch._C._len_torch_dispatch_stack() == 0


def test_methods_that_save_stop_and_call_the_optimizer_hooks_are_the_ones_in_use():
    called, stack = [], ExitStack()
    saver, stopper = ModelCheckpoint("ckpt", save_last=True), L.pytorch.callbacks.EarlyStopping("loss_epoch")

    def note(name, original, *args):
        called.append(name)
        return original(*args)

    trainer = make_trainer(saver, stopper, enable_checkpointing=True)
    methods = [
        trainers.optimizer_hooks(trainer),
        (stopper, trainers.CHECKS_EARLY_STOPPING),
        (saver, trainers.SAVES_TOP_K),
        (saver, trainers.SAVES_LAST),
    ]
    with stack:
        for owner, name in methods:
            stack.enter_context(wrapped(owner, name, partial(note, name)))
        trainer.fit(Net(), loader(make_batches(1)))
    assert called[:4] == [name for _, name in methods]
    assert trainers.checkpoint_metrics(saver, trainer)["step"] == 1
    assert "loss_epoch" in trainers.names_logged_in_training(trainer)


def test_packed_codes_under_a_float_dtype_are_no_numbers():
    packed = nn.Parameter(torch.tensor([NAN]), requires_grad=False)
    assert nonfinite_kind(packed) == "NaN"
    packed.quant_state = object()
    assert nonfinite_kind(packed) is None
