"""What `tune` returns, and stores as tune.json."""

from collections.abc import Sequence
from typing import Any, Literal, Self

from pydantic import PrivateAttr

from costmodel.specs import Spec
from moeplan.api.plan import Plan
from moeplan.documents.tuning_words import layout_text
from moeplan.documents.versions import Document
from studies.tune.benchmark import Benchmark, Status
from studies.tune.record import Standing


class ListedBenchmark(Spec):
    number: int
    folder: str
    layout: str
    gpus: int
    hours: float  # by the model's figures
    expected_gain: float | None
    status: Status
    reason: str | None
    repeats: int | None
    rows: list[dict[str, Any]]  # each row's columns, with `predicted`, `measured` and `wild`

    @classmethod
    def of(cls, benchmark: Benchmark) -> Self:
        rows = [run.columns | run.model_dump(exclude={"columns"}) for run in benchmark.rows or benchmark.asked]
        shared = benchmark.model_dump(include=cls.model_fields.keys() - {"rows"})
        return cls(**shared, layout=layout_text(benchmark), rows=rows)


class Tuning(Document):
    format_version: Literal[1] = 1
    done: bool
    reason: str | None  # why it is done
    next: int | None  # the number of the benchmark that this folder waits for
    benchmarks: list[ListedBenchmark]  # of all workers
    standings: list[Standing]  # the plan before any benchmark, and after each
    unmeasured: list[str]  # what the plan rests on that no benchmark has measured
    best_id: str | None  # under --candidates: the best row that was measured within the SLOs
    best_tok_s_per_gpu: float | None

    _plan: Plan | None = PrivateAttr(None)
    _benchmarks: Sequence[Benchmark] = PrivateAttr(())
    _is_new: Sequence[int] = PrivateAttr(())  # the numbers of the benchmarks that have just ended

    @property
    def plan(self) -> Plan | None:
        """The best plan so far. Under --candidates there is none until a row has been measured within the SLOs."""
        return self._plan

    def _brief(self) -> str:
        state = "done" if self.done else f"waits for benchmark {self.next}"
        best = self.best_id or (self._plan._brief() if self._plan else "no plan yet")
        return f"{state}; {best}"
