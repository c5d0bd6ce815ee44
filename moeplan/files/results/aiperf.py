"""The summary of a run of AIPerf, or of GenAI-Perf before it, as JSON or as a table."""

import re
import warnings
from pathlib import Path
from typing import Any

import polars as pl
from pydantic import Field, NonNegativeFloat

from costmodel.errors import InputError, InputWarning
from moeplan.files.keys import fold
from moeplan.files.numbers import parse_numbers
from moeplan.files.results.records import Record
from moeplan.files.sheets import find_sheet, split
from moeplan.files.times import unit_s


class _Metric(Record):
    avg: NonNegativeFloat
    unit: str = ""


class Summary(Record):
    """Only a streamed run has the times of tokens."""

    request_count: _Metric
    input_sequence_length: _Metric
    output_sequence_length: _Metric
    output_token_throughput: _Metric
    request_latency: _Metric
    time_to_first_token: _Metric | None = None
    inter_token_latency: _Metric | None = None  # a request's mean, which the others call TPOT
    error_request_count: _Metric | None = None
    spec_decode_token_weighted_acceptance_length: _Metric | None = None
    input_config: dict[str, Any] = Field(default_factory=dict)
    was_cancelled: bool = False
    is_complete: bool = True

    def as_run(self, place: str) -> dict[str, Any]:
        """By the keys of vLLM's benchmark."""

        def ms(metric: _Metric | None) -> float | None:
            if metric is None:
                return None
            if not (seconds := unit_s(metric.unit)):
                raise InputError(f"{place}: a latency has the unit {metric.unit!r:.40}. Write ns, us, ms or sec.")
            return metric.avg * (seconds * 1e3)

        if self.was_cancelled or not self.is_complete:
            message = f"{place}: the run was cut short, so its figures may not be those of a filled server."
            warnings.warn(message, InputWarning, stacklevel=2)
        requests, accepted = self.request_count.avg, self.spec_decode_token_weighted_acceptance_length
        output_tokens, tok_s = requests * self.output_sequence_length.avg, self.output_token_throughput.avg
        return {
            "duration": output_tokens / tok_s if output_tokens and tok_s else 1,
            "completed": round(requests) if tok_s else 0,
            "total_input_tokens": requests * self.input_sequence_length.avg,
            "total_output_tokens": output_tokens,
            "failed": self.error_request_count and round(self.error_request_count.avg),
            "request_rate": self._rate(),
            "mean_tpot_ms": ms(self.inter_token_latency),
            "mean_ttft_ms": ms(self.time_to_first_token),
            "mean_e2el_ms": ms(self.request_latency),
            "accept_length": accepted and accepted.avg,
        }

    def _rate(self) -> Any:
        match self.input_config:
            case {"loadgen": {"request_rate": rate}} | {"phases": [*_, {"rate": rate}]}:  # a warm-up comes first
                return rate
        return None


def is_summary(fields: dict[str, Any]) -> bool:
    return any(
        isinstance(fields.get(name), dict) for name in ("request_count", "request_latency", "error_request_count")
    )


def is_table(content: str) -> bool:
    return bool(re.search(r"^\W*metric\W+avg\b", content, re.IGNORECASE | re.MULTILINE))


def read_metrics(text: str, path: Path) -> dict[str, Any]:
    """From a table, as the JSON has them. Each section has a header, and names are like `Request Latency (ms)`."""
    delimiter = find_sheet(text, path, lambda rows: (sum(fold(row.cells[0]) == "metric" for row in rows),)).delimiter
    known, column, found = {fold(name): name for name in Summary.model_fields}, 1, {}
    for line, cells in split(text, delimiter):
        label, _, unit = cells[0].partition("(")
        if fold(label) == "metric":
            column = next((at for at, cell in enumerate(cells) if fold(cell) in ("avg", "value")), 1)
        elif (name := known.get(fold(label))) and column < len(cells):
            found[name] = line, cells[column], unit.rstrip(")")
    means = pl.Series([cell for _, cell, _ in found.values()], dtype=pl.String)
    values, faults = parse_numbers({"avg": means}, (), delimiter)["avg"]
    for (name, (line, cell, _)), fault in zip(found.items(), faults, strict=True):
        if fault:
            raise InputError(f"{path}, line {line}: {name} is {cell!r:.40}, {fault}")
    return {name: {"avg": avg, "unit": unit} for (name, (_, _, unit)), avg in zip(found.items(), values, strict=True)}
