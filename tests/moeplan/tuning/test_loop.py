"""From a problem to a measured plan."""

import json
import sys
from pathlib import Path

import polars as pl
import pytest

import moeplan
from costmodel import catalog
from engine_check.checkpoints import checkpoint


def layout(pool):
    fields = ("phase", "gpus", "ep", "attention_tp", "microbatches", "redundant_experts", "draft_tokens")
    return tuple(str((pool if isinstance(pool, dict) else dict(pool))[name]) for name in fields)


def test_a_slower_cluster_gets_the_plan_that_it_can_keep(problem, cluster, out):
    before = moeplan.optimize(problem)
    slow = cluster(1.25)
    tuning = moeplan.tune(problem, out=out, run=slow)
    plan = moeplan.load_plan(out)
    assert tuning.done and len(tuning.benchmarks) <= 4 and plan.tok_s == tuning.plan.tok_s
    assert plan.tok_s_high / plan.tok_s_low < (before.tok_s_high / before.tok_s_low) ** 0.5

    untuned = moeplan.estimate(plan, calibration=catalog.profile())
    assert (untuned["tok_s_per_gpu"] / 1.25).to_list() == pytest.approx([p.tok_s_per_gpu for p in plan.pools], rel=0.03)
    assert 1.25 * untuned["tpot_ms"].max() < 1.02 * 1e3 / 60 < 1.25 * before.tpot_ms
    assert {layout(pool) for pool in plan.pools} <= {layout(rows[0]) for rows in slow.asked}
    assert all(pool.measured.covers_batch for pool in plan.pools)
    assert sum("Measured in benchmark" in note for note in plan.assumptions) == 2
    assert [standing.after for standing in plan.tuning.standings] == list(range(len(tuning.benchmarks) + 1))
    assert plan.tuning.standings[0].tok_s == before.tok_s

    assert not [note for note in moeplan.export(plan).notes if "do not hold" in note]
    assert moeplan.optimize(problem.replace(calibration=str(out / "calibration.json"))).tok_s >= 0.99 * plan.tok_s
    report = (out / "report.html").read_text()
    assert report.count("The model alone") == len(tuning.benchmarks) + 1 and "After benchmark 1" in report


def test_a_benchmark_is_one_instance_around_the_slo(out):
    tuning = moeplan.tune(moeplan.Problem(slo="20tps", gpus=2000, pin=["decode.gpus=32,48"]), out=out)
    [benchmark] = tuning.benchmarks
    scores = moeplan.estimate(pl.read_csv(Path(benchmark.folder) / "points.csv"))
    assert not tuning.done and benchmark.gpus <= 48 and scores["fits"].all()
    assert scores["tpot_ms"].to_list() == pytest.approx([row["predicted"]["tpot_ms"] for row in benchmark.rows])
    assert len(scores) >= 3 and scores["tpot_ms"].min() < 45 < 49 < scores["tpot_ms"].max()


def test_points_name_a_users_own_model_and_gpu(cluster, tmp_path, out):
    model = catalog.model("qwen3-30b-a3b")
    config = checkpoint(model, model.precision.experts, tmp_path).folder / "config.json"
    gpu = tmp_path / "mine.toml"
    gpu.write_text('base = "h200"\nhbm_tb_s = 3.1\nnic_latency_us = 11')
    options = {"slo": "40tps", "gpus": 2, "model": config, "gpu": gpu, "mode": "aggregated", "output_len": 1000}
    first = moeplan.tune(out=out, **options)
    config.unlink()
    gpu.unlink()
    rows = cluster().rows(first.benchmarks[0].folder)
    assert [row["tpot_ms"] for row in rows] == pytest.approx(
        [r["predicted"]["tpot_ms"] for r in first.benchmarks[0].rows]
    )
    assert moeplan.tune(out=out, results=cluster.write(tmp_path / "m.csv", rows)).benchmarks[0].status == "measured"


def test_it_stops_when_no_benchmark_repays_its_time(problem, cluster, out):
    pinned = problem.replace(pin=("prefill.gpus=1", "decode.gpus=1"))
    tuning = moeplan.tune(pinned, out=out, run=cluster(), benchmarks=20)
    assert {benchmark.rows[0]["phase"] for benchmark in tuning.benchmarks} == {"decode", "prefill"}
    assert len(tuning.benchmarks) < 6 and "repay its GPU time" in tuning.reason


def test_what_is_too_large_to_measure_is_named(problem, cluster, out):
    tuning = moeplan.tune(
        problem.replace(pin=("decode.gpus=4",)), out=out, run=cluster(), benchmark_gpus=2, benchmarks=2
    )
    assert tuning.benchmarks and all(benchmark.gpus <= 2 for benchmark in tuning.benchmarks)
    assert any(text.startswith("decode") and "4 GPUs are more than" in text for text in tuning.unmeasured)
    assert tuning.plan.pools[-1].measured is None


def test_a_waiting_benchmark_yields_to_a_lower_limit(problem, out):
    wide = problem.replace(pin=("decode.gpus=4", "prefill.gpus=1"))
    assert moeplan.tune(wide, out=out).benchmarks[0].gpus == 4
    with pytest.warns(moeplan.InputWarning, match="withdrawn"):
        [benchmark] = moeplan.tune(out=out, benchmark_gpus=2).benchmarks
    assert (benchmark.gpus, benchmark.number) == (1, 2)


def test_a_demand_gets_the_gpus_that_the_measured_cluster_needs(problem, cluster, out):
    sized = moeplan.Problem(**problem.model_dump(exclude={"gpus"}, exclude_none=True), demand=300, headroom=0)
    tuning = moeplan.tune(sized, out=out, run=cluster(1.3), benchmarks=2)
    assert tuning.plan.gpus.used > 1.2 * tuning.standings[0].gpus and tuning.plan.requests_per_s >= 300


def test_the_commands_of_the_manual(cli, problem, cluster):
    moeplan.optimize(problem).save("moeplan-out")
    original = Path("moeplan-out/plan.json").read_text()
    assert "benchmark-1/launch/README.md" in cli("tune", "--config", "moeplan-out/plan.json").stdout
    rows = cluster(1.2).rows("moeplan-out/benchmark-1")
    files = [cluster.write(f"{i}.csv", part) for i, part in enumerate([rows[:1], rows[1:]])]
    shown = cli("tune", "--results", *files).stdout
    assert "predicted  measured" in shown and "; it was " in shown and "Next: benchmark 2" in shown

    program = Path("measure it")
    program.write_text(f"#!{sys.executable}\nimport sys\nprint('noise')\nsys.exit(3)\n")
    program.chmod(0o755)
    tuning = json.loads(
        cli("tune", "--config", "moeplan-out/plan.json", "--run", program, "--benchmarks", 2, "--json").stdout
    )
    assert tuning["done"] and [(b["status"], b["reason"]) for b in tuning["benchmarks"]] == [
        ("measured", None),
        ("failed", "exit status 3"),
    ]
    assert [path.read_text() for path in Path("moeplan-out").glob("plan.previous*")] == [original]
    assert "another problem" in cli("tune", "--slo", "30tps", status=2).stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "nothing is being tuned"),
        (["--slo", "20tps", "--gpus", "8", "--results", "a.csv"], "nothing is being tuned"),
        (["--slo", "20tps", "--gpus", "8", "--run", "no such --program"], "no program that can be started"),
        (["--slo", "20tps", "--gpus", "8", "--benchmarks", "-1"], "benchmarks is -1"),
        (["--slo", "20tps", "--gpus", "8", "--account", "ml"], "--account does not apply"),
        (["--slo", "20tps", "--gpus", "8", "--target", "slurm", "--time", "soon"], "--time 'soon' is not valid"),
        (["--results", "a.csv", "--failed", "why"], "in place of --results"),
        (["plan.json"], "after --config"),
    ],
)
def test_bad_input_writes_nothing(cli, arguments, message):
    assert message in cli("tune", *arguments, status=2).stderr
    assert not list(Path().iterdir())
