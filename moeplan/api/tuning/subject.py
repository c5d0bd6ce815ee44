"""What is tuned: a problem's layouts, or a user's own list of candidates."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from costmodel.calibration.profile import Profile
from moeplan.api.plan import Plan
from moeplan.api.tuning.results import Result
from moeplan.files.points import Columns
from studies.calibration.data import Row
from studies.pools import PlannedPool
from studies.tune.benchmark import Benchmark, Cells, Figures
from studies.tune.study import Prior


class Best(NamedTuple):
    """The best of the candidates that were measured within the SLOs."""

    id: str
    tok_s_per_gpu: float


class Assessment(NamedTuple):
    plan: Plan | None
    prior: Prior
    best: Best | None = None


class Subject(Protocol):
    @property
    def columns(self) -> Columns:
        """The columns of its tables of results."""

    def row_of(self, columns: Cells) -> Row: ...

    def assess(self, profile: Profile, done: Sequence[Benchmark]) -> Assessment:
        """The plan and the prior under `profile`, which has learnt from the benchmarks in `done`."""

    def marked(self, plan: Plan, done: Sequence[Benchmark]) -> list[PlannedPool]:
        """The plan's pools, each with what was measured of it."""

    def files(self, benchmark: Benchmark, plan: Plan | None, folder: Path) -> dict[str, str]:
        """The files of a benchmark's folder, by name. points.csv comes last."""

    def understood(self, benchmark: Benchmark, result: Result) -> tuple[Cells, Figures]:
        """What a result really measured. It raises InputError where that cannot be told, or is of no use."""
