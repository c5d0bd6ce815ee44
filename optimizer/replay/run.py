"""What happened in one run."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from constraints import Slo
from costmodel.arrays import Flags, Floats, Ints, Values

EDGE_SAMPLES = 64


class Window(NamedTuple):
    """The requests of a run that meet a filled fleet."""

    start: int
    stop: int
    turnover: int  # requests that arrive while one is served


@dataclass(frozen=True)
class Run:
    """Arrays are [request]. Times are NaN for a request that fits no instance."""

    output_len: Ints
    ttft_s: Floats
    rest_s: Floats  # from the first token to the last, with any wait for room in a batch
    joined_s: Floats  # when it entered a batch
    prefill_s: Floats  # the part of the TTFT until a prefill instance had sent its cache; NaN in aggregated instances
    progress: list[tuple[Floats, Floats]]  # [instance]: times, and the tokens that its steps had yielded by then
    share: float  # the share of the fleet's batches that were simulated

    def of(self, requests: slice) -> "Run":
        names = "output_len", "ttft_s", "rest_s", "joined_s", "prefill_s"
        return replace(self, **{name: getattr(self, name)[requests] for name in names})

    @property
    def completed(self) -> Flags:
        return np.isfinite(self.rest_s)

    @property
    def tpot_s(self) -> Floats:
        """Each request's time per output token. It is also NaN for an answer of one token."""
        return self.rest_s / np.where(self.output_len > 1, self.output_len - 1, np.nan)

    def within(self, slo: Slo) -> Flags:
        return self.completed & (self.ttft_s <= slo.ttft_s) & ~(self.tpot_s > slo.tpot_s)

    def missed(self, slo: Slo) -> Floats:
        """The share of the requests that miss an SLO: in prefill, and in the instances that decode."""
        in_prefill = np.mean(self.prefill_s > slo.ttft_s)
        return np.array([in_prefill, np.mean(~self.within(slo)) - in_prefill])

    @property
    def end_s(self) -> float:
        return max((float(clock_s.max()) for clock_s, _ in self.progress), default=0.0)

    def tokens_by(self, time_s: Values) -> Floats:
        """The fleet's output up to each time. A first token counts when its request joins a batch."""
        decoded = sum(np.interp(time_s, np.sort(clock_s), np.sort(tokens)) for clock_s, tokens in self.progress)
        return (decoded + np.searchsorted(np.sort(self.joined_s), time_s, side="right")) / self.share

    def tok_s(self, window: Window) -> float:
        """Output per second while the window's requests, counted in the order of their joining, enter the batches.

        Requests of one length move through a batch in waves, so each end of the window is averaged over a turnover.
        """
        if not self.completed.any():
            return 0.0
        start, stop, turnover = window
        order = np.array([[start, stop - turnover], [start + turnover, stop]]) / len(self.joined_s)
        from_s, to_s = np.nanquantile(self.joined_s, order)
        times_s = np.linspace(from_s, to_s, EDGE_SAMPLES)  # [sample, end]
        tokens = np.diff(self.tokens_by(times_s)).sum()
        seconds = np.diff(times_s).sum()
        return float(tokens / seconds) if seconds else 0.0
