"""The benchmark clients, which send the plan's mean request at the plan's rate."""

import math
from typing import NamedTuple, Self

from moeplan.documents.plan import PlanDocument
from moeplan.launch.process import Options, Process, Variable, flags

ROUNDS, MIN_PROMPTS = 5, 100  # five full batches of requests, so that ramp-up and ramp-down matter little
VLLM_RESULT, SGLANG_RESULT = "benchmark.json", "benchmark.jsonl"


class Traffic(NamedTuple):
    cached_len: int  # of one prefix that all prompts share
    new_len: int
    output_len: int
    requests_per_s: float
    concurrency: int

    @classmethod
    def of(cls, plan: PlanDocument) -> Self:
        workload = plan.workload
        new_len = max(1, round(workload.new_len))
        lifetime_s = (plan.ttft_ms + plan.tpot_ms * workload.output_len) / 1e3
        concurrency = math.ceil(plan.requests_per_s * lifetime_s)  # Little's law
        cached_len = round(workload.input_len) - new_len
        return cls(cached_len, new_len, round(workload.output_len), plan.requests_per_s, concurrency)

    @property
    def prompts(self) -> int:
        return max(MIN_PROMPTS, ROUNDS * self.concurrency)

    @property
    def options(self) -> Options:
        """Those that SGLang's and vLLM's clients share."""
        return {
            "--base-url": Variable.ROUTER_URL,
            "--model": Variable.MODEL,
            "--num-prompts": self.prompts,
            "--request-rate": f"{self.requests_per_s:.5g}",
            "--max-concurrency": self.concurrency,
            "--seed": Variable.RANDOM_SEED,  # or a second run would find its whole prompts in the cache
        }


def vllm_benchmark(traffic: Traffic) -> Process:
    options: Options = {
        "--backend": "openai",
        "--dataset-name": "random",
        "--random-prefix-len": traffic.cached_len,
        "--random-input-len": traffic.new_len,
        "--random-output-len": traffic.output_len,
        "--random-range-ratio": 0,  # fixed lengths
        "--ignore-eos": True,
        "--trust-remote-code": True,
        "--save-result": True,
        "--result-filename": VLLM_RESULT,
    }
    return Process(("vllm", "bench", "serve"), flags(traffic.options | options), result=VLLM_RESULT)


def sglang_benchmark(traffic: Traffic, module: str) -> Process:
    shared_prefix: Options = {
        "--dataset-name": "generated-shared-prefix",
        "--gsp-num-groups": 1,
        "--gsp-prompts-per-group": traffic.prompts,
        "--gsp-system-prompt-len": traffic.cached_len,
        "--gsp-question-len": traffic.new_len,
        "--gsp-output-len": traffic.output_len,
    }
    no_prefix: Options = {
        "--dataset-name": "random-ids",
        "--random-input-len": traffic.new_len,
        "--random-output-len": traffic.output_len,
        "--random-range-ratio": 1,  # fixed lengths; the default halves their mean
    }
    lengths = shared_prefix if traffic.cached_len else no_prefix
    client: Options = {"--backend": "sglang-oai", "--output-file": SGLANG_RESULT}
    return Process(("python3", "-m", module), flags(traffic.options | lengths | client), result=SGLANG_RESULT)
