"""Files that a release wrote open whole. The samples are those files, so they must never be written again."""

import hashlib
import json
import shutil
from pathlib import Path

import optuna
import polars as pl
import pytest
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend

import moeplan

SAMPLES = Path(__file__).parents[1] / "samples"
PLANS = ["plan-v1", "plan-v1-mixed"]
DIGESTS = {
    "calibration-v1-whole.json": "5673dc1d5aa9",
    "calibration-v1.json": "3afe78e89f0b",
    "calibration-v2.json": "6e07ee794234",
    "hardware-v1.toml": "632bea0a0ae7",
    "placement-v1.json": "8b4660e4f55d",
    "plan-v1/placement-decode.json": "628f2cb52f85",
    "plan-v1/placement-prefill.json": "628f2cb52f85",
    "plan-v1/plan.json": "c85089f2e251",
    "study-v1.journal": "5a99bd924b92",
    "plan-v1-mixed/placement-decode-2.json": "a6e29579369f",
    "plan-v1-mixed/placement-decode.json": "ceab471c0fc6",
    "plan-v1-mixed/placement-prefill.json": "628f2cb52f85",
    "plan-v1-mixed/plan.json": "a17fdc7284b7",
    "schedule-v1.json": "86f01ca5768c",
    "study-v1-dependable.journal": "94a77914564e",
    "study-v1-calibrated.journal": "9065ce8fe0cf",
}
COEFFICIENTS = """
    gemm_latency gemm_compute gemm_memory expert_traffic expert_tile expert_mixing narrow_width grouped_latency
    grouped_compute grouped_memory fused_latency fused_compute fused_memory attention_latency
    prefill_attention_compute decode_attention_compute attention_memory indexer_time recurrent_time small_latency
    small_traffic exchange_latency exchange_transfer exchange_skew reduce_latency reduce_member reduce_transfer
    reduce_nic peer_latency shared_exposed prefill_leak decode_leak step_overhead request_overhead rank_sync
    draft_overhead eager_launch skew drift first_acceptance later_acceptance interruption prompt_bunching latency
    compute memory fused grouped attention host all
""".split()  # noqa: SIM905


def contains(whole, part):
    """Whether `whole` has every key and value of `part`; it may have further keys."""
    if isinstance(part, dict):
        return all(key in whole and contains(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(contains, whole, part))
    return whole == part


def stored(name):
    return json.loads((SAMPLES / name).read_text())


@pytest.mark.parametrize("name", DIGESTS)
def test_the_samples_are_unchanged(name):
    assert hashlib.sha256((SAMPLES / name).read_bytes()).hexdigest()[:12] == DIGESTS[name]


@pytest.mark.parametrize("sample", PLANS)
def test_a_plan_and_its_placements_are_saved_again_without_loss(tmp_path, sample):
    plan = moeplan.load_plan(SAMPLES / sample)
    plan.save(tmp_path)
    assert plan.problem.prefer == "peak"
    for path in (SAMPLES / sample).iterdir():
        assert contains(json.loads((tmp_path / path.name).read_text()), json.loads(path.read_text()))


@pytest.mark.parametrize("sample", PLANS)
@pytest.mark.parametrize("command", ["report", "export", "replay --requests 500 --no-search"])
def test_commands_take_a_stored_plan(cli, command, sample):
    assert json.loads(cli(*command.split(), SAMPLES / sample, "--out", "out", "--json").stdout)["format_version"]


def test_a_schedule_keeps_every_value():
    document = stored("schedule-v1.json")
    assert contains(json.loads(moeplan.Schedule(**document).to_json()), document)


def test_a_placement_keeps_every_value():
    document = stored("placement-v1.json")
    assert contains(json.loads(moeplan.Placement(**document).to_json()), document)


def test_a_profile_and_a_hardware_file_keep_every_value():
    files = {"calibration": SAMPLES / "calibration-v1.json", "gpu": SAMPLES / "hardware-v1.toml"}
    problem = moeplan.Problem(slo="20tps", gpus=8, **files).resolved().model_dump(mode="json")
    kept = {key: stored("calibration-v1.json")[key] for key in ("coefficients", "measured", "own_rows")}
    assert contains(problem["calibration"], kept | {"format_version": 3})
    hardware = {"name": "h800-roce", "memory_gib": 79.5, "nic_gb_s": 25, "domain_gpus": 16, "nic_latency_us": 5.6}
    assert contains(problem["gpu"], hardware)


def test_a_version_1_calibration_still_pulls_predictions_to_its_rows():
    """The release made this profile from these made-up rows, and then predicted each within 5%."""
    rows = pl.DataFrame({"gpu": "h200", "gpus": 32, "context": 3000, "batch_per_gpu": [8, 32, 128]})
    prefill = pl.DataFrame({"gpu": ["h200"], "gpus": 16, "phase": "prefill"})
    stored = {"calibration": SAMPLES / "calibration-v1-whole.json"}
    assert moeplan.estimate(rows, **stored)["tpot_ms"].to_list() == pytest.approx([38, 50, 92], rel=0.05)
    assert moeplan.estimate(prefill, **stored)["tok_s_per_gpu"][0] == pytest.approx(4000, rel=0.05)
    assert moeplan.estimate(rows)["tpot_ms"][2] < 0.9 * 92


@pytest.mark.parametrize(
    ("row", "tok_s_per_gpu"),
    [
        ({"gpu": "h200", "gpus": 64, "phase": "prefill"}, 2485),
        ({"gpu": "gb200", "engine": "trtllm", "gpus": 16, "batch_per_gpu": 96, "kv_dtype": "fp8"}, 3198),
        ({"gpu": "mi355x", "gpus": 64, "batch_per_gpu": 8, "kv_dtype": "fp8"}, 277),
    ],
)
def test_a_converted_calibration_predicts_what_the_release_did_with_it(row, tok_s_per_gpu):
    scores = moeplan.estimate(pl.DataFrame([row]), calibration=SAMPLES / "calibration-v1-whole.json")
    assert scores["tok_s_per_gpu"][0] == pytest.approx(tok_s_per_gpu, abs=1)


def test_a_version_2_calibration_keeps_every_value_and_its_pull():
    """Made from the same decode rows."""
    path = SAMPLES / "calibration-v2.json"
    problem = moeplan.Problem(slo="20tps", gpus=8, calibration=path).resolved().model_dump(mode="json")
    assert contains(
        problem["calibration"], {key: stored(path.name)[key] for key in ("coefficients", "measured", "own_rows")}
    )
    rows = pl.DataFrame({"gpu": "h200", "gpus": 32, "context": 3000, "batch_per_gpu": [8, 32, 128]})
    assert moeplan.estimate(rows, calibration=path)["tpot_ms"].to_list() == pytest.approx([38, 50, 92], rel=0.05)


def test_every_released_coefficient_name_still_moves_a_prediction(cli):
    """Each name is tried in a profile of its own, on instances that between them run every operator."""
    Path("rows.csv").write_text(
        "model,gpu,phase,gpus,ep,attention_tp,batch_per_gpu,draft_tokens,microbatches\n"
        "deepseek-v3.2,h200,decode,32,32,1,128,2,2\n"
        "deepseek-v3,h200,decode,32,32,1,128,0,1\n"
        "deepseek-v3,h200,prefill,32,32,1,,0,2\n"
        "deepseek-v3,h200,aggregated,16,1,16,8,0,1\n"
        "deepseek-v3,h200,aggregated,8,8,1,8,0,1\n"
        "qwen3.5-397b-a17b,h200,decode,8,1,8,8,0,1\n"
    )

    def speeds(coefficients):
        Path("own.json").write_text(json.dumps({"format_version": 1, "coefficients": coefficients}))
        rows = json.loads(cli("estimate", "--points", "rows.csv", "--calibration", "own.json", "--json").stdout)["rows"]
        return [row["tok_s_per_gpu"] for row in rows]

    plain = speeds({})
    assert speeds(dict.fromkeys(COEFFICIENTS, 1.0)) == plain
    assert [name for name in COEFFICIENTS if speeds({name: 1.5}) == plain] == []


@pytest.mark.parametrize(
    ("sample", "options"),
    [
        ("study-v1.journal", {"gpus": 226, "mode": "disaggregated"}),
        ("study-v1-dependable.journal", {"gpus": 8, "model": "qwen3-30b-a3b", "prefer": "dependable"}),
        (
            "study-v1-calibrated.journal",
            {"gpus": 8, "model": "qwen3-30b-a3b", "calibration": SAMPLES / "calibration-v2.json"},
        ),
    ],
)
def test_a_study_keeps_its_trials_and_resumes(tmp_path, sample, options):
    journal = shutil.copy(SAMPLES / sample, tmp_path)

    def finished():
        study = optuna.load_study(study_name="sample", storage=JournalStorage(JournalFileBackend(journal)))
        return [(trial.params, trial.value, trial.user_attrs) for trial in study.trials if trial.state.is_finished()]

    before = finished()
    problem = moeplan.Problem(slo="20tps", **options, storage=journal, study="sample")
    assert moeplan.optimize(problem).trials == len(finished()) >= len(before) > 0
    assert finished()[: len(before)] == before


def test_a_study_on_a_hardware_file_keeps_the_name_that_the_release_gave_it(tmp_path):
    journal = str(tmp_path / "study.journal")
    moeplan.optimize(moeplan.Problem(slo="20tps", gpus=64, gpu=SAMPLES / "hardware-v1.toml", storage=journal))
    assert optuna.get_all_study_names(JournalStorage(JournalFileBackend(journal))) == ["moeplan-d4a62a80f44b"]


def test_a_plan_with_an_old_gpu_and_profile_of_its_own_is_converted(tmp_path):
    gpu = moeplan.Problem(slo="20tps", gpus=8, gpu=SAMPLES / "hardware-v1.toml").resolved().model_dump()["gpu"]
    del gpu["network"]
    document = stored("plan-v1/plan.json")
    document["problem"] |= {"gpu": gpu, "calibration": stored("calibration-v1.json")}
    (tmp_path / "plan.json").write_text(json.dumps(document))
    problem = moeplan.load_plan(tmp_path).problem
    assert problem.gpu_spec().network == "roce"
    assert problem.profile() == problem.replace(calibration=str(SAMPLES / "calibration-v1.json")).profile()


def test_a_tuning_of_format_1_goes_on(tmp_path):
    shutil.copytree(SAMPLES / "tune-v1", tmp_path / "tuned")
    tuning = moeplan.tune(out=tmp_path / "tuned")
    assert [benchmark.status for benchmark in tuning.benchmarks] == ["measured", "waiting"]
    assert tuning.plan.problem.calibration.own_rows == len(tuning.benchmarks[0].rows) == 5
