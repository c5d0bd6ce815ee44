"""Pipelines, context parallelism, draft models and prefix caches, from the engines' rules to the launch files."""

import json
from functools import cache

import numpy as np
import pytest

import moeplan
from engine_check.manifests import manifests, processes, started
from moeplan.api.export import launch_files

GIB = 2**30
LONG = {"slo": "1tps", "search": "exhaustive", "gpus": 24, "gpu": "h200", "input_len": 40_000, "output_len": 500}
PREFILL = {"gpus": 16, "pp": 2, "cp": 1, "ep": 8, "attention_tp": 8, "tokens_per_gpu": 512}
DECODE = {"gpus": 8, "pp": 1, "cp": 1, "ep": 8, "attention_tp": 8, "batch_per_gpu": 0.5}
QWEN = {"model": "qwen3-235b-a22b-fp8"}
ONE_STAGE = {"gpus": 8, "pp": 1}
pytestmark = pytest.mark.usefixtures("without_fronts")


def plan(prefill=None, decode=None, **options):
    """A value of None leaves a field to the search."""
    fields = {"prefill": PREFILL | (prefill or {}), "decode": DECODE | (decode or {})}
    pins = tuple(
        f"{phase}.{name}={value}"
        for phase, pinned in fields.items()
        for name, value in pinned.items()
        if value is not None
    )
    return _plan(pin=pins, **LONG | {"cache_hit": 0.8} | options)


@cache
def _plan(**options):
    return moeplan.optimize(moeplan.Problem(**options))


@pytest.fixture
def launch(tmp_path):
    def export(plan, target="shell", **options):
        launch_files(plan, target=target, **options).save(tmp_path / target)
        return tmp_path / target / "launch"

    return export


def first(folder, pool):
    return next(process for process in processes(folder) if process.pool == pool)


def value(process, flag):
    return process.argv[process.argv.index(flag) + 1]


def values(process, *flags):
    return [int(value(process, flag)) for flag in flags]


# Rules


@pytest.mark.parametrize(
    ("prefill", "decode", "options", "reason"),
    [
        ({}, {"gpus": 16, "pp": 2}, {"engine": "vllm"}, "receives no cache in a pipeline"),
        ({}, {"cp": 8}, {"engine": "vllm"}, "cannot send from a pipeline to decode context"),
        (ONE_STAGE, {"cp": 4}, {"engine": "vllm"}, "cp must equal attention_tp"),
        (ONE_STAGE, {"gpus": 16, "pp": 2}, {}, "a prefill pipeline of as many stages"),
        ({}, {"draft_tokens": 1}, {"engine_version": "0.5.20"}, "drafts in no pipeline before 0.5.23"),
        ({}, {}, {"draft_model": "org/eagle3", **QWEN}, "no EAGLE-3 draft model in a pipeline"),
        ({}, {}, {"engine": "trtllm"}, "as untested; --allow-unconfirmed"),
        ({}, {}, {"engine": "atom", "gpu": "mi355x"}, "not known to run a pipeline"),
        ({"pp": 1, "cp": 16, "ep": 16, "attention_tp": 1}, {}, {"model": "deepseek-v3.2"}, "only within a node"),
        (ONE_STAGE, {"cp": 8}, {"model": "deepseek-v3.2"}, "only for dense MLA"),
        ({"pp": 8, "ep": 2, "attention_tp": 2, "redundant_experts": 2}, {}, {"gpu": "gb200"}, "the pipeline's nodes"),
    ],
)
def test_what_would_not_launch_is_not_planned(prefill, decode, options, reason):
    with pytest.raises(moeplan.Infeasible, match=reason):
        plan(prefill, decode, **options)


def test_the_search_keeps_to_pools_that_pair():
    """Decode's context parallelism would hold eight times the requests, so only the pairing keeps it out."""
    free = {"cp": None, "batch_per_gpu": None, "draft_tokens": 0}
    options = {"engine": "vllm", "cache_hit": 0.95, "output_len": 5000}
    assert [pool.cp for pool in plan(ONE_STAGE, free, **options).pools] == [1, 8]
    assert [pool.cp for pool in plan({}, free, **options).pools] == [1, 1]


def test_a_stored_plan_is_checked_for_its_pairing():
    with pytest.raises(moeplan.InputError, match=r"drafts in no pipeline before 0\.5\.23"):
        launch_files(plan(decode={"draft_tokens": 1}), target="dynamo")


# Layouts


@pytest.mark.parametrize("target", ["shell", "slurm", "lws", "llm-d"])
def test_sglang_starts_a_pipeline_with_a_larger_first_chunk(launch, target):
    nodes = [node for node in started(launch(plan(), target)) if node.pool == "prefill"]
    flags = "--tp-size", "--pp-size", "--nnodes", "--node-rank", "--chunked-prefill-size"
    assert [values(node, *flags) for node in nodes] == [[8, 2, 2, rank, 2 * 4096] for rank in (0, 1)]
    assert "--enable-dynamic-chunking" in nodes[0].argv and "--enable-eplb" not in nodes[0].argv


@pytest.mark.parametrize("target", ["shell", "lws", "dynamo", "llm-d"])
def test_vllm_starts_a_pipeline_over_nodes(launch, target):
    nodes = [node for node in started(launch(plan(engine="vllm"), target)) if node.pool == "prefill"]
    flags = "--tensor-parallel-size", "--pipeline-parallel-size", "--nnodes", "--node-rank", "--max-num-batched-tokens"
    assert [values(node, *flags) for node in nodes] == [[8, 2, 2, rank, 4096] for rank in (0, 1)]
    assert ["--headless" in node.argv for node in nodes] == [False, True]


def test_a_decode_pipeline_runs_a_batch_in_each_stage(launch):
    decode = first(launch(plan(decode={"gpus": 16, "pp": 2}, gpus=32)), "decode")
    assert values(decode, "--max-running-requests", "--pp-size") == [8, 2]
    pipelined = plan(ONE_STAGE, {"gpus": 16, "pp": 2}, engine="trtllm")
    settings = first(launch(pipelined), "decode").settings
    assert [settings[key] for key in ("max_batch_size", "tensor_parallel_size", "pipeline_parallel_size")] == [4, 8, 2]


def test_a_pipelines_placement_has_every_layer(launch, tmp_path):
    loads = tmp_path / "loads.npy"
    np.save(loads, np.random.default_rng(0).integers(100, 1000, (58, 256)))
    prefill = first(launch(plan({"redundant_experts": 8}, loads=(loads,))), "prefill")
    (placement,) = prefill.settings["--init-expert-location"]
    assert np.shape(json.loads(placement)["physical_to_logical_map"]) == (61, 264)


def test_prefill_context_parallelism_shares_one_chunk(launch):
    split = ONE_STAGE | {"cp": 8, "ep": 1, "attention_tp": 1}
    prefill = first(launch(plan(split, model="deepseek-v3.2", gpu="b200")), "prefill")
    assert values(prefill, "--tp-size", "--attn-cp-size", "--chunked-prefill-size") == [8, 8, 4096]
    assert value(prefill, "--cp-strategy") == "interleave"
    prefill = first(launch(plan(split, model="deepseek-v3.2", gpu="b200", engine="vllm")), "prefill")
    flags = "--tensor-parallel-size", "--prefill-context-parallel-size", "--max-num-batched-tokens"
    assert values(prefill, *flags) == [1, 8, 4096]


@pytest.mark.parametrize(
    ("engine", "expected"),
    [
        ("sglang", {"--tp-size": ["8"], "--dcp-size": ["8"]}),
        ("vllm", {"--tensor-parallel-size": ["8"], "--decode-context-parallel-size": ["8"]}),
        ("trtllm", {"tensor_parallel_size": 1, "context_parallel_size": 8, "moe_expert_parallel_size": 8}),
    ],
)
def test_decode_context_parallelism_adds_no_gpus(launch, engine, expected):
    settings = first(launch(plan(ONE_STAGE, {"cp": 8}, engine=engine, gpu="b200")), "decode").settings
    assert {key: settings[key] for key in expected} == expected


# Draft models


def drafting(checkpoint, engine="sglang"):
    return plan(ONE_STAGE | {"ep": 4}, {"draft_tokens": 2}, engine=engine, draft_model=checkpoint, **QWEN)


def test_both_phases_load_the_draft_model(launch):
    for server in started(launch(drafting("org/eagle3"))):
        assert value(server, "--speculative-algorithm") == "EAGLE3"
        assert value(server, "--speculative-draft-model-path") == "org/eagle3"
        assert server.env["SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN"] == "1"
    for server in started(launch(drafting("org/eagle3", "trtllm"))):
        assert server.settings["speculative_config"]["speculative_model"] == "org/eagle3"


def test_a_draft_model_is_kept_on_the_weights_volume(launch):
    site = {"weights_volume": "claim", "model_path": "/models/qwen"}
    assert first(launch(drafting("org/eagle3"), "lws", **site), "decode").env["HF_HOME"] == "/models"
    with pytest.raises(moeplan.InputError, match="--draft-model '/data/eagle3' lies outside '/models'"):
        launch(drafting("/data/eagle3"), "lws", **site)


# Prefix caches


def cached(engine="sglang", prefill=None, decode=None):
    options = {"conversations": 400, "host_cache_gib": 1600, "gpus": 16}
    return plan(ONE_STAGE | (prefill or {}), decode, engine=engine, **options)


def test_each_engine_gets_the_host_cache_in_its_own_unit(launch):
    folder = launch(cached())
    assert values(first(folder, "prefill"), "--hicache-size") == [int(200 * GIB / 1e9)]
    assert "--enable-hierarchical-cache" not in first(folder, "decode").argv
    transfer = json.loads(value(first(launch(cached("vllm")), "prefill"), "--kv-transfer-config"))
    nixl, offloading = transfer["kv_connector_extra_config"]["connectors"]
    assert nixl == {"kv_connector": "NixlConnector", "kv_role": "kv_producer"}
    assert offloading["kv_connector_extra_config"] == {"cpu_bytes_to_use": 1600 * GIB}
    assert first(launch(cached("trtllm")), "prefill").settings["kv_cache_config"]["host_cache_size"] == 200 * GIB


def test_the_host_cache_has_room_in_pods_and_jobs(launch):
    (prefill,) = (m for m in manifests(launch(cached("vllm"), "lws")) if m["metadata"]["name"] == "moeplan-prefill")
    pod = prefill["spec"]["leaderWorkerTemplate"]["workerTemplate"]["spec"]
    assert pod["containers"][0]["resources"]["requests"] == {"memory": "1664Gi"}
    assert {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "1664Gi"}} in pod["volumes"]
    assert "#SBATCH --mem=0\n" in (launch(cached("vllm"), "slurm") / "job.sbatch").read_text()


def test_routers_follow_prefixes_to_the_rank_or_say_that_they_cannot(launch):
    def warned(plan, target):
        return any("picks only the instance" in note for note in launch_files(plan, target=target).notes)

    ranks = {"attention_tp": 1, "tokens_per_gpu": 2048}
    assert "--dp-aware" in first(launch(cached("sglang", ranks)), "router").argv
    equal_ranks = cached("vllm", ranks, {"attention_tp": 1, "batch_per_gpu": 1})
    unequal_ranks = cached("vllm", ranks)
    assert values(first(launch(equal_ranks), "router"), "--intra-node-data-parallel-size") == [8]
    assert "--intra-node-data-parallel-size" not in first(launch(unequal_ranks), "router").argv
    assert not warned(equal_ranks, "shell")
    assert [t for t in ("shell", "slurm", "lws", "dynamo", "llm-d") if warned(unequal_ranks, t)] == [
        "shell",
        "slurm",
        "lws",
    ]
    assert "kv_cache_aware" in (launch(cached("trtllm", ranks)) / "router.sh").read_text()
    assert warned(cached("trtllm", ranks), "shell")
