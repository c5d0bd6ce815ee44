"""The benchmark's traffic: the plan's mean request at the plan's rate."""

import math
from typing import NamedTuple, Self

from moeplan.documents.plan import PlanDocument
from moeplan.launch.shell import MODEL, Code, Command, Options

ROUNDS, MIN_PROMPTS = 5, 100  # the running batch turns over this often, so that its ramps weigh little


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
            "--base-url": Code('"$URL"'),
            "--model": MODEL,
            "--num-prompts": self.prompts,
            "--request-rate": f"{self.requests_per_s:.5g}",
            "--max-concurrency": self.concurrency,
            "--seed": Code('"$RANDOM"'),  # or a second run would find its whole prompts in the cache
        }


def openai_benchmark(traffic: Traffic) -> Command:
    """vLLM's client, which drives any OpenAI-compatible server."""
    lengths = {
        "--backend": "openai",
        "--dataset-name": "random",
        "--random-prefix-len": traffic.cached_len,
        "--random-input-len": traffic.new_len,
        "--random-output-len": traffic.output_len,
        "--random-range-ratio": 0,  # fixed lengths
        "--ignore-eos": True,
        "--trust-remote-code": True,
    }
    result = {"--save-result": True, "--result-filename": "benchmark.json"}
    return Command(["vllm", "bench", "serve"], traffic.options | lengths | result)


def sglang_benchmark(traffic: Traffic, module: str) -> Command:
    shared_prefix = {
        "--dataset-name": "generated-shared-prefix",
        "--gsp-num-groups": 1,
        "--gsp-prompts-per-group": traffic.prompts,
        "--gsp-system-prompt-len": traffic.cached_len,
        "--gsp-question-len": traffic.new_len,
        "--gsp-output-len": traffic.output_len,
    }
    no_prefix = {
        "--dataset-name": "random-ids",
        "--random-input-len": traffic.new_len,
        "--random-output-len": traffic.output_len,
        "--random-range-ratio": 1,  # fixed lengths; the default halves their mean
    }
    lengths = shared_prefix if traffic.cached_len else no_prefix
    client = {"--backend": "sglang-oai", "--output-file": "benchmark.jsonl"}
    return Command(["python3", "-m", module], traffic.options | lengths | client)
