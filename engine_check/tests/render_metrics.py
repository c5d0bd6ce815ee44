"""`python render_metrics.py ENGINE`: prints the pages that the engine's own collectors write, as its requests end.

It runs in the engines' environment. There are two attention ranks, and drafts.
"""

import importlib
import json
import os
import sys
import tempfile
from unittest.mock import MagicMock

from engine_check.inside import helpers, machine, stand_ins
from engine_check.messages import Device
from tests.moeplan.files.metrics.mock_pages import CACHED, INPUT, OUTPUT, QUEUED, RUNNING, TPOT_S, TTFT_S

ACCEPT = 3
PAGES = 12
REQUESTS_PER_PAGE = 30
STEPS = (OUTPUT - 1) // ACCEPT


def sglang():
    from prometheus_client import CollectorRegistry, multiprocess
    from sglang.srt.observability import metrics_collector as collector

    collector.get_observability = collector.get_schedule = Unset
    collector.exports_expert_balancedness_to_prometheus = lambda: True
    labels = {"model_name": "m", "engine_type": "unified"}
    tokenizer = collector.TokenizerMetricsCollector(Unset(), labels)
    scheduler = collector.SchedulerMetricsCollector(
        labels | {"tp_rank": 0, "pp_rank": 0, "moe_ep_rank": 0, "dp_rank": 0}, Unset()
    )
    stats = collector.SchedulerStats(collector.QueueCount(RUNNING), collector.QueueCount(QUEUED), token_usage=0.5)
    for stage in range(2):
        for gpu in range(4):
            scheduler.labels |= {"pp_rank": stage, "tp_rank": gpu, "moe_ep_rank": gpu, "dp_rank": gpu // 2}
            scheduler.log_stats(stats)

    def finish(number):
        streams = number % 3 > 0
        tokenizer.observe_time_to_first_token(labels, TTFT_S, stream=streams)
        for _ in range(STEPS):
            tokenizer.observe_inter_token_latency(labels, ACCEPT * TPOT_S, ACCEPT)
        hits = {"device": CACHED - 200, "host": 200}
        tokenizer.observe_one_finished_request(labels, INPUT, OUTPUT, CACHED, 6.4, False, hits, STEPS, streams)

    registry = CollectorRegistry()
    multiprocess.MultiProcessCollector(registry)
    return finish, registry


class Unset:
    """Settings that are left at None, but for the one that SGLang computes with."""

    prefill_delayer_max_delay_passes = 30

    def __getattr__(self, _):
        return None


def vllm():
    from prometheus_client import REGISTRY
    from vllm.v1.engine import EngineCoreOutput, FinishReason
    from vllm.v1.metrics import loggers, stats
    from vllm.v1.spec_decode.metrics import SpecDecodingStats

    config = MagicMock(kv_transfer_config=None, ec_transfer_config=None, lora_config=None, watermark_config=None)
    config.observability_config = Unset()
    config.model_config = MagicMock(served_model_name="m", max_model_len=4096, is_diffusion=False)
    config.speculative_config = MagicMock(num_speculative_tokens=ACCEPT)
    logger = loggers.PrometheusStatLogger(config, [0, 1])

    def finish(number):
        iteration = stats.IterationStats()
        drafts = SpecDecodingStats.new(ACCEPT)
        request = stats.RequestStateStats(arrival_time=iteration.iteration_timestamp - TTFT_S)
        prefill = stats.PrefillStats()
        prefill.set(num_prompt_tokens=INPUT, num_local_cached_tokens=CACHED - 200, num_external_cached_tokens=200)
        iteration.update_from_output(EngineCoreOutput("r", [1], prefill_stats=prefill), 1, True, request, None, None)
        for step in range(1, STEPS + 1):
            output = EngineCoreOutput("r", [1] * ACCEPT)
            iteration.update_from_output(output, 1 + step * ACCEPT * TPOT_S, False, request, None, None)
            drafts.observe_draft_stats_per_req(ACCEPT, ACCEPT - 1, ACCEPT)
        iteration.update_from_finished_request(FinishReason.STOP, "r", INPUT, OUTPUT, request, CACHED)
        load = {"num_running_reqs": RUNNING, "num_waiting_reqs": QUEUED, "kv_cache_usage": 0.5}
        logger.record(stats.SchedulerStats(**load, spec_decoding_stats=drafts), iteration, engine_idx=number % 2)

    return finish, REGISTRY


def main(engine):
    pages = []
    out = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # the engines print
    if engine == "sglang":  # as its server does, so that its pages have no start time
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = tempfile.mkdtemp(dir=".")
    machine.unplug_network()
    stand_ins.install()
    helpers.install()
    machine.plug_in(Device("NVIDIA H200", (9, 0), 141 * 10**9, 132, 8, False))
    machine.stand_in_for_compiled_ops()
    importlib.import_module(f"engine_check.inside.{engine}_imports")
    from prometheus_client import generate_latest

    finish, registry = {"sglang": sglang, "vllm": vllm}[engine]()
    for _ in range(PAGES):
        for number in range(REQUESTS_PER_PAGE):
            finish(number)
        pages.append(generate_latest(registry).decode())
    print(json.dumps(pages), file=out, flush=True)
    os._exit(0)


main(sys.argv[1])
