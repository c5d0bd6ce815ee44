"""From launch files and a measurement to what to change. The metrics are synthetic."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import moeplan
from costmodel import catalog
from engine_check.checkpoints import checkpoint
from moeplan.api.auditing.checkpoints import checkpoint_of

pytestmark = pytest.mark.usefixtures("without_fronts")
SERVE = "python -m sglang.launch_server --model-path Qwen/Qwen3-30B-A3B"
TRAFFIC = {"input_len": 2000, "output_len": 500}
TP2 = {"model": "qwen3-30b-a3b", "gpu": "h200", "phase": "aggregated", "gpus": 2, "ep": 1, "attention_tp": 2}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def script(*lines, name="serve.sh"):
    Path(name).write_text("\n".join(lines) + "\n")
    return name


def split(prefills, decodes, flags=""):
    roles = ["prefill"] * prefills + ["decode"] * decodes
    return script(
        *(
            f"CUDA_VISIBLE_DEVICES={i} {SERVE} --port {3000 + i} --disaggregation-mode {role} {flags} &"
            for i, role in enumerate(roles)
        )
    )


def scrape(running, tpot_ms, role="unified", queued=0, name="now.prom"):
    labels = f'{{model_name="Qwen/Qwen3-30B-A3B",engine_type="{role}"}}'
    series = {"num_requests_total": 1000, "prompt_tokens_total": 2e6, "generation_tokens_total": 5e5}
    series |= {"num_running_reqs": running, "num_queue_reqs": queued}
    series |= {"inter_token_latency_seconds_sum": 5e5 * tpot_ms / 1e3, "inter_token_latency_seconds_count": 5e5}
    series |= {"time_to_first_token_seconds_sum": 200, "time_to_first_token_seconds_count": 1000}
    Path(name).write_text("".join(f"sglang:{key}{labels} {value}\n" for key, value in series.items()))
    return name


def usual_tpot_ms(running):
    row = TP2 | TRAFFIC | {"batch_per_gpu": running / 2, "arrivals": "poisson"}
    return moeplan.estimate(pl.DataFrame([row]))["tpot_ms"][0]


def applied(line, flags):
    words = line.split(" --")
    replaced = {flag.split()[0] for flag in (*flags.change, *flags.remove)}
    kept = [words[0], *(f"--{word}" for word in words[1:] if f"--{word.split()[0]}" not in replaced)]
    return " ".join([*kept, *flags.change, *flags.add])


def test_a_low_batch_limit_is_found_and_each_change_gives_what_it_says():
    line = f"{SERVE} --tp 2 --max-running-requests 16 --frobnicate 3"
    options = {"gpu": "h200", "slo": "30ms", **TRAFFIC}
    audit = moeplan.audit(script(line), **options)
    assert (audit.limited_by.by, audit.pools[0].batch_per_gpu, audit.unread_flags) == (
        "batch_limit",
        8,
        ["--frobnicate"],
    )
    changes = {advice.change: advice for advice in audit.advice}
    assert changes["the batch limit"].gain > 1 and changes["the batch limit"].chance > 0.9
    assert len({repr(advice.pools) for advice in audit.advice}) == len(audit.advice)
    assert "quality" in changes["FP8 KV cache"].note
    for advice in audit.advice:
        if advice.pools[0].instances == 1 and advice.flags and "experts" not in advice.change:
            assert moeplan.audit(script(applied(line, advice.flags)), **options).tok_s == pytest.approx(
                advice.tok_s, rel=0.02
            ), advice


@pytest.mark.parametrize(("slowdown", "verdict"), [(1.0, "usual"), (2.0, "slower")])
def test_the_metrics_give_the_load_and_calibrate_the_capacity(slowdown, verdict):
    launch = script(f"{SERVE} --tp 2")
    tpot_ms = slowdown * usual_tpot_ms(32)
    audit = moeplan.audit(launch, gpu="h200", slo=f"{tpot_ms}ms", metrics=scrape(32, tpot_ms))
    assert (audit.workload.input_len, audit.workload.output_len, audit.workload.cache_hit) == (2000, 500, 0)
    assert (audit.measured.tpot_ms, audit.measured.tok_s) == pytest.approx((tpot_ms, 32e3 / tpot_ms))
    assert (audit.predicted.tpot_ms, audit.pace.slowdown) == pytest.approx((usual_tpot_ms(32), slowdown), rel=0.01)
    assert audit.pace.verdict == verdict and audit.limited_by.by == "tpot"
    assert audit.headroom == pytest.approx(0, abs=0.1)


def test_an_overloaded_deployment_is_called_so_and_has_no_headroom():
    metrics = scrape(32, usual_tpot_ms(32), queued=900)
    audit = moeplan.audit(script(f"{SERVE} --tp 2"), gpu="h200", slo="100ms", ttft="100ms", metrics=metrics)
    assert audit.headroom <= 0 and audit.load["aggregated"].queued == 900
    assert ["mean TTFT is 200 ms" in audit.findings[0], "900 requests wait" in audit.findings[1]] == [True, True]
    with pytest.raises(moeplan.InputError, match="take at most 8"):
        moeplan.audit(script(f"{SERVE} --tp 2 --max-running-requests 8"), gpu="h200", metrics=metrics)


def test_a_prefix_cache_that_is_off_has_no_hits_and_turning_it_on_is_advised():
    launch = script(f"{SERVE} --tp 2 --disable-radix-cache")
    options = {"gpu": "h200", "slo": "30ms", "input_len": 16_000, "output_len": 200}
    cold, repeating = (moeplan.audit(launch, **options, cache_hit=hit) for hit in (0, 0.8))
    assert (repeating.tok_s, repeating.workload.cache_hit, repeating.plan.workload.cache_hit) == (cold.tok_s, 0, 0)
    first, *others, _ = repeating.advice
    assert (first.change, first.flags.remove) == ("the prefix cache", ["--disable-radix-cache"])
    assert others and not any("--disable-radix-cache" in change.flags.remove for change in others)


def test_the_context_length_of_the_flags_counts():
    launch = script(f"{SERVE} --tp 2 --context-length 4096")
    fitting, too_long = (moeplan.audit(launch, gpu="h200", input_len=n, output_len=500) for n in (2000, 8000))
    assert (fitting.findings, fitting.plan.max_context) == ([], 4096)
    assert "over 4,096 tokens, and these have up to 8,500" in too_long.findings[0]


def test_decoding_without_cuda_graphs_is_named_with_its_flag():
    audit = moeplan.audit(script(f"{SERVE} --tp 2 --disable-cuda-graph"), gpu="h200", slo="30ms", **TRAFFIC)
    [finding] = audit.findings
    assert finding.endswith("remove --disable-cuda-graph.")


def test_without_an_slo_a_tight_batch_limit_is_shown_with_its_price():
    audit = moeplan.audit(
        script(f"{SERVE} --tp 2 --max-running-requests 4"), gpu="h200", mode="disaggregated", **TRAFFIC
    )
    assert audit.advice[0].options == "--slo 20tps" and audit.advice[0].gain > 5 and "each user" in audit.advice[0].note


def test_its_plan_keeps_the_users_slo():
    audit = moeplan.audit(script(f"{SERVE} --tp 2"), gpu="h200", slo="15ms", **TRAFFIC)
    assert audit.plan.problem.slo == "15ms" and audit.plan.tpot_ms <= 15 < audit.pools[0].tpot_ms


def test_a_checkpoint_beside_the_script_is_read(tmp_path):
    model = catalog.model("gpt-oss-20b")
    checkpoint(model, model.precision.experts, tmp_path).folder.rename(tmp_path / "mine")
    assert moeplan.audit(script("vllm serve ./mine"), gpu="h200").model == "mine"


def test_metrics_of_one_instance_stand_for_all():
    launch = script(*(f"CUDA_VISIBLE_DEVICES={2 * i},{2 * i + 1} {SERVE} --tp 2 --port {3000 + i} &" for i in range(3)))
    audit = moeplan.audit(launch, gpu="h200", metrics=scrape(32, 10))
    assert audit.measured.tok_s == pytest.approx(3 * 3200) and any("cover 33%" in note for note in audit.assumptions)


def test_a_benchmark_calibrates_it_too():
    tpot_ms = 1.3 * usual_tpot_ms(32)
    run = {"duration": 1000 * 500 * tpot_ms / 32e3, "completed": 1000, "concurrency": 32, "mean_tpot_ms": tpot_ms}
    Path("run.json").write_text(json.dumps(run | {"total_input_tokens": 2e6, "total_output_tokens": 5e5}))
    audit = moeplan.audit(script(f"{SERVE} --tp 2"), gpu="h200", results="run.json")
    assert audit.pace.slowdown == pytest.approx(1.3, rel=0.03) and audit.plan.problem.calibration.own_rows == 1


def test_the_wrong_ratio_is_named_with_the_pool_that_limits():
    audit = moeplan.audit(split(1, 5), gpu="h200", slo="30ms", input_len=16_000, output_len=100)
    ratio = next(advice for advice in audit.advice if "ratio" in advice.change)
    assert audit.limited_by.pool == "prefill" and ratio.gain > 1
    assert ratio.pools[0].instances > 3 and sum(pool.instances for pool in ratio.pools) <= 6


def test_one_phase_alone_gets_advice_but_no_plan():
    audit = moeplan.audit(split(0, 2, "--max-running-requests 4"), gpu="h200", slo="30ms", **TRAFFIC)
    assert audit.plan is None and audit.pools[0].phase == "decode" and audit.advice[0].gain > 1


def test_a_deployment_that_cannot_keep_the_slo_is_told_what_would():
    audit = moeplan.audit(split(0, 8), gpu="h200", slo="5ms", **TRAFFIC | {"input_len": 30_000})
    assert (audit.tok_s, audit.limited_by.by) == (0, "tpot")
    assert audit.advice and all(advice.gain is None and advice.pools[0].tpot_ms <= 5 for advice in audit.advice)


def test_checkpoint_order_is_compared_with_our_placement():
    np.save("loads.npy", np.random.default_rng(0).lognormal(5, 1, (48, 128)).round())
    launch = script(f"{SERVE} --tp 8 --dp 8 --enable-dp-attention --moe-a2a-backend deepep")
    audit = moeplan.audit(launch, gpu="h200", loads="loads.npy", **TRAFFIC)
    [change] = audit.placements
    assert change.today == "checkpoint order" and change.imbalance < 1.1 < 1.3 < change.imbalance_before
    assert change.tok_s > change.tok_s_before == audit.tok_s
    audit.save("out")
    assert len(json.loads(Path("out", change.file).read_text())["moves"]) == change.experts_moved > 0


@pytest.mark.parametrize("engine", ["sglang", "vllm", "trtllm"])
def test_an_export_is_audited_as_its_plan_and_the_other_commands_take_the_result(cli, engine):
    options = {"gpu": "h200", "slo": "50tps", **TRAFFIC}
    plan = moeplan.optimize(
        moeplan.Problem(model="qwen3-30b-a3b", gpus=4, engine=engine, mode="disaggregated", **options)
    )
    moeplan.export(plan).save("running")
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    audit = json.loads(cli("audit", "running", *flags, "--json").stdout)
    fields = {"phase", "instances", "gpus", "ep", "attention_tp", "microbatches", "batch_per_gpu", "tokens_per_gpu"}
    assert [{name: pool[name] for name in fields} for pool in audit["pools"]] == [
        p.model_dump(include=fields) for p in plan.pools
    ]
    assert audit["tok_s"] == moeplan.load_plan("moeplan-out").tok_s == pytest.approx(plan.tok_s, rel=0.01)
    if engine == "sglang":
        cli("report", "moeplan-out", "--out", "again")
        cli("replay", "moeplan-out", "--requests", 200, "--no-search")
        assert "benchmark 1" in cli("tune", "--config", "moeplan-out/plan.json", "--out", "tuned").stdout


def test_secrets_reach_no_output(cli):
    launch = script("export HF_TOKEN=hf_s3cret", f"{SERVE} --tp 2 --api-key s3cret --my-token=s3cret")
    output = cli("audit", launch, "--gpu", "h200").output
    assert "--my-token" in output and "s3cret" not in output
    assert not [path for path in Path("moeplan-out").rglob("*.*") if b"s3cret" in path.read_bytes()]


@pytest.mark.parametrize(
    ("name", "model", "expert_dtype"),
    [
        ("deepseek-ai/DeepSeek-R1-0528", "deepseek-v3", None),
        ("/models/DeepSeek-R1-0528-NVFP4-v2/", "deepseek-v3", "nvfp4"),
        ("/hub/models--Qwen--Qwen3-235B-A22B-Instruct-2507/snapshots/0a1b", "qwen3-235b-a22b", None),
        ("deepseek-ai/DeepSeek-V3.2-Exp", "deepseek-v3.2", None),
    ],
)
def test_a_checkpoint_is_known_by_its_name(name, model, expert_dtype):
    found = checkpoint_of([name])
    assert (moeplan.Problem(slo="none", gpus=1, model=found.model).model_spec().name, found.expert_dtype) == (
        model,
        expert_dtype,
    )


@pytest.mark.parametrize(
    ("line", "arguments", "message"),
    [
        (f"{SERVE} --tp 2", [], "--gpu is missing"),
        (f"{SERVE} --tp $TP", ["--gpu", "h200"], "--set TP="),
        (f"{SERVE} --tp 2", ["--gpu", "h200", "--set", "TP"], "NAME=VALUE"),
        (f"{SERVE} --tp 2", ["--gpu", "h200", "--engine", "vllm"], "the launch files say sglang"),
        (f"{SERVE} --tp 2", ["--gpu", "h200", "--demand", "5"], "moeplan optimize"),
        ("vllm serve deepseek-ai/DeepSeek-R1-Distill-Qwen-32B", ["--gpu", "h200"], "Give --model"),
    ],
)
def test_what_the_files_leave_open_is_asked_for(cli, line, arguments, message):
    assert message in cli("audit", script(line), *arguments, status=2).stderr


def test_hits_must_fit_the_cache_unless_they_were_measured():
    launch = split(1, 3)
    options = {"gpu": "h100", "slo": "50ms", "host_cache_gib": 0}
    assumed = moeplan.audit(launch, **options, **TRAFFIC | {"output_len": 2000, "cache_hit": 0.9})
    assert assumed.workload.cache_hit < 0.8

    prefill = Path(scrape(0, 10, role="prefill", name="prefill.prom"))
    labels = '{model_name="Qwen/Qwen3-30B-A3B",engine_type="prefill"}'
    prefill.write_text(prefill.read_text() + f"sglang:cached_tokens_total{labels} 1.8e6\n")
    metrics = [prefill, scrape(8, 10, role="decode")]
    measured = moeplan.audit(launch, **options, metrics=metrics, output_len=2000)
    assert measured.workload.cache_hit == measured.plan.workload.cache_hit == pytest.approx(0.9)
    assert moeplan.optimize(measured.plan.problem).workload.cache_hit == pytest.approx(0.9)
