"""A benchmark that was asked for, and what came of it. A study stores these, and so does a tuned plan."""

import re
import zlib
from collections.abc import Sequence
from typing import Any, Literal

from costmodel.layout import BATCH_FIELDS, FIELDS
from costmodel.specs import Spec
from studies.pools import PoolSummary

Cells = dict[str, Any]  # a row of a table of points or fleets, without its measured columns
Status = Literal["waiting", "measured", "failed", "refused", "withdrawn"]

LAYOUT = tuple(name for name in FIELDS if name not in BATCH_FIELDS)
NEAR_LENGTH, NEAR_HIT = 0.25, 0.15  # by so much may a run's traffic differ, and still speak for the plan's
OUT_OF_MEMORY = re.compile(r"(?i)out.?of.?memory|\bOOM(killed)?\b|(not enough|no available|insufficient) memory")
START_HOURS = 0.25  # to load the weights, compile and warm up. Assumed.
PAYBACK_HOURS = 72  # the hours of service in which a benchmark's gain must repay its GPU time. A judgement.


class Figures(Spec):
    tok_s_per_gpu: float | None = None
    output_tok_s: float | None = None  # of a fleet
    tpot_ms: float | None = None
    ttft_ms: float | None = None


class Run(Spec):
    """One row of a benchmark."""

    columns: Cells
    predicted: Figures  # before its own result was known
    measured: Figures | None = None
    wild: bool = False  # so far off that it counts for nothing, and is measured again


class Benchmark(Spec):
    number: int = 0  # from 1, in the order in which they were asked for
    folder: str = ""
    status: Status = "waiting"
    gpus: int
    hours: float  # by the model's figures
    expected_gain: float | None  # as a share of the plan's throughput; None for a repeat
    repeats: int | None = None  # the number of a benchmark that was wild
    reason: str | None = None  # why it failed, or why its result was refused
    parameters: dict[str, int]  # the parameters of its Optuna trial
    pool: PoolSummary | None = None  # the instance to start; None for a row of the user's own list
    asked: list[Run]
    rows: list[Run] = []  # as they were measured, which may differ from what was asked
    digests: list[str] = []  # of those results as they were given, so that none counts twice

    @property
    def layout_digest(self) -> str:
        """A digest that the client copies into each result, so that no result is taken for another layout's."""
        return f"{zlib.crc32(repr(sorted(self.parameters.items())).encode()):08x}"

    @property
    def is_wild(self) -> bool:
        return any(run.wild for run in self.rows)

    @property
    def trusted(self) -> list[Run]:
        return [run for run in self.rows if run.measured and not run.wild]

    @property
    def supporting(self) -> list[Run]:
        """The trusted runs that had the formats and about the traffic that were asked for, on whatever layout."""
        return [run for run in self.trusted if _has_similar_setting(run.columns, self.asked[0].columns)]

    @property
    def ran_out_of_memory(self) -> bool:
        return bool(OUT_OF_MEMORY.search(self.reason or ""))


def _has_similar_setting(run: Cells, asked: Cells) -> bool:
    formats = ("expert_dtype", "kv_dtype", "combine_dtype", "a2a_library")
    lengths = ("input_len", "output_len")
    return (
        all(run.get(name) == asked.get(name) for name in formats)
        and all(abs(run[name] / asked[name] - 1) <= NEAR_LENGTH for name in lengths)
        and abs(run.get("cache_hit", 0) - asked.get("cache_hit", 0)) <= NEAR_HIT
    )


def net_gain(gain: float, fleet_gpus: float, gpus: float, hours: float) -> float:
    """The GPU-hours that a benchmark gains, less its cost, if it adds the share `gain` to a fleet's throughput."""
    return gain * fleet_gpus * PAYBACK_HOURS - gpus * hours


def unconfirmed(benchmarks: Sequence[Benchmark]) -> list[Benchmark]:
    """The wild benchmarks that nobody has been asked to repeat."""
    repeated = {benchmark.repeats for benchmark in benchmarks}
    return [benchmark for benchmark in benchmarks if benchmark.is_wild and benchmark.number not in repeated]
