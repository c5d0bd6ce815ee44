import json
from pathlib import Path

import pytest

import moeplan
from moeplan import Problem, optimize

SMALL = {"model": "qwen3-30b-a3b", "slo": "50tps", "input_len": 1000, "output_len": 200, "search": "exhaustive"}
PINS = {"disaggregated": ["prefill.gpus=1", "decode.gpus=2"], "aggregated": ["aggregated.gpus=2"]}


@pytest.fixture(scope="module")
def plans():
    return {mode: optimize(Problem(**SMALL, gpus=8, pin=pins)) for mode, pins in PINS.items()}


@pytest.fixture
def replay(cli, plans):
    def run(*args, mode="disaggregated", edit=lambda plan: None, status=0):
        document = json.loads(plans[mode].to_json())
        edit(document)
        Path("plan.json").write_text(json.dumps(document))
        return cli("replay", "plan.json", *args, status=status)

    return run


def write_trace(*rows):
    keys = ("timestamp", "input_length", "output_length")
    Path("trace.jsonl").write_text("\n".join(json.dumps(dict(zip(keys, row, strict=True))) for row in rows))
    return "trace.jsonl"


def test_replay_reads_a_plans_trace_as_the_plan_did(cli, replay):
    def said(result):
        return next(note for note in json.loads(result.stdout)["assumptions"] if "as read" in note)

    Path("log.csv").write_text("t,a,b,ids\n" + "".join(f"{n * 250},200,20,0 {n + 1}\n" for n in range(9)))
    how = "--trace-columns", "time=t,input=a,output=b,blocks=ids", "--trace-clock", "ms", "--trace-block-size", 100
    problem = "--model", SMALL["model"], "--slo", "50tps", "--gpus", 2, "--pin", "aggregated.gpus=2"
    planned = said(cli("optimize", *problem, "--trace", "log.csv", *how, "--out", "plan", "--json"))
    assert "4.00 requests/s; 44.4% cached" in planned
    again = "replay", "plan", "--no-search", "--json", "--requests", 9
    assert said(cli(*again)) == said(cli(*again, "--trace", "log.csv")) == planned
    assert "0.004 requests/s" in said(cli(*again, "--trace-clock", "s"))
    assert "2.00 requests/s" in said(cli(*again, "--trace", write_trace((0, 9, 9), (500, 9, 9))))
    assert "give --trace" in replay("--trace-clock", "s", status=2).stderr
    assert "give --trace" in cli("optimize", *problem, "--trace-clock", "s", status=2).stderr


@pytest.mark.parametrize("mode", PINS)
@pytest.mark.parametrize("requests", [2000, 30_000])
def test_overload_gives_the_plans_throughput_and_does_not_attain(replay, plans, mode, requests):
    plan = plans[mode]
    result = replay("--rate", 3 * plan.requests_per_s, "--requests", requests, "--no-search", "--json", mode=mode)
    r = json.loads(result.stdout)
    assert r["tok_s"] == pytest.approx(plan.tok_s, rel=0.05)
    assert r["completed"] == r["requests"] == requests
    assert r["slo_attainment"] < 0.5 and r["stable"] is False and r["max_rate"] is None
    assert "does not settle" in result.stderr


def test_a_default_run_says_what_it_assumed_and_writes_its_figures(replay, plans):
    text = replay("--requests", 1000).stdout
    r = json.loads(Path("moeplan-out/replay.json").read_text())
    assert "80% of the plan's capacity" in text and "highest rate" in text and "not measured" in text
    assert r["format_version"] == 1 and r["stable"]
    assert 0 < r["max_rate"] < plans["disaggregated"].requests_per_s
    assert all(0 < r[name]["p50"] <= r[name]["p90"] <= r[name]["p99"] for name in ("ttft_ms", "tpot_ms"))


def test_the_percentiles_are_the_times_of_the_requests_at_those_ranks(replay):
    def ttft_ms(*ranks):
        """Each request has the fleet to itself, and a longer prompt than the one before."""
        path = write_trace(*((60_000 * rank, 200 * (rank + 1), 10) for rank in ranks))
        return json.loads(replay("--trace", path, "--no-search", "--json").stdout)["ttft_ms"]

    found = ttft_ms(*range(101))
    for rank in (50, 90, 99):
        assert found[f"p{rank}"] == pytest.approx(ttft_ms(rank)["mean"], rel=0.02)


def test_the_seed_decides_the_run_and_the_slos_only_judge_it(replay):
    def run(*args):
        return json.loads(replay("--requests", 500, "--rate", 20, "--no-search", "--json", *args).stdout)

    usual = run()
    strict = run("--ttft", "1ms")
    assert usual == run() and usual["ttft_ms"] == strict["ttft_ms"] != run("--seed", 1)["ttft_ms"]
    assert (usual["slo_attainment"], strict["slo_attainment"], run("--slo", "0.01ms")["slo_attainment"]) == (1, 0, 0)


def test_a_trace_keeps_its_times_and_what_cannot_fit_is_not_completed(replay):
    path = write_trace((0, 100, 10), (5000, 90_000_000, 10), (9000, 100, 1), (30_000, 100, 10))
    result = replay("--trace", path, "--no-search", "--json")
    r = json.loads(result.stdout)
    assert (r["requests"], r["completed"], r["slo_attainment"], r["rate"]) == (4, 3, 0.75, 0.1)
    assert 30 < r["duration_s"] < 32 and "1 of 4 requests are longer than the plan's 40,955 tokens" in result.stderr


def test_when_nothing_fits_there_are_no_percentiles(replay):
    r = json.loads(replay("--trace", write_trace((0, 90_000_000, 10)), "--json").stdout)
    assert (r["completed"], r["tok_s"], r["max_rate"], r["ttft_ms"]["p50"], r["rate"]) == (0, 0, 0, None, None)


def test_a_plans_own_trace_is_the_default(replay):
    def traced(plan):
        plan["problem"] |= {"trace": "trace.jsonl", "input_len": None, "output_len": None, "cache_hit": None}

    assert "--trace" in replay(edit=traced, status=2).stderr
    write_trace((0, 100, 10), (1000, 200, 20))
    r = json.loads(replay("--rate", 4, "--no-search", "--json", edit=traced).stdout)
    assert r["assumptions"][0].startswith("The trace keeps its clock") and r["tok_s"] == pytest.approx(4 * 15, rel=0.05)
    r = json.loads(replay("--rate", 4, "--scale-trace", "clock", "--no-search", "--json", edit=traced).stdout)
    assert r["requests"] == 2 and "rescaled to 4 requests/s" in r["assumptions"][0]


@pytest.mark.parametrize(
    "args", [("--rate", 0), ("--rate", "nan"), ("--requests", 0), ("--requests", 10**9), ("--slo", 20)]
)
def test_bad_options_are_refused_by_name(replay, args):
    assert args[0].lstrip("-") in replay(*args, status=2).stderr
    assert not Path("moeplan-out").exists()


@pytest.mark.parametrize("field", ["instances", "tokens_per_gpu", "batch_per_gpu"])
def test_an_edited_pool_that_cannot_serve_is_refused(replay, field):
    result = replay(mode="aggregated", edit=lambda plan: plan["pools"][0].update({field: 0}), status=2)
    assert field in result.stderr


def test_a_short_trace_does_not_flatter_and_a_compressed_clock_warns(replay, plans):
    path = write_trace(*((1000 * n, 1000, 200) for n in range(40)))
    rate = 0.9 * plans["disaggregated"].requests_per_s
    options = "--trace", path, "--rate", rate, "--no-search", "--json"
    short, cut, long = (
        replay(*options, "--scale-trace", "clock", *flags) for flags in ([], ["--requests", 40], ["--requests", 30_000])
    )
    usual, flattered, true = (json.loads(result.stdout)["tpot_ms"]["p50"] for result in (short, cut, long))
    assert flattered < 0.8 * usual == pytest.approx(0.8 * true, rel=0.02)
    assert "better than a long run's" in cut.stderr
    assert "--scale-trace rate" in short.stderr
    assert "clock" not in replay(*options).stderr


def test_the_default_run_does_not_flatter_a_fleet_that_it_barely_fills(replay, monkeypatch):
    monkeypatch.setattr("moeplan.api.replay_traffic.DEFAULT_REQUESTS", 40)
    default, long = (replay("--no-search", "--json", *flags) for flags in ([], ["--requests", 30_000]))
    assert not default.stderr
    assert json.loads(default.stdout)["tpot_ms"] == pytest.approx(json.loads(long.stdout)["tpot_ms"], rel=0.05)


def test_a_long_run_in_parts_gives_the_figures_of_one_run(monkeypatch):
    plan = moeplan.optimize(moeplan.Problem(slo="20tps", gpus=8, model="qwen3-30b-a3b", search="exhaustive"))
    whole = moeplan.replay(plan, requests=200_000, search=False)
    monkeypatch.setattr("optimizer.replay.parts.PART_REQUESTS", 50_000)
    cut = moeplan.replay(plan, requests=200_000, search=False)
    assert any("4 equal parts" in note for note in cut.assumptions)
    assert (cut.completed, cut.cache_hit) == (200_000, whole.cache_hit)
    assert (cut.tok_s, cut.ttft_ms.p50) == pytest.approx((whole.tok_s, whole.ttft_ms.p50), rel=0.03)
    assert cut.duration_s == pytest.approx(whole.duration_s, rel=0.05)
