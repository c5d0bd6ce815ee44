"""A published figure beside ours, and the sections and analyses that hold them."""

from collections.abc import Iterable
from typing import Literal

from pydantic import computed_field

from costmodel.arrays import Values, one
from costmodel.specs import Spec

Basis = Literal["exact", "accounted", "predicted", "calibrated"]

MEANING: dict[Basis, str] = {
    "exact": "unfitted arithmetic, on the source's assumptions",
    "accounted": "unfitted, but we count more than the source does",
    "predicted": "fitted model; it saw nothing of this source",
    "calibrated": "fitted on it or its siblings; validates nothing",
}


class Figure(Spec):
    name: str
    published: float | None  # None where the source gives none
    ours: float
    basis: Basis
    planner: bool  # the planner's own cost model computes it; otherwise it is the source's formula, on our presets
    slip: str | None = None  # what the source got wrong; ours is then the right value

    @computed_field  # type: ignore[prop-decorator]
    @property
    def gap(self) -> float | None:
        """Ours over the published figure, less 1."""
        return None if self.published is None else self.ours / self.published - 1


class Section(Spec):
    title: str
    figures: list[Figure]
    note: str | None = None
    grid: list[list[str]] | None = None  # a map of ours, with its header row


class Analysis(Spec):
    name: str
    source: str
    sections: list[Section]


class Reproduction(Spec):
    format_version: Literal[1] = 1
    analyses: list[Analysis]

    @property
    def figures(self) -> list[Figure]:
        return [figure for a in self.analyses for section in a.sections for figure in section.figures]

    def gaps(self, basis: Basis) -> list[float]:
        """How far off each figure of a basis is, where the source has one and did not slip."""
        return [abs(f.gap) for f in self.figures if f.basis == basis and f.gap is not None and not f.slip]


def figure(name: str, published: float | None, ours: Values, basis: Basis = "exact", slip: str | None = None) -> Figure:
    """`ours` may be the cost model's array for one candidate."""
    return Figure(name=name, published=published, ours=one(ours), basis=basis, planner=basis != "exact", slip=slip)


def by_planner(figures: Iterable[Figure]) -> list[Figure]:
    """Marks exact figures that come from the code that plans use."""
    return [figure.replace(planner=True) for figure in figures]
