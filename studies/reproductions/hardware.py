"""What DeepSeek's paper on hardware says of inference: the cache, the all-to-all's bound on speed, and MTP."""

from collections import defaultdict

import numpy as np

from costmodel import bounds
from costmodel.arrays import Values
from costmodel.kernel_time import Stage
from costmodel.schedule import DECODE_OVERLAP, slot_s
from costmodel.specs import Gqa, Model
from studies.reproductions.figures import Analysis, Section, by_planner, figure
from studies.reproductions.instances import predict, v3

NAME = "hardware"
SOURCE = "Insights into DeepSeek-V3: Scaling Challenges and Reflections on Hardware for AI Architectures (ISCA 2025)"

TOKENS = 32  # per GPU and microbatch
ROUND_HIDDEN = 7000
ACCEPTANCE = (0.8, 0.9)  # the range that the paper reports for the second token
# The decode unit of the V3 report: one expert per GPU, with the shared expert routed like a ninth. That the shared
# expert takes half of the 64 spare GPUs, and the context, are our assumptions.
UNIT = {"gpus": 320, "attention_tp": 4, "redundant_experts": 64, "shared_expert_gpus": 32, "context": 4096}


def analysis() -> Analysis:
    return Analysis(name=NAME, source=SOURCE, sections=[_cache(), _speed_bounds(), _mtp()])


def _cache() -> Section:
    def gqa_kb(layers: int, heads: int) -> Values:
        return layers * Gqa(layers=layers, heads=heads, kv_heads=8, head_dim=128).cache("bf16").per_token / 1e3

    figures = [
        figure("DeepSeek-V3", 70, v3("decode").model.kv_bytes_per_token("bf16") / 1e3),
        figure("Qwen2.5-72B", 328, gqa_kb(layers=80, heads=64)),
        figure("LLaMA-3.1-405B", 516, gqa_kb(layers=126, heads=128)),
    ]
    return Section(title="BF16 cache per token, kB", figures=by_planner(figures))


def wire_bound_s(model: Model, bytes_per_s: float) -> tuple[Values, Values]:
    """One microbatch's layer and a whole step of two, under decode's overlap, if compute took no time."""
    copies = TOKENS * (model.top_k + 1)
    stage_s: dict[Stage, Values] = defaultdict(float)
    stage_s["dispatch"] = bounds.exchange_bytes(model, copies, "fp8", scales=False) / bytes_per_s
    stage_s["combine"] = bounds.exchange_bytes(model, copies, "bf16") / bytes_per_s
    layer_s = sum(slot_s(slot, stage_s) for slot in DECODE_OVERLAP)
    return layer_s, 2 * model.layers * layer_s


def _speed_bounds() -> Section:
    model = v3("decode").model
    figures = []
    for link, bytes_per_s, (layer_us, tpot_ms, tok_s) in (
        ("InfiniBand", v3("decode").gpu.nic_bytes_per_s, (121, 14.8, 67)),
        ("NVL72", v3("decode", "gb200").gpu.link_bytes_per_s, (6.7, 0.82, 1200)),
    ):
        layer_s, step_s = wire_bound_s(model.replace(hidden=ROUND_HIDDEN), bytes_per_s)
        figures += [
            figure(f"{link}: dispatch and combine, µs", layer_us, layer_s * 1e6),
            figure(f"{link}: time per token, ms", tpot_ms, step_s * 1e3),
            figure(f"{link}: tok/s per user", tok_s, 1 / step_s),
            figure(f"{link}: the same at hidden size {model.hidden:,}", None, 1 / wire_bound_s(model, bytes_per_s)[1]),
        ]
    return Section(
        title="The all-to-all's bound on speed: 32 tokens, 9 copies, 50 or 900 GB/s",
        figures=figures,
        note="The paper takes the hidden size as 7,000, and so do all rows but the last of each link.",
    )


def _mtp() -> Section:
    system = v3("decode")
    low, high = (system.replace(acceptance=(chance,)).accept_length(1) for chance in ACCEPTANCE)
    variants = [{}, {"draft_tokens": 1, "accept_length": (low + high) / 2}]
    figures = [
        figure("Tokens per step at 80% acceptance", 1.8, low),
        figure("Tokens per step at 90% acceptance", None, high),
    ]
    for batch in (2, 2 * TOKENS):
        plain_s, drafting_s = np.ravel(predict(system, variants, batch_per_gpu=batch, **UNIT).tpot_s)
        figures.append(figure(f"Speed-up at 85%, {batch} requests per GPU", 1.8, plain_s / drafting_s, "predicted"))
    return Section(
        title="MTP with one draft token",
        figures=by_planner(figures),
        note="The paper gives its 1.8 without a batch size. Ours are for the V3 report's unit of 320 H800s. A draft "
        "doubles the tokens of a step, which costs little in a small batch and much in a large one.",
    )
