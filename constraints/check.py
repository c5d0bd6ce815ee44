"""One signed excess feeds the mask, the message and the sampler."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from costmodel.candidates import Array

TOLERANCE = 1e-9  # a limit that was printed and read back still holds


@dataclass(frozen=True)
class Check:
    name: str
    excess: Array  # relative, [candidate]; at most 0 passes
    message: str  # a format string over `values`
    values: dict[str, Array] = field(default_factory=dict)

    @property
    def passes(self) -> Array:
        return self.excess <= TOLERANCE

    def explain(self, index: int) -> str:
        values = {name: value[index] if np.ndim(value) else value for name, value in self.values.items()}
        return f"{self.name}: {self.message.format(**values)}"


def at_most(name: str, need: Array, limit: Array, message: str, when: Array = True) -> Check:
    values = {"need": need, "limit": limit, "over": need - limit}
    return Check(name, need * (when / limit) - 1, message, values)


def multiple(name: str, value: Array, unit: Array, message: str, when: Array = True) -> Check:
    """The excess is the share of a unit that is left over."""
    values = {"value": value, "unit": unit, "below": value // unit * unit, "above": (value // unit + 1) * unit}
    return Check(name, value % unit / unit * when, message, values)


def forbid(name: str, broken: Array, message: str, **values: Array) -> Check:
    return Check(name, np.asarray(broken, float), message, values)


def passing(checks: Iterable[Check], size: int) -> Array:
    passes = np.ones(size, bool)
    for check in checks:
        passes &= check.passes
    return passes


def failures(checks: Iterable[Check], size: int, index: int) -> list[Check]:
    return [check for check in checks if not np.broadcast_to(check.passes, size)[index]]
