"""Every way to take one option of each phase from a menu, as arrays."""

import heapq
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from costmodel.arrays import Floats
from optimizer.option import Menu, Option


class Choices:
    """Arrays are [choice, pool]."""

    def __init__(self, menu: Menu) -> None:
        self.menu = menu
        self.picks = np.indices([len(options) for options in menu]).reshape(len(menu), -1).T
        self.gpus = self.each(lambda option: option.gpus)
        self.capacity = self.each(lambda option: option.capacity)
        self.rate = self.each(lambda option: option.rate)

    def each(self, figure: Callable[[Option], float]) -> Floats:
        columns = (np.array([figure(option) for option in options], float) for options in self.menu)
        return np.stack([column[picks] for column, picks in zip(columns, self.picks.T, strict=True)], axis=1)

    def ranked(self, key: Floats) -> Iterator[tuple[float, tuple[Option, ...]]]:
        for choice in np.argsort(key, kind="stable"):
            yield key[choice], tuple(options[pick] for options, pick in zip(self.menu, self.picks[choice], strict=True))


def by_rising(keyed: Sequence[tuple[Floats, Choices]]) -> Iterator[tuple[float, tuple[Option, ...]]]:
    """The choices of several menus, each with its key."""
    return heapq.merge(*(choices.ranked(key) for key, choices in keyed), key=lambda choice: choice[0])
