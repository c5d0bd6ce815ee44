"""Schedules ServeGen's DeepSeek-R1 day at a peak of 500 requests/s, and replays every request of it.

    python benchmarks/day.py DATA_FOLDER

Arrivals are Poisson at each window's rate, with its mean lengths, and with another seed than the schedule's. Instances
join and leave the round robin at the windows' edges, and keep the requests that they hold. Times are CPU seconds.
Exits with 1 if a figure misses its limit.
"""

import argparse
import sys
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from constraints import Slo
from costmodel.arrays import Floats, Ints
from costmodel.deployment import Deployment
from costmodel.specs import Trace
from moeplan import Problem, Schedule, optimize, schedule
from moeplan.cli.common import progress_bar, table
from moeplan.documents import tasks
from moeplan.documents.schedule import Window
from optimizer.replay.cluster import Cluster
from optimizer.replay.requests import subset

DAY, FORTNIGHT = "servegen_deepseek_r1_day.csv", "servegen_m_large_14_days.csv"
SLOS = {"slo": "20tps", "ttft": "5s"}
PEAK = 500
LEAST_SAVING = 1 / 3
SEED = 1
STRETCH = 18  # windows that are replayed at once, to bound the memory
HEAVY_WINDOWS = 3
SAMPLE_STEP = 12
OVERLOAD = 1.2  # times the forecast, which the schedule should not hold


def replay_windows(s: Schedule, first: int, count: int, load: float = 1.0, spread: bool = False) -> tuple[Ints, Ints]:
    """Each window's requests, and those within the SLOs. The window before and the one after run too, uncounted."""
    windows = [s.window_rows[i % len(s.window_rows)] for i in range(first - 1, first + count + 1)]
    requests, window_of = _arrivals(s, windows, load, spread, np.random.default_rng([SEED, first]))
    problem = s.plan.problem
    ready_s = requests.arrival_s.copy()
    rest_s = np.zeros(len(requests))
    for index, pool in enumerate(s.plan.deployment(tasks.systems(problem)).pools):  # prefill comes first
        instance = Cluster.of(Deployment((replace(pool, count=1),)), s.plan.workload)
        counts = np.array([window.pools[index].instances for window in windows])
        for seed, routed in enumerate(_round_robin(ready_s, counts, s.window_s)):
            run = instance.run(subset(replace(requests, arrival_s=ready_s), routed), seed)
            ready_s[routed] += run.ttft_s
            rest_s[routed] += run.rest_s
    whole = replace(run, output_len=requests.output_len, ttft_s=ready_s - requests.arrival_s, rest_s=rest_s)
    within = whole.within(Slo(problem.tpot_s, problem.ttft_s))
    offered, kept = (np.bincount(indices, minlength=len(windows))[1:-1] for indices in (window_of, window_of[within]))
    return offered, kept


def _arrivals(
    s: Schedule, windows: Sequence[Window], load: float, spread: bool, rng: np.random.Generator
) -> tuple[Trace, Ints]:
    """The requests of consecutive windows, and the window of each."""
    counts = rng.poisson([load * window.requests_per_s * s.window_s for window in windows])
    window_of = np.repeat(np.arange(len(windows)), counts)
    arrival_s = np.sort(window_of + rng.random(len(window_of))) * s.window_s
    means = np.array([(window.input_len, window.output_len) for window in windows])[window_of]
    prompt, output = np.rint(rng.exponential(means) if spread else means).astype(np.int64).clip(1).T
    return Trace(arrival_s, prompt, output, (s.plan.workload.cache_hit * prompt).astype(np.int64)), window_of


def _round_robin(ready_s: Floats, counts: Ints, window_s: float) -> list[Ints]:
    """Each instance's requests, in order. The last to have started is the first to stop. Refused ones go nowhere."""
    order = np.argsort(ready_s, kind="stable")[: np.isfinite(ready_s).sum()]
    serving = counts[np.minimum(ready_s[order] // window_s, len(counts) - 1).astype(int)]
    owner = np.arange(len(order)) % serving
    return [order[owner == instance] for instance in np.unique(owner)]


def replay_day(s: Schedule) -> tuple[Ints, Ints]:
    stretches = []
    size = len(s.window_rows)
    with progress_bar("windows") as progress:
        for first in range(0, size, STRETCH):
            progress(first, size)
            stretches.append(replay_windows(s, first, min(STRETCH, size - first)))
    offered, kept = np.hstack(stretches)
    return offered, kept


def timed_schedule(path: Path) -> tuple[Schedule, list[object]]:
    start_s = time.process_time()
    s = schedule(path, peak=PEAK, **SLOS)
    pools = ", ".join(f"{p.phase} {p.min_replicas} to {p.max_replicas} x {p.layout}" for p in s.pool_rows)
    hours = f"{s.gpu_hours:,.0f}", f"{s.static_gpu_hours:,.0f}", f"{s.saving:.1%}"
    return s, [path.name, pools, *hours, f"{s.least_headroom:.0%}", f"{time.process_time() - start_s:.1f}"]


def least_static_gpus(s: Schedule) -> int:
    """No static fleet is smaller than what `optimize` needs for one heavy window, with any layouts and no headroom."""
    heavy = sorted(s.window_rows, key=lambda window: -window.gpus)[:HEAVY_WINDOWS]
    traffic = ({"demand": w.requests_per_s, "input_len": w.input_len, "output_len": w.output_len} for w in heavy)
    return max(optimize(Problem(**SLOS, **options, headroom=0, prefer="peak")).gpus.used for options in traffic)


def share_within(s: Schedule, windows: Iterable[int], **traffic: Any) -> float:
    offered, kept = np.hstack([replay_windows(s, window, 1, **traffic) for window in windows]).sum(axis=1)
    return kept / offered


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help=f"the folder with {DAY} and {FORTNIGHT}")
    folder = parser.parse_args().data
    s, day = timed_schedule(folder / DAY)
    _, fortnight = timed_schedule(folder / FORTNIGHT)
    header = ["Curve", "Replicas", "GPU-hours", "Static", "Saving", "Least headroom", "CPU s"]
    print(table([header, day, fortnight], left=2))

    start_s = time.process_time()
    offered, kept = replay_day(s)
    missed = (offered - kept).sum()
    seconds = time.process_time() - start_s
    print(f"\nReplayed {offered.sum():,} requests in {seconds:.0f} CPU s; {missed:,} missed an SLO.\n")
    overall = kept.sum() / offered.sum()
    worst = (kept / offered).min()
    tightest = s.windows["headroom"].arg_min()
    overloaded = share_within(s, [tightest], load=OVERLOAD)
    floor = least_static_gpus(s)
    spread = share_within(s, range(0, len(s.window_rows), SAMPLE_STEP), spread=True)
    checks = [
        ("GPU-hours saved against the static fleet", s.saving, s.saving >= LEAST_SAVING),
        (f"Against {floor} GPUs, which no static fleet undercuts", 1 - s.gpu_hours / (floor * s.hours), None),
        ("Within the SLOs, all day", overall, overall >= s.attain),
        ("In the worst window", worst, worst >= s.attain),
        (f"In the tightest at {OVERLOAD} times its rate, which must miss", overloaded, overloaded < s.attain),
        (f"In every {SAMPLE_STEP}th, with exponential lengths that it was not told of", spread, None),
    ]
    print(table([["", "Share", "Passes"], *([name, f"{share:.2%}", passes] for name, share, passes in checks)]))
    sys.exit(not all(passes for *_, passes in checks if passes is not None))


if __name__ == "__main__":
    main()
