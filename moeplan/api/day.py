"""From `schedule`'s options and its table to the day of traffic that it plans for."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import Field, ValidationError

from costmodel.arrays import Floats
from costmodel.errors import InputError, InputWarning
from costmodel.specs import Spec
from moeplan.documents import tasks
from moeplan.documents.problem import TRACE_OPTIONS, Problem
from moeplan.documents.schedule_options import CHANGE_COST, REFUSED, START_MINUTES, refusal
from moeplan.files.rates import LENGTH_COLUMNS, Rates
from studies.day import Day

MAX_RATE = 1e9  # as for --demand


class Settings(Spec):
    """The options that only `schedule` has."""

    peak: float | None = Field(None, ge=1e-6, le=MAX_RATE)
    start_minutes: float = Field(START_MINUTES, ge=0, le=24 * 60)
    change_cost: float = Field(CHANGE_COST, ge=0, le=1e9)

    @classmethod
    def of(cls, **options: float | None) -> Self:
        try:
            return cls(**{name: value for name, value in options.items() if value is not None})
        except ValidationError as error:
            raise InputError(f"--{cls.explain(error).replace('_', '-')}") from None


def checked_problem(options: Mapping[str, Any]) -> Problem:
    """The problem of a schedule's options. Its demand is a placeholder until the table has been read."""
    for name, value in options.items():
        if name in REFUSED and value is not None:
            raise InputError(refusal(name))
    problem = Problem(**{**options, "demand": 1})
    if counts := [pin for pin in problem.pin if ".instances=" in pin]:
        raise InputError(f"schedule chooses the instances of each window. Drop --pin {counts[0]}.")
    return problem


def day_of(path: Path, rates: Rates, problem: Problem, settings: Settings) -> tuple[Day, Problem]:
    """The day, at the rates that must be served; and the resolved problem of its busiest window."""
    trace = tasks.trace(problem)
    for option in rates.lengths:
        if getattr(problem, option):
            message = f"{path} gives {LENGTH_COLUMNS[option]}, so --{option.replace('_', '-')} is not used."
            warnings.warn(message, InputWarning, stacklevel=3)
    means = {option: float(np.nanmean(lengths)) for option, lengths in rates.lengths.items()}
    problem = tasks.with_a_cache_that_runs((problem if trace else problem.replace(**means)).resolved())

    def lengths(option: str) -> Floats:
        mean = means.get(option) or (getattr(trace, option).mean() if trace else getattr(problem, option))
        return np.nan_to_num(rates.lengths.get(option, np.full(len(rates.start_s), np.nan)), nan=mean)

    rate = demand(rates, settings) * tasks.rate_factor(problem)
    traffic = lengths("input_len"), lengths("output_len"), problem.cache_hit or 0.0, trace
    day = Day(
        rates.window_s, rate, *traffic, problem.max_context or 0, problem.conversations, problem.scale_trace or "rate"
    )
    if min(workload.new_len for workload in day.workloads) < 1:
        raise InputError("the cache hits leave less than one token of a prompt to compute. Lower --cache-hit.")
    if rates.lengths:
        busiest = {option: float(getattr(day, option)[day.busiest]) for option in LENGTH_COLUMNS}
        no_trace = dict.fromkeys(("trace", "scale_trace", *TRACE_OPTIONS))
        problem = problem.replace(**busiest, cache_hit=day.workload(day.busiest).cache_hit, **no_trace)
    return day, problem.replace(demand=float(demand(rates, settings)[day.busiest]))


def demand(rates: Rates, settings: Settings) -> Floats:
    """Requests per second: [window]."""
    curve = rates.requests_per_s
    return curve / curve.max() * settings.peak if settings.peak else curve
