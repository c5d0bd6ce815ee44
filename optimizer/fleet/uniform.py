"""Fleets with one layout for each phase. For each choice of layouts only a few counts matter, so all are listed."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from operator import attrgetter

import numpy as np

from costmodel.arrays import Floats, Ints
from optimizer.fleet.counts import breaks_no_rule
from optimizer.fleet.fleet import Fleet
from optimizer.option import UNITS_PER_TOK_S, Menu, Option, least_count
from optimizer.task import Budget

NEAR_BALANCE = (-1, 0, 1, 2)  # instances more than the whole ones of a balanced fleet


class UniformFleets:
    """Arrays are [fleet, phase]. Each phase in turn gets about its balanced share, and the other takes what is left."""

    def __init__(self, menu: Menu, budget: Budget, survive: int) -> None:
        self.menu, self.budget, self.survive = menu, budget, survive
        supplies = [budget.of(options[0].phase) for options in menu]
        self.supply_gpus = np.array([supply.gpus for supply in supplies])
        self.node = np.array([supply.gpu.gpus_per_node for supply in supplies])
        self.domain = np.array([supply.gpu.domain_gpus for supply in supplies])
        self.same_supply = np.array([[one is other for other in supplies] for one in supplies], int)  # [phase, phase]

        self.picks = np.indices([len(options) for options in menu]).reshape(len(menu), -1).T
        counts = list(self._counts())
        self.picks, self.counts = np.tile(self.picks, (len(counts), 1)), np.concatenate(counts)
        fit = (self.counts >= self._least()) & (
            (self.counts * self.column("gpus")) @ self.same_supply <= self.supply_gpus
        )
        self.picks, self.counts = self.picks[fit.all(axis=1)], self.counts[fit.all(axis=1)]

    def column(self, name: str) -> Ints:
        """An attribute of each fleet's options."""
        return self._each(attrgetter(name))

    def _least(self) -> Ints:
        return self._each(partial(least_count, survive=self.survive))

    def _each(self, figure: Callable[[Option], int]) -> Ints:
        tables = (np.array(list(map(figure, options)), int) for options in self.menu)
        return np.stack([table[picks] for table, picks in zip(tables, self.picks.T, strict=True)], axis=1)

    @property
    def gpus(self) -> Ints:
        return (self.counts * self.column("gpus")).sum(axis=1)

    def tok_s_without(self, nodes: int) -> Floats:
        """[fleet]: at best, that is if the instances that share nodes can be spread evenly."""
        gpus = self.column("gpus")
        taken = (self.counts * gpus * (gpus >= self.node)) @ self.same_supply
        shared_nodes = np.maximum(-((taken - self.supply_gpus) // self.node), 1)
        each, fuller = np.divmod(self.counts, np.where(gpus < self.node, shared_nodes, self.counts))
        left = np.maximum(self.counts - nodes * each - np.minimum(nodes, fuller), 0)
        return (left * self.column("capacity")).min(axis=1) / UNITS_PER_TOK_S

    def fleet(self, index: int) -> Fleet | None:
        """One of them, scaled down until it fits the racks."""
        options = (own[pick] for own, pick in zip(self.menu, self.picks[index], strict=True))
        full = Fleet(dict(zip(options, self.counts[index].tolist(), strict=True)), self.budget, 0, survive=self.survive)
        if breaks_no_rule(full):
            return full
        most = max(full.counts.values())

        def smaller(fewer: int) -> Fleet:
            return replace(full, counts={o: count - count * fewer // most for o, count in full.counts.items()})

        fewer = bisect_left(range(most), True, key=lambda fewer: breaks_no_rule(smaller(fewer)))
        return smaller(fewer) if fewer < most else None

    def _counts(self) -> Iterator[Ints]:
        gpus, capacity = self.column("gpus"), np.maximum(self.column("capacity"), 1)
        spread_evenly = (gpus >= self.node) @ self.same_supply == 0
        lost_gpus = np.where(spread_evenly, 0, self.survive * np.maximum(gpus, self.node))
        output = (self.supply_gpus - lost_gpus @ self.same_supply) / ((gpus / capacity) @ self.same_supply)
        balanced = (output.min(axis=1, keepdims=True) / capacity + lost_gpus / gpus).astype(int)
        whole_domains, rest = np.divmod(self.supply_gpus, self.domain)
        in_racks = whole_domains * (self.domain // gpus) + rest // gpus
        most = np.where(gpus <= self.domain, in_racks, self.supply_gpus // gpus)
        least = self._least()
        pins = [np.array(sorted(options[0].space.pins.get("instances", ())), int) for options in self.menu]
        for lead, pinned in enumerate(pins):
            near = [np.clip(balanced[:, lead] + more, least[:, lead], most[:, lead]) for more in NEAR_BALANCE]
            for own in pinned if len(pinned) else near:
                room = self.supply_gpus - np.outer(own * gpus[:, lead], self.same_supply[lead])
                counts = np.minimum(room // gpus, most)
                counts[:, lead] = own
                yield np.stack(list(map(_within_pins, counts.T, pins)), axis=1)


def _within_pins(counts: Ints, pinned: Ints) -> Ints:
    """Rounded down to a pinned number of instances, or to 0."""
    return np.append(0, pinned)[np.searchsorted(pinned, counts, side="right")] if len(pinned) else counts
