"""Each kind of fault is caught: an export that passes is spoilt, and then fails for the right reason."""

import re
from dataclasses import replace

import pytest

from engine_check.cases import DEFAULTS, Case
from engine_check.exports import Variant

SPLIT = ["prefill.gpus=16", "prefill.ep=16", "prefill.microbatches=2", "prefill.comm_sms=20", "prefill.attention_tp=1"]
SPLIT += ["decode.gpus=8", "decode.ep=8", "decode.attention_tp=1"]
QWEN = DEFAULTS | {"model": "qwen3-30b-a3b", "gpu": "h200", "gpus": 24, "pin": SPLIT}
FAULTS = {
    "unknown flag": ("sglang", Variant("decode", ("--no-such-flag",)), "decode, arguments: .*unrecognized"),
    "no runner": ("sglang", Variant("decode", dropped=("--moe-runner-backend",)), "decode, forward: .*deprecated"),
    "no recorder": ("sglang", Variant("decode", ("--deepep-mode", "auto")), "recorder: NotImplementedError"),
    "pages": ("sglang", Variant("decode", ("--page-size", "32")), "pairing: page_size is .* and 32 in decode"),
    "more slots": ("sglang", Variant("decode", ("--ep-num-redundant-experts", "256")), "decode, weights: planned"),
    "queue pairs": ("vllm", Variant("prefill", env={"VLLM_DBO_COMM_SMS": "12"}), "prefill, forward: .*queue pairs"),
    "backends": ("vllm", Variant("decode", ("--attention-backend", "TRITON_ATTN")), "pairing: the attention backend"),
}


def case(engine):
    return Case(engine, QWEN | {"engine": engine})


@pytest.mark.parametrize("engine", ["sglang", "vllm"])
def test_the_export_passes_and_reaches_the_experts_kernel(checker, engine):
    result = checker.case(case(engine))
    assert result.reasons == []
    assert [node.answer.unreached for node in result.leaders] == [[], []]


@pytest.mark.parametrize(("engine", "variant", "reason"), FAULTS.values(), ids=FAULTS)
def test_a_fault_is_caught(checker, engine, variant, reason):
    result = replace(checker, variant=variant).case(case(engine))
    assert result.verdict == "failed"
    assert re.search(reason, "\n".join(result.reasons))
