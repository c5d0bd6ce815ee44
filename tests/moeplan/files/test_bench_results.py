import json

import pytest

from costmodel.errors import InputError, InputWarning
from moeplan.files.bench_results import read_bench_results

# Ten users each send ten requests in turn; a request takes 0.5 s + 100 × 20 ms.
RUN = {"duration": 25, "completed": 100, "total_input_tokens": 50_000, "total_output_tokens": 10_100}
RUN |= {"mean_ttft_ms": 500, "mean_tpot_ms": 20, "max_concurrency": 64}
VLLM = RUN | {"total_token_throughput": 2404, "backend": "openai", "spec_decode_acceptance_length": 1.8}
SGLANG = RUN | {"total_throughput": 2404, "request_rate": float("inf"), "concurrency": 9.5, "accept_length": None}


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


def test_an_empty_run_is_dropped_with_a_warning(results):
    with pytest.warns(InputWarning, match="line 1: dropped"):
        assert len(results(VLLM | {"completed": 0}, VLLM)) == 1


@pytest.mark.parametrize(
    ("run", "cause"),
    [
        (RUN, "total_token_throughput"),
        (VLLM | {"duration": None}, "duration is missing"),
        (VLLM | {"mean_tpot_ms": float("nan")}, "mean_tpot_ms is nan"),
        (VLLM | {"mean_tpot_ms": None}, "percentile-metrics"),
    ],
)
def test_faults_are_named(results, run, cause):
    with pytest.raises(InputError, match=cause):
        results(run)
