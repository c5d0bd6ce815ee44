"""What a deployment must do for its users."""

from dataclasses import dataclass

from constraints import Slo

SERVED_SHARE = 0.9  # a demand is served if so many of the requests that an idle fleet serves in time are in time
STABLE_LOAD = 0.98  # above this share of the saturated rate, a run cannot tell whether the queue is bounded


@dataclass(frozen=True)
class Promise:
    """The mean request keeps the SLOs at full load. With a `share`, so many requests keep them, queues included."""

    slo: Slo
    share: float | None = None
    of_idle: bool = False  # the share is of those requests that keep them on an idle fleet, not of all
    headroom: float = 0.0  # the capacity that must be spare, over the rate

    @property
    def most_load(self) -> float:
        """The highest share of its capacity that a deployment may be given."""
        return min(STABLE_LOAD if self.share else 1.0, 1 / (1 + self.headroom))
