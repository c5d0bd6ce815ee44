"""Times replay on the 226-GPU plan, and checks it against queueing theory.

    python benchmarks/replay.py

Times are CPU seconds. Exits with 1 if a figure misses its limit.
"""

import sys
import time

from moeplan import Plan, Problem, optimize
from moeplan.api.replay import replay
from moeplan.cli.common import table

LIMIT_S = 30  # for each 100,000 requests
TOLERANCE = 0.05
SMALL = {"model": "qwen3-30b-a3b", "slo": "20tps", "search": "exhaustive"}

Rows = list[list[object]]  # a header, then rows that end in whether they pass


def timings(plan: Plan) -> Rows:
    rows: Rows = [["Requests", "Rate search", "CPU s", "Passes"]]
    for requests, search in [(100_000, True), (100_000, False), (1_000_000, False)]:
        start_s = time.process_time()
        replay(plan, requests=requests, search=search)
        seconds = time.process_time() - start_s
        rows.append([f"{requests:,}", search, f"{seconds:.1f}", seconds < LIMIT_S * requests / 100_000])
    return rows


def md1() -> Rows:
    """One prefill GPU whose chunk holds one prompt. Its wait is the TTFT less that of an idle instance."""
    pins = ["prefill.instances=1", "prefill.gpus=1", "prefill.tokens_per_gpu=2048"]
    plan = optimize(Problem(**SMALL, gpus=8, input_len=2048, output_len=16, pin=pins))
    pool = next(pool for pool in plan.pools if pool.phase == "prefill")
    service_ms = 2048 / pool.tok_s_per_gpu * 1e3
    rows: Rows = [["Load", "M/D/1 mean wait ms", "Replay ms", "Difference", "Passes"]]
    for load in (0.3, 0.5, 0.8):
        r = replay(plan, requests=200_000, rate=load / service_ms * 1e3, search=False)
        theory_ms = load * service_ms / (2 * (1 - load))
        wait_ms = (r.ttft_ms.mean or 0) - plan.ttft_ms
        error = wait_ms / theory_ms - 1
        rows.append([load, f"{theory_ms:.2f}", f"{wait_ms:.2f}", f"{error:+.1%}", abs(error) < TOLERANCE])
    return rows


def main() -> None:
    tables = [timings(optimize(Problem(slo="20tps", gpus=226))), md1()]
    print("\n\n".join(map(table, tables)))
    sys.exit(not all(row[-1] for rows in tables for row in rows[1:]))


if __name__ == "__main__":
    main()
