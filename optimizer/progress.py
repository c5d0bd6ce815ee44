"""How long work reports on itself, without printing."""

from collections.abc import Callable

Progress = Callable[[int, int], None]  # (done, total)
