"""What makes one fleet better than another. The search, the front and sizing ask nothing else about that."""

from collections.abc import Iterable

import numpy as np

from costmodel.arrays import Floats, Ints
from optimizer.fleet import Fleet, best_counts, fluid_tok_s
from optimizer.option import Menu, Option
from optimizer.sweep import Sweep
from optimizer.task import Budget


class Objective:
    """Peak throughput: the most output, then the fewest GPUs, then the fewest pools. Others override its methods."""

    def options(self, sweep: Sweep, rows: Ints, batch: Floats, tok_s_per_gpu: Floats) -> list[Option]:
        """Of these layouts at these batches, those that a best fleet could use: the fastest of each size."""
        sizes = sweep.space.gpus[rows]
        order = np.lexsort((-tok_s_per_gpu, sizes))
        fastest = order[np.unique(sizes[order], return_index=True)[1]]
        return [sweep.option_with(rows[i], batch[i], tok_s_per_gpu[i]) for i in fastest if tok_s_per_gpu[i] > 0]

    def best_fleet(self, menus: Iterable[Menu], budget: Budget, final: bool = False) -> Fleet | None:
        """Of all the menus. One whose bound falls short of the best fleet so far is not solved."""
        best = None
        for bound, menu in sorted(((fluid_tok_s(menu, budget), menu) for menu in menus), key=lambda pair: -pair[0]):
            if best and bound < best.tok_s:
                break
            fleet = best_counts(menu, budget, final)
            if fleet and (best is None or fleet.merit > best.merit):
                best = fleet
        return best

    def serves(self, fleet: Fleet, tok_s: float) -> bool:
        """Whether a fleet meets a demand."""
        return fleet.tok_s >= tok_s
