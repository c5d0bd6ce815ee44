"""Real runs go wrong."""

import json
import warnings

import pytest

import moeplan
from moeplan import InputError, InputWarning

ONE_DECODE = ("prefill.gpus=1", "prefill.attention_tp=1", "decode.gpus=2", "decode.attention_tp=2", "decode.ep=1")


@pytest.fixture
def first(problem, out):
    tuning = moeplan.tune(problem.replace(pin=ONE_DECODE), out=out)
    assert tuning.benchmarks[0].rows[0]["phase"] == "decode"
    return tuning


def learnt_rows(out):
    return json.loads((out / "calibration.json").read_text())["own"]


def test_a_result_given_twice_counts_once(first, cluster, out, tmp_path):
    rows = cluster(1.2).rows(first.benchmarks[0].folder)
    path = cluster.write(tmp_path / "measured.csv", rows)
    once = moeplan.tune(out=out, results=[path, path])
    with pytest.warns(InputWarning, match="count once"):
        twice = moeplan.tune(out=out, results=cluster.write(tmp_path / "copy.csv", rows[::-1]))
    assert twice.to_json() == once.to_json() and len(learnt_rows(out)) == len(rows)

    rounded = [row | {"tpot_ms": round(row["tpot_ms"], 1)} for row in rows]
    without_ids = [{name: row[name] for name in ("batch_per_gpu", "tok_s_per_gpu", "tpot_ms")} for row in rows]
    for copy in (rounded, without_ids):
        with pytest.warns(InputWarning, match="count once"):
            assert moeplan.tune(out=out, results=cluster.write(tmp_path / "c.csv", copy)).to_json() == once.to_json()


def test_results_that_come_late_add_to_their_own_benchmark_and_overrule_its_failure(first, cluster, out, tmp_path):
    rows = cluster(1.1).rows(out / "benchmark-1")
    with pytest.raises(moeplan.Infeasible, match="failed in a benchmark"):
        moeplan.tune(out=out, failed="an illegal memory access")
    for part in (rows[:2], rows):
        tuning = moeplan.tune(out=out, results=cluster.write(tmp_path / "a.csv", part))
        assert [benchmark.status for benchmark in tuning.benchmarks] == ["measured", "waiting"]
        assert len(learnt_rows(out)) == len(part) and tuning.standings[-1].tok_s == tuning.plan.tok_s


def test_a_changed_concurrency_is_the_batch_that_ran(first, cluster, out, tmp_path):
    rows = [row | {"concurrency": int(row["concurrency"]) - 2} for row in cluster().rows(out / "benchmark-1")]
    with pytest.warns(InputWarning, match="differ from what was asked"):
        tuning = moeplan.tune(out=out, results=cluster.write(tmp_path / "a.csv", rows))
    assert [row["batch_per_gpu"] for row in tuning.benchmarks[0].rows] == [row["concurrency"] / 2 for row in rows]


def test_the_runs_before_memory_ran_out_count(first, cluster, out, tmp_path):
    cluster.write(tmp_path / "early.csv", cluster(1.1).rows(out / "benchmark-1")[:-1])
    program = tmp_path / "program"
    program.write_text(f'#!/bin/sh\ncp {tmp_path}/early.csv "$1/measured.csv"; echo OOM; exit 1')
    program.chmod(0o755)
    tuning = moeplan.tune(out=out, run=program, benchmarks=1)
    assert tuning.benchmarks[0].reason == "exit status 1, out of memory" and tuning.plan.pools[-1].measured


@pytest.mark.parametrize("slowdown", [3.0, 0.4])
def test_a_wild_run_is_measured_again_before_it_moves_the_plan(first, cluster, out, tmp_path, slowdown):
    wild = moeplan.tune(out=out, results=cluster.write(tmp_path / "a.csv", cluster(slowdown).rows(out / "benchmark-1")))
    assert wild.plan.tok_s == first.plan.tok_s and not learnt_rows(out)
    assert (wild.benchmarks[1].repeats, wild.benchmarks[1].layout) == (1, wild.benchmarks[0].layout)
    calm = moeplan.tune(out=out, run=cluster(), benchmarks=2)
    assert calm.plan.tok_s == pytest.approx(first.plan.tok_s, rel=0.02)


def test_a_wild_run_that_is_confirmed_counts(problem, cluster, out):
    tuning = moeplan.tune(problem.replace(slo="50ms", pin=ONE_DECODE), out=out, run=cluster(2.5), benchmarks=2)
    before, held, after = (standing.tok_s for standing in tuning.standings)
    assert before == held > 1.5 * after


def test_one_run_out_of_line_is_left_out(first, cluster, out, tmp_path):
    rows = cluster().rows(out / "benchmark-1")
    rows[1]["tpot_ms"] *= 1.45
    tuning = moeplan.tune(out=out, results=cluster.write(tmp_path / "a.csv", rows))
    assert [row["wild"] for row in tuning.benchmarks[0].rows] == [False, True, False, False, False]
    assert len(learnt_rows(out)) == 4 and tuning.benchmarks[1].repeats == 1


def test_a_cluster_that_cannot_keep_the_slo_gets_no_plan(problem, cluster, out):
    with pytest.raises(moeplan.Infeasible, match="with what was measured"):
        moeplan.tune(problem.replace(pin=ONE_DECODE), out=out, run=cluster(6))
    assert learnt_rows(out) and not (out / "plan.json").exists()


def test_a_layout_that_fails_and_its_like_are_avoided(problem, cluster, out):
    works = cluster()

    def program(folder):
        row = works.rows(folder)[0]
        return 1 if row["phase"] == "decode" and row["attention_tp"] != "1" else works(folder)

    wide = problem.replace(slo="10ms")
    assert moeplan.optimize(wide).pools[-1].attention_tp > 1
    tuning = moeplan.tune(wide, out=out, run=program)
    assert 1 <= [benchmark.status for benchmark in tuning.benchmarks].count("failed") <= 2
    assert tuning.plan.pools[-1].attention_tp == 1
    failed = next(benchmark.rows[0] for benchmark in tuning.benchmarks if benchmark.status == "failed")
    pins = [f"decode.{name}={failed[name]}" for name in ("gpus", "ep", "attention_tp", "microbatches")]
    with pytest.raises(moeplan.Infeasible, match="failed in a benchmark"):
        moeplan.optimize(moeplan.Problem(**dict(tuning.plan.problem) | {"pin": pins}))


def test_running_out_of_memory_widens_the_margin(problem, out):
    first = moeplan.tune(problem, out=out)
    phase = first.benchmarks[0].rows[0]["phase"]
    tuning = moeplan.tune(out=out, failed="CUDA OOM.")
    before, after = ({pool.phase: pool for pool in outcome.plan.pools}[phase] for outcome in (first, tuning))
    assert after.memory_limit_gib == pytest.approx(before.memory_limit_gib - 0.05 * 140, abs=0.5)
    assert tuning.benchmarks[1].layout != tuning.benchmarks[0].layout


def test_rows_count_for_what_they_say(first, cluster, out):
    folder = out / "benchmark-1"
    other = [row | {"input_len": 16000} for row in cluster().rows(folder)]
    cluster.write(folder / "points.csv", other)
    with pytest.warns(InputWarning, match="differ from what was asked in input_len"):
        tuning = moeplan.tune(out=out, results=cluster.write(folder / "measured.csv", cluster().rows(folder)))
    assert max(abs(row["error"]) for row in learnt_rows(out)) < 0.01
    assert tuning.plan.pools[-1].measured is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gpu": "b200"}, "not the plan's"),
        ({"model": "gpt-oss-20b"}, "not the plan's"),
        ({"phase": "aggregated"}, "decode was asked for"),
        ({"tok_s_per_gpu": 1e6}, "its batch over its tpot_ms"),
        ({"tpot_ms": 0.012, "tok_s_per_gpu": ""}, "times faster than predicted"),
        ({"tpot_ms": 0}, "give --failed"),
        ({"tpot_ms": "slow"}, "tpot_ms is 'slow'"),
        ({"tpot_ms": "", "tok_s_per_gpu": ""}, "has no measurement"),
    ],
)
def test_a_table_that_is_of_no_use_is_refused(first, cluster, out, tmp_path, change, message):
    rows = [row | change for row in cluster().rows(out / "benchmark-1")]
    with pytest.raises(InputError, match=message):
        moeplan.tune(out=out, results=cluster.write(tmp_path / "a.csv", rows))
    assert moeplan.tune(out=out).to_json() == first.to_json()


def test_a_clients_results_as_predicted_move_nothing(first, client_result, out, tmp_path):
    tuning = first
    for number in range(2):
        tuning = moeplan.tune(out=out, results=client_result(tuning, tmp_path / f"{number}.jsonl"))
    assert {row["decodes"] for row in learnt_rows(out)} == {True, False}
    assert max(abs(row["error"]) for row in learnt_rows(out)) < 0.005
    with pytest.raises(InputError, match="Give it to `tune --results`"):
        moeplan.calibrate(tmp_path / "0.jsonl", plan=out)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"share_completed": 0.9}, "requests failed"),
        ({"failed": 50, "tag": "mine"}, "requests failed"),
        ({"server_info": {"tp_size": 4}}, "ran with gpus 4, but 2 was asked for"),
        ({"server_info": {"tp_size": 2, "attn_dp_size": 2}}, "ran with attention_tp 1"),
        ({"server_info": {"tp_size": 2, "dp_size": 2}}, "against 2 instances"),
        ({"tag": "moeplan:alone:clients=1:hit=0.0000:layout=abc:prompts=1:run=1"}, "of no benchmark"),
    ],
)
def test_a_clients_run_of_something_else_is_refused(first, client_result, out, tmp_path, change, message):
    path = client_result(first, tmp_path / "a.jsonl", **change)
    path.write_text(path.read_text().splitlines()[0])
    with warnings.catch_warnings(action="ignore"), pytest.raises(InputError, match=message):
        moeplan.tune(out=out, results=path)


def test_a_clients_run_keeps_its_own_lengths(first, client_result, out, tmp_path):
    tuning = moeplan.tune(out=out, results=client_result(first, tmp_path / "a.jsonl", input_len=500))
    assert {row["input_len"] for row in tuning.benchmarks[0].rows} == {500}
    assert tuning.plan.pools[-1].measured is None


def test_a_program_goes_on_after_one_refused_result_but_not_after_two(first, cluster, out):
    def program(folder):
        cluster.write(folder / "measured.csv", [row | {"gpu": "b200"} for row in cluster().rows(folder)])

    with pytest.raises(InputError, match="not the plan's"):
        moeplan.tune(out=out, run=program)
    assert [benchmark.status for benchmark in moeplan.tune(out=out).benchmarks] == ["refused", "waiting"]
