"""The benchmark of one layout: a single instance, at a few concurrencies around its SLO."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from costmodel.arrays import Flags, one
from costmodel.calibration.error import ENDS
from costmodel.delivery import predict
from costmodel.layout import FIELDS
from costmodel.roles import ROLES
from costmodel.specs import Workload
from costmodel.system import System
from costmodel.traffic import Traffic
from optimizer.budget import Budget
from optimizer.fleet import Fleet
from optimizer.option import Option
from optimizer.space import Space
from studies.outlook import ERRORS, Response
from studies.points import Point
from studies.pools import PoolSummary, describe
from studies.tune.benchmark import LAYOUT, START_HOURS, Benchmark, Cells, Run
from studies.tune.results import predicted

PARAMETERS = ("phase", *LAYOUT)
RUNS = 5
LEAST_SPAN, MOST_SPAN = 1.5, 6  # limits on the ratio of the largest batch to the smallest
WAITING_PASSES = (2, 3, 4)  # a prefill instance gets prompts for so many passes at once, so that each pass is full
ROUNDS = 2  # the full sets of streams in a run that decodes
PREFILL_PASSES = 30  # the passes in a run of a prefill instance
LONGEST_ANSWER_S = 120  # a decode instance gets shorter answers than that, at the same mean context


def parameters_of(option: Option) -> dict[str, int]:
    return {"phase": list(ROLES).index(option.phase)} | {name: int(option.value(name)) for name in LAYOUT}


def same_layout(space: Space, columns: Mapping[str, Any]) -> Flags:
    """[layout]: whether a row was run on it, at whatever batch."""
    is_same = [space.layouts.column(name) == columns.get(name) for name in LAYOUT]
    return np.all(is_same, axis=0) & (space.phase == columns["phase"])


def point_of(system: System, columns: Cells) -> Point:
    fields = {name: value for name, value in columns.items() if name in Point.model_fields}
    return Point.parse(
        fields | {"model": system.model, "gpu": system.gpu, "engine": system.engine}, str(fields.get("id", "a run"))
    )


def hours_of(response: Response, workload: Workload) -> float:
    """The hours that a benchmark of this pool takes. Each run also takes a round to drain."""
    pool = response.pool
    if not pool.role.decodes:
        pass_s = (
            one(pool.instance.tokens_per_gpu * pool.instance.stage_gpus) / workload.new_len / response.requests_per_s
        )
        return START_HOURS + len(WAITING_PASSES) * PREFILL_PASSES * pass_s / 3600
    answer_s = one(pool.instance.batch_per_gpu * pool.instance.gpus) / response.requests_per_s
    answer_s = answer_s if pool.role.prefills else min(answer_s, LONGEST_ANSWER_S)
    return START_HOURS + RUNS * (ROUNDS + 1) * answer_s / 3600


def benchmark_of(option: Option, response: Response, workload: Workload, budget: Budget, gain: float) -> Benchmark:
    """The instance is started with the largest batch that is measured."""
    system = option.space.system
    batches = _batches_to_measure(option, response) if system.role.decodes else [option.batch]
    fleets = [Fleet((option._replace(batch=batch),), (1,), budget) for batch in batches]
    deliveries = [predict(fleet.deployment, Traffic(workload)) for fleet in fleets]
    pools = [pool for [pool] in describe(fleets, deliveries)]
    shared = _system_columns(system) | _traffic_columns(pools[-1], workload)
    if system.role.decodes:
        loads = [(pool, round((pool.batch_per_gpu or 0) * pool.gpus)) for pool in pools]
    else:
        loads = [(pools[0], passes * prompts_per_pass(pools[0], workload.new_len)) for passes in WAITING_PASSES]
    asked = [
        {"concurrency": concurrency}
        | shared
        | pool.model_dump(include={*FIELDS, "accept_length", "packing"}, exclude_none=True)
        for pool, concurrency in loads
    ]
    figures = predicted([point_of(system, columns) for columns in asked], system.profile)
    return Benchmark(
        gpus=option.gpus,
        hours=hours_of(response, workload),
        expected_gain=gain,
        parameters=parameters_of(option),
        pool=pools[-1],
        asked=[Run(columns=columns, predicted=prediction) for columns, prediction in zip(asked, figures, strict=True)],
    )


def prompts_per_pass(pool: PoolSummary, new_len: float) -> int:
    """The number of prompts that fill every attention rank of a prefill instance, in every stage."""
    return pool.dp * math.ceil(pool.pp * pool.chunk / new_len)


def _batches_to_measure(option: Option, response: Response) -> list[int]:
    """Rising batches, from the one that keeps the SLO at the slow end of the interval to the one at the fast end."""
    if option.space.batcher.pinned:
        return [option.batch]
    errors = response.pool.system.posterior.quantiles(response.site, ENDS)[:, 0]
    largest, smallest = np.interp(errors, ERRORS, response.batches) / one(response.pool.instance.batch_per_gpu)
    largest = max(largest, 1.0)
    smallest = np.clip(smallest, largest / MOST_SPAN, largest / LEAST_SPAN)
    shares = np.geomspace(smallest, largest, RUNS)
    shares[np.abs(np.log(shares[:-1])).argmin() if largest > 1 else -1] = 1  # the planned batch is one of them
    return sorted({max(1, math.floor(option.batch * share + 1e-6)) for share in shares})


def _system_columns(system: System) -> Cells:
    columns = {
        "phase": system.phase,
        "a2a_library": system.a2a_library,
        "expert_dtype": system.expert_dtype,
        "kv_dtype": system.kv_dtype,
        "combine_dtype": system.combine_dtype,
    }
    columns = {name: value for name, value in columns.items() if value}
    return columns | {"host_cache_gib": system.host_cache_gib} if system.role.prefills else columns


def _traffic_columns(pool: PoolSummary, workload: Workload) -> Cells:
    """Requests of one length. A prefill instance answers with one token, and a decode instance computes no prompt."""
    lengths = {"input_len": round(workload.input_len), "output_len": max(2, round(workload.output_len))}
    if pool.role.sends_cache:
        return lengths | {"output_len": 1, "cache_hit": workload.cache_hit}
    if pool.role.prefills:
        return lengths | {"cache_hit": workload.cache_hit, "arrivals": "poisson"}
    output_len = min(lengths["output_len"], math.ceil(1e3 * LONGEST_ANSWER_S / (pool.tpot_ms or 1)))
    return {"input_len": max(1, round(workload.decode_context - output_len / 2)), "output_len": output_len}
