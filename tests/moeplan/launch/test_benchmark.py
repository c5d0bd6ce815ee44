"""What the exported benchmarks send, and how `calibrate` reads their results."""

import json
from collections import deque
from dataclasses import replace
from itertools import groupby

import numpy as np
import pytest

import moeplan
from costmodel.delivery import predict, predict_all
from costmodel.deployment import Deployment
from costmodel.errors import InputWarning
from costmodel.specs import Workload
from costmodel.traffic import Traffic
from engine_check.manifests import started
from moeplan.api.measurements import read_measurements
from moeplan.documents import tasks
from moeplan.files.results.reader import read_bench_results
from moeplan.launch.benchmark.fleet import fleet_run, lru_hit
from moeplan.launch.benchmark.runs import Load
from moeplan.launch.benchmark.sweep import sweep

pytestmark = pytest.mark.usefixtures("without_fronts")
# Writes a result as vLLM's does, without an end of line. The metrics count 1,000 more tokens at each reading.
CLIENT = """#!/bin/bash
for ((i = 1; i < $#; i++)); do
  next=$((i + 1))
  case ${!i} in --label) label=${!next} ;; --result-filename) file=${!next} ;; esac
done
printf '{"label": "%s", "duration": 10, "completed": 5, "total_input_tokens": 500, "total_output_tokens": 50,
  "mean_e2el_ms": 2000}' "$label" | tr -d '\\n' >"$file"
"""
METRICS = """#!/bin/bash
echo "$*" >>"$CALLS/scrapes"
n=$(wc -l <"$CALLS/scrapes")
echo "vllm:prompt_tokens_total{engine=\\"0\\"} ${n}e+03"
echo "vllm:prompt_tokens_total_created 1e9"
echo "vllm:prefix_cache_hits_total{engine=\\"0\\"} $((n * 200)).0"
echo "vllm:external_prefix_cache_hits_total{engine=\\"0\\"} $((n * 100)).0"
"""


@pytest.fixture(scope="module")
def headline(without_fronts):
    return moeplan.optimize(moeplan.Problem(slo="20tps", gpus=226, pin=["prefill.gpus=32", "decode.gpus=80"]))


def scaled(plan, prefill=2, decode=2, **fields):
    pools = [pool.replace(instances=count) for pool, count in zip(plan.pools, (prefill, decode), strict=True)]
    return plan.model_copy(update={"pools": pools} | fields)


def runs_of(calls):
    return [list(clients) for _, clients in groupby(calls, key=lambda call: call["--tag"])]


def test_the_headlines_benchmark_takes_one_pair_and_ten_minutes(headline, exported):
    fleet = exported(headline)
    calls = fleet.run("benchmark.sh")
    _, *measured = runs = runs_of(sorted((c for c in calls if "--seed" in c.argv), key=lambda c: c["--seed"]))
    clients = [client for run in runs for client in run]
    rates = [sum(float(client["--request-rate"]) for client in run) for run in measured]
    assert rates == pytest.approx([share * headline.requests_per_s / 2 for share in (0.5, 0.75, 1)], rel=1e-3)
    assert max(client["--max-concurrency"] for client in clients) <= 1024
    assert sum(client["--num-prompts"] for client in clients) * 4383 < 200e6
    assert sum(run.duration_s for run in sweep(headline, True)) == pytest.approx(600, rel=0.1)
    assert len({client["--seed"] for client in clients}) == len(clients)
    assert all({"--cache-report", "--gsp-send-routing-key"} <= set(client.argv) for client in clients)

    router = fleet.call("benchmark-router.sh")
    assert {client["--base-url"] for client in clients} == {f"http://{router['--host']}:{router['--port']}"}
    assert [word for word in router.argv if word.startswith("http")] == ["http://node0:30000", "http://node8:30000"]
    assert "benchmark-fleet.sh" in fleet.run("benchmark.sh", URL="http://node0:8000", status=2)


@pytest.mark.parametrize("target", ["shell", "slurm", "lws", "dynamo", "llm-d"])
def test_a_trial_starts_one_instance_of_each_pool(planned, exported, target):
    fleet = exported(planned("shared node"), target=target)
    assert len(started(fleet.folder)) > 2
    assert [server.pool for server in started(fleet.folder / "trial")] == ["decode", "prefill"]


def test_a_trial_needs_only_its_own_nodes(headline, exported):
    fleet = exported(headline)
    (fleet.folder / "trial/hosts.txt").write_text("".join(f"10.0.0.{n}\n" for n in range(14)))
    assert fleet.call("trial/node.sh", 13)["--dist-init-addr"].startswith("10.0.0.4:")


def test_each_pool_gets_its_planned_rate_and_no_more_work(headline):
    for counts in ((6, 1), (1, 4)):
        loads = [run.load for run in sweep(scaled(headline, *counts, requests_per_s=60), True)[1:]]
        assert max(load.requests_per_s for load in loads) == pytest.approx(60)
        assert max(load.requests_per_s * load.new_len for load in loads) <= 1.01 * 60 / counts[0] * 1915
        assert max(load.requests_per_s * load.output_len for load in loads) <= 1.01 * 60 / counts[1] * 1210


def test_slow_requests_get_fewer_runs_and_a_vast_instance_bounded_ones(headline):
    slow = sweep(scaled(headline, tpot_ms=150.0, requests_per_s=20), True)
    assert len(slow) == 2 and sum(run.duration_s for run in slow) < 660
    vast = sweep(scaled(headline, requests_per_s=1e5), True)
    assert max(run.streams for run in vast) <= 16 * 1024 and sum(run.prompt_tokens for run in vast) < 210e6


def test_prefixes_come_more_often_where_the_router_misses_their_rank(headline):
    routed, unrouted = (sweep(headline, ranks_routed)[-1] for ranks_routed in (True, False))
    assert unrouted.prompts_per_prefix > 20 * routed.prompts_per_prefix
    assert [routed.hit, unrouted.hit] == pytest.approx([0.535, 0.535], abs=0.01)


def test_the_fleet_gets_the_rate_that_the_plan_promises(planned, exported):
    pins = ["aggregated.gpus=2"]
    problem = moeplan.Problem(slo="30tps", ttft="1s", gpus=4, model="qwen3-30b-a3b", gpu="h200", pin=pins, attain=0.9)
    plan = moeplan.optimize(problem)
    sent = sum(float(client["--request-rate"]) for client in exported(plan).clients("benchmark-fleet.sh"))
    assert sent == pytest.approx(plan.goodput.requests_per_s, rel=1e-3) != plan.requests_per_s
    plan = planned("wide")
    sized = plan.model_copy(update={"problem": plan.problem.model_copy(update={"demand": 3.0})})
    assert fleet_run(sized).load.requests_per_s == 3


def test_the_fleet_gets_a_prefix_for_each_conversation_or_running_request(planned):
    plan = planned("wide")
    run = fleet_run(plan)
    running = plan.requests_per_s * 1210 * plan.tpot_ms / 1e3
    assert run.clients * run.client_prefixes == pytest.approx(running, abs=run.clients)
    talks = fleet_run(plan.model_copy(update={"problem": plan.problem.model_copy(update={"conversations": 400})}))
    assert talks.clients * talks.client_prefixes == pytest.approx(400, abs=talks.clients)


@pytest.mark.parametrize("capacity", [300, 1000, 2000, 10_000])
def test_the_fleets_hit_rate_matches_a_simulated_cache(capacity):
    load = Load(9, 1, 1, 1.0, 1.0)
    order = np.random.default_rng(0).permutation(np.arange(3000) % 100)
    sizes, hits = {}, 0
    for number, prefix in enumerate(order):
        hits += sizes.pop(prefix, 0)
        sizes |= {("new", number): load.new_len, prefix: load.cached_len}
        while sum(sizes.values()) > capacity:
            del sizes[next(iter(sizes))]
    assert lru_hit(load, 100, 30, capacity) == pytest.approx(hits / 10 / 3000, abs=0.03)


def test_the_script_gathers_its_clients_results_and_the_engines_hits(planned, exported):
    fleet = exported(moeplan.optimize(planned("wide", "vllm").problem.replace(conversations=1)))
    (fleet.root / "bin/vllm").write_text(CLIENT)
    (fleet.root / "bin/curl").write_text(METRICS)
    fleet.run("benchmark.sh")
    runs = sweep(fleet.plan, False)[1:]
    results = read_bench_results(fleet.root / "benchmark.json")
    assert [result.output_tok_s for result in results] == [5 * run.clients for run in runs]
    assert {result.cache_hit for result in results} == {0.3}
    assert "http://node0:30000/metrics" in (fleet.root / "calls/scrapes").read_text()
    with pytest.warns(InputWarning, match="30% of the prompts' tokens were cached"):
        assert read_measurements([fleet.root / "benchmark.json"], {}, fleet.plan)[0].prefill.cache_hit == 0.3


def test_a_run_without_one_of_its_clients_is_dropped(tmp_path):
    run = {"duration": 1, "completed": 1, "total_input_tokens": 9, "total_output_tokens": 9, "concurrency": 1}
    lines = [json.dumps(run | {"tag": f"moeplan:instance:clients=2:hit=0.0000:run={n}"}) for n in (1, 2, 1)]
    (tmp_path / "results").write_text("\n".join(lines))
    with pytest.warns(InputWarning, match="lacks some of its clients"):
        assert [result.completed for result in read_bench_results(tmp_path / "results")] == [2]


def as_predicted(plan, clients, slower):
    """The clients' results, from a run that fills and drains with the speeds that moeplan predicts at each load."""
    first = clients[0]
    hit = float(clients[0]["--tag"].split("hit=")[1].split(":")[0])
    input_len = first["--gsp-system-prompt-len"] + first["--gsp-question-len"]
    output_len = first["--gsp-output-len"]
    workload = Workload.fixed(input_len, output_len, hit)
    pools = [replace(pool, count=1) for pool in plan.deployment(tasks.systems(plan.problem)).pools]
    most = len(clients) * first["--max-concurrency"]
    streams = np.linspace(most / 20, most, 20)
    if len(pools) == 2:
        cases = [(Deployment(tuple(pools)), Traffic(workload, concurrency=n, paced=True)) for n in streams]
    else:
        instances = [pools[0].instance.replace(batch_per_gpu=n / plan.pools[0].gpus) for n in streams]
        cases = [(Deployment((replace(pools[0], instance=instance),)), Traffic(workload)) for instance in instances]
    ttfts_s, tpots_s = slower * np.array([(each.ttft_s, each.tpot_s) for each in predict_all(cases)]).T

    step_s = plan.tpot_ms * output_len / 1e6
    rate = len(clients) * float(first["--request-rate"])
    prompts = len(clients) * first["--num-prompts"]
    sent = running = progress = duration_s = request_s = ttft_s = 0.0
    cohorts = deque()  # when each ends, and its requests
    while sent < prompts - 1e-6 or cohorts:
        ttft, tpot = (np.interp(running, streams, times) for times in (ttfts_s, tpots_s))
        new = min(rate * (duration_s + step_s), prompts, sent + most - running) - sent
        if new > 1e-9:
            cohorts.append((progress + 1, new))
            sent, running = sent + new, running + new
        lifetime_s = ttft + output_len * tpot
        progress = progress + step_s / lifetime_s
        duration_s = duration_s + step_s
        request_s = request_s + running * step_s
        ttft_s = ttft_s + running * step_s * ttft / lifetime_s
        while cohorts and cohorts[0][0] <= progress:
            running -= cohorts.popleft()[1]
    count = first["--num-prompts"]
    result = {"tag": first["--tag"], "request_rate": first["--request-rate"], "duration": duration_s}
    result |= {"completed": count, "total_input_tokens": count * input_len, "total_output_tokens": count * output_len}
    result |= {"mean_ttft_ms": 1e3 * ttft_s / prompts, "mean_e2e_latency_ms": 1e3 * request_s / prompts}
    return [result | {"mean_tpot_ms": 1e3 * (request_s - ttft_s) / prompts / output_len}] * len(clients)


@pytest.mark.parametrize("slower", [1, 1.3])
@pytest.mark.parametrize("mode", ["disaggregated", "aggregated"])
def test_results_move_the_plan_only_as_far_as_they_differ_from_it(headline, exported, tmp_path, mode, slower):
    small = moeplan.Problem(slo="30tps", gpus=8, model="qwen3-30b-a3b", gpu="h200", pin=["aggregated.gpus=2"])
    plan = headline if mode == "disaggregated" else moeplan.optimize(small)
    results = [line for run in runs_of(exported(plan).clients()) for line in as_predicted(plan, run, slower)]
    (tmp_path / "results.jsonl").write_text("\n".join(map(json.dumps, results)))
    moeplan.calibrate(tmp_path / "results.jsonl", plan=plan).save(tmp_path / "fit")
    before, after = (
        predict(plan.deployment(tasks.systems(problem)), Traffic(plan.workload)).instance_rates
        for problem in (plan.problem, plan.problem.replace(calibration=tmp_path / "fit"))
    )
    assert np.array(after) / before == pytest.approx(1 / slower, rel=0.015 if slower == 1 else 0.07)
