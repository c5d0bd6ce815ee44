"""The search behind `--attain`, against its starting fleets and against random trials of equal cost.

    python benchmarks/goodput.py TRACES [NUMBER ...]

TRACES holds mooncake_conversation.jsonl, azure_2023_conv.csv and azure_2023_code.csv. Every figure is in requests per
second and GPU of the budget, or of the fleet that serves the demand, and is confirmed by a replay with a fresh seed.
"""

import itertools
import statistics
import sys
import time
import warnings
from pathlib import Path

from optuna.samplers import RandomSampler

import moeplan
from moeplan.documents import tasks
from optimizer.fleet import Fleet
from optimizer.objective import Objective
from optimizer.placer import Effort
from optimizer.search import Search
from studies.goodput import Goal
from studies.goodput.finals import confirm
from studies.goodput.pools import start_of
from studies.goodput.search import starts_for, trials_from, winner
from studies.planning import Method
from studies.replay import Traffic
from studies.replay.steady import LONGEST

MOONCAKE, CHAT, CODE = "mooncake_conversation.jsonl", "azure_2023_conv.csv", "azure_2023_code.csv"
H200 = {"gpu": "h200", "kv_dtype": "fp8"}
PROBLEMS = [
    {**H200, "trace": MOONCAKE, "slo": "50ms", "ttft": "10s", "nodes": 16},
    {**H200, "trace": MOONCAKE, "slo": "50ms", "ttft": "10s", "demand": 20},
    {**H200, "trace": CHAT, "slo": "40ms", "ttft": "2s", "nodes": 8},
    {**H200, "trace": CODE, "slo": "50ms", "ttft": "3s", "nodes": 12},
    {"gpu": "gb200", "trace": MOONCAKE, "slo": "30ms", "ttft": "8s", "nodes": 18},
    {"gpu": "b200", "model": "kimi-k2", "trace": CHAT, "slo": "30ms", "ttft": "1.5s", "nodes": 8},
    {"gpu": "h100", "model": "qwen3-235b-a22b-fp8", "trace": CHAT, "slo": "40ms", "ttft": "1.5s", "nodes": 8},
    {"gpu": "h100", "model": "qwen3-235b-a22b-fp8", "trace": CODE, "slo": "50ms", "ttft": "2s", "demand": 30},
    {"gpu": "h100", "model": "gpt-oss-120b", "engine": "vllm", "trace": CHAT, "slo": "20ms", "ttft": "1s", "nodes": 4},
    {"gpu": "b200", "model": "glm-5", "trace": MOONCAKE, "slo": "40ms", "ttft": "12s", "nodes": 12},
    {"gpu": "h800", "slo": "20tps", "ttft": "3s", "gpus": 226},
    {"gpu": "h200", "engine": "vllm", "slo": "30ms", "ttft": "2s", "input_len": 2000, "output_len": 500, "nodes": 8},
]


def per_gpu(goal: Goal, fleet: Fleet, rate: float) -> float:
    return rate / (fleet.gpus if goal.demand else goal.budget.total)


def as_they_are(goal: Goal, search: Search, starts: list[Fleet]) -> float:
    """The best starting fleet. For a demand, only those that serve it count."""
    best = 0.0
    for fleet in starts:
        search.place(fleet.options, Effort.QUICK)
        counts = {search.rescored(option): count for option, count in fleet.counts.items()}
        if not all(option.batch for option in counts):
            continue
        steady = goal.steady(counts, LONGEST)
        if goal.holds(steady, goal.demand or best * goal.budget.total or 0.01 * steady.saturated_rate):
            rate = goal.demand or steady.highest_rate(goal.task.slo, goal.aim)
            if rate and (confirmed := confirm(goal, counts, rate, itertools.count(1))):
                best = max(best, per_gpu(goal, fleet, confirmed.rate))
    return best


def after_trials(goal: Goal, search: Search, starts: list[Fleet], random: bool) -> float:
    """Random trials with the search's limits, or only its starts. Both go on to the same counting and finals."""
    with trials_from(goal, search, starts, Method()) as trials:
        options = [start_of(option) for fleet in starts for option in fleet.options]
        for study in trials.studies.values():
            study.sampler = RandomSampler(0)
        trials.sample(Method.trials) if random else trials.try_starts(options)
    found = winner(goal, search, trials.curves)
    return per_gpu(goal, found[0], found[1].rate) if found else 0.0


def compare(options: dict) -> tuple[list[float], float]:
    started = time.process_time()
    plan = moeplan.optimize(moeplan.Problem(**options, attain=0.99))
    seconds, problem = time.process_time() - started, plan.problem
    trace = tasks.trace(problem)
    task, budget = tasks.task(problem, trace), tasks.budget(problem)
    goal = Goal(task, budget, Traffic.of(trace, task.workload, 0, "rate"), 0.99, problem.demand)
    search = Search.start(task, Objective())
    starts = starts_for(goal, search, budget.resized(plan.shortlist[0].gpus) if problem.demand else budget)
    others = as_they_are(goal, search, starts), *(after_trials(goal, search, starts, r) for r in (False, True))
    return [plan.goodput.requests_per_s / plan.gpus.budget, *others], seconds


def main(folder: str, *numbers: str) -> None:
    warnings.simplefilter("ignore", moeplan.InputWarning)  # the Azure traces have no prefixes
    names, rows = ["starting fleets", "their layouts, counted anew", "random trials"], []
    print("problem", "search", *names, "CPU s", sep=" | ")
    for number in map(int, numbers) if numbers else range(len(PROBLEMS)):
        options = PROBLEMS[number]
        figures, seconds = compare(options | ({"trace": Path(folder, options["trace"])} if "trace" in options else {}))
        rows.append(figures)
        print(
            " ".join(map(str, options.values())),
            *(f"{x:.4g}" for x in figures),
            f"{seconds:.0f}",
            sep=" | ",
            flush=True,
        )
    for column, name in enumerate(names, 1):
        shares = [row[column] / row[0] for row in rows]
        wins, losses = sum(share < 0.99 for share in shares), sum(share > 1.01 for share in shares)
        print(
            f"Against {name}: {wins} wins, {len(rows) - wins - losses} ties within 1%, {losses} losses.",
            f"They reach a median of {statistics.median(shares):.0%} of the search's goodput,",
            f"and {statistics.mean(shares):.0%} on average.",
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
