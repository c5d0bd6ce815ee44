"""What makes one fleet better than another. The search, the front and sizing ask nothing else about that."""

from collections.abc import Iterable

import numpy as np

from costmodel.arrays import Floats, Ints
from optimizer.fleet import Fleet, best_counts, fluid_tok_s
from optimizer.option import Menu, Option
from optimizer.sweep import Sweep
from optimizer.task import Budget


class Objective:
    """Peak throughput: the most output, then the fewest GPUs, then the fewest pools. Others override its methods.

    With `survive`, the output that counts is what is left when that many nodes are lost, those that hurt most.
    """

    survive = 0

    def __init__(self, survive: int = 0) -> None:
        self.survive = survive

    def options(self, sweep: Sweep, rows: Ints, batch: Floats, tok_s_per_gpu: Floats) -> list[Option]:
        """Of these layouts at these batches, those that a best fleet could use: the fastest of each size.

        A slower one counts too if fewer of its instances hold the prefixes.
        """
        sizes, fewest = sweep.space.gpus[rows].astype(int), sweep.fewest[rows]
        left, found = np.flatnonzero(tok_s_per_gpu > 0), [np.zeros(0, int)]
        while len(left):
            most, best = np.zeros(sizes.max() + 1), np.zeros(sizes.max() + 1, int)
            np.maximum.at(most, sizes[left], tok_s_per_gpu[left])
            tied = left[tok_s_per_gpu[left] == most[sizes[left]]]
            found.append(fastest := tied[np.unique(sizes[tied], return_index=True)[1]])
            best[sizes[fastest]] = fewest[fastest]
            left = left[fewest[left] < best[sizes[left]]]
        fastest = np.concatenate(found)
        return list(map(sweep.option_with, *(values[fastest].tolist() for values in (rows, batch, tok_s_per_gpu))))

    def best_fleet(self, menus: Iterable[Menu], budget: Budget, final: bool = False) -> Fleet | None:
        """Of all the menus. One whose bound falls short of the best fleet so far is not solved."""
        best = None
        bounds = ((fluid_tok_s(menu, budget, self.survive), menu) for menu in menus)
        for bound, menu in sorted(bounds, key=lambda pair: -pair[0]):
            if best and bound < best.surviving_tok_s:
                break
            fleet = best_counts(menu, budget, final, self.survive)
            if fleet and (best is None or fleet.merit > best.merit):
                best = fleet
        return best

    def score(self, fleet: Fleet) -> float:
        """What `best_fleet` maximizes, and a fleet's `bound_tok_s` bounds."""
        return fleet.surviving_tok_s

    def serves(self, fleet: Fleet, tok_s: float) -> bool:
        """Whether a fleet meets a demand."""
        return fleet.tok_s_without(self.survive) >= tok_s
