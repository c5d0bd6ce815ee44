"""`replay`: requests through a plan's instances, and the percentiles that they see."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import SkipValidation

from constraints import Slo
from costmodel.arrays import Floats, one
from costmodel.errors import InputError, warn
from costmodel.limits import MAX_GPUS, MAX_REQUESTS
from costmodel.roles import MODES
from costmodel.specs import Spec
from costmodel.traffic import Scale
from moeplan.api.arguments import Seed, checked, known_keywords
from moeplan.api.notes import describe_trace
from moeplan.api.plan import Plan, as_plan
from moeplan.api.replay_traffic import arrivals_of, promised_rate, trace_of, traffic_of
from moeplan.documents import tasks
from moeplan.documents.profile import resolve_profile
from moeplan.documents.units import milliseconds, tpot_ms
from moeplan.documents.versions import Document
from moeplan.files.output import write_files
from optimizer.promise import Promise
from optimizer.replay import Attainment, Simulation
from optimizer.replay.parts import FILLING_TURNOVERS, Replayed
from optimizer.replay.run import Run
from optimizer.replay.simulation import LONG

ATTAIN = 0.99  # the share of requests that the highest rate keeps within the SLOs
LEAST_RATE, MOST_RATE = 1e-4, 1e12  # per second; any slower, and the clock grows too large to resolve a step
QUEUED_TTFT = 2  # times the TTFT at full load: one pass to wait for, and the request's own


class Percentiles(Spec):
    """The percentiles and mean of a time. All are None where no request has that time."""

    p50: float | None = None
    p90: float | None = None
    p99: float | None = None
    mean: float | None = None


class Replay(Document):
    """As replay.json stores it; docs/reference/outputs.md defines the fields."""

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
    slo_tpot_ms: float | None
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


@known_keywords()
@checked
def replay(
    plan: SkipValidation[Plan | str | Path],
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
    seed: Seed = 0,
) -> Replay:
    """Simulate traffic against a plan. The arguments are the options of `moeplan replay`."""
    plan = as_plan(plan)
    _check_options(requests, rate)
    _check_pools(plan)
    limits = Slo(
        plan.problem.tpot_s if slo is None else tpot_ms(slo) / 1e3,
        plan.problem.ttft_s if ttft is None else milliseconds(ttft, "ttft") / 1e3,
    )
    sample = trace_of(plan, trace, (trace_block_size, trace_clock, trace_columns))
    problem = plan.problem.replace(calibration=resolve_profile(calibration)) if calibration else plan.problem
    traffic = traffic_of(plan, sample, scale_trace or problem.scale_trace or "rate")
    as_recorded = trace is not None and rate is None
    traffic = traffic.at(LEAST_RATE if as_recorded else max(rate or 0.0, promised_rate(plan) or math.inf))
    simulation = Simulation(plan.deployment(tasks.systems(problem)), traffic, seed)
    saturated_rate = simulation.delivery.requests_per_s
    arrivals, count, rate, origin = arrivals_of(plan, simulation.requests, requests, rate, recorded=trace is not None)

    whole = Replayed.of(simulation, arrivals, count, rate)
    completed = int(whole.run.completed.sum())
    if completed < count:
        if limit := plan.max_context or problem.max_context:
            too_long = f"are longer than the plan's {limit:,} tokens"
            fix = "Plan with a larger --max-context."
        else:
            too_long = "fit the KV cache of no instance"
            fix = "Plan for this traffic with `moeplan optimize --trace`."
        warn(f"{count - completed:,} of {count:,} requests {too_long}, and count as not completed. {fix}")
    stable = simulation.is_stable(rate) if completed and math.isfinite(rate) else None
    if stable is False:
        warn(
            f"the fleet saturates at {saturated_rate:,.2f} requests/s, so at {rate:,.2f} its queue does not "
            "settle, and the percentiles depend on the length of the run. Lower --rate."
        )
    unbounded = stable is False and math.isinf(limits.ttft_s)
    judged = replace(limits, ttft_s=QUEUED_TTFT * simulation.predicted.ttft_s) if unbounded else limits

    lap = simulation.requests.lap(rate) if simulation.requests.follows_curve and not as_recorded else 1
    tok_s, measured = _steady_output(simulation, whole, rate, sees_a_lap=count >= lap)
    again = f", in each of {whole.parts} equal parts of the run" if whole.parts > 1 else ""
    notes = [origin, f"The fleet starts empty{again}. The steady output {measured}"]
    seen = whole.run
    if completed and math.isfinite(rate):
        seen, why = _representative(simulation, whole.run, rate, lap, count_is_given=requests is not None)
        notes += why

    return Replay(
        requests=count,
        completed=completed,
        rate=rate if math.isfinite(rate) else None,
        tok_s=tok_s,
        whole_run_tok_s=whole.tok_s,
        duration_s=whole.duration_s,
        slo_attainment=float(seen.within(judged).mean()),
        ttft_ms=_percentiles(seen.ttft_s),
        tpot_ms=_percentiles(seen.tpot_s),
        slo_ttft_ms=limits.ttft_s * 1e3 if math.isfinite(limits.ttft_s) else None,
        slo_tpot_ms=one(limits.tpot_s) * 1e3 if math.isfinite(limits.tpot_s) else None,
        cache_hit=whole.cache_hit,
        stable=stable,
        saturated_rate=saturated_rate,
        max_rate=Attainment(simulation, Promise(limits, ATTAIN), confirms=True).highest_rate() if search else None,
        seed=seed,
        assumptions=[
            *notes,
            *describe_trace(sample),
            *_cache_notes(bool(traffic.hit_curve), whole.cache_hit),
            *_caveats(plan, limits, judged),
        ],
    )


def _steady_output(simulation: Simulation, whole: Replayed, rate: float, sees_a_lap: bool) -> tuple[float, str]:
    """Tokens per second, and how they were measured."""
    if 0 < simulation.delivery.requests_per_s < rate < math.inf:
        return simulation.delivery.tok_s, "is the most that the fleet sustains."
    if whole.steady_tok_s is not None and sees_a_lap:
        return whole.steady_tok_s, "leaves out the start and the drain."
    if math.isinf(rate):
        return whole.tok_s, "is of the whole run."
    longer = "is of the same traffic kept up for longer, since this run is too short to measure a filled fleet."
    return simulation.tok_s(rate), longer


def _representative(
    simulation: Simulation, run: Run, rate: float, lap: int, count_is_given: bool
) -> tuple[Run, list[str]]:
    """The requests to take the percentiles from, and a note if they are not the run's own.

    `lap` is how many arrive while a trace's rate curve plays once. A part of one would be luckier or unluckier.
    """
    count = len(run.output_len)
    turnover = simulation.turnover(rate)
    longer = "so the percentiles and the share within the SLOs are of a longer run."
    if count < lap:
        return simulation.measured(rate), [f"{count:,} requests see only a part of the trace's rate curve, {longer}"]
    if turnover > max(1, count / FILLING_TURNOVERS):
        short = f"{count:,} requests barely fill a fleet that holds {turnover:,} at once"
        if not count_is_given:
            return simulation.measured(rate), [f"{short}, {longer}"]
        if turnover > count / LONG.fill_turnovers:
            warn(f"{short}, so the percentiles are better than a long run's. Raise --requests.")
    return run.of(slice(count // lap * lap)), []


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
    if requests is not None and not 1 <= requests <= MAX_REQUESTS:
        raise InputError(f"--requests is {requests:,}. Give a count from 1 to {MAX_REQUESTS:,}.")
    if rate is not None and not LEAST_RATE <= rate <= MOST_RATE:
        raise InputError(f"--rate is {rate:g}. Give requests per second, from {LEAST_RATE:g} to {MOST_RATE:g}.")


def _percentiles(times_s: Floats) -> Percentiles:
    if np.isnan(times_s).all():
        return Percentiles()
    p50, p90, p99 = (np.nanpercentile(times_s, [50, 90, 99]) * 1e3).tolist()
    return Percentiles(p50=p50, p90=p90, p99=p99, mean=float(np.nanmean(times_s)) * 1e3)


def _cache_notes(simulated: bool, cache_hit: float) -> list[str]:
    if simulated:
        return [
            "Each attention rank keeps an LRU cache, and a prompt goes to the rank that has its prefix. The "
            "number of live conversations stays the same at rates below the plan's."
        ]
    return ["Every request has the plan's cache hits, at any rate."] if cache_hit else []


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
