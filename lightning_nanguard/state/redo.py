"""Running a step live a second time, so that what it counts is counted once.

The savepoint takes everything back to the window's start, and the second run makes the step's own changes again.
What the batch hooks did in between is not done again, so it is brought back afterwards.
"""

from typing import Any

from lightning_nanguard.base.rng import RandomState
from lightning_nanguard.state.metrics import SavedMetrics
from lightning_nanguard.state.savepoint import SavedAttributes, Savepoint, holds_nan


class Redo:
    """Rewinds to a savepoint when it is made. ``finish`` follows the second run."""

    def __init__(self, savepoint: Savepoint) -> None:
        model = savepoint.host.model
        self.savepoint = savepoint
        self._rng = RandomState.capture(model.device, model.generators)
        self._metrics = SavedMetrics(savepoint.host)
        self._attributes = SavedAttributes(model.custom_modules)
        self._tails = [(items, length, items[length:]) for items, length in savepoint.lists]
        self.rewind()

    def rewind(self) -> None:
        self.savepoint.restore()
        self.savepoint.attributes.rewind()
        for items, length, _ in self._tails:
            del items[length:]

    def finish(self, is_repaired: bool) -> None:
        """Bring back what the second run didn't touch or, if it has failed too, all that a skip leaves."""
        self._rng.restore()
        start = {id(module): values for module, values in self.savepoint.attributes.values}
        for module, values in self._attributes.values:
            live: dict[str, Any] = vars(module)
            for name, value in values.items():
                is_untouched = live.get(name) is start.get(id(module), values).get(name)
                if live.get(name) is not value and (not is_repaired or (is_untouched and not holds_nan(value))):
                    live[name] = value
        for items, length, tail in self._tails:
            if len(items) == length or not is_repaired:
                items[length:] = tail
        if is_repaired:
            self._metrics.restore_unused_since(self.savepoint.metrics)
