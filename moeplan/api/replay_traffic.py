"""The traffic that `replay` sends: a trace or the plan's lengths, at a given rate or the plan's own."""

import math
import warnings
from collections.abc import Sequence
from pathlib import Path

from costmodel.errors import InputError, InputWarning
from costmodel.specs import Trace, Workload
from costmodel.traffic import Scale, Traffic
from moeplan.api.plan import Plan
from moeplan.documents import tasks
from moeplan.documents.problem import TRACE_OPTIONS
from optimizer.replay.parts import Arrivals
from optimizer.replay.requests import Requests

DEFAULT_REQUESTS = 100_000
DEFAULT_LOAD = 0.8  # of the plan's capacity
NOTABLE_SPEEDUP = 1.5  # a trace's clock that runs faster than this makes its bursts noticeably shorter


def trace_of(plan: Plan, path: str | Path | None, options: Sequence[int | str | None]) -> Trace | None:
    """The plan's own trace, even if it has moved, is read as the plan read it, unless `options` say otherwise."""
    problem = plan.problem
    planned = problem.trace
    given = {name: value for name, value in zip(TRACE_OPTIONS, options, strict=True) if value is not None}
    if path is not None:
        path = Path(path)
        is_planned = planned and (
            planned.resolve() == path.resolve() if planned.exists() else planned.name == path.name
        )
        problem = problem.replace(trace=path, **({} if is_planned else dict.fromkeys(TRACE_OPTIONS)))
    elif planned and not planned.exists():
        raise InputError(f"the plan was made for the trace {planned}, which is gone. Say where it is with --trace.")
    elif given and not planned:
        raise InputError(f"--{next(iter(given)).replace('_', '-')} says how to read a trace; give --trace.")
    return tasks.trace(problem.replace(**given))


def traffic_of(plan: Plan, trace: Trace | None, scale: Scale) -> Traffic:
    """The traffic of the trace, if there is one, or else the traffic that the plan was made for."""
    problem = plan.problem
    planned = plan.workload
    if trace:
        return Traffic.of(Workload.of_trace(trace), trace, scale=scale)
    cache_hit = (problem.cache_hit or 0.0) if problem.conversations else planned.cache_hit
    workload = Workload.fixed(planned.input_len, planned.output_len, cache_hit)
    conversations = plan.prefix_cache.conversations if plan.prefix_cache else None
    workload = workload.replace(longest=max(workload.longest, planned.longest))
    return Traffic.of(workload, None, conversations or problem.conversations)


def promised_rate(plan: Plan) -> float | None:
    """The request rate at which the plan's replays were made, if any were."""
    if plan.goodput:
        return plan.goodput.requests_per_s
    return plan.problem.demand if plan.sizing and plan.sizing.attainment is not None else None


def arrivals_of(
    plan: Plan, traffic: Requests, count: int | None, rate: float | None, recorded: bool
) -> tuple[Arrivals, int, float, str]:
    """The requests, their count and rate, and a sentence on where both came from."""
    if recorded and rate is None:
        count = count or len(traffic.sample)
        return Requests.recorded, count, traffic.recorded_rate(count), "The trace is played at its recorded times."
    rate, source = (rate, "as given") if rate else _usual_rate(plan)
    traced = recorded or plan.problem.trace
    usual_count = len(traffic.sample)
    if traffic.follows_curve:
        how = "The trace keeps its clock, and arrivals are drawn from its rate curve scaled to"
        lap = traffic.lap(rate)
        usual_count = DEFAULT_REQUESTS // lap * lap or DEFAULT_REQUESTS
    elif math.isfinite(traffic.base_rate):
        how = "The trace keeps its order and bursts, rescaled to"
        if (speedup := rate / traffic.base_rate) > NOTABLE_SPEEDUP:
            message = (
                f"the trace's clock runs {speedup:.3g} times as fast, so its bursts are that much shorter and easier "
                "to absorb. --scale-trace rate keeps their length."
            )
            warnings.warn(message, InputWarning, stacklevel=3)
    elif traced:
        how = "Poisson arrivals with the trace's lengths, at"
    else:
        how = "Poisson arrivals with the plan's fixed lengths, at"
    count = count or (usual_count if traced else DEFAULT_REQUESTS)
    return lambda requests, part: requests.at(rate, part), count, rate, f"{how} {rate:,.5g} requests/s ({source})."


def _usual_rate(plan: Plan) -> tuple[float, str]:
    if plan.problem.demand:
        return plan.problem.demand, "the plan's demand"
    if plan.goodput:
        return plan.goodput.requests_per_s, "the plan's goodput"
    return DEFAULT_LOAD * plan.requests_per_s, f"{DEFAULT_LOAD:.0%} of the plan's capacity"
