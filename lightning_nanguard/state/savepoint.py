"""What a forward pass can change, saved at the start of an optimizer step's first batch."""

from typing import Any

from torch import Tensor, nn

from lightning_nanguard._compat.torch import tree_leaves
from lightning_nanguard.base.host import Host
from lightning_nanguard.base.saved import Saved, restore_all
from lightning_nanguard.base.tensors import nonfinite_kind
from lightning_nanguard.state.metrics import SavedMetrics
from lightning_nanguard.state.objects import SavedObjects
from lightning_nanguard.state.run_buffers import RunBuffers


class SavedAttributes:
    """The plain attributes of the user's own modules."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self.values: list[tuple[nn.Module, dict[str, Any]]] = [(module, module.__dict__.copy()) for module in modules]

    def restore(self) -> None:
        """Restore those that turned NaN. Counters move on, but an RNN's carried state would fail every later step."""
        for module, before in self.values:
            for name, value in before.items():
                now = vars(module).get(name)
                if now is not value and holds_nan(now) and not holds_nan(value, if_unreadable=True):
                    vars(module)[name] = value

    def rewind(self) -> None:
        """Restore all of them."""
        for module, before in self.values:
            vars(module).update(before)


_NO_ATTRIBUTES = SavedAttributes([])


class Savepoint:
    """The metrics, buffers and attributes that a dropped step gets back.

    The metrics are saved at once, since a batch's hooks may log. The model is saved by ``save_model``, after those
    hooks, since a replay starts from there.
    """

    def __init__(self, host: Host, buffers: RunBuffers, earlier: SavedMetrics | None = None) -> None:
        self.host, self.buffers = host, buffers
        self.metrics = SavedMetrics(host, earlier)
        self.attributes = _NO_ATTRIBUTES
        self.objects: SavedObjects | None = None
        self.lists: list[tuple[list[Any], int]] = []
        """The lists that the modules hold, and their lengths, if the step may be run again."""

    def save_model(self, with_lists: bool = False) -> None:
        self.buffers.capture()
        self.attributes = SavedAttributes(self.host.model.custom_modules)
        self.objects = SavedObjects(self.host.model) if self.host.model.may_hold_objects else None
        if with_lists:
            held = (value for _, values in self.attributes.values for value in values.values())
            self.lists = [(value, len(value)) for value in held if type(value) is list]

    def restore(self, also: Saved | None = None) -> None:
        self.buffers.before_drop()
        restore_all([also, self.buffers, self.metrics, self.attributes, self.objects])

    def rewind_for_replay(self) -> None:
        """Return to the moment of saving. Only for use in a sandbox, which brings the present back."""
        self.buffers.restore()
        self.attributes.rewind()
        if self.objects is not None:
            self.objects.restore()
        for metric in self.metrics.metrics:
            metric.restore()


def holds_nan(value: object, if_unreadable: bool = False) -> bool:
    """Say whether a tensor, or a container of them, holds NaN."""
    try:
        return any(isinstance(item, Tensor) and nonfinite_kind(item) == "NaN" for item in tree_leaves(value))
    except RuntimeError:  # the output of a CUDA graph that has run again since
        return if_unreadable
