"""Checking a Trainer's validation, test and prediction steps, and the metrics that steer its run."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import cached_property, partial
from typing import Any

import torch

from lightning_nanguard._compat import lightning as compat
from lightning_nanguard._compat.lightning import Trainer
from lightning_nanguard._compat.patching import do_nothing, patched, wrapped
from lightning_nanguard._compat.torch import without_dispatch_modes
from lightning_nanguard.adapters.lightning.host import LoaderTracker, model_of, monitored_names
from lightning_nanguard.base.devices import is_alive
from lightning_nanguard.base.model import ModelIndex
from lightning_nanguard.base.step import Backward, BadOutput, Position
from lightning_nanguard.checks.poison import StateCheck
from lightning_nanguard.engine.evaluation import Evaluation, first_bad_output, outputs_of_step
from lightning_nanguard.incident import Incident, Stage
from lightning_nanguard.options import Options
from lightning_nanguard.reporting.reporter import Reporter

_STEPS: dict[Stage, str] = {"validate": "validation_step", "test": "test_step", "predict": "predict_step"}


class EvaluationAdapter:
    """Hands each evaluation batch and its results to an :class:`Evaluation`."""

    def __init__(
        self,
        trainer: Trainer,
        options: Options,
        loaders: LoaderTracker,
        reporter: Reporter,
        on_incident: Callable[[Incident], None],
    ) -> None:
        self.trainer, self.options, self.loaders = trainer, options, loaders
        self.reporter, self.on_incident = reporter, on_incident
        self.batch_idx: int | None = None
        """Set by the guard's hook before each batch. The Tuner's batches, which run without callbacks, have none."""
        self.is_in_training = self._has_unread = False
        self._logged: dict[str, Any] = {}
        """What the running step has logged, before it is averaged or synced."""

    @cached_property
    def evaluation(self) -> Evaluation:
        return Evaluation(self.options, model_of(self.trainer), self.reporter, self.on_incident)

    def install(self, patches: ExitStack) -> None:
        for stage, name in _STEPS.items():
            patches.enter_context(wrapped(self.trainer.strategy, name, partial(self._step, stage)))
        for owner, name in compat.evaluation_ends(self.trainer):
            patches.enter_context(wrapped(owner, name, self._before_end))
        for owner, name in compat.evaluation_logs(self.trainer):
            patches.enter_context(wrapped(owner, name, torch.compiler.disable(self._log)))

    def _before_end(self, original: Callable[[], Any]) -> Any:
        self.read_results()  # before the hooks, in which a callback may swap the weights
        return original()

    def read_results(self) -> None:
        """Report the batches that have not been read yet."""
        if self._has_unread:
            self._has_unread = False
            with self._repaired(), self.reporter.shielded("check an evaluation step"):
                self.evaluation.read_results()

    def after_error(self, error: BaseException) -> None:
        """Report the batches before an error, which their NaN may have caused."""
        if self._has_unread and isinstance(error, Exception) and is_alive(self.trainer.strategy.root_device):
            self.read_results()

    def _repaired(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.is_in_training else self.evaluation.repaired()

    def _log(self, original: Callable[..., None], hook: str, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        self._logged[name] = value
        original(hook, name, value, *args, **kwargs)

    def _step(self, stage: Stage, original: Callable[..., Any], *args: Any) -> Any:
        batch_idx, self.batch_idx = self.batch_idx, None
        if batch_idx is None:
            return original(*args)
        with self._repaired():
            is_watched, self._logged = False, {}
            with self.reporter.shielded("check an evaluation step"):
                position = Position(self.trainer.current_epoch, self.trainer.global_step, batch_idx)
                self.evaluation.begin_batch(args[0], position, self.loaders.current_draw())
                is_watched = self._has_unread = True
            returned = original(*args)
            logged, self._logged = self._logged, {}
            if is_watched:
                with self.reporter.shielded("check an evaluation step"):
                    step = _EvaluationStep(self.trainer, stage, original, args[1:])
                    self.evaluation.end_batch(stage, outputs_of_step(returned, logged, stage == "predict"), step)
        return returned


class _EvaluationStep:
    """An evaluation step in a form that a replay can call. It hands over the first of its results that is bad."""

    def __init__(self, trainer: Trainer, stage: Stage, call: Callable[..., Any], other_args: tuple[Any, ...]) -> None:
        self.trainer, self.stage, self.call, self.other_args = trainer, stage, call, other_args
        self.function = getattr(type(trainer.lightning_module), _STEPS[stage])
        self.is_inference, self.has_gradients = torch.is_inference_mode_enabled(), torch.is_grad_enabled()

    def __call__(self, batch: Any, batch_idx: int, backward: Backward, is_last: bool) -> None:
        logged: dict[str, Any] = {}

        def log(name: str, value: Any, *args: Any, **kwargs: Any) -> None:
            logged[name] = value

        with ExitStack() as stack:
            stack.enter_context(patched(self.trainer.lightning_module, log=log, print=do_nothing))
            for logger in self.trainer.loggers:
                stack.enter_context(patched(logger, log_metrics=do_nothing))
            stack.enter_context(torch.inference_mode(self.is_inference))
            stack.enter_context(torch.set_grad_enabled(self.has_gradients))
            returned = self.call(batch, *self.other_args)
            with without_dispatch_modes():
                bad = first_bad_output(outputs_of_step(returned, logged, self.stage == "predict"))
            if bad is not None:
                backward(BadOutput(bad[0].name, torch.as_tensor(bad[0].value)))

    def settings(self) -> dict[str, Any]:
        return {"kind": self.stage}


class MetricCheck:
    """Says once that a validation loss or a monitored metric is not finite."""

    def __init__(self, trainer: Trainer, model: ModelIndex, reporter: Reporter) -> None:
        self.trainer, self.model, self.reporter = trainer, model, reporter
        self.monitored = monitored_names(trainer)
        self._warned: set[str] = set()

    def after_validation(self) -> None:
        self._warn(self._nonfinite(lambda name: name in self.monitored or "loss" in name.lower()))

    def after_epoch(self) -> None:
        self._warn(self._nonfinite(self.monitored.__contains__))

    def _nonfinite(self, matters: Callable[[str], bool]) -> list[str]:
        logged = compat.callback_metrics(self.trainer)
        return [name for name, value in logged.items() if matters(name) and not torch.as_tensor(value).isfinite().all()]

    def _warn(self, names: list[str]) -> None:
        for name in (name for name in names if name not in self._warned):
            self._warned.add(name)
            is_poisoned = StateCheck(self.model).find() is not None
            self.reporter.nonfinite_metric(name, is_poisoned)
