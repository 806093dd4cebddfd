"""What the guard remembers across a checkpoint: counters, incidents and spike statistics."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from lightning_nanguard.checks.spikes import SpikeDetector
from lightning_nanguard.incident import Incident, cause_of, incident_from_dict, require_version
from lightning_nanguard.recovery.learning_rates import RateFactor

FORMAT_VERSION = 1
MAX_INCIDENTS = 256
_COUNTERS = ("steps", "bad_steps", "skipped_steps", "dropped_steps", "rollbacks")


class Ledger:
    """The counters and incidents of a guard, over all its runs."""

    def __init__(self) -> None:
        self.steps = 0
        """The number of steps attempted."""
        self.bad_steps = 0
        self.skipped_steps = 0
        self.dropped_steps = 0
        """The steps lost to skips and to rollbacks."""
        self.rollbacks = 0
        self.incidents: list[Incident] = []
        self.spikes: dict[int, SpikeDetector] = {}
        self.rate_factor = RateFactor()

    def record(self, incident: Incident, dropped_this_step: bool) -> None:
        """Count an incident, and keep it."""
        self.bad_steps += 1
        self.dropped_steps += incident.lost_steps + (1 if dropped_this_step else 0)
        if incident.restored_step is not None:
            self.rollbacks += 1
        elif dropped_this_step:
            self.skipped_steps += 1
        self.incidents.append(incident)
        if len(self.incidents) > MAX_INCIDENTS:
            del self.incidents[self._oldest_repeat()]

    def _oldest_repeat(self) -> int:
        seen: Counter[tuple[Any, ...]] = Counter()
        for position, incident in enumerate(self.incidents[: MAX_INCIDENTS // 2]):
            seen[cause_of(incident)] += 1
            if seen[cause_of(incident)] > 1:
                return position
        return MAX_INCIDENTS // 2

    def scalars(self) -> dict[str, float]:
        return {f"nanguard/{name}": getattr(self, name) for name in ("skipped_steps", "rollbacks", "dropped_steps")}

    def state_dict(self) -> dict[str, Any]:
        return {
            "version": FORMAT_VERSION,
            **{name: getattr(self, name) for name in _COUNTERS},
            "lr_factor": float(self.rate_factor.value),
            "incidents": [incident.to_dict() for incident in self.incidents],
            "spikes": {optimizer: detector.state_dict() for optimizer, detector in self.spikes.items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load all of it, or raise ``ValueError`` and load none of it."""
        try:
            require_version(state, FORMAT_VERSION, "state")
            counters = {name: int(state[name]) for name in _COUNTERS}
            factor = float(state["lr_factor"])
            if not 0 < factor < float("inf"):
                raise ValueError(f"its learning rate factor is {factor}")
            incidents = [incident_from_dict(record) for record in state["incidents"]]
            spikes = {int(optimizer): SpikeDetector() for optimizer in state["spikes"]}
            for detector, history in zip(spikes.values(), state["spikes"].values(), strict=True):
                detector.load_state_dict(history)
        except ValueError:
            raise
        except Exception as error:
            raise ValueError(f"the state is damaged ({error!r:.100})") from error
        vars(self).update(counters, incidents=incidents, spikes=spikes)
        self.rate_factor.value = factor
