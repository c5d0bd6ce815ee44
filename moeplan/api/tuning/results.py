"""Reads a benchmark's results, and leaves out those that were given before."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

from costmodel.errors import InputError, warn
from moeplan.api.rows import table_rows
from moeplan.files.points import Columns
from moeplan.files.results.reader import BenchResult, holds_results, read_bench_results
from moeplan.files.text import read_text
from studies.tune.benchmark import Benchmark, Cells, Figures

Result = Cells | BenchResult  # a row of measured.csv, or a client's run
T = TypeVar("T")
MOST_FAILED = 0.01  # of a run's requests. With more, the rest ran under a lighter load than it says.
PATTERNS = ("measured.csv", "[!.]*.json", "[!.]*.jsonl", "launch/benchmark.json*")


def result_files(folder: Path) -> list[Path]:
    """The results that a program left in a benchmark's folder. A table wins: it was probably made from the rest."""
    table, *others = (sorted(folder.glob(pattern)) for pattern in PATTERNS)
    return table or [path for paths in others for path in paths]


def new_results(
    paths: Sequence[Path], columns: Columns, claimed: Sequence[Benchmark], earlier: Sequence[Benchmark]
) -> dict[int | None, list[Result]]:
    """The results that were not given before, by the number of their benchmark, or None where they name none.

    `claimed` are this worker's benchmarks, and `earlier` those that may already have these results.
    """
    seen = {digest for benchmark in earlier for digest in benchmark.digests}
    by_benchmark = defaultdict(list)
    for result in (result for path in paths for result in _read(path, columns)):
        owner = next((benchmark for benchmark in reversed(claimed) if _is_of(result, benchmark)), None)
        id_ = result.get("id") if isinstance(result, dict) else None
        has_that_row = owner and id_ in [run.columns.get("id") for run in owner.rows if id_]
        if not (has_that_row or digests_of(result)[0] in seen):
            seen.add(digests_of(result)[0])
            by_benchmark[owner.number if owner else None].append(result)
    return by_benchmark


def _is_of(result: Result, benchmark: Benchmark) -> bool:
    if isinstance(result, BenchResult):
        return result.tag is not None and result.tag.layout == benchmark.layout_digest
    return result.get("id") in [run.columns["id"] for run in benchmark.asked]


def _read(path: Path, columns: Columns) -> Sequence[Result]:
    if holds_results(read_text(path)):
        return read_bench_results(path)
    rows = list(table_rows(path, {}, True, columns))
    if faults := [cells["error"] for cells in rows if "error" in cells]:
        raise InputError(faults[0])
    measured = [cells for cells in rows if cells.keys() & set(columns.measured)]
    if not measured:
        raise InputError(f"{path} has no measurement. Fill in {' or '.join(columns.measured[:2])}.")
    if len(measured) < len(rows):
        warn(f"{path}: left out {len(rows) - len(measured):,} of {len(rows):,} rows, which have no measurement.")
    return measured


def digests_of(result: Result) -> list[str]:
    """The digests by which a result is known again. A row has a second without its id, to match a copy without ids."""
    if isinstance(result, BenchResult):
        versions = [[result.completed, result.output_tok_s, result.tpot_ms, result.ttft_ms]]
    else:
        figures = [result.get(name) for name in Figures.model_fields]
        versions = [[result.get("id"), *figures], [None, *figures]]
    return [hashlib.sha256(repr(version).encode()).hexdigest()[:16] for version in versions]


def figures_in(cells: Cells) -> Figures:
    figures = {name: cells.get(name) for name in Figures.model_fields}
    if wrong := [name for name, value in figures.items() if value is not None and not 1e-6 <= value <= 1e12]:
        raise InputError(
            f"row {cells.get('id', '')}: {wrong[0]} is {figures[wrong[0]]:g}. Give what was measured, or leave it "
            "blank. If the instance did not run, give --failed."
        )
    return Figures(**figures)


def usable(results: Iterable[Result], understand: Callable[[Result], T]) -> list[T]:
    """What can be understood of them. If nothing can, the first fault is the error."""
    kept = []
    faults = []
    for result in results:
        try:
            _check_requests(result)
            kept.append(understand(result))
        except InputError as fault:
            faults.append(fault)
    if not kept:
        raise faults[0]
    for left_out in faults:
        warn(f"left out one run: {left_out}")
    return kept


def _check_requests(result: Result) -> None:
    """SGLang's client does not count failures, but our tag says how many requests were sent."""
    if not isinstance(result, BenchResult):
        return
    sent = max(result.completed + result.failed, result.tag.prompts if result.tag else 0)
    failed = sent - result.completed
    if failed > MOST_FAILED * sent:
        raise InputError(
            f"{result.source}: {failed:,} of {sent:,} requests failed. "
            "Run it again; or, if the instance cannot take that load, give --failed."
        )
