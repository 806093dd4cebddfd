"""Patching other libraries for a while, at once or as soon as they are imported, and undoing every patch.

Every patch goes through this module. This is the full list. Names in bold are patched on a class or a module, and the
others on a single object.

- A Lightning fit patches the strategy's steps, ``backward`` and ``on_exception``; the loops' methods around a batch, a
  validation, the end of an epoch, the end of the run and the schedulers; the precision plugin's ``_after_closure`` and
  ``clip_grad_by_norm``; ``save_checkpoint``; the saves of ``ModelCheckpoint``; and the check of ``EarlyStopping``. In
  manual optimization it also patches each optimizer's ``step``.
- Any Lightning stage patches the strategy's evaluation steps and ``process_dataloader``, and the loops' logging and
  ends, so that results are checked before they are averaged.
- ``TransformersGuard`` patches the Trainer's ``_run_epoch``, ``get_batch_samples``, ``training_step``, evaluation,
  ``_maybe_log_save_evaluate`` and ``_save_checkpoint``; ``accelerator.backward``; ``call_event``; some callbacks'
  hooks; and **rotate_checkpoints**. For a skipped step it patches the clipping and the optimizer's and the scheduler's
  ``step``.
- ``LoopGuard`` patches the optimizer's ``step``, if that takes a closure, is not torch's own, or has a lowered learning
  rate.
- ``watch`` patches the optimizer's ``step``, and **the functions in watch/patches.py**, once for all watches.
- Both patch **Module.state_dict, Module.load_state_dict, Module.__getstate__ and Optimizer.state_dict**, from a batch
  until ``close`` or, for ``LoopGuard``, ``verify``.
- Under DeepSpeed, the engine's ``step`` is patched, and for a skipped step the optimizer's ``_update_scale``.
- ``nanguard run`` patches **Optimizer.__init__, transformers.Trainer.train and DataLoader._get_iterator** and, until
  there is an optimizer, **Tensor.backward**. ``--trace`` adds **Module.__call__, Tensor.numpy and Tensor.tolist**.
- ``nanguard replay`` and the worker that fetches samples patch **the file functions in file_redirection.py**. The
  command also patches **wandb.init, and the functions that start ranks and workers**.
- A live trace patches **inference_mode.__enter__** and, before torch 2.7, **Tensor.as_subclass**.
- A loader's ``batch_sampler`` is patched while an iterator is made, to learn the indices of each batch.
- A repair that runs a step again patches the hooks of the module and of other callbacks, so that the step counts once.
  The precision repair patches the chosen modules' ``forward``, and **TorchScript's make_stub**.
- A replay patches logging; the steps of optimizers and schedulers; the ``forward`` of DDP and ``DataParallel``;
  **Fabric's flag for a backward pass**; **the functions in effects.py**; and, to try float32, **autocast.__init__**.
"""

import inspect
import operator
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial, wraps
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import FunctionType, MethodType, ModuleType
from typing import Any

_ABSENT = object()


@contextmanager
def patched(target: object, **replacements: Any) -> Iterator[None]:
    """Replace attributes of one object until the block ends."""
    # Through __dict__, since modules and wrappers intercept setattr.
    attributes = vars(target)
    previous = {name: attributes.get(name, _ABSENT) for name in replacements}
    attributes.update(replacements)
    try:
        yield
    finally:
        for name, value in previous.items():
            if value is _ABSENT:
                attributes.pop(name, None)
            else:
                attributes[name] = value


def do_nothing(*args: Any, **kwargs: Any) -> None:
    pass


class Wrapper(partial):
    """Stands in for a method. A copy or a pickle of its owner, as a DataLoader's worker gets, has the original."""

    _recipe: tuple[Any, ...]

    def __new__(cls, owner: object, name: str, wrapper: Callable[..., Any]) -> "Wrapper":
        original = getattr(owner, name)
        self = super().__new__(cls, wrapper, original)
        vars(self)["__wrapped__"] = original
        # A class's own method is looked up by this name, since a decorator may have given it another.
        self._recipe = (operator.getitem, ([original], 0)) if name in vars(owner) else (getattr, (owner, name))
        return self

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["__wrapped__"], name)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._recipe


@contextmanager
def wrapped(target: object, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Send the calls of one object's method to ``wrapper(original, ...)`` until the block ends."""
    with patched(target, **{name: Wrapper(target, name, wrapper)}):
        yield


def wrapped_method(target: object, name: str, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Like :func:`wrapped`, but the method stays a bound one, as a scheduler expects of its optimizer's ``step``."""
    original = getattr(target, name)

    @wraps(getattr(original, "__func__", original))
    def method(self: object, *args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return patched(target, **{name: MethodType(method, target)})


@contextmanager
def wrapped_everywhere(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Send the calls of a class's method or a module's function to ``wrapper(original, ...)`` until the block ends.

    Such blocks may end in any order. A patch that another has covered stays in place, and only passes calls on.
    """
    original = inspect.getattr_static(owner, name)
    is_inherited = name not in vars(owner)
    is_active = True

    @wraps(original)
    def patch(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs) if is_active else original(*args, **kwargs)

    setattr(owner, name, patch)
    try:
        yield
    finally:
        is_active = False
        _ended[patch] = original
        while isinstance(top := vars(owner)[name], FunctionType) and top in _ended:
            setattr(owner, name, _ended.pop(top))
        if is_inherited and vars(owner)[name] is original:
            delattr(owner, name)


_ended: dict[Callable[..., Any], Callable[..., Any]] = {}
"""The patches that wait to be uncovered, and what each had replaced."""


class SharedPatches:
    """Patches that several guards use. They are in place as long as one of them is, which is held only weakly."""

    def __init__(self, apply: Callable[[ExitStack], None]) -> None:
        self.users: tuple[weakref.ref[Any], ...] = ()
        self._apply = apply
        self._stack = ExitStack()

    @contextmanager
    def including(self, user: weakref.ref[Any]) -> Iterator[None]:
        """Count a guard among the users until the block ends."""
        is_first = not self.users
        self.users = (*self.users, user)
        try:
            if is_first:
                self._apply(self._stack)
            yield
        finally:
            self.users = tuple(other for other in self.users if other is not user)
            if not self.users:
                self._stack.close()


# Run a callback when a module is imported, without importing the module early.


class _Finder:
    """An import hook that finds one module in the usual way, and calls ``action`` once the module has loaded."""

    def __init__(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self.name = name
        self.action = action
        self._is_searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self.name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec: Any = find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None and spec.loader is not None:
            load = spec.loader.exec_module

            def load_and_act(module: ModuleType) -> None:
                spec.loader.exec_module = load  # This may be the wrapper of another _Finder.
                load(module)
                self.action(module)

            spec.loader.exec_module = load_and_act
        return spec


@contextmanager
def after_import(name: str, action: Callable[[ModuleType], None]) -> Iterator[None]:
    """Call ``action`` with a module once it has been imported, now or during the block."""
    finder = _Finder(name, action)
    if sys.modules.get(name) is not None:
        action(sys.modules[name])
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
