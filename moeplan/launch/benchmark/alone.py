"""The runs of a benchmark that `tune` asks for: one instance alone, with a fixed number of streams in each run."""

from moeplan.launch.benchmark.runs import Load, Run
from moeplan.launch.benchmark.sweep import WARM_UP_S, WARM_UP_TOKENS, run_of
from studies.pools import PoolSummary
from studies.tune import benchmark as tuning
from studies.tune.sweep import PREFILL_PASSES, ROUNDS, prompts_per_pass

# Requests are offered so many times faster than predicted, so that the streams stay full on a faster cluster too.
DECODING_PACE, PREFILL_PACE = 1.25, 3.0
FEWEST_PROMPTS, SHORTEST_RUN_S = 32, 60  # a run has at least the one or the other


def lone_runs(benchmark: tuning.Benchmark, pool: PoolSummary, rebalances: bool) -> list[Run]:
    """If the engine `rebalances` its experts, the warm-up lasts until it has."""
    loads = [_load(asked, pool) for asked in benchmark.asked]
    pace = DECODING_PACE if pool.role.decodes else PREFILL_PACE

    def prompts(load: Load) -> float:
        if not pool.role.decodes:
            return PREFILL_PASSES * prompts_per_pass(pool, load.new_len) / pool.pp
        return max(ROUNDS * load.streams, min(FEWEST_PROMPTS, SHORTEST_RUN_S * load.requests_per_s / pace))

    def as_asked(run: Run) -> Run:
        """Never more streams than the instance's batch limit."""
        return run._replace(layout=benchmark.layout_digest, client_streams=run.load.streams // run.clients)

    first = loads[0]
    until_balanced = min(WARM_UP_S * first.requests_per_s / pace, WARM_UP_TOKENS / first.input_len) * rebalances
    warm_up = run_of(first, round(max(first.streams, until_balanced)), "warm-up", pool.dp, ranks_routed=False)
    measured = (run_of(load, round(prompts(load)), "alone", pool.dp, ranks_routed=False) for load in loads)
    return [warm_up, *map(as_asked, measured)]


def _load(asked: tuning.Run, pool: PoolSummary) -> Load:
    columns, figures = asked.columns, asked.predicted
    new_len = max(1, round(columns["input_len"] * (1 - columns.get("cache_hit", 0))))
    tok_s = (figures.tok_s_per_gpu or 0) * pool.gpus
    rate = DECODING_PACE * tok_s / columns["output_len"] if pool.role.decodes else PREFILL_PACE * tok_s / new_len
    lifetime_s = (columns["concurrency"] - 0.01) / rate  # so that it rounds up to those streams
    return Load(columns["input_len"] - new_len, new_len, columns["output_len"], rate, lifetime_s)
