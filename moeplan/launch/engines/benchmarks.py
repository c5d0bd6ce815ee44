"""The benchmark clients, which send the plan's mean request at the plan's rate."""

import math
from typing import NamedTuple, Self

import numpy as np

from moeplan.documents.plan import PlanDocument
from moeplan.launch.process import Options, Process, Variable, flags

ROUNDS, MIN_PROMPTS = 5, 100  # five full batches of requests, so that ramp-up and ramp-down matter little
COLD_POINTS = 0.03  # of the hit rate, that the empty caches at the start may cost
VLLM_RESULT, SGLANG_RESULT = "benchmark.json", "benchmark.jsonl"


class Traffic(NamedTuple):
    cached_len: int  # of a prompt's prefix
    new_len: int
    output_len: int
    requests_per_s: float
    concurrency: int
    prefixes: int = 1
    capacity: float | None = None  # the tokens that the fleet's prefix caches hold, where the plan says

    @classmethod
    def of(cls, plan: PlanDocument) -> Self:
        workload, cache, conversations = plan.workload, plan.prefix_cache, plan.problem.conversations
        shared = cache.ceiling if cache and conversations else workload.cache_hit
        new_len = max(1, round(workload.input_len * (1 - shared)))
        lifetime_s = (plan.ttft_ms + plan.tpot_ms * workload.output_len) / 1e3
        concurrency = math.ceil(plan.requests_per_s * lifetime_s)  # Little's law
        cached_len = round(workload.input_len) - new_len
        traffic = cls(cached_len, new_len, round(workload.output_len), plan.requests_per_s, concurrency)
        if not (cache and cached_len):
            return traffic
        # What a trace needs includes the parts of its prompts that never come again.
        filling = cache.prompts * cache.needed_gib / cache.capacity_gib / (shared if cache.source == "given" else 1)
        prefixes = conversations or max(1, round(filling))
        return traffic._replace(prefixes=prefixes, capacity=cache.prompts * workload.input_len)

    @property
    def shared(self) -> float:
        return self.cached_len / (self.cached_len + self.new_len)

    @property
    def prompts_per_prefix(self) -> int:
        """Enough that each prefix's first prompt, which must miss, costs the hit rate little."""
        for_speed = math.ceil(max(MIN_PROMPTS, ROUNDS * self.concurrency) / self.prefixes)
        return max(for_speed, math.ceil(self.shared / COLD_POINTS)) if self.capacity else for_speed

    @property
    def prompts(self) -> int:
        return self.prefixes * self.prompts_per_prefix

    @property
    def hit(self) -> float:
        """What the fleet's caches should give these prompts, by Che's approximation of LRU.

        In t rounds of all prefixes, 1 - exp(-t) of them come up, and t new parts for each. A prefix stays cached until
        those fill the capacity.
        """
        rounds = np.linspace(0, self.prompts_per_prefix, 1000)
        warm = 1 - np.exp(-rounds)
        held = self.prefixes * (warm * self.cached_len + rounds * self.new_len)
        return float(np.interp(self.capacity or 0, held, warm)) * self.shared * (1 - 1 / self.prompts_per_prefix)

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
    many_prefixes: Options = {
        "--dataset-name": "prefix_repetition",
        "--prefix-repetition-num-prefixes": traffic.prefixes,
        "--prefix-repetition-prefix-len": traffic.cached_len,
        "--prefix-repetition-suffix-len": traffic.new_len,
        "--prefix-repetition-output-len": traffic.output_len,
    }
    one_prefix: Options = {
        "--dataset-name": "random",
        "--random-prefix-len": traffic.cached_len,
        "--random-input-len": traffic.new_len,
        "--random-output-len": traffic.output_len,
        "--random-range-ratio": 0,  # fixed lengths
    }
    options: Options = {
        "--backend": "openai",
        **(many_prefixes if traffic.prefixes > 1 else one_prefix),
        "--ignore-eos": True,
        "--trust-remote-code": True,
        "--save-result": True,
        "--result-filename": VLLM_RESULT,
    }
    return Process(("vllm", "bench", "serve"), flags(traffic.options | options), result=VLLM_RESULT)


def sglang_benchmark(traffic: Traffic, module: str) -> Process:
    shared_prefix: Options = {
        "--dataset-name": "generated-shared-prefix",
        "--gsp-num-groups": traffic.prefixes,
        "--gsp-prompts-per-group": traffic.prompts_per_prefix,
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
