"""What happened in one run."""

from dataclasses import dataclass

import numpy as np

from constraints.load import Slo
from costmodel.candidates import Array


@dataclass(frozen=True)
class Run:
    """Arrays are [request]. Times are NaN for a request that fits no instance."""

    output_len: Array
    ttft_s: Array
    rest_s: Array  # from the first token to the last, with any wait for room in a batch
    joined_s: Array  # when it entered a batch
    progress: list[tuple[Array, Array]]  # [instance]: times, and the tokens that its steps had yielded by then
    share: float  # of the fleet's batches that were simulated

    @property
    def completed(self) -> Array:
        return np.isfinite(self.rest_s)

    @property
    def tpot_s(self) -> Array:
        """NaN also for an answer of one token."""
        return self.rest_s / np.where(self.output_len > 1, self.output_len - 1, np.nan)

    def within(self, slo: Slo) -> Array:
        return self.completed & (self.ttft_s <= slo.ttft_s) & ~(self.tpot_s > slo.tpot_s)

    @property
    def end_s(self) -> float:
        return max((float(clock_s[-1]) for clock_s, _ in self.progress), default=0.0)

    def tokens_by(self, time_s: float) -> float:
        """The fleet's output so far. A first token counts when its request joins a batch."""
        decoded = sum(np.interp(time_s, clock_s, tokens) for clock_s, tokens in self.progress)
        return float(decoded + np.count_nonzero(self.joined_s <= time_s)) / self.share

    def tok_s(self, start_s: float, end_s: float) -> float:
        return (self.tokens_by(end_s) - self.tokens_by(start_s)) / (end_s - start_s) if end_s > start_s else 0.0

    def tok_s_during(self, requests: slice) -> float:
        """Output per second while these requests, counted in the order of their joining, enter the batches."""
        if not self.completed.any():
            return 0.0
        shares = np.array([requests.start, requests.stop]) / len(self.joined_s)
        return self.tok_s(*np.nanquantile(self.joined_s, shares).tolist())
