"""One signed excess feeds the mask, the message and the sampler."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from costmodel.arrays import Condition, Flags, Floats, Values

TOLERANCE = 1e-9  # a limit that was printed and read back still holds


@dataclass(frozen=True)
class Check:
    name: str
    excess: Values  # relative, [candidate]; at most 0 passes
    message: str  # a format string over `values`
    values: dict[str, Values] = field(default_factory=dict)

    @property
    def passes(self) -> Condition:
        return self.excess <= TOLERANCE

    def explain(self, index: int) -> str:
        values = {name: np.asarray(value)[index] if np.ndim(value) else value for name, value in self.values.items()}
        return f"{self.name}: {self.message.format(**values)}"


def at_most(name: str, need: Values, limit: Values, message: str, when: Condition = True) -> Check:
    values = {"need": need, "limit": limit, "over": need - limit}
    return Check(name, need * (when / limit) - 1, message, values)


def multiple(name: str, value: Values, unit: Values, message: str, when: Condition = True) -> Check:
    """The excess is the share of a unit that is left over."""
    below = np.floor(value / unit) * unit
    values = {"value": value, "unit": unit, "above": below + unit}
    return Check(name, (value - below) / unit * when, message, values)


def forbid(name: str, broken: Condition, message: str, **values: Values) -> Check:
    return Check(name, np.asarray(broken, float), message, values)


def passing(checks: Iterable[Check], size: int | tuple[int, ...]) -> Flags:
    passes = np.ones(size, bool)
    for check in checks:
        passes &= check.passes
    return passes


def failures(checks: Iterable[Check], size: int, index: int) -> list[Check]:
    return [check for check in checks if not np.broadcast_to(check.passes, size)[index]]


def excesses(checks: Iterable[Check], size: int | tuple[int, ...]) -> Floats:
    """The excess of every check: [check, candidate]."""
    return np.array([np.broadcast_to(check.excess, size) for check in checks])


def reasons(checks: Iterable[Check], size: int, index: int) -> str:
    """Why one candidate fails; empty if it passes."""
    return "; ".join(check.explain(index) for check in failures(checks, size, index))


def all_reasons(checks: Iterable[Check], size: int) -> list[str]:
    """`reasons` for every candidate, in one pass over the checks."""
    found: list[list[str]] = [[] for _ in range(size)]
    for check in checks:
        for index in np.flatnonzero(~np.broadcast_to(check.passes, size)).tolist():
            found[index].append(check.explain(index))
    return ["; ".join(messages) for messages in found]
