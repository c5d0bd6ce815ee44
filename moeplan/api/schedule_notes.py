"""What a schedule says in words: the headroom that it left, and what it assumed."""

from collections.abc import Sequence

from moeplan.api import notes
from moeplan.api.day import Settings
from moeplan.api.plan import Plan
from moeplan.documents.problem import Problem
from moeplan.documents.schedule import clock
from moeplan.files.rates import Rates
from studies.day import Day, Timetable


def assumptions(
    given: Problem, settings: Settings, rates: Rates, timetables: Sequence[Timetable], plan: Plan
) -> list[str]:
    day = timetables[0].day
    task = timetables[0].option.space.task
    requests, *system_notes, _ = notes.assumptions(task, plan.pools, plan.workload)
    return [
        _headroom(given, timetables),
        _changes(settings, max(timetable.drain_s for timetable in timetables)),
        _lengths(given, rates, day),
        f"The static fleet holds each pool at its largest, {plan.gpus.used:,} GPUs in all; it is the one in plan.json.",
        f"The window with the most output, at {clock(rates.start_s[day.busiest])}, sets the batch caps. {requests}",
        *system_notes,
        "The curve is known in advance, and repeats. Predicted and simulated, not measured on a cluster.",
    ]


def _headroom(given: Problem, timetables: Sequence[Timetable]) -> str:
    loads = " and ".join(f"{timetable.load.max():.0%} in {timetable.option.phase}" for timetable in timetables)
    promise = timetables[0].option.space.task.promise
    if not promise.share:
        return f"Load reaches {loads}, with no room for queues, as --headroom 0 asks."
    requests = "the requests that an idle fleet would" if promise.of_idle else "all requests"
    text = f"Load stays within {loads}, so that replay serves {100 * promise.share:.6g}% of {requests} in time"
    if given.survive:
        text += ", with the spare instances lost"
    if given.headroom:
        return f"{text}. That leaves at least {given.headroom:.0%} of headroom."
    return f"{text}. For an error in the forecast, add --headroom 0.2."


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

    spread = (
        "Lengths and bursts are the trace's." if day.trace else "A window's requests are alike; --trace spreads them."
    )
    return f"Mean prompt: {source('input_len')}. Mean answer: {source('output_len')}. {spread}"


def _assumed(option: str, given: bool) -> str:
    return "" if given else f" (assumed; set --{option.replace('_', '-')})"
