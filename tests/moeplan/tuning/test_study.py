"""Kills, and several workers."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import optuna
import pytest

import moeplan
from optimizer.journal import open_journal

PINS = ("prefill.gpus=1", "decode.gpus=1,2")


class Killed(BaseException):
    pass


def study_in(journal):
    storage = open_journal(str(journal))
    return optuna.load_study(study_name=optuna.get_all_study_names(storage)[0], storage=storage)


def test_trials_have_the_layout_the_throughput_and_the_slos(problem, cluster, out):
    tuning = moeplan.tune(problem.replace(pin=PINS), out=out, run=cluster(1.1), benchmarks=1)
    rows = tuning.benchmarks[0].rows
    trial = study_in(out / "tune.journal").best_trial
    within = max(
        (row["measured"] for row in rows if row["measured"]["tpot_ms"] <= 1e3 / 60), key=lambda m: m["tpot_ms"]
    )
    assert trial.params["gpus"] == rows[0]["gpus"] and trial.value == within["tok_s_per_gpu"]
    assert trial.constraints["tpot"] == pytest.approx(within["tpot_ms"] * 60 / 1e3 - 1)


def test_a_kill_at_any_write_loses_no_measurement(problem, cluster, tmp_path):
    """The journal is cut after each of its lines, and in the middle of the next. The benchmark's folder stays."""
    problem = problem.replace(pin=("aggregated.gpus=1",), mode="aggregated", gpus=2)
    out = tmp_path / "out"
    problem = problem.replace(output_len=4000, slo="20ms")
    whole = moeplan.tune(problem, out=out, run=cluster(1.2), benchmarks=1)
    lines = (out / "tune.journal").read_bytes().splitlines(keepends=True)
    is_parameter = [b'"param_name"' in line for line in lines]
    for kept in (n for n in range(len(lines)) if not all(is_parameter[max(n - 1, 0) : n + 1])):
        (out / "tune.journal").write_bytes(b"".join(lines[:kept]) + lines[kept][:20])
        again = cluster(2)
        with pytest.MonkeyPatch.context() as patch, pytest.warns(moeplan.InputWarning, match="written only in part"):
            patch.setattr("studies.tune.study.CHOOSING_S", 0)
            resumed = moeplan.tune(out=out, run=again)
        assert not again.asked and resumed.to_json() == whole.to_json(), kept
        assert all(trial.state.is_finished() for trial in study_in(out / "tune.journal").trials)


def test_a_half_written_result_is_measured_again(problem, cluster, out):
    works = cluster(1.2)

    def killed(folder):
        works(folder)
        (folder / "measured.csv").write_text((folder / "measured.csv").read_text().rstrip(",\n")[:-17])
        raise Killed

    with pytest.raises(Killed):
        moeplan.tune(problem.replace(pin=PINS), out=out, run=killed, benchmarks=1)
    [benchmark] = moeplan.tune(out=out, run=works).benchmarks
    assert len(works.asked) == 2 and benchmark.rows[-1]["measured"]["tpot_ms"] == works.asked[0][-1]["tpot_ms"]


@pytest.mark.parametrize("kind", ["journal", "postgres"])
def test_workers_get_different_benchmarks_and_share_their_results(problem, cluster, tmp_path, kind):
    storage = str(tmp_path / "shared.journal") if kind == "journal" else os.environ.get("MOEPLAN_TEST_POSTGRES")
    if not storage:
        pytest.skip("MOEPLAN_TEST_POSTGRES names no database")
    problem = problem.replace(pin=PINS)
    outs = [tmp_path / name for name in "abc"]
    shared = {"storage": storage, "study": tmp_path.name, "benchmarks": 2}
    moeplan.tune(problem, out=tmp_path / "first", **shared | {"benchmarks": 0})
    with ThreadPoolExecutor() as pool:
        tunings = list(pool.map(lambda out: moeplan.tune(problem, out=out, **shared), outs))
    assert sorted(tuning.next or 0 for tuning in tunings) == [0, 1, 2]

    for out in outs:
        last = moeplan.tune(out=out, run=cluster(1.2), storage=storage)
    assert len({benchmark.layout for benchmark in last.benchmarks}) == 2 and all(p.measured for p in last.plan.pools)
    if kind == "postgres":
        password = storage.split(":")[2].split("@")[0]
        assert not any(password in path.read_text() for path in outs[0].glob("*.json"))
        with pytest.raises(moeplan.InputError, match="Give --storage again"):
            moeplan.tune(out=outs[0])
    else:
        assert json.loads(moeplan.tune(out=outs[0]).to_json())["benchmarks"][0]["status"] == "measured"
