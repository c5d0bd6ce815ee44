"""The step `batch`: an export that passes gets less memory or other limits, and then fails for the right reason."""

import re
from dataclasses import replace

import pytest

from engine_check.cases import DEFAULTS, Case
from engine_check.exports import Variant
from engine_check.generated import GPUS, generated_case

QWEN = DEFAULTS | {"model": "qwen3-30b-a3b", "gpu": "h200", "input_len": 8000, "output_len": 1000}
ALONE = QWEN | {"gpus": 1, "mode": "aggregated", "max_context": 32_768}
APART = QWEN | {"gpus": 2, "mode": "disaggregated", "max_context": 16_384}
TOKEN_BYTES = 48 * 4 * 2 * 128 * 2  # layers, heads, a key and a value, their width, BF16
FAULTS = {
    "sglang, less memory": ("sglang", ALONE, "--mem-fraction-static 0.6", "runs .*limited by its pool of tokens"),
    "vllm, less memory": ("vllm", ALONE, "--gpu-memory-utilization 0.6", "runs .*limited by its pool of blocks"),
    "sglang, no room for the longest": ("sglang", ALONE, "--max-total-tokens 20000", "the longest request has"),
    "vllm, no room for the longest": ("vllm", ALONE, "--num-gpu-blocks-override 300", "To serve at least one request"),
    "sglang, lower flag": ("sglang", ALONE, "--max-running-requests 8", "runs 8 .*limited by its flag"),
    "vllm, lower flag": ("vllm", ALONE, "--max-num-seqs 8", "runs 8 .*limited by its flag"),
    "sglang, few prompts": ("sglang", APART, "--max-total-tokens 20000", "prefill, batch: the engine holds 2 prompts"),
    "vllm, few prompts": ("vllm", APART, "--num-gpu-blocks-override 300", "prefill, batch: the engine holds 2 prompts"),
}


@pytest.mark.parametrize("options", [ALONE, APART], ids=["aggregated", "disaggregated"])
@pytest.mark.parametrize("engine", ["sglang", "vllm"])
def test_a_request_takes_the_bytes_of_its_tokens(checker, engine, options):
    result = checker.case(Case(engine, options | {"engine": engine}))
    assert result.reasons == []
    for node in result.leaders:
        (room,) = node.answer.rooms.values()
        tokens = 8500 if node.service.role.decodes else 8000
        reserved = 512 if engine == "sglang" and node.service.role.receives_cache else 0
        assert room.per_request == pytest.approx((tokens + reserved) * TOKEN_BYTES, rel=0.01)


@pytest.mark.parametrize(("engine", "options", "flags", "reason"), FAULTS.values(), ids=FAULTS)
def test_a_fault_is_caught(checker, engine, options, flags, reason):
    spoilt = replace(checker, variant=Variant(arguments=tuple(flags.split())))
    result = spoilt.case(Case(engine, options | {"engine": engine}))
    assert result.verdict == "failed"
    assert any("batch: " in text and re.search(reason, text) for text in result.reasons), result.reasons


def test_generated_problems_repeat_and_cover_the_gpus_and_engines():
    cases = [generated_case(0, number) for number in range(100)]
    assert cases == [generated_case(0, number) for number in range(100)]
    assert len({(case.options["gpu"], case.options["engine"]) for case in cases}) == 2 * len(GPUS)
