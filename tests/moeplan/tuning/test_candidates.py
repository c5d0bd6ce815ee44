"""Tuning over a user's own list. The tables are synthetic."""

import csv
import itertools
import json

import pytest

import moeplan
from moeplan.api.estimate import scored_fleets

SYSTEM = {"model": "qwen3-30b-a3b", "gpu": "h200", "input_len": 1000, "output_len": 1000}
POINTS = [
    {"id": f"tp{tp}-c{streams}", **SYSTEM, "phase": "decode", "gpus": tp, "ep": 1, "attention_tp": tp}
    | {"batch_per_gpu": streams / tp, "recipe": f"run {tp}.yaml", "tpot_ms": 1}
    for tp, streams in itertools.product((1, 2, 4), (4, 8, 16, 32, 64, 128, 256))
]
FLEETS = [
    {"id": f"1p{decoders}d-c{streams}", **SYSTEM, "prefill_instances": 1, "prefill_gpus": 1}
    | {"decode_instances": decoders, "decode_gpus": 1, "concurrency": streams}
    for decoders, streams in itertools.product((1, 2, 3), (16, 32, 64, 128, 256))
]


def points_in(folder):
    with (folder / "points.csv").open() as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("slowdown", [0.8, 1.3])
def test_it_finds_the_best_instance_of_a_cluster_that_the_model_misjudges(cluster, tmp_path, out, slowdown):
    table = cluster.write(tmp_path / "points.csv", POINTS)
    truth = cluster(slowdown)
    within = [row for row in truth.rows(tmp_path) if row["tpot_ms"] <= 16]
    best = max(within, key=lambda row: row["tok_s_per_gpu"])
    tuning = moeplan.tune(candidates=table, slo="16ms", out=out, run=truth)
    assert tuning.best_id == best["id"] and len(truth.asked) <= 4
    pool = moeplan.load_plan(out).pools[-1]
    assert (pool.gpus, pool.batch_per_gpu) == (int(best["gpus"]), float(best["batch_per_gpu"]))


def test_a_candidate_without_a_cache_has_that_of_a_plan(cluster, tmp_path, out):
    table = cluster.write(tmp_path / "points.csv", [POINTS[0] | {"gpu": "b200"}])
    moeplan.tune(candidates=table, slo="16ms", out=out, run=cluster(1.0))
    assert moeplan.load_plan(out).problem.kv_dtype == "bf16"
    [points] = out.glob("*/**/points.csv")
    assert points_in(points.parent)[0].keys() == POINTS[0].keys() | {"tok_s_per_gpu", "ttft_ms"}


def test_it_finds_the_best_fleet(cluster, tmp_path, out):
    def measured(rows):
        pairs = zip(rows, scored_fleets(rows, None), strict=True)
        return [
            row | {"output_tok_s": score["output_tok_s"] / 1.3, "tpot_ms": score["tpot_ms"] * 1.3}
            for row, score in pairs
        ]

    truth = {row["id"]: row for row in measured(FLEETS)}
    within = [row for row in truth.values() if row["tpot_ms"] <= 20]
    best = max(within, key=lambda row: row["output_tok_s"] / (1 + row["decode_instances"]))

    def program(folder):
        cluster.write(folder / "measured.csv", [truth[points_in(folder)[0]["id"]]])

    tuning = moeplan.tune(candidates=cluster.write(tmp_path / "fleets.csv", FLEETS), slo="20ms", out=out, run=program)
    assert tuning.best_id == best["id"]
    assert [pool.instances for pool in tuning.plan.pools] == [1, best["decode_instances"]]


def test_a_benchmark_has_the_rows_own_columns_and_none_of_its_measurements(cli, cluster, tmp_path):
    table = cluster.write("mine.csv", [{k: v for k, v in row.items() if k != "gpu"} for row in POINTS])
    first = json.loads(cli("tune", "--candidates", table, "--gpu", "h200", "--slo", "16ms", "--json").stdout)
    [row] = points_in(tmp_path / "moeplan-out/benchmark-1")
    assert (row["gpu"], row["recipe"], row["tpot_ms"], first["best_id"]) == (
        "h200",
        f"run {row['gpus']}.yaml",
        "",
        None,
    )

    for change in ({"id": "other"}, {"batch_per_gpu": 3}, {"gpu": "b200"}, {"input_len": 8000}):
        refused = cli("tune", "--results", cluster.write("r.csv", [row | {"tpot_ms": 15} | change]), status=2)
        assert "was asked for" in refused.stderr
    second = json.loads(
        cli("tune", "--results", cluster.write("r.csv", [{"id": row["id"], "tpot_ms": 15}]), "--json").stdout
    )
    assert second["best_id"] == row["id"]
    assert second["best_tok_s_per_gpu"] == pytest.approx(float(row["batch_per_gpu"]) / 0.015)


def test_a_row_that_misses_the_ttft_is_not_the_best(cluster, tmp_path, out):
    def program(folder):
        [row] = points_in(folder)
        [ours] = scored_fleets([next(fleet for fleet in FLEETS if fleet["id"] == row["id"])], None)
        late = int(row["concurrency"]) > 64
        cluster.write(folder / "measured.csv", [row | {"tpot_ms": ours["tpot_ms"], "ttft_ms": 5000 if late else 200}])

    table = cluster.write(tmp_path / "fleets.csv", FLEETS)
    tuning = moeplan.tune(candidates=table, slo="50ms", ttft="1s", out=out, run=program, benchmarks=8)
    assert tuning.best_id.endswith(("c16", "c32", "c64"))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([POINTS[0], POINTS[0]], "2 rows have the id"),
        ([POINTS[0] | {"id": ""}], "needs an id"),
        ([POINTS[0] | {"phase": "prefill"}], "no output to compare"),
        ([POINTS[0] | {"ep": 8}], "cannot exceed"),
    ],
)
def test_a_bad_list_is_refused(cluster, tmp_path, out, rows, message):
    with pytest.raises(moeplan.InputError, match=message):
        moeplan.tune(candidates=cluster.write(tmp_path / "list.csv", rows), slo="16ms", out=out)
