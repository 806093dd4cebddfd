"""A Trainer's ``training_step``, as a step that can be replayed."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_nanguard._compat.patching import patched
from lightning_nanguard._compat.transformers import count_items, trainer_preserved
from lightning_nanguard.base.host import Backward, loss_from_model, unknown_loss
from lightning_nanguard.base.precision import Precision

_AUTOCAST = {"bf16": "bfloat16", "fp16": "float16"}


class TrainerStep:
    """One call of ``training_step``, with the count of items that its window's losses were divided by."""

    def __init__(self, trainer: Any, training_step: Callable[..., Tensor], model: nn.Module, items: Any) -> None:
        self.trainer, self.training_step, self.model, self.items = trainer, training_step, model, items

    @property
    def function(self) -> Callable[..., Any]:
        trainer, kind = self.trainer, type(self.trainer)
        is_stock = all(m.__module__ == "transformers.trainer" for m in (kind.compute_loss, kind.training_step))
        if is_stock and trainer.compute_loss_func is None and trainer.label_smoother is None:
            return loss_from_model
        return unknown_loss

    def __call__(self, batch: Any, batch_idx: int, backward: Backward, is_last: bool) -> None:
        # TRL gathers its metrics inside the step, and one rank may replay more often than another.
        alone = {"gather": _own_share, "gather_for_metrics": _own_share}
        with (
            trainer_preserved(self.trainer),
            patched(self.trainer.accelerator, backward=lambda loss, **_: backward(loss), **alone),
        ):
            # A window without labels has a count of 0, by which the rows of any other batch would fail too.
            has_no_items = self.items is not None and not torch.as_tensor(self.items).any()
            self.training_step(self.model, batch, count_items(self.trainer, [batch]) if has_no_items else self.items)

    def settings(self) -> dict[str, Any]:
        precision = Precision.current(torch.device("cpu"))
        return {
            "kind": "loop",
            **precision._asdict(),
            "autocast": _AUTOCAST.get(self.trainer.accelerator.mixed_precision),
        }


def _own_share(value: Any, *args: Any, **kwargs: Any) -> Any:
    return value
