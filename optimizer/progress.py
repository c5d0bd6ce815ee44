"""How long work reports on itself, without printing."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

Progress = Callable[[int, int], None]  # (done, total)
T = TypeVar("T")


def reporting(items: Iterable[T], total: int, progress: Progress | None) -> Iterator[T]:
    for done, item in enumerate(items, 1):
        if progress:
            progress(done, total)
        yield item
