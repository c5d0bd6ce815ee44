"""Published figures for DeepSeek-V3 and V4.1-Flash, corrected where their source slipped. None depends on a fit."""

from collections import defaultdict

import numpy as np
import pytest
from pytest import approx

from costmodel import bounds, catalog, kernel_time, routing
from costmodel.calibration.profile import Profile
from costmodel.candidates import Candidates
from costmodel.schedule import DECODE_OVERLAP, PREFILL_OVERLAP, slot_s
from costmodel.serving import estimate
from costmodel.system import System

V3, V41 = catalog.model("deepseek-v3"), catalog.model("deepseek-v4.1-flash")
B200 = catalog.gpu("b200").replace(hbm_tb_s=8.0)

PREFILL = Candidates(
    32, 32, redundant_experts=32, microbatches=2, comm_sms=24, tokens_per_gpu=16_384, input_len=4096, new_len=4096
).replace(prefill_context=2048)
DECODE = Candidates(144, 144, redundant_experts=32, microbatches=2, batch_per_gpu=128, decode_context=5000)


def v3(phase, c, gpu="h800"):
    return estimate(System(V3, catalog.gpu(gpu), catalog.engine("deepseek"), phase, Profile()), c)


def v41(phase, c):
    return estimate(System(V41, B200, catalog.engine("deepinfer"), phase, Profile(), kv_dtype="fp4"), c)


def printed(figure: str):
    """Equal to a figure in all the digits that it shows."""
    return approx(float(figure), abs=0.5001 * 10 ** -len(figure.partition(".")[2]))


def test_v3_sizes():
    assert V3.expert_params == 44_040_192
    assert V3.kv_bytes_per_token("bf16") == 70_272


@pytest.mark.parametrize(
    ("gpu", "context", "tok_s"), [("h800", 2000, 18_318), ("h800", 6000, 11_242), ("h20", 6000, 1682)]
)
def test_compute_ceiling(gpu, context, tok_s):
    step = v3("decode", DECODE.replace(decode_context=context), gpu).step
    assert bounds.compute_ceiling(step) == approx(tok_s, rel=0.01)

    # That last percent is the source's round 37 billion parameters. The embedding is among them, and is not multiplied.
    attention = V3.layers * bounds.layer_flops(step)["core attention"] / step.work.tokens
    assert bounds.token_flops(step) - attention == approx(2 * (V3.active_params - V3.vocab * V3.hidden), rel=2e-4)
    assert catalog.gpu(gpu).flops_per_s("fp8") / (2 * 37e9 + attention) == approx(tok_s, rel=0.001)


@pytest.mark.parametrize(
    ("copies", "combine", "tok_s"),
    [(9 * 61, "bf16", "3388"), (9 * 61, "fp8", "5082"), (4 * 58, "bf16", "8018"), (4 * 58, "fp8", "12027")],
)
def test_network_ceiling(copies, combine, tok_s):
    assert bounds.network_ceiling(V3, copies, combine, 40e9) == printed(tok_s)


@pytest.mark.parametrize(
    ("operators", "prefill", "decode"),
    [
        (["down projection"], "248.0", "1.94"),
        (["query up"], "618.5", "4.83"),
        (["KV up", "absorb keys"], "274.9", "1.07"),
        (["KV up", "absorb values"], "274.9", "1.07"),
        (["core attention"], "1374.4", "89.13"),
        (["output projection"], "1924.1", "15.03"),
        (["shared up"], "481.0", "3.76"),
        (["shared down"], "240.5", "1.88"),
    ],
)
def test_gflops_of_an_operator(operators, prefill, decode):
    assert bounds.layer_flops(v3("prefill", PREFILL).step)[operators[0]] / 1e9 == printed(prefill)
    assert bounds.layer_flops(v3("decode", DECODE).step)[operators[-1]] / 1e9 == printed(decode)


@pytest.mark.parametrize(
    ("phase", "c", "up", "down", "total"),
    [("prefill", PREFILL, "3848.3", "1924.1", "10934"), ("decode", DECODE, "30.06", "15.03", "163.8")],
)
def test_gflops_of_the_routed_experts_and_the_layer(phase, c, up, down, total):
    step = v3(phase, c).step
    w = step.work
    flops = bounds.layer_flops(step)
    shapes = [(V3.hidden, 2 * V3.expert_width), (V3.expert_width, V3.hidden)]
    halves = [kernel_time.gemm(w, "", "experts", w.mean_rows, k, n, w.system.formats.experts).flops for k, n in shapes]
    assert [half / 1e9 for half in halves] == [printed(up), printed(down)]
    assert flops["routed experts"] == approx(sum(halves))

    counted = [op.name for op in step.ops if op.stage not in ("dense", "head") and op.name != "router"]
    assert sum(flops[name] for name in counted) / 1e9 == printed(total)


def test_prefill_gives_sms_to_communication_and_decode_does_not():
    assert v3("prefill", PREFILL).step.work.compute_share == approx(108 / 132)
    assert v3("decode", DECODE.replace(comm_sms=24)).step.work.compute_share == 1


def layer_s(schedule, **stage_s):
    return sum(slot_s(slot, defaultdict(float, stage_s)) for slot in schedule)


def test_prefill_hides_each_transfer_behind_the_other_microbatch():
    assert layer_s(PREFILL_OVERLAP, qkv=2, attention=5, experts=6, combine=7, dispatch=6) == 7 + 7 + 6 + 7
    assert layer_s(PREFILL_OVERLAP, qkv=2, attention=5, experts=6, combine=9, dispatch=5) == 9 + 7 + 6 + 9


def test_decode_overlap():
    assert layer_s(DECODE_OVERLAP, shared=25, qkv=46, dispatch=88, experts=61, attention=255, combine=175) == 404


def test_decode_dispatch_bytes():
    assert bounds.exchange_bytes(V3, 64 * V3.top_k, "fp8", scales=False) == 3_670_016


def test_the_v3_reports_unit_routes_its_shared_expert():
    unit = DECODE.replace(gpus=320, ep=320, attention_tp=4, redundant_experts=64, shared_expert_gpus=32)
    routed, replicated = (v3("decode", c).step for c in (unit, unit.replace(shared_expert_gpus=0)))
    assert (unit.dp, routed.work.slots) == (80, 1)
    assert routed.stage_s["shared"] == 0 < replicated.stage_s["shared"]

    def wire_s(step):
        return next(op.time_s - op.fixed_s for op in step.ops if op.name == "dispatch") / step.work.imbalance

    assert wire_s(routed) / wire_s(replicated) == approx(9 / 8, rel=0.01)


@pytest.mark.parametrize(
    ("ep", "tokens", "compute", "read", "communication"),
    [(4, 32_768, "3607.8", "230.0", "2558.5"), (8, 256, "28.2", "117.2", "23.3"), (64, 256, "28.2", "18.5", "26.2")],
)
def test_v41_expert_layer(ep, tokens, compute, read, communication):
    step = v41("decode", Candidates(ep, ep, batch_per_gpu=tokens)).step
    layer = bounds.expert_layer(step, B200.link_bytes_per_s)
    copy_bytes = bounds.exchange_bytes(V41, 1, "fp8") + bounds.exchange_bytes(V41, 1, "bf16")
    source_copy_bytes = 5376 + 10_240
    assert copy_bytes == approx(source_copy_bytes, rel=0.01)
    assert layer.compute * 1e6 == printed(compute)
    assert layer.weight_read * 1e6 == printed(read)
    assert layer.communication * 1e6 * source_copy_bytes / copy_bytes == printed(communication)


def test_the_priced_layer_never_beats_its_ideal():
    ep, tokens = (axis.ravel() for axis in np.meshgrid([2, 4, 8], [256, 4096, 32_768]))
    step = v41("decode", Candidates(ep, ep, batch_per_gpu=tokens, balanced=True)).step
    ideal = bounds.expert_layer(step, B200.link_bytes_per_s)
    stage_s = step.stage_s
    assert np.all(stage_s["shared"] + stage_s["experts"] >= np.maximum(ideal.compute, ideal.weight_read))
    assert np.all(stage_s["dispatch"] + stage_s["combine"] >= ideal.communication)


@pytest.mark.parametrize(("ep", "each", "deduplicated"), [(4, "4.50", "2.47"), (64, "5.91", "5.68")])
def test_v41_copies(ep, each, deduplicated):
    assert routing.copies(V41.top_k, ep) == printed(each)
    assert routing.deduplicated_copies(V41.top_k, ep) == printed(deduplicated)


@pytest.mark.parametrize(
    ("gpu", "weights", "math", "rows"),
    [
        (catalog.gpu("h20"), "fp8", "fp8", "37"),
        (B200, "mxfp4", "fp8", "149"),
        (catalog.gpu("h200"), "fp8", "fp8", "206"),
        (B200, "fp8", "fp8", "281"),
        (catalog.gpu("h100"), "fp8", "fp8", "295"),
        (B200, "mxfp4", "fp4", "299"),
    ],
)
def test_reuse_threshold(gpu, weights, math, rows):
    assert bounds.reuse_threshold(gpu, weights, math) == printed(rows)


def test_v41_shape():
    assert (V41.moe_layers, V41.mtp_layers, V41.hidden, V41.vocab) == (40, 3, 5120, 129_280)
    assert (V41.experts, V41.top_k, V41.expert_width, V41.shared_width, V41.groups) == (384, 6, 2304, 2304, 1)
    assert {(a.heads, a.head_dim, a.q_rank, a.o_rank, a.o_groups, a.window, a.top_k) for a in V41.attention} == {
        (64, 512, 1280, 1024, 8, 128, 512)
    }
    indexed = [a for a in V41.attention if a.indexer]
    assert {(a.indexer.heads, a.indexer.head_dim) for a in indexed} == {(32, 128)}
    assert sum(a.layers for a in indexed) == 8
    assert V41.precision.formats.experts.bytes == 0.53125
    assert V41.total_params == approx(552e9, rel=0.005)
    assert "second-hand" in V41.caveat


def test_v41_cache_per_token():
    assert V41.kv_bytes_per_token("fp4") == approx(890)
    assert sum(a.layers for a in V41.attention if a.cache("fp4").per_token) == 4


def test_v41_cache_per_request():
    context = 131_072
    assert V41.kv_bytes(context, "fp4") - context * V41.kv_bytes_per_token("fp4") == approx(2.8e6, rel=0.1)


def test_v41_prefill_replays_one_window_in_its_decoder_half():
    step = v41("prefill", Candidates(4, 4, tokens_per_gpu=8192, input_len=8192, new_len=8192)).step
    assert 128 <= (step.moe_layers - 20) / 20 * 8192 <= 140
