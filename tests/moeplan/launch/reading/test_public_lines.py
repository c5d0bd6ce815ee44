"""The flags of public deployments, in files of the kinds that they came in."""

import pytest

SGLANG = "python -m sglang.launch_server"
WIDE_EP = """
    apiVersion: leaderworkerset.x-k8s.io/v1
    kind: LeaderWorkerSet
    metadata: {name: wide-ep}
    spec:
      replicas: 1
      leaderWorkerTemplate:
        size: 2
        workerTemplate:
          metadata:
            labels: {llm-d.ai/role: decode}
          spec:
            containers:
            - name: vllm
              command: [/bin/bash, -c]
              args:
              - |-
                START_RANK=$(( ${LWS_WORKER_INDEX:-0} * DP_SIZE_LOCAL ))
                exec vllm serve deepseek-ai/DeepSeek-R1-0528 \\
                  --data-parallel-size $((LWS_GROUP_SIZE * DP_SIZE_LOCAL)) --tensor-parallel-size $TP_SIZE \\
                  --data-parallel-address ${LWS_LEADER_ADDRESS} --data-parallel-start-rank $START_RANK \\
                  --enable-expert-parallel --data-parallel-hybrid-lb --all2all-backend deepep_low_latency \\
                  --enable-dbo --enable-eplb --eplb-config '{"window_size":"1000",
                                                             "num_redundant_experts":"32"}' \\
                  --kv_transfer_config '{"kv_connector":"NixlConnector","kv_role":"kv_both"}' \\
                  --max-num-seqs ${MAX_TOKENS}
              env:
              - {name: DP_SIZE_LOCAL, value: "8"}
              - {name: TP_SIZE, value: "1"}
              - {name: MAX_TOKENS, value: "256"}
              resources:
                limits: {nvidia.com/gpu: "8"}
"""
VALUES = """
    model: {name: deepseek-r1}
    prefill:
      workers: 4
      maxNumTokens: 16640
      config: |
        tensor_parallel_size: 2
        moe_expert_parallel_size: 2
        enable_attention_dp: true
    decode:
      workers: %d
      maxBatchSize: 4
      engine:
        tensor_parallel_size: %d
        moe_expert_parallel_size: %d
        enable_attention_dp: %s
        speculative_config: {decoding_type: MTP, num_nextn_predict_layers: 3}
        kv_cache_config: {dtype: fp8}
        moe_config: {use_low_precision_moe_combine: true}
"""


def test_tensor_parallelism(fleet):
    assert fleet(f"{SGLANG} --model-path deepseek-ai/DeepSeek-R1-0528 --tp 8") == "1 aggregated 8/1/8"


def test_the_verified_token_is_no_draft(read):
    (pool,) = read(
        "sglang serve --model-path deepseek-ai/DeepSeek-V3.2-Exp --tp 8 --speculative-algorithm EAGLE "
        "--speculative-num-steps 3 --speculative-eagle-topk 1 --speculative-num-draft-tokens 4"
    ).pools
    assert (pool.model, pool.settings.attention_tp) == ("deepseek-ai/DeepSeek-V3.2-Exp", 8)
    assert (pool.settings.draft_tokens, pool.settings.batch_per_gpu) == (3, 48 / 8)


def test_deepep_implies_expert_parallelism(read, fleet):
    line = (
        f"{SGLANG} --model-path zai-org/GLM-5.2-FP8 --tp-size=8 --dp-size=8 --enable-dp-attention "
        "--moe-a2a-backend=deepep --mem-fraction-static=0.85 --max-running-requests=256 --kv-cache-dtype=fp8_e4m3"
    )
    settings = read(line).pools[0].settings
    assert fleet(line) == "1 aggregated 8/8/1"
    assert (settings.kv_dtype, settings.batch_per_gpu, settings.tokens_per_gpu, settings.a2a_library) == (
        "fp8",
        32,
        1024,
        "deepep",
    )
    assert fleet(f"{SGLANG} --tp-size=8 --enable-dp-attention") == "1 aggregated 8/1/8"


@pytest.mark.parametrize("prefills", [1, 2, 3])
def test_four_servers_on_one_node(fleet, prefills):
    roles = ["prefill"] * prefills + ["decode"] * (4 - prefills)
    lines = [
        f"CUDA_VISIBLE_DEVICES={2 * n},{2 * n + 1} {SGLANG} --model-path $MODEL_ID --tp-size 2 --port 3000{n} "
        f"--disaggregation-mode {role} --disaggregation-transfer-backend nixl &"
        for n, role in enumerate(roles)
    ]
    listed = " ".join(
        f"--{role} http://127.0.0.1:3000{n} {'8998' if role == 'prefill' else ''}" for n, role in enumerate(roles)
    )
    router = f"python -m sglang_router.launch_router --pd-disaggregation {listed} --policy round_robin"
    expected = f"{prefills} prefill 2/1/2, {4 - prefills} decode 2/1/2"
    assert fleet("\n".join([*lines, router])) == expected
    assert fleet("\n".join([lines[0], lines[-1], router])) == expected


def test_unchunked_prefill(read, fleet):
    line = (
        f"MOONCAKE_PROTOCOL=rdma {SGLANG} --model-path /models/Qwen3-235B-A22B-Instruct-2507 --tp-size 8 --dtype "
        "bfloat16 --chunked-prefill-size -1 --disable-radix-cache --disaggregation-transfer-backend mooncake "
        "--disaggregation-ib-device ib.json --disaggregation-mode "
    )
    files = {"d.sh": line + "decode", "p.sh": line + "prefill"}
    settings = read(files).pools[0].settings
    assert fleet(files) == "1 prefill 8/1/8, 1 decode 8/1/8"
    assert (settings.tokens_per_gpu, settings.prefix_cache) == (None, False)


def test_a_role_that_is_only_in_a_label(read, fleet):
    running = read({"a.yaml": WIDE_EP})
    settings = running.pools[0].settings
    assert fleet({"a.yaml": WIDE_EP}) == "1 decode 16/16/1"
    assert (settings.redundant_experts, settings.microbatches, settings.batch_per_gpu, settings.balancer) == (
        32,
        2,
        256,
        True,
    )
    assert running.unread_flags == running.notes == []


def test_a_charts_values(read, fleet):
    files = {"values.yaml": VALUES % (1, 32, 32, "true")}
    prefill, decode = read(files, gpu="gb300").pools
    settings = decode.settings
    assert fleet(files) == "4 prefill 2/2/1, 1 decode 32/32/1"
    assert (decode.engine, decode.model, prefill.settings.tokens_per_gpu) == ("trtllm", "deepseek-r1", 16640)
    assert (settings.draft_tokens, settings.batch_per_gpu, settings.kv_dtype, settings.combine_in_fp8) == (
        3,
        4,
        "fp8",
        True,
    )
    assert fleet({"values.yaml": VALUES % (4, 8, 8, "false")}) == "4 prefill 2/2/1, 4 decode 8/8/8"


def test_underscores(fleet):
    assert fleet("trtllm-serve /workspace/DeepSeek-R1-0528 --tp_size 8 --ep_size 8") == "1 aggregated 8/8/8"
