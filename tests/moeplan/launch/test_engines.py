"""What each engine is asked for, as a stand-in launcher sees it."""

import json
from pathlib import Path

import pytest
import yaml

import moeplan
from costmodel.memory import memory
from costmodel.specs.engine import DeepEp
from moeplan.documents import tasks
from moeplan.launch.engines.deepep import normal_config


def config_of(call):
    return yaml.safe_load(Path(call["--config"]).read_text())


def test_sglang_limits_are_global_but_its_graph_size_is_per_rank(planned, exported):
    fleet = exported(planned("wide"))
    prefill, decode = fleet.call("prefill.sh", 0, 0), fleet.call("decode.sh", 0, 0)
    assert [decode[flag] for flag in ("--tp-size", "--attn-dp-size", "--ep-size", "--nnodes")] == [32, 32, 32, 4]
    assert (decode["--max-running-requests"], decode["--cuda-graph-max-bs-decode"]) == (24 * 32, 24)
    assert decode.env["SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK"] == str(24 * 3)
    assert prefill["--chunked-prefill-size"] == 4096 * 16
    assert (prefill["--deepep-mode"], decode["--deepep-mode"]) == ("normal", "low_latency")
    assert json.loads(prefill["--deepep-config"])["normal_combine"]["num_sms"] == 8
    assert (prefill["--ep-num-redundant-experts"], decode["--ep-num-redundant-experts"]) == (16, 32)
    for call in (prefill, decode):
        assert (call["--speculative-num-steps"], call["--speculative-num-draft-tokens"]) == (2, 3)
        assert call["--kv-cache-dtype"] == "fp8_e4m3"
        assert call["--context-length"] == decode["--context-length"] > fleet.plan.workload.longest
        assert call["--max-running-requests"] > 48  # what MTP would leave it at
        assert {"--enable-two-batch-overlap", "--enable-eplb"} <= set(call.argv)
        assert "--init-expert-location" not in call.argv
    assert not list(fleet.folder.glob("*placement*"))
    readme = (fleet.folder / "README.md").read_text()
    assert "dump_expert_distribution_record" in readme
    assert "stop_expert_distribution_record" not in readme  # the balancer would see only zeros from then on


def test_sglang_memory_fraction_holds_the_cache_and_leaves_the_buffers(planned, exported):
    fleet = exported(planned("wide"))
    for pool in fleet.plan.pools:
        system = tasks.systems(fleet.plan.problem)[pool.phase]
        used = memory(system, pool.candidate(fleet.plan.workload))
        static = float(fleet.call(f"{pool.phase}.sh", 0, 0)["--mem-fraction-static"]) * system.gpu.memory_bytes
        assert used.expert_weights + used.other_weights + used.kv_cache < static
        assert static + used.activations + used.buffers < system.gpu.memory_bytes - 9.9 * 2**30


def test_attention_tp_multiplies_the_load_of_a_rank(planned, exported):
    fleet = exported(planned("attention tp"))
    prefill, decode = fleet.call("prefill.sh", 0, 0), fleet.call("decode.sh", 0, 0)
    assert (prefill["--attn-dp-size"], prefill["--chunked-prefill-size"]) == (8, 4096 * 16)
    assert (decode["--attn-dp-size"], decode["--max-running-requests"]) == (8, 2.5 * 32)
    assert decode["--cuda-graph-max-bs-decode"] == 12  # 10 requests, in multiples of the attention TP


@pytest.mark.parametrize(
    ("version", "dp_flag", "graph_flag", "router"),
    [
        ("0.5", "--dp-size", "--cuda-graph-max-bs", "python3"),
        ("0.5.10.post1", "--dp-size", "--cuda-graph-max-bs", "python3"),
        ("v0.5.20", "--dp-size", "--cuda-graph-max-bs-decode", "python3"),
        ("0.5.23", "--attn-dp-size", "--cuda-graph-max-bs-decode", "python3"),
        ("1.0", "--attn-dp-size", "--cuda-graph-max-bs-decode", "sgl-router"),
    ],
)
def test_sglang_flags_follow_its_version(planned, exported, version, dp_flag, graph_flag, router):
    fleet = exported(planned("wide"), engine_version=version)
    decode = fleet.call("decode.sh", 0, 0)
    assert (decode[dp_flag], decode[graph_flag]) == (32, 24)
    assert ("--enable-dp-attention" in decode.argv) == ("--dp-size" in decode.argv) == (dp_flag == "--dp-size")
    assert fleet.call("router.sh").argv[0] == router
    assert ("sglang.bench_serving" in fleet.clients()[0].argv) == (version != "1.0")


def test_sglang_loads_a_recorded_placement_and_leaves_its_balancer_off(planned, exported):
    fleet = exported(planned("shared node", recorded=True))
    prefill = fleet.call("prefill.sh", 0, 0)
    pool = fleet.plan.pools[0]
    loaded = json.loads(Path(prefill["--init-expert-location"]).read_text())
    assert loaded == {"physical_to_logical_map": fleet.plan.placement(pool).physical_to_logical_map}
    assert prefill["--ep-num-redundant-experts"] == pool.redundant_experts
    assert "--enable-eplb" not in prefill.argv
    decode = fleet.call("decode.sh", 0, 0)  # EP1 has nothing to place or exchange
    assert not {"--enable-eplb", "--init-expert-location", "--moe-a2a-backend", "--attn-dp-size"} & set(decode.argv)


def test_amd_nodes_follow_the_others_and_use_their_own_libraries(planned, exported):
    fleet = exported(planned("two gpu kinds"))
    decode, prefill = fleet.call("node.sh", 0), fleet.call("node.sh", 1)
    assert (decode["--disaggregation-mode"], prefill["--disaggregation-mode"]) == ("decode", "prefill")
    assert (prefill["--moe-a2a-backend"], prefill.env["HIP_VISIBLE_DEVICES"]) == ("mori", "0,1")
    assert int(prefill.env["SGLANG_MORI_NUM_MAX_DISPATCH_TOKENS_PER_RANK"]) == prefill["--chunked-prefill-size"] / 2
    assert "HIP_VISIBLE_DEVICES" not in decode.env


def test_vllm_limits_are_per_rank(planned, exported):
    fleet = exported(planned("wide", "vllm"))
    prefill, decode = fleet.call("prefill.sh", 0, 0), fleet.call("decode.sh", 0, 0)
    assert (decode["--tensor-parallel-size"], decode["--data-parallel-size"]) == (1, 32)
    assert (decode["--max-num-seqs"], decode["--max-num-batched-tokens"]) == (24, 72)
    assert prefill["--max-num-seqs"] <= prefill["--max-num-batched-tokens"] == 4096
    assert prefill["--all2all-backend"] == "deepep_high_throughput"
    assert decode["--all2all-backend"] == "deepep_low_latency"
    assert prefill.env["VLLM_DBO_COMM_SMS"] == "8"
    for call, redundant, role in ((prefill, 16, "kv_producer"), (decode, 32, "kv_consumer")):
        assert json.loads(call["--eplb-config"])["num_redundant_experts"] == redundant
        assert json.loads(call["--kv-transfer-config"])["kv_role"] == role
        assert json.loads(call["--speculative-config"]) == {"method": "mtp", "num_speculative_tokens": 2}
        assert {"--enable-dbo", "--enable-eplb", "--enable-expert-parallel"} <= set(call.argv)


def test_vllm_serves_from_the_first_node_and_gives_the_others_their_start_ranks(planned, exported):
    fleet = exported(planned("rack", "vllm"))
    nodes = fleet.plan.pools[1].nodes[0]
    first, *others = calls = [fleet.call("node.sh", node) for node in nodes]
    assert not {"--headless", "--data-parallel-start-rank"} & set(first.argv)
    assert all("--headless" in call.argv for call in others)
    assert [call["--data-parallel-start-rank"] for call in others] == list(range(4, 32, 4))
    for node, call in zip(nodes, calls, strict=True):
        assert (call["--data-parallel-address"], call["--data-parallel-size-local"]) == (f"node{nodes[0]}", 4)
        assert call.env["VLLM_NIXL_SIDE_CHANNEL_HOST"] == f"node{node}"
        assert call["--all2all-backend"] == "flashinfer_nvlink_one_sided"


def test_vllm_tensor_parallelism_over_nodes(planned, exported):
    fleet = exported(planned("tp over nodes", "vllm"))
    call = fleet.call("node.sh", 3)
    assert (call["--tensor-parallel-size"], call["--nnodes"]) == (16, 2)
    assert (call["--node-rank"], call["--master-addr"]) == (1, "node2")
    assert (call["--max-num-seqs"], call["--max-num-batched-tokens"]) == (32, 2048 + 32)
    assert not {"--enable-expert-parallel", "--enable-eplb", "--kv-transfer-config"} & set(call.argv)


def test_trtllm_starts_one_task_per_gpu_from_the_first_node(planned, exported):
    fleet = exported(planned("plain", "trtllm"))
    nodes = fleet.plan.pools[1].nodes[0]
    call = fleet.call("node.sh", nodes[0])
    assert (call.argv[0], call["--ntasks"], call["--ntasks-per-node"]) == ("srun", 32, 8)
    assert call["--nodelist"] == ",".join(f"node{node}" for node in nodes)
    assert fleet.run("node.sh", nodes[1]) == []

    decode, prefill = config_of(call), config_of(fleet.call("prefill.sh", 0, 0))
    assert (decode["tensor_parallel_size"], decode["moe_expert_parallel_size"]) == (32, 32)
    assert (decode["max_batch_size"], decode["max_num_tokens"], prefill["max_num_tokens"]) == (24, 48, 4096)
    assert (max(decode["cuda_graph_config"]["batch_sizes"]), prefill["cuda_graph_config"]) == (24, None)
    assert decode["moe_config"] == {"load_balancer": {"num_slots": 256 + 32, "layer_updates_per_iter": 1}}
    for key in ("cache_transceiver_config", "speculative_config", "max_seq_len"):
        assert prefill[key] == decode[key]

    router = yaml.safe_load(Path(fleet.call("router.sh", TMPDIR=str(fleet.root))["-c"]).read_text())
    assert router["generation_servers"] == {
        "num_instances": 1,
        "urls": [f"node{nodes[0]}:30000"],
        "router": {"type": "load_balancing"},
    }


def test_trtllm_holds_a_recorded_placement_fixed(planned, exported):
    fleet = exported(planned("shared node", "trtllm", recorded=True))
    balancer = config_of(fleet.call("prefill.sh", 0, 0))["moe_config"]["load_balancer"]
    rows = fleet.plan.placement(fleet.plan.pools[0]).physical_to_logical_map
    assert (balancer["layer_updates_per_iter"], balancer["initial_global_assignments"]) == (0, dict(enumerate(rows)))
    decode = config_of(fleet.call("decode.sh", 0, 0))
    assert (decode["moe_tensor_parallel_size"], decode["enable_attention_dp"]) == (2, False)
    assert "moe_config" not in decode


@pytest.mark.parametrize("ep", [ep for ep in DeepEp().normal_eps if ep > 8])
def test_deepep_settings_pass_its_assertions_across_nodes(ep):
    combine, nodes = normal_config(ep, 20)["normal_combine"], ep // 8
    assert combine["num_max_nvl_chunked_recv_tokens"] % nodes == 0
    assert combine["num_max_rdma_chunked_send_tokens"] >= 24 // nodes


@pytest.mark.parametrize(
    ("engine", "pin", "reason"),
    [
        ("sglang", ["prefill.ep=144", "prefill.comm_sms=48", "decode.ep=32"], "buffers must each stay under 2 GiB"),
        ("trtllm", ["prefill.ep=16", "decode.ep=72", "decode.attention_tp=1"], "EP that divides the experts"),
    ],
)
def test_layouts_that_would_not_launch_are_not_planned(engine, pin, reason):
    with pytest.raises(moeplan.Infeasible, match=reason):
        moeplan.optimize(moeplan.Problem(slo="1tps", gpus=400, engine=engine, pin=pin))
