"""`replay`: requests through a plan's instances, and the percentiles that they see."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal, get_args

import numpy as np

from constraints import Slo
from costmodel.arrays import Floats, one
from costmodel.calibration.evidence import with_caution
from costmodel.errors import InputError, InputWarning, unknown
from costmodel.limits import MAX_GPUS, MAX_REQUESTS
from costmodel.roles import MODES, Phase
from costmodel.specs import Spec, Trace
from costmodel.system import System
from moeplan.api import hits
from moeplan.api.arguments import checked_seed, whole
from moeplan.api.plan import Plan, as_plan
from moeplan.documents import tasks
from moeplan.documents.problem import TRACE_OPTIONS
from moeplan.documents.profile import resolve_profile
from moeplan.documents.units import milliseconds
from moeplan.documents.versions import Document
from moeplan.files.output import write_files
from moeplan.files.traces import describe_trace
from studies.pools import Pool
from studies.replay import Scale, Steady, Traffic
from studies.replay.parts import FILLING_TURNOVERS, Arrivals, Replayed
from studies.replay.steady import LONG

DEFAULT_REQUESTS = 100_000
DEFAULT_LOAD = 0.8  # of the plan's capacity
ATTAIN = 0.99  # the share of requests that the highest rate keeps within the SLOs
LEAST_RATE, MOST_RATE = 1e-4, 1e12  # per second; any slower, and the clock grows too large to resolve a step
COMPRESSION = 1.5  # of a trace's clock, past which its bursts are noticeably shorter
QUEUED_TTFT = 2  # times the TTFT at full load: one pass to wait for, and the request's own


class Percentiles(Spec):
    """None where no request has the figure."""

    p50: float | None = None
    p90: float | None = None
    p99: float | None = None
    mean: float | None = None


class Replay(Document):
    """As replay.json stores it; docs/replay.md defines the fields."""

    format_version: Literal[1] = 1
    requests: int
    completed: int
    rate: float | None
    tok_s: float
    whole_run_tok_s: float
    duration_s: float
    slo_attainment: float
    ttft_ms: Percentiles
    tpot_ms: Percentiles
    slo_ttft_ms: float | None
    slo_tpot_ms: float
    cache_hit: float = 0.0
    stable: bool | None
    saturated_rate: float
    max_rate: float | None
    seed: int
    assumptions: list[str]

    def save(self, out: str | Path) -> None:
        """Write replay.json into a folder."""
        write_files(Path(out), "replay", {"replay.json": self.to_json()}, self._inputs)

    def _brief(self) -> str:
        return f"{self.requests:,} requests, {self.tok_s:,.0f} tok/s, {self.slo_attainment:.2%} within the SLOs"


def replay(
    plan: Plan | str | Path,
    *,
    trace: str | Path | None = None,
    trace_block_size: int | None = None,
    trace_clock: str | None = None,
    trace_columns: str | None = None,
    requests: int | None = None,
    rate: float | None = None,
    scale_trace: Scale | None = None,
    slo: str | None = None,
    ttft: str | None = None,
    search: bool = True,
    calibration: str | Path | None = None,
    seed: int = 0,
) -> Replay:
    """Simulate traffic against a plan. The arguments are the options of `moeplan replay`."""
    plan, seed = as_plan(plan), checked_seed(seed)
    if scale_trace not in (None, *get_args(Scale)):
        raise unknown("scale_trace", str(scale_trace), get_args(Scale))
    _check_options(requests, rate)
    _check_pools(plan)
    limits = Slo(
        plan.problem.tpot_s if slo is None else milliseconds(slo, "slo") / 1e3,
        plan.problem.ttft_s if ttft is None else milliseconds(ttft, "ttft") / 1e3,
    )
    sample = _trace(plan, trace, (trace_block_size, trace_clock, trace_columns))
    traffic = Traffic.of(sample, plan.workload, seed, scale_trace or plan.problem.scale_trace or "clock")
    pools, systems = _pools_and_systems(plan, calibration)
    steady = Steady.of(pools, systems, plan.problem.acceptance, traffic)
    if reuse := plan.prefix_cache and hits.reuse(plan.problem, sample, plan.workload, seed):
        promised = plan.goodput.requests_per_s if plan.goodput else plan.requests_per_s
        busiest = 0.0 if trace and not rate else max(rate or 0.0, promised)
        cached = replace(traffic, sample=reuse.through(steady.cluster.stages[0], busiest, seed))
        steady = Steady.of(pools, systems, plan.problem.acceptance, cached)
    arrivals, count, rate, origin = _arrivals(plan, steady.traffic, requests, rate, recorded=trace is not None)

    whole = Replayed.of(steady, arrivals, count, rate)
    completed = int(whole.run.completed.sum())
    if completed < count:
        too_long, fix = "fit the KV cache of no instance", "Plan for this traffic with `moeplan optimize --trace`."
        if plan.problem.max_context:
            too_long, fix = "are longer than the plan's --max-context", "Plan with a larger one."
        _warn(f"{count - completed:,} of {count:,} requests {too_long}, and count as not completed. {fix}")
    stable = steady.is_stable(rate) if completed and math.isfinite(rate) else None
    if stable is False:
        _warn(
            f"the fleet saturates at {steady.saturated_rate:,.2f} requests/s, so at {rate:,.2f} its queue does not "
            "settle, and the percentiles depend on the length of the run. Lower --rate."
        )
    unbounded = stable is False and math.isinf(limits.ttft_s)
    judged = replace(limits, ttft_s=QUEUED_TTFT * steady.cluster.ttft_s) if unbounded else limits

    whole_run_tok_s = whole.tokens / whole.duration_s if completed else 0.0
    if whole.steady_tok_s is not None:
        tok_s, measured = whole.steady_tok_s, "leaves out the start and the drain."
    elif math.isfinite(rate):
        tok_s = steady.tok_s(rate)
        measured = "is of the same traffic kept up for longer, since this run is too short to measure a filled fleet."
    else:
        tok_s, measured = whole_run_tok_s, "is of the whole run."

    again = f", in each of {whole.parts} equal parts of the run" * (whole.parts > 1)
    seen, notes = whole.run, [origin, f"The fleet starts empty{again}. The steady output {measured}"]
    if completed and math.isfinite(rate) and (turnover := steady.turnover(rate)) > max(1, count / FILLING_TURNOVERS):
        short = f"{count:,} requests barely fill a fleet that holds {turnover:,} at once"
        if sample and not requests:
            seen = steady.measured(rate)
            notes.append(f"{short}, so the percentiles and the share within the SLOs are of that longer run too.")
        elif turnover > count / LONG.fill_turnovers:
            _warn(f"{short}, so the percentiles are better than a long run's. Raise --requests.")

    return Replay(
        requests=count,
        completed=completed,
        rate=rate if math.isfinite(rate) else None,
        tok_s=tok_s,
        whole_run_tok_s=whole_run_tok_s,
        duration_s=whole.duration_s,
        slo_attainment=float(seen.within(judged).mean()),
        ttft_ms=_percentiles(seen.ttft_s),
        tpot_ms=_percentiles(seen.tpot_s),
        slo_ttft_ms=limits.ttft_s * 1e3 if math.isfinite(limits.ttft_s) else None,
        slo_tpot_ms=one(limits.tpot_s) * 1e3,
        cache_hit=whole.cache_hit,
        stable=stable,
        saturated_rate=steady.saturated_rate,
        max_rate=steady.highest_rate(limits, ATTAIN) if search else None,
        seed=seed,
        assumptions=[
            *notes,
            *describe_trace(sample),
            *_cache_notes(bool(reuse), whole.cache_hit),
            *_caveats(plan, limits, judged),
        ],
    )


def _pools_and_systems(plan: Plan, calibration: str | Path | None) -> tuple[Sequence[Pool], dict[Phase, System]]:
    if calibration is None:
        return plan.pools, tasks.systems(plan.problem)
    systems = tasks.systems(plan.problem.replace(calibration=resolve_profile(calibration)))
    cautions = (with_caution(systems[pool.phase], pool.candidate(plan.workload)).caution for pool in plan.pools)
    return [pool.replace(caution=one(caution)) for pool, caution in zip(plan.pools, cautions, strict=True)], systems


def _check_pools(plan: Plan) -> None:
    """People edit a plan's counts and batches to ask what if."""
    phases = {pool.phase for pool in plan.pools}
    if phases != {role.phase for role in MODES[plan.mode]} or not phases <= set(plan.problem.phases):
        raise InputError(f"pools for {' and '.join(sorted(phases))} do not serve this plan's problem. Optimize again.")
    for pool in plan.pools:
        if not 1 <= pool.instances <= MAX_GPUS:
            raise InputError(f"a {pool.phase} pool has {pool.instances:,} instances. Give it 1 to {MAX_GPUS:,}.")
        if pool.role.decodes and round((pool.batch_per_gpu or 0) * pool.gpus) < 1:
            raise InputError(f"a {pool.phase} pool has room for no request. Raise its batch_per_gpu.")
        if pool.role.prefills and pool.chunk < 1:
            raise InputError(f"a {pool.phase} pool has room for no prompt token. Raise its tokens_per_gpu.")


def _check_options(requests: int | None, rate: float | None) -> None:
    if requests is not None and not 1 <= whole("requests", requests) <= MAX_REQUESTS:
        raise InputError(f"--requests is {requests:,}. Give a count from 1 to {MAX_REQUESTS:,}.")
    if rate is not None and not LEAST_RATE <= rate <= MOST_RATE:
        raise InputError(f"--rate is {rate:g}. Give requests per second, from {LEAST_RATE:g} to {MOST_RATE:g}.")


def _trace(plan: Plan, path: str | Path | None, options: Sequence[int | str | None]) -> Trace | None:
    """The plan's own trace, even if it has moved, is read as the plan read it, unless `options` say otherwise."""
    problem, own = plan.problem, plan.problem.trace
    given = {name: value for name, value in zip(TRACE_OPTIONS, options, strict=True) if value is not None}
    if path is not None:
        path = Path(path)
        is_own = own and (own.resolve() == path.resolve() if own.exists() else own.name == path.name)
        problem = problem.replace(trace=path, **({} if is_own else dict.fromkeys(TRACE_OPTIONS)))
    elif own and not own.exists():
        raise InputError(f"the plan was made for the trace {own}, which is gone. Say where it is with --trace.")
    elif given and not own:
        raise InputError(f"--{next(iter(given)).replace('_', '-')} says how to read a trace; give --trace.")
    return tasks.trace(problem.replace(**given))


def _arrivals(
    plan: Plan, traffic: Traffic, count: int | None, rate: float | None, recorded: bool
) -> tuple[Arrivals, int, float, str]:
    """The requests, their count and rate, and a sentence on where both came from."""
    if recorded and rate is None:
        count = count or len(traffic.sample)
        return Traffic.recorded, count, traffic.recorded_rate(count), "The trace is played at its recorded times."
    rate, source = (rate, "as given") if rate else _usual_rate(plan)
    traced, usual_count = recorded or plan.problem.trace, len(traffic.sample)
    if traffic.follows_curve(rate):
        how, lap = "The trace keeps its clock, and arrivals are drawn from its rate curve scaled to", traffic.lap(rate)
        usual_count = DEFAULT_REQUESTS // lap * lap or DEFAULT_REQUESTS
    elif math.isfinite(traffic.own_rate):
        how = "The trace keeps its order and bursts, rescaled to"
        if (speedup := rate / traffic.own_rate) > COMPRESSION:
            _warn(
                f"the trace's clock runs {speedup:.3g} times as fast, so its bursts are that much shorter and easier "
                "to absorb. --scale-trace rate keeps their length."
            )
    else:
        how = f"Poisson arrivals with {'the trace' if traced else 'the plan'}'s {'fixed ' * (not traced)}lengths, at"
    count = count or (usual_count if traced else DEFAULT_REQUESTS)
    return lambda own, part: own.at(rate, part), count, rate, f"{how} {rate:,.5g} requests/s ({source})."


def _usual_rate(plan: Plan) -> tuple[float, str]:
    if plan.problem.demand:
        return plan.problem.demand, "the plan's demand"
    if plan.goodput:
        return plan.goodput.requests_per_s, "the plan's goodput"
    return DEFAULT_LOAD * plan.requests_per_s, f"{DEFAULT_LOAD:.0%} of the plan's peak"


def _percentiles(times_s: Floats) -> Percentiles:
    if np.isnan(times_s).all():
        return Percentiles()
    p50, p90, p99 = (np.nanpercentile(times_s, [50, 90, 99]) * 1e3).tolist()
    return Percentiles(p50=p50, p90=p90, p99=p99, mean=float(np.nanmean(times_s)) * 1e3)


def _cache_notes(simulated: bool, cache_hit: float) -> list[str]:
    if simulated:
        return [
            "Each attention rank keeps an LRU cache, and a prompt goes to the rank that has its prefix. Below the "
            "plan's rate, as many conversations are taken to be live as at that rate."
        ]
    return ["Cache hits are taken as given, as if nothing were evicted."] * bool(cache_hit)


def _caveats(plan: Plan, limits: Slo, judged: Slo) -> list[str]:
    notes = ["TPOT includes any wait for a decode instance, and the highest rate must also keep the queues stable."]
    if len(plan.pools) > len(MODES[plan.mode]):
        notes.append("The exported router gives unequal instances equal shares, so the smallest saturates first.")
    if judged != limits:
        notes.append(
            f"There is no TTFT SLO and the queue does not settle, so a first token later than {judged.ttft_s:.3g} s "
            f"({QUEUED_TTFT} x that at full load) counts as a miss."
        )
    return [*notes, "Simulated with the cost model's step times, not measured on a cluster."]


def _warn(message: str) -> None:
    warnings.warn(message, InputWarning, stacklevel=3)
