import numpy as np
import pytest

from constraints import batch_checks, layout_checks
from constraints.check import at_most, failures, multiple
from constraints.slo import Slo
from costmodel import catalog
from costmodel.candidates import Candidates
from costmodel.serving import estimate
from costmodel.specs.workload import DEFAULT_WORKLOAD
from costmodel.system import System


def faults(engine="sglang", phase="decode", model="deepseek-v3", slo=None, **layout):
    system = System(catalog.model(model), catalog.gpu("h200"), catalog.engine(engine), phase, catalog.profile())
    layout = {"ep": layout["gpus"], "batch_per_gpu": 8, "tokens_per_gpu": 4096} | layout
    c = Candidates(**{name: np.array([value]) for name, value in layout.items()}).serving(DEFAULT_WORKLOAD)
    checks = [*layout_checks(system, c), *batch_checks(system, c, estimate(system, c), slo or Slo())]
    return [check.explain(0) for check in failures(checks, 1, 0)]


@pytest.mark.parametrize(
    "instance",
    [
        {"gpus": 72, "redundant_experts": 32, "microbatches": 2, "draft_tokens": 1},
        {"gpus": 32, "redundant_experts": 32, "microbatches": 2, "comm_sms": 24, "phase": "prefill"},
        {"gpus": 8, "ep": 1, "attention_tp": 8, "phase": "aggregated"},
        {"gpus": 320, "attention_tp": 4, "redundant_experts": 64, "engine": "deepseek"},
    ],
)
def test_real_deployments_pass(instance):
    assert faults(**instance) == []


@pytest.mark.parametrize(
    ("instance", "words"),
    [
        ({"gpus": 36, "redundant_experts": 32}, "not whole nodes of 8"),
        ({"gpus": 72}, "256 expert slots do not divide over EP72; 288 would"),
        ({"gpus": 320, "redundant_experts": 64}, "no more GPUs than experts"),
        ({"gpus": 72, "redundant_experts": 32, "phase": "prefill", "comm_sms": 20}, "normal mode has no EP72"),
        ({"gpus": 32, "phase": "prefill", "comm_sms": 24, "engine": "vllm"}, "at most 20 SMs"),
        (
            {"model": "deepseek-v4-pro", "gpus": 40, "redundant_experts": 16, "draft_tokens": 1},
            "draft layer no redundant experts",
        ),
        ({"gpus": 32, "microbatches": 2, "engine": "trtllm"}, "no two-batch overlap"),
        ({"gpus": 32, "attention_tp": 2, "engine": "trtllm"}, "attention TP 1, or TP over all"),
        ({"gpus": 32, "microbatches": 2, "model": "minimax-m2.5"}, "no two-batch overlap"),
        ({"gpus": 32, "redundant_experts": 32, "model": "glm-4.6"}, "builds no redundant slots"),
        ({"gpus": 32, "draft_tokens": 1, "model": "kimi-k2"}, "no MTP layer"),
        ({"gpus": 8, "ep": 1, "attention_tp": 8, "model": "minimax-m2.5"}, "expert width 1536"),
        ({"gpus": 24, "attention_tp": 3, "redundant_experts": 8}, "does not divide 128 heads"),
        ({"gpus": 64, "batch_per_gpu": 600, "draft_tokens": 1}, "1024 tokens per rank, not 1200"),
        ({"gpus": 4}, "GiB short"),
        ({"gpus": 32, "slo": Slo(tpot_s=0.001)}, "1 ms are allowed"),
        ({"gpus": 32, "phase": "prefill", "comm_sms": 20, "slo": Slo(ttft_s=0.01)}, "0.01 s are allowed"),
    ],
)
def test_a_broken_rule_explains_itself(instance, words):
    assert words in " ".join(faults(**instance))


def test_the_excess_is_signed_and_relative():
    assert at_most("memory", np.array([60, 80, 100]), 80, "").excess == pytest.approx([-0.25, 0, 0.25])
    assert multiple("whole_nodes", np.array([16, 18]), 8, "").excess == pytest.approx([0, 0.25])
