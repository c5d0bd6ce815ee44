"""`moeplan optimize`, as users and their scripts meet it."""

import csv
import json
import re
import shlex
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import moeplan
from constraints import batch_checks, layout_checks
from constraints.check import passing
from constraints.slo import Slo
from costmodel import catalog
from costmodel.serving import estimate
from moeplan import Problem, optimize
from moeplan.documents import tasks

SMALL = ("--model", "qwen3-30b-a3b", "--gpu", "h100", "--max-instance-gpus", 8)
SAMPLES = Path(__file__).parent.parent / "samples"


@pytest.fixture(scope="module")
def plan():
    return optimize(Problem(slo="20tps", gpus=226))


def assert_sound(plan):
    """GPUs add up, and every point of the front runs and does what it says."""
    assert plan.gpus.used == sum(p.instances * p.gpus for p in plan.pools) == plan.gpus.budget - plan.gpus.idle
    assert plan.gpus.idle >= 0
    assert plan.tok_s_low < plan.tok_s < plan.tok_s_high
    assert plan.tpot_ms <= plan.problem.tpot_s * 1e3 * (1 + 1e-9)
    systems = tasks.systems(plan.problem)
    for point in [plan, *plan.points]:
        served = {}
        for pool in point.pools:
            system = systems[pool.phase]
            c = pool.candidate(plan.workload)
            e = estimate(system, c)
            slo = Slo(1 / point.tok_s_per_user, plan.problem.ttft_s)
            assert passing([*layout_checks(system, c), *batch_checks(system, c, e, slo)], 1).all()
            assert pool.tok_s_per_gpu == pytest.approx(e.tok_s_per_gpu[0])
            assert pool.memory_gib <= pool.memory_limit_gib
            tok_s = pool.instances * pool.gpus * pool.tok_s_per_gpu * pool.utilization
            tok_s *= plan.workload.output_len / plan.workload.new_len if pool.phase == "prefill" else 1
            served[pool.phase] = served.get(pool.phase, 0) + tok_s
        is_replayed = "aggregated" in served  # which may give a little more than the pool's closed form
        assert list(served.values()) == pytest.approx([point.tok_s] * len(served), rel=1e-2 if is_replayed else 1e-3)
    assert (np.diff(plan.front["tok_s_per_user"]) > 0).all()
    assert (np.diff(plan.front["tok_s"]) < 0).all()


def test_the_headline_plan(plan):
    assert_sound(plan)
    assert plan.optimality_gap <= 0.02
    assert len(plan.front) >= 10
    assert plan.front["tok_s_per_user"].min() <= plan.tok_s_per_user < plan.front["tok_s_per_user"].max()
    assert "28 nodes and 2 spare GPUs" in plan.idle_reason
    assert any("synthetic" in note for note in plan.assumptions)
    assert plan.mode_tok_s["aggregated"] < plan.mode_tok_s["disaggregated"] == plan.tok_s


def test_the_headline_shortlist_has_a_dependable_plan_near_the_peak(plan):
    peak, dependable = plan.shortlist
    assert (peak.label, dependable.tok_s, dependable.node_loss) == ("peak", plan.tok_s, plan.node_loss)
    assert (dependable.label, [pool.phase for pool in dependable.pools]) == ("dependable", ["prefill", "decode"])
    assert dependable.node_loss.share <= 0.55
    assert dependable.tok_s >= 0.92 * peak.tok_s


def test_each_pool_is_scored_with_its_own_placement(plan):
    for pool in plan.pools:
        placement = plan.placement(pool)
        assert placement.slots.shape == (58, 256 + pool.redundant_experts)
        assert (placement.gpus, placement.loads) == (pool.ep, "synthetic")
        assert pool.packing == round(placement.imbalance, 2) <= pool.imbalance


def test_a_rerun_repeats_and_20tps_equals_50ms(plan):
    assert optimize(Problem(slo="50ms", gpus=226)).to_json() == plan.to_json()


@pytest.mark.parametrize("share", [0.3, 1.0])
def test_a_front_points_speed_as_the_slo_gives_that_point_or_better(plan, share):
    point = plan.points[round(share * (len(plan.points) - 1))]
    assert optimize(Problem(slo=f"{point.tok_s_per_user}tps", gpus=226)).tok_s >= point.tok_s


def test_estimate_agrees_with_the_plans_decode_pool(plan):
    pool = plan.pools[-1]
    row = pool.model_dump(exclude={"nodes", "first_gpu"}) | {"context": plan.workload.decode_context}
    assert moeplan.estimate(pl.DataFrame([row]))["tok_s_per_gpu"][0] == pytest.approx(pool.tok_s_per_gpu, rel=0.01)


def test_a_saved_plan_opens_whole(plan, tmp_path):
    plan.save(tmp_path / "a")
    loaded = moeplan.load_plan(tmp_path / "a" / "plan.json")
    loaded.save(tmp_path / "b")
    for name in ("plan.json", "front.csv", "report.html", *(pool.placement for pool in plan.pools)):
        assert (tmp_path / "a" / name).read_bytes() == (tmp_path / "b" / name).read_bytes()
    rows = list(csv.DictReader((tmp_path / "a" / "front.csv").read_text().splitlines()))
    assert [float(row["tok_s"]) for row in rows] == [p.tok_s for p in plan.points for _ in p.pools]
    assert [int(row["pool_ep"]) for row in rows] == [pool.ep for p in plan.points for pool in p.pools]


def test_a_version_1_plan_opens_and_runs_again(cli):
    sample = SAMPLES / "plan-v1" / "plan.json"
    stored = json.loads(sample.read_text())
    plan = moeplan.load_plan(sample)
    assert plan.tok_s == stored["tok_s"]  # tests/release checks every other value
    assert all(plan.placement(pool).gpus == pool.ep for pool in plan.pools)
    assert (
        json.loads(cli("optimize", "--config", sample, "--json").stdout)["problem"].items() >= stored["problem"].items()
    )


@pytest.mark.parametrize("model", [name for name in catalog.names("models") if name != "deepseek-v3"])
def test_every_preset_model_gets_a_plan(model):
    turn = catalog.names("models").index(model)
    gpu = ("h200", "b200", "mi355x", "h20")[turn % 4]
    engine = catalog.names("engines")[turn % 6]
    gpu = {"amd": "mi355x", "nvidia": "h200"}.get(catalog.engine(engine).vendor, gpu)
    shared_prefix = {"cache_hit": 0.563, "conversations": 1}  # so that all points of the front have the plan's hits
    assert_sound(optimize(Problem(slo="15tps", gpus=64, model=model, gpu=gpu, engine=engine, **shared_prefix)))


@pytest.mark.parametrize(("engine", "gpu"), [("trtllm", "mi355x"), ("atom", "h200")])
def test_an_engine_gets_no_plan_on_another_vendors_gpu(cli, engine, gpu):
    result = cli("optimize", "--slo", "20tps", "--gpus", 16, "--engine", engine, "--gpu", gpu, status=1)
    assert f"{engine} does not run on {gpu}" in result.stderr


def test_deepseeks_own_fleet():
    plan = optimize(Problem(slo="20tps", nodes=226, engine="deepseek", pin=["prefill.ep=32", "decode.ep=144"]))
    prefill = sum(pool.instances * pool.gpus for pool in plan.pools if pool.phase == "prefill")
    assert 0.28 <= prefill / plan.gpus.used <= 0.48
    assert 1200 <= plan.tok_s_per_gpu <= 2000


def test_in_racks_prefill_is_narrow_and_decode_wider():
    plan = optimize(Problem(slo="100tps", gpus=144, model="deepseek-v4.1-flash", gpu="gb200", engine="deepinfer"))
    assert_sound(plan)
    widest = {phase: max(pool.ep for pool in plan.pools if pool.phase == phase) for phase in ("prefill", "decode")}
    assert widest["prefill"] <= 8 < widest["decode"]
    assert all(len({node // 18 for node in nodes}) == 1 for pool in plan.pools for nodes in pool.nodes)


def test_one_node_gets_an_aggregated_plan_with_its_cost():
    plan = optimize(Problem(slo="20tps", gpus=8, gpu="h200", price=3))
    assert_sound(plan)
    assert (plan.mode, plan.mode_tok_s["disaggregated"], plan.node_loss.share) == ("aggregated", None, 1)
    assert plan.cost_per_million_tokens == pytest.approx(24 / 3600 / plan.tok_s * 1e6)


def test_smaller_instances_lose_less_with_a_node(plan):
    capped = optimize(Problem(slo="20tps", gpus=226, max_instance_gpus=24))
    assert max(pool.gpus for pool in capped.pools) <= 24
    assert capped.tok_s <= plan.tok_s
    assert 0 < capped.node_loss.share < plan.node_loss.share


def test_for_a_demand_one_node_fewer_fails():
    sized = optimize(Problem(slo="20tps", demand=100, headroom=0.2))
    assert (sized.gpus.budget, sized.sizing.binding_slos) == (sized.gpus.used, ["tpot"])
    assert optimize(Problem(slo="20tps", gpus=sized.gpus.used - 8)).requests_per_s < 120 <= sized.requests_per_s


def test_prefill_on_other_gpus_keeps_each_budget():
    plan = optimize(Problem(slo="20tps", gpu="h20", gpus=64, prefill_gpu="h800", prefill_gpus=16))
    assert_sound(plan)
    for phase, budget, memory in (("prefill", 16, 79.2), ("decode", 64, 95)):
        pools = [pool for pool in plan.pools if pool.phase == phase]
        assert sum(pool.instances * pool.gpus for pool in pools) <= budget
        assert {pool.memory_limit_gib for pool in pools} == {round(memory - 7.1, 3)}
    nodes = [node for pool in plan.pools for instance_nodes in pool.nodes for node in instance_nodes]
    assert len(set(nodes)) == len(nodes)


def test_skewed_recorded_loads_cost_throughput(tmp_path):
    loads = np.ones((48, 128))
    np.save(tmp_path / "even.npy", loads)
    loads[:, 0] = 200
    np.save(tmp_path / "hot.npy", loads)
    options = {"model": "qwen3-30b-a3b", "pin": ["decode.ep=8", "decode.redundant_experts=0"]}
    even, hot = (
        optimize(Problem(slo="50tps", gpus=64, loads=tmp_path / f"{n}.npy", **options)) for n in ("even", "hot")
    )
    assert hot.tok_s < even.tok_s
    assert hot.placement(hot.pools[-1]).loads == "recorded"


def test_long_tailed_traffic_costs_more_than_its_means(tmp_path):
    rows = [
        f"2024-01-01 00:00:{i:02},{30000 if i % 10 == 0 else 500},{2000 if i % 10 == 0 else 100}" for i in range(50)
    ]
    (tmp_path / "trace.csv").write_text("\n".join(["TIMESTAMP,ContextTokens,GeneratedTokens", *rows]))
    problem = {"slo": "20tps", "gpus": 8, "model": "qwen3-30b-a3b"}
    with pytest.warns(moeplan.InputWarning, match="no cache hits"):
        traced = optimize(Problem(trace=tmp_path / "trace.csv", **problem))
    assert (traced.workload.input_len, traced.workload.longest) == (3450, 32000)
    assert traced.tok_s < 0.8 * optimize(Problem(input_len=3450, output_len=290, **problem)).tok_s


def test_the_screen_and_the_files(cli):
    question = ["optimize", "--slo", "20 tok/s", "--gpus", 16, *SMALL, "--out", "my plan"]
    screen = cli(*question).stdout
    lines = screen.splitlines()
    assert len(lines) <= 25 and max(map(len, lines)) <= 110
    for words in ("Predicted", "80% interval", "limited by", "4,383 tokens in", "synthetic", "If a node fails"):
        assert words in screen
    plan = moeplan.load_plan("my plan")
    assert plan.advice and all(advice.note in " ".join(screen.split()) for advice in plan.advice[:3])
    assert {"plan.json", "front.csv", "report.html"} < {path.name for path in Path("my plan").iterdir()}

    tune, export = (shlex.split(line.partition("moeplan ")[2], comments=True) for line in lines[-2:])
    cli(*tune, "--benchmarks", 0)
    cli(*export)
    assert Path("my plan/launch").is_dir() and not Path("moeplan-out").exists()

    verbose = " ".join(cli(*question, "--verbose").stdout.split())
    for words in ("Batch limited by", "Two-batch overlap", "Shortlist", "<- plan", *plan.assumptions):
        assert words in verbose


def test_too_few_gpus_names_the_shortfall_and_the_budget_that_works(cli):
    message = cli("optimize", "--slo", "20tps", "--gpus", 8, status=1).stderr
    assert re.search(r"memory: needs .* [\d.]+ GiB short", message)
    assert not Path("moeplan-out").exists()
    smallest = int(re.search(r"works is (\d+) GPUs", message)[1])
    cli("optimize", "--slo", "20tps", "--gpus", smallest)
    cli("optimize", "--slo", "20tps", "--gpus", smallest - 1, status=1)


@pytest.mark.parametrize(
    ("limits", "pattern", "again", "stricter"),
    [
        (("--slo", "9000tps"), r"fastest reachable is ([\d.]+) tok/s", ("--slo", "{}tps"), 1.1),
        (("--slo", "5tps", "--ttft", "1ms"), r"reachable TTFT is (\d+) ms", ("--slo", "5tps", "--ttft", "{}ms"), 0.9),
    ],
)
def test_an_unreachable_slo_names_the_best_reachable_one(cli, limits, pattern, again, stricter):
    reachable = re.search(pattern, cli("optimize", *limits, "--gpus", 16, *SMALL, status=1).stderr)[1]
    cli("optimize", *(word.format(reachable) for word in again), "--gpus", 16, *SMALL)
    cli("optimize", *(word.format(stricter * float(reachable)) for word in again), "--gpus", 16, *SMALL, status=1)


def test_a_pin_that_the_engine_refuses_says_why(cli):
    assert "no EP72" in cli("optimize", "--slo", "20tps", "--gpus", 226, "--pin", "prefill.ep=72", status=1).stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--slo 20 --gpus 8", "ambiguous"),
        ("--slo fast --gpus 8", "20tps"),
        ("--slo 0tps --gpus 8", "positive"),
        ("--gpus 8", "--slo"),
        ("--slo 20tps", "--gpus, --nodes and --demand"),
        ("--slo 20tps --gpus -8", "greater than 0"),
        ("--slo 20tps --gpus 2000000", "1000000"),
        ("--slo 20tps --nodes 900000", "limit"),
        ("--slo 20tps --gpus 8 --nodes 1", "exactly one"),
        ("--slo 20tps --gpus 8 --gpu h900", "h800"),
        ("--slo 20tps --gpus 8 --engine sgl", "sglang"),
        ("--slo 20tps --gpus 8 --ttft 20tps", "500ms"),
        ("--slo 20tps --gpus 8 --cache-hit 1", "less than 1"),
        ("--slo 20tps --gpus 8 --acceptance 0.8,2", "acceptance"),
        ("--slo 20tps --gpus 8 --pin decode.epp=8", "Did you mean 'ep'"),
        ("--slo 20tps --gpus 8 --pin decode.ep=x", "whole number"),
        ("--slo 20tps --gpus 8 --pin decode.ep=8 --mode aggregated", "disagree"),
        ("--slo 20tps --gpus 8 --prefer safe", "dependable"),
        ("--slo 20tps --gpus 8 --survive -1", "survive"),
        ("--slo 20tps --gpus 8 --headroom 0.2", "--demand"),
        ("--slo 20tps --gpus 8 --prefill-gpu h100", "--prefill-gpus"),
        ("--slo 20tps --gpus 8 --loads missing.npy", "missing.npy"),
    ],
)
def test_bad_input_exits_2_with_the_fix(cli, arguments, words):
    assert words in cli("optimize", *arguments.split(), status=2).stderr


def test_the_library_raises_input_error_and_prints_nothing(capfd):
    with pytest.raises(moeplan.InputError, match="Did you mean 'gpus'"):
        Problem(slo="20tps", gpuss=8)
    optimize(Problem(slo="20tps", gpus=2, model="qwen3-30b-a3b"))
    assert capfd.readouterr() == ("", "")


def test_flags_override_a_problem_file_and_a_plan_runs_again(cli):
    Path("in").mkdir()
    Path("in/mine.toml").write_text('base = "h100"\nnic_gb_s = 25')
    Path("in/problem.toml").write_text(
        'SLO = "20tps"\nnodes = 9\nmodel = "qwen3-30b-a3b"\ngpu = "mine.toml"\ninput-len = 500\n'
        "[pin.aggregated]\ngpus = [1, 2]"
    )
    first = json.loads(cli("optimize", "--config", "in/problem.toml", "--gpus", 4, "--json").stdout)
    problem = first["problem"]
    assert (first["gpus"]["budget"], problem["cache_hit"], problem["gpu"]["nic_gb_s"]) == (4, 0, 25)
    Path("in/mine.toml").unlink()
    assert json.loads(cli("optimize", "--config", "moeplan-out/plan.json", "--json").stdout) == first
    cli("optimize", "--config", "moeplan-out/plan.json", "--gpus", 2)
    assert json.loads(Path("moeplan-out/plan.previous.json").read_text()) == first


def test_a_misspelt_key_gets_the_nearest(cli):
    Path("problem.toml").write_text('slo = "20tps"\ngpus = 8\nouput_len = 5')
    assert "Did you mean 'output_len'" in cli("optimize", "--config", "problem.toml", status=2).stderr


def test_no_plan_moves_caches_faster_than_its_nics():
    traffic = {"input_len": 8000, "output_len": 20, "cache_hit": 0.98}
    plan = optimize(Problem(slo="20tps", gpus=64, model="qwen3-235b-a22b", gpu="h200", mode="disaggregated", **traffic))
    for phase in ("prefill", "decode"):
        gpus = sum(pool.instances * pool.gpus for pool in plan.pools if pool.phase == phase)
        assert plan.requests_per_s * 8000 * 192_512 <= gpus * 50e9


def test_instances_that_racks_cannot_seat_name_the_budget_that_can():
    pins = ["prefill.ep=48", "prefill.instances=2"]
    with pytest.raises(moeplan.Infeasible, match="120 for prefill"):
        optimize(Problem(slo="20tps", gpus=64, prefill_gpu="gb200", prefill_gpus=96, pin=pins))


def test_a_small_demand_gets_the_large_fleet_that_its_pins_force():
    plan = optimize(Problem(slo="20tps", demand=10, pin=["decode.ep=72", "decode.instances=40"]))
    assert plan.gpus.used == 40 * 72 + 16
