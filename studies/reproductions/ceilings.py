"""The ceilings that memory, compute and the network put on DeepSeek-V3's decode."""

import numpy as np

from constraints import Slo
from costmodel import bounds
from costmodel.candidates import Candidates
from costmodel.memory import memory
from costmodel.serving import estimate
from costmodel.specs import MathDtype
from optimizer.max_batch import Batcher
from studies.reproductions.figures import Analysis, Figure, Section, by_planner, figure
from studies.reproductions.instances import v3

NAME = "ceilings"
SOURCE = "DeepSeek V3/R1 Inference Efficiency (1): A Back-of-the-Envelope Decoding Throughput Ceiling (Zhihu, 2025)"

EP = 256  # one expert per GPU
NIC_BYTES_PER_S = 40e9  # what the source expects of a 50 GB/s NIC
FAST_STEP_S = 0.01


def analysis() -> Analysis:
    return Analysis(name=NAME, source=SOURCE, sections=[_sizes(), _memory(), _compute(), _network()])


def _sizes() -> Section:
    model = v3("decode").model
    attention = sum(a.layers * a.params(model.hidden) for a in model.attention)
    figures = [
        figure("Parameters, billions", 671, model.total_params / 1e9),
        figure("Parameters of attention, billions", 11.4, attention / 1e9),
        figure("Parameters of one expert, millions", 44, model.expert_params / 1e6),
        figure("FP8 cache per token, KiB", 34.3, model.kv_bytes_per_token("fp8") / 1024),
    ]
    return Section(title="Sizes", figures=by_planner(figures))


def _memory() -> Section:
    system = v3("decode", kv_dtype="fp8")
    contexts = np.array([2000.0, 6000.0])
    short, long = Batcher(system).max_batch(Candidates(np.full(2, EP), EP, decode_context=contexts), Slo())[0]

    gpus = np.arange(2, EP + 1, dtype=float)
    used = memory(system, Candidates(gpus, gpus, batch_per_gpu=1, decode_context=contexts[0]))
    read_s = (used.expert_weights + used.other_weights) / system.gpu.hbm_bytes_per_s
    return Section(
        title="Memory ceiling on H800, with an FP8 cache",
        figures=[
            figure("Requests per GPU, context 2,000", 900, short, "accounted"),
            figure("Requests per GPU, context 6,000", 300, long, "accounted"),
            figure("Fewest GPUs that hold the model", 11, gpus[used.total <= system.gpu.memory_bytes][0], "accounted"),
            figure("Fewest GPUs that read it in 10 ms", 31, gpus[read_s <= FAST_STEP_S][0], "accounted"),
        ],
        note="The source allows 8 GB for activations and spreads all experts evenly. We count whole experts at EP256, "
        "the shared expert and the dense layers on every GPU, BF16 embeddings, the runtime's reserve, and DeepEP's "
        "buffers, which grow with the batch. For its 10 ms the source also divides GiB by GB/s.",
    )


def _compute() -> Section:
    def ceiling(gpu: str, context: int, published: float) -> Figure:
        step = estimate(v3("decode", gpu), Candidates(EP, EP, batch_per_gpu=1, decode_context=context)).step
        return figure(f"{gpu.upper()}, context {context:,}", published, bounds.compute_ceiling(step))

    return Section(
        title="Compute ceiling at the FP8 peak, tok/s per GPU",
        figures=[
            ceiling("h800", 2000, 18_300),
            ceiling("h800", 6000, 11_000),
            ceiling("h20", 2000, 2740),
            ceiling("h20", 6000, 1681),
        ],
        note="The source multiplies a round 37 billion parameters; our operators multiply 36.6 billion, since the "
        "embedding is only looked up. Its 11,000 is rounded down from 11,242.",
    )


def _network() -> Section:
    model = v3("decode").model

    def ceiling(copies: int, layers: int, combine: MathDtype, published: float, slip: str | None = None) -> Figure:
        ours = bounds.network_ceiling(model, copies * layers, combine, NIC_BYTES_PER_S)
        return figure(f"{copies} copies in {layers} layers, {combine.upper()} combine", published, ours, slip=slip)

    every_expert, every_node = model.top_k + 1, model.groups_per_token
    slip = "The source takes a token's dispatch as 1.6 MB, where it is 1.66, and then rounds the ceilings up."
    return Section(
        title="Network ceiling at 40 GB/s, tok/s per GPU",
        figures=[
            ceiling(every_expert, model.layers, "bf16", 3333),
            ceiling(every_expert, model.layers, "fp8", 5000),
            ceiling(every_node, model.moe_layers, "bf16", 8500, slip),
            ceiling(every_node, model.moe_layers, "fp8", 12_800, slip),
        ],
        note="Nine copies are one per expert, the shared one included; the source rounds their 3.94 MB to 4. "
        "Four are one per node under node-limited routing.",
    )
