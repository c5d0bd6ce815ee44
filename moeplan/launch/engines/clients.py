"""The benchmark clients of vLLM and SGLang."""

from collections.abc import Callable
from typing import NamedTuple

from moeplan.launch.benchmark.runs import Run
from moeplan.launch.deployment import ExportedDeployment
from moeplan.launch.process import Argument, Options, Process, Variable, flags

READY_S = 600  # how long the first run waits for the router


class Counters(NamedTuple):
    """Where an engine's metrics count prompt tokens: a page, and patterns for the names on it."""

    path: str
    prompt_tokens: str
    cached_tokens: str


class Client(NamedTuple):
    process: Process  # with the arguments that all runs share
    traffic: Callable[[Run], Options]
    tag_flag: str  # its value is copied into the result
    result_flag: str
    result: str  # the file that gathers all results
    counters: Counters | None  # None if its result has the cache hits

    def arguments(self, run: Run) -> tuple[Argument, ...]:
        """The arguments of each of the run's client processes."""
        options: Options = {
            "--num-prompts": run.client_prompts,
            "--request-rate": f"{run.load.requests_per_s / run.clients:.5g}",
            "--max-concurrency": run.client_streams,
            "--ready-check-timeout-sec": READY_S if run.scope == "warm-up" else None,
        }
        return flags(options | self.traffic(run))


def vllm_client(deployment: ExportedDeployment, counters: Counters, extra_options: Options) -> Client:
    options: Options = {
        "--backend": "openai",
        "--ignore-eos": True,
        "--trust-remote-code": deployment.trusts_remote_code,
        "--save-result": True,
    }
    process = _process(("vllm", "bench", "serve"), deployment, options | extra_options)
    return Client(process, _vllm_traffic, "--label", "--result-filename", "benchmark.json", counters)


def sglang_client(
    deployment: ExportedDeployment, module: str, counters: Counters | None, extra_options: Options
) -> Client:
    options: Options = {"--backend": "sglang-oai", "--tokenizer": Variable.MODEL, "--cache-report": counters is None}
    process = _process(("python3", "-m", module), deployment, options | extra_options)
    return Client(process, _sglang_traffic, "--tag", "--output-file", "benchmark.jsonl", counters)


def _process(program: tuple[str, ...], deployment: ExportedDeployment, options: Options) -> Process:
    shared: Options = {
        "--base-url": Variable.ROUTER_URL,
        "--model": Variable.MODEL,
        "--served-model-name": deployment.served_name,
    }
    return Process(program, flags(shared | options), {"OPENAI_API_KEY": Variable.API_KEY})


def _vllm_traffic(run: Run) -> Options:
    load = run.load
    if run.client_prefixes > 1:
        return {
            "--dataset-name": "prefix_repetition",
            "--prefix-repetition-num-prefixes": run.client_prefixes,
            "--prefix-repetition-prefix-len": load.cached_len,
            "--prefix-repetition-suffix-len": load.new_len,
            "--prefix-repetition-output-len": load.output_len,
        }
    return {
        "--dataset-name": "random",
        "--random-prefix-len": load.cached_len,
        "--random-input-len": load.new_len,
        "--random-output-len": load.output_len,
        "--random-range-ratio": 0,  # fixed lengths
    }


def _sglang_traffic(run: Run) -> Options:
    load = run.load
    if load.cached_len:
        return {
            "--dataset-name": "generated-shared-prefix",
            "--gsp-num-groups": run.client_prefixes,
            "--gsp-prompts-per-group": run.prompts_per_prefix,
            "--gsp-system-prompt-len": load.cached_len,
            "--gsp-question-len": load.new_len,
            "--gsp-output-len": load.output_len,
            "--gsp-send-routing-key": True,  # or it pickles every run's prompts into ~/.cache
        }
    return {
        "--dataset-name": "random-ids",
        "--random-input-len": load.new_len,
        "--random-output-len": load.output_len,
        "--random-range-ratio": 1,  # fixed lengths; the default halves their mean
    }
