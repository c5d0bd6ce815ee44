"""Step times, computed once by the cost model on a grid and then interpolated, since a run asks for millions."""

from bisect import bisect_right

import numpy as np

from costmodel.arrays import Floats, Values, one
from costmodel.candidates import Candidates
from costmodel.schedule import Pass
from costmodel.system import System
from costmodel.work import Work


class Axis:
    """Points from 1 to `top`, each `ratio` times the last. The plan's own are among them, so they are exact."""

    def __init__(self, top: Values, ratio: float, *exact: Values) -> None:
        top = max(one(top), 2.0)
        grid = np.geomspace(1, top, 2 + int(np.log(top) / np.log(ratio))).round()
        self.points: list[float] = np.unique(np.hstack([grid, *exact]).clip(1, None)).tolist()
        self._last = len(self.points) - 1

    def locate(self, x: float) -> tuple[int, float]:
        """The interval that holds `x`, and how far along it `x` lies."""
        points = self.points
        i = bisect_right(points, x, 1, self._last) - 1
        return i, (x - points[i]) / (points[i + 1] - points[i])


def _between(plane: list[list[float]], i: int, u: float, j: int, v: float) -> float:
    low, high = plane[i], plane[i + 1]
    return (1 - u) * (low[j] + v * (low[j + 1] - low[j])) + u * (high[j] + v * (high[j + 1] - high[j]))


def _grid(*axes: Axis) -> tuple[Floats, ...]:
    return np.meshgrid(*(axis.points for axis in axes), indexing="ij")


class DecodeTimes:
    def __init__(self, system: System, c: Candidates) -> None:
        slots = c.batch_per_gpu * c.gpus
        self._running = Axis(slots, 1.05, slots)
        self._context = Axis(c.longest, 1.25, c.decode_context)
        running, context = _grid(self._running, self._context)
        work = Work.of_decode(system, c.replace(batch_per_gpu=running / c.gpus, decode_context=context))
        self._seconds: list[list[float]] = np.asarray(Pass(work).time_s).tolist()
        self._assumed: list[float] = np.broadcast_to(work.longest_contexts, running.shape)[:, 0].tolist()

    def __call__(self, running: int, context: float, longest: float = 1.0) -> float:
        """Seconds of one step, given the instance's requests and their mean context.

        `longest` is the fullest rank's context over the mean rank's. It counts where it exceeds what the model assumes.
        """
        i, u = self._running.locate(running)
        excess = max(1.0, longest / self._assumed[i])
        return _between(self._seconds, i, u, *self._context.locate(context * excess))


class PrefillTimes:
    def __init__(self, system: System, c: Candidates) -> None:
        chunk = c.tokens_per_gpu * c.attention_tp
        self._tokens = Axis(chunk, 1.2, chunk, np.minimum(c.new_len, chunk))
        self._ranks = Axis(c.dp, 1.3, c.dp)
        self._context = Axis(c.longest, 2, c.prefill_context)
        tokens, ranks, context = _grid(self._tokens, self._ranks, self._context)
        work = Work.of_prefill(system, c.replace(prefill_context=context), tokens, tokens * ranks)
        self._seconds: list[list[list[float]]] = np.asarray(Pass(work).time_s).tolist()

    def __call__(self, rank_tokens: float, instance_tokens: float, context: float) -> float:
        """Seconds of one pass, given the tokens on the busiest rank and on all, and what the mean one attends to."""
        i, u = self._tokens.locate(rank_tokens)
        rest = *self._ranks.locate(instance_tokens / rank_tokens), *self._context.locate(context)
        return (1 - u) * _between(self._seconds[i], *rest) + u * _between(self._seconds[i + 1], *rest)
