"""The runs of a benchmark that `tune` asks for: one instance alone, with a fixed number of streams in each run."""

from moeplan.launch.benchmark.runs import Load, Run
from moeplan.launch.benchmark.sweep import WARM_UP_S, WARM_UP_TOKENS, run_of
from studies.pools import PoolSummary
from studies.tune import benchmark as tuning
from studies.tune.sweep import PREFILL_PASSES, ROUNDS, prompts_per_pass

# Requests are offered so many times faster than predicted, so that the streams stay full on a faster cluster too.
DECODING_PACE = 1.25
PREFILL_PACE = 3.0
FEWEST_PROMPTS = 32  # a run has at least this many prompts, or else lasts SHORTEST_RUN_S
SHORTEST_RUN_S = 60


def lone_runs(benchmark: tuning.Benchmark, pool: PoolSummary, rebalances: bool) -> list[Run]:
    """A warm-up and the measured runs. If the engine `rebalances` its experts, the warm-up lasts until it has."""
    loads = [_load(asked, pool) for asked in benchmark.asked]
    pace = DECODING_PACE if pool.role.decodes else PREFILL_PACE

    def prompts(load: Load) -> float:
        if not pool.role.decodes:
            return PREFILL_PASSES * prompts_per_pass(pool, load.new_len) / pool.pp
        return max(ROUNDS * load.streams, min(FEWEST_PROMPTS, SHORTEST_RUN_S * load.requests_per_s / pace))

    def as_asked(run: Run) -> Run:
        """The run with its layout's tag, and never more streams than the instance's batch limit."""
        return run._replace(layout=benchmark.layout_digest, client_streams=run.load.streams // run.clients)

    first = loads[0]
    until_balanced = min(WARM_UP_S * first.requests_per_s / pace, WARM_UP_TOKENS / first.input_len) if rebalances else 0
    warm_up = run_of(first, round(max(first.streams, until_balanced)), "warm-up", pool.dp, ranks_routed=False)
    measured = (run_of(load, round(prompts(load)), "alone", pool.dp, ranks_routed=False) for load in loads)
    return [warm_up, *map(as_asked, measured)]


def _load(asked: tuning.Run, pool: PoolSummary) -> Load:
    columns = asked.columns
    figures = asked.predicted
    new_len = max(1, round(columns["input_len"] * (1 - columns.get("cache_hit", 0))))
    tok_s = (figures.tok_s_per_gpu or 0) * pool.gpus
    rate = DECODING_PACE * tok_s / columns["output_len"] if pool.role.decodes else PREFILL_PACE * tok_s / new_len
    lifetime_s = (columns["concurrency"] - 0.01) / rate  # so that it rounds up to those streams
    return Load(columns["input_len"] - new_len, new_len, columns["output_len"], rate, lifetime_s)
