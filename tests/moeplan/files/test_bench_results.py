import json

import pytest

from costmodel.errors import InputError, InputWarning
from moeplan.api.measurements import read_measurements
from moeplan.files.results.reader import read_bench_results
from studies.points import usual_kv_dtype

# Ten users each send ten requests in turn; a request takes 0.5 s + 100 × 20 ms.
RUN = {"duration": 25, "completed": 100, "total_input_tokens": 50_000, "total_output_tokens": 10_100}
RUN |= {"mean_ttft_ms": 500, "mean_tpot_ms": 20, "max_concurrency": 64}
VLLM = RUN | {"total_token_throughput": 2404, "backend": "openai", "spec_decode_acceptance_length": 1.8}
SGLANG = RUN | {"total_throughput": 2404, "request_rate": float("inf"), "concurrency": 9.5, "accept_length": None}
AIPERF = {
    "request_count": {"avg": 100, "unit": "requests"},
    "input_sequence_length": {"avg": 500, "unit": "tokens"},
    "output_sequence_length": {"avg": 101, "unit": "tokens"},
    "output_token_throughput": {"avg": 404, "unit": "tokens/sec"},
    "request_latency": {"avg": 2.5, "unit": "sec"},
    "time_to_first_token": {"avg": 500, "unit": "ms"},
    "inter_token_latency": {"avg": 20, "unit": "ms"},
}
AIPERF_TABLE = """Metric,avg,min,max
Time to First Token (ms),500.00,1,900
Request Latency (ms),"2,500.00",1,9000
Inter Token Latency (ms),20.00,1,90
Output Token Throughput Per User (tokens/sec/user),50.00,1,90
Output Sequence Length (tokens),101.00,1,900
Input Sequence Length (tokens),500.00,1,900

Metric,Value
Output Token Throughput (tokens/sec),404.00
Request Count,100.00
"""
LAYOUT = {"model": "qwen3-30b-a3b", "gpu": "h200", "gpus": 2, "phase": "aggregated"}


def figures(run):
    return run.input_len, run.output_len, run.output_tok_s, run.concurrency, run.tpot_ms, run.ttft_ms


@pytest.fixture
def results(tmp_path):
    def read(*runs, indent=None):
        (tmp_path / "bench.json").write_text("\n".join(json.dumps(run, indent=indent) for run in runs))
        return read_bench_results(tmp_path / "bench.json")

    return read


def test_vllm(results):
    [run] = results(VLLM, indent=2)
    assert (run.engine, run.input_len, run.output_len, run.output_tok_s) == ("vllm", 500, 101, 404)
    assert (run.concurrency, run.tpot_ms, run.ttft_ms, run.accept_length) == (10, 20, 500, 1.8)


def test_sglang_appends_runs_and_may_drive_another_engine(results):
    first, second = results(SGLANG, SGLANG | {"backend": "trt"})
    assert (first.engine, first.concurrency, first.accept_length, second.engine) == ("sglang", 9.5, None, "trtllm")


def test_older_sglang_has_no_total_throughput(results):
    [run] = results(RUN | {"mean_e2e_latency_ms": 2500, "request_rate": None})
    assert (run.engine, run.paced, figures(run)) == ("sglang", False, (500, 101, 404, 10, 20, 500))


def test_aiperf_gives_the_same_figures_as_the_engines_own_benchmarks(results, tmp_path):
    closed, paced = results(AIPERF, AIPERF | {"input_config": {"loadgen": {"request_rate": 4}}})
    (tmp_path / "aiperf.csv").write_text(AIPERF_TABLE)
    with pytest.warns(InputWarning, match="paced"):
        [tabled] = read_bench_results(tmp_path / "aiperf.csv")
    assert figures(closed) == figures(tabled) == figures(*results(VLLM))
    assert (closed.engine, closed.paced, paced.paced) == (None, False, True)


def test_a_run_calibrates_only_the_engine_that_served_it(tmp_path):
    path = tmp_path / "bench.json"
    path.write_text(json.dumps(RUN | {"total_token_throughput": 2404, "backend": "openai", "engine": "trtllm"}))
    assert read_measurements([path], LAYOUT)[0].engine.name == "trtllm"
    with pytest.raises(InputError, match="measured on trtllm, and says nothing about vllm"):
        read_measurements([path], LAYOUT | {"engine": "vllm"})


def test_a_run_that_names_no_cache_had_the_engines_default(tmp_path):
    (tmp_path / "bench.json").write_text(json.dumps(RUN | {"total_token_throughput": 2404}))
    [run] = read_measurements([tmp_path / "bench.json"], LAYOUT | {"gpu": "b200"})
    assert usual_kv_dtype(run) == "bf16"


def test_an_engine_that_is_assumed_is_named(tmp_path):
    (tmp_path / "aiperf.csv").write_text(AIPERF_TABLE)
    with pytest.warns(InputWarning) as warned:
        read_measurements([tmp_path / "aiperf.csv"], LAYOUT)
    assert "sglang is assumed" in str(warned[-1].message)


def test_an_empty_run_is_dropped_with_a_warning(results):
    with pytest.warns(InputWarning, match="line 1: dropped"):
        assert len(results(VLLM | {"completed": 0}, VLLM)) == 1


@pytest.mark.parametrize(
    ("run", "cause"),
    [
        ({"metadata": {}, "metrics": {}}, "not the summary of a benchmark"),
        (AIPERF | {"request_latency": {"avg": 2}}, "has the unit"),
        (VLLM | {"duration": None}, "duration is missing"),
        (VLLM | {"mean_tpot_ms": float("nan")}, "mean_tpot_ms is nan"),
        (VLLM | {"mean_tpot_ms": None}, "percentile-metrics"),
    ],
)
def test_faults_are_named(results, run, cause):
    with pytest.raises(InputError, match=cause):
        results(run)


def guidellm_benchmark(tpot_ms, **more):
    means = {
        "request_concurrency": 32,
        "prompt_token_count": 2000,
        "output_token_count": 500,
        "time_to_first_token_ms": 150,
        "time_per_output_token_ms": tpot_ms + 0.26,
        "inter_token_latency_ms": tpot_ms,
        "output_tokens_per_second": 1750,
    }
    metrics = {name: {"successful": {"mean": mean}, "total": {"mean": 1}} for name, mean in means.items()}
    return {"metrics": metrics | {"request_totals": {"successful": 1050, "errored": 0, "incomplete": 32}}, **more}


def test_guidellm_has_a_run_for_each_step_of_its_profile(tmp_path):
    paced = guidellm_benchmark(20, config={"strategy": {"type_": "poisson", "rate": 3.5}})
    (tmp_path / "benchmarks.json").write_text(json.dumps({"benchmarks": [guidellm_benchmark(18), paced]}, indent=1))
    first, second = read_bench_results(tmp_path / "benchmarks.json")
    assert figures(first) == (2000, 500, 1750, 32, 18, 150)
    assert (first.offered_rate, second.offered_rate, second.tpot_ms) == (None, 3.5, 20)


@pytest.mark.parametrize("prompts", ["prompt_len", "prompt_tokens"])
def test_inference_perf_counts_seconds(tmp_path, prompts):
    seconds = {"request_latency": 7.605, "time_to_first_token": 0.12, "time_per_output_token": 0.015}
    successes = {
        "count": 600,
        "latency": {name: {"mean": mean} for name, mean in seconds.items()},
        "throughput": {"output_tokens_per_sec": 976.5},
        prompts: {"mean": 2000},
        "output_len": {"mean": 500},
    }

    def read(**load):
        (tmp_path / "stage.json").write_text(
            json.dumps({"load_summary": {"count": 600, **load}, "successes": successes})
        )
        return read_bench_results(tmp_path / "stage.json")[0]

    assert figures(read(requested_rate=2)) == pytest.approx((2000, 500, 976.5, 1.953 * 7.605, 15, 120))
    assert (read(requested_rate=2).offered_rate, read(requested_rate=600, concurrency=16).offered_rate) == (2, None)
    with pytest.raises(InputError, match="not of one stage"):
        read()
