"""The batches of a watched loop whose numbers are still on the accelerator.

Reading them after each backward pass would make the host wait each time. A loop doesn't say which pass ends its
window, but that is mostly as long as the last one.
"""

from typing import NamedTuple

from lightning_nanguard.adapters.watch.calls import RecordedCalls
from lightning_nanguard.adapters.watch.host import WatchHost
from lightning_nanguard.adapters.watch.served import ServedBatches
from lightning_nanguard.base.batch_copies import COPIED_BYTES
from lightning_nanguard.checks.window import MicroBatch


class Unread(NamedTuple):
    """A batch with all that its report would need."""

    micro: MicroBatch
    step: RecordedCalls
    served: ServedBatches
    """As they were at that time."""


class UnreadBatches(list[Unread]):
    """Decides which batches are read later."""

    def __init__(self, host: WatchHost) -> None:
        super().__init__()
        self.host = host
        self.last_window = 1
        """The number of batches in the last optimizer step."""

    def may_join(self, step: RecordedCalls, earlier_in_window: int) -> bool:
        """Say whether a batch may stay unread after its backward pass."""
        # On a CPU nothing is gained. With a scaler, the loop may unscale the gradients at any moment.
        if self.host.model.device.type == "cpu" or self.host.scaler is not None or step.has_raised:
            return False
        held = sum(batch.step.gradient_bytes for batch in self)
        if earlier_in_window + 1 < self.last_window:
            return held + step.gradient_bytes <= COPIED_BYTES
        # Several ranks have to wait for their vote at the optimizer's step, which brings these numbers too.
        return self.host.ranks.size > 1 and held <= COPIED_BYTES
