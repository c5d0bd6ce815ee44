"""What a schedule says in words: the headroom that it left, and what it assumed."""

from collections.abc import Sequence

from moeplan.api import notes
from moeplan.api.day import Settings
from moeplan.api.plan import Plan
from moeplan.documents.problem import Problem
from moeplan.documents.schedule import clock
from moeplan.documents.schedule_options import ATTAIN
from moeplan.files.rates import Rates
from moeplan.files.traces import describe_trace
from studies.day import Day, Timetable


def assumptions(
    given: Problem, settings: Settings, rates: Rates, timetables: Sequence[Timetable], plan: Plan
) -> list[str]:
    day, task = timetables[0].day, timetables[0].option.space.task
    requests, *system, _ = notes.assumptions(task, [own.pool for own in timetables], traced=day.trace is not None)
    return [
        _headroom(given, timetables),
        _changes(settings, max(own.changes.drain_s for own in timetables)),
        _lengths(given, rates, day),
        f"The static fleet holds each pool at its largest, {plan.gpus.used:,} GPUs in all; it is the one in plan.json.",
        f"The window with the most output, at {clock(rates.start_s[day.busiest])}, sets the batch caps. {requests}",
        *describe_trace(day.trace),
        *system,
        "The curve is known in advance, and repeats. Predicted and simulated, not measured on a cluster.",
    ]


def _headroom(given: Problem, timetables: Sequence[Timetable]) -> str:
    loads = " and ".join(f"{own.max_load:.0%} in {own.option.phase}" for own in timetables)
    attain = f"{100 * (given.attain or ATTAIN):.6g}%{_assumed('attain', given.attain is not None)}"
    extra = (
        f"Rates are also raised by {given.headroom:.0%}."
        if given.headroom
        else "For bursts or an error in the forecast, add --headroom 0.2."
    )
    return f"Load stays within {loads}, so that replay keeps {attain} of Poisson arrivals within the SLOs. {extra}"


def _changes(settings: Settings, drain_s: float) -> str:
    start, cost = (_assumed(name, name in settings.model_fields_set) for name in ("start_minutes", "change_cost"))
    return (
        f"An instance is paid for {settings.start_minutes:g} minutes before it serves{start}, and for {drain_s:,.0f} s "
        f"after it stops taking requests if it decodes. Each start or stop must save {settings.change_cost:g} "
        f"GPU-hours{cost}."
    )


def _lengths(given: Problem, rates: Rates, day: Day) -> str:
    def source(option: str) -> str:
        if option in rates.lengths:
            return "from the table"
        if day.trace:
            return "from the trace"
        return f"{getattr(day, option)[0]:,.0f} tokens{_assumed(option, getattr(given, option) is not None)}"

    spread = "Lengths spread as in the trace." if day.trace else "A window's requests are alike; --trace spreads them."
    return f"Mean prompt: {source('input_len')}. Mean answer: {source('output_len')}. {spread}"


def _assumed(option: str, given: bool) -> str:
    return "" if given else f" (assumed; set --{option.replace('_', '-')})"
