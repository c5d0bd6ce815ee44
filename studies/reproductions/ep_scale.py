"""Why DeepSeek-V4.1-Flash prefills at a small EP and decodes at a large one."""

import numpy as np

from costmodel import bounds, routing
from costmodel.arrays import Values
from costmodel.candidates import Candidates
from costmodel.roles import Phase
from costmodel.schedule import Pass
from costmodel.specs import MathDtype, WeightDtype
from costmodel.system import System
from costmodel.work import Work
from optimizer.placement import Topology, gpu_loads
from studies.reproductions.figures import Analysis, Figure, Section, figure
from studies.reproductions.instances import predict, preset

NAME = "ep-scale"
SOURCE = "DeepSeek's Choice of EP Scale: The Insight Between Prefill and Decode (2026)"

B200_TB_S = 8.0  # the source's figure; our preset has 7.7
NIC_BYTES_PER_S = 100e9
DECODE_TOKENS, PREFILL_TOKENS = 256, 32_768  # per GPU
EPS = (2, 4, 8, 16, 32, 64, 128)
TOKENS = 2 ** np.arange(5, 17)
HOT = 10  # the busy expert's load over the others'

BATCHES = (8, 16, 32, 64, 128, 256)
CURVES = {8: (1900, 3700, 7050, 12_650, 19_200, 24_900), 64: (2600, 5050, 9500, 15_700, 22_800, 26_300)}
BENCHMARK = {"context": 131_072, "draft_tokens": 3, "accept_length": 3.25}


def analysis() -> Analysis:
    sections = [_layer(), _thresholds(), _copies(), _imbalance(), *_maps(), _curves()]
    return Analysis(name=NAME, source=SOURCE, sections=sections)


def _system(gpu: str, phase: Phase = "decode") -> System:
    system = preset("deepseek-v4.1-flash", gpu, "deepinfer", phase, kv_dtype="fp4")
    return system.replace(gpu=system.gpu.replace(hbm_tb_s=B200_TB_S)) if gpu == "b200" else system


def _step(ep: Values, tokens: Values) -> Pass:
    return Pass(Work.of_decode(_system("b200"), Candidates(ep, ep, batch_per_gpu=tokens)))


def _layer() -> Section:
    figures = []
    for ep, tokens, published in (
        (4, PREFILL_TOKENS, (3607.8, 230.0, 2558.5)),
        (8, DECODE_TOKENS, (28.2, 117.2, 23.3)),
        (64, DECODE_TOKENS, (28.2, 18.5, 26.2)),
    ):
        layer = bounds.expert_layer(_step(ep, tokens), _system("b200").gpu.link_bytes_per_s)
        figures += [
            figure(f"EP{ep}, {tokens:,} tokens: {part.replace('_', ' ')}", us, seconds * 1e6)
            for part, us, seconds in zip(layer._fields, published, layer, strict=True)
        ]
    return Section(
        title="The experts of one layer at B200's peak rates, µs",
        figures=figures,
        note="The source's dispatched copy has 5,376 bytes and ours 5,280. Its B200 reads 8 TB/s, as ours does here.",
    )


def _thresholds() -> Section:
    cases: list[tuple[str, WeightDtype, MathDtype, int, int | None]] = [
        ("h20", "fp8", "fp8", 37, 9),
        ("b200", "mxfp4", "fp8", 149, 38),
        ("h200", "fp8", "fp8", 206, None),
        ("b200", "fp8", "fp8", 281, None),
        ("h100", "fp8", "fp8", 295, 74),
        ("b200", "mxfp4", "fp4", 299, None),
    ]
    one_gpu = _step(1, DECODE_TOKENS).work
    rows_per_ep = one_gpu.mean_rows / one_gpu.slots
    thresholds = []
    crossings = []
    for gpu, weights, math, rows, ep in cases:
        name = f"{gpu}, {weights} × {math}".upper()
        ours = bounds.reuse_threshold(_system(gpu).gpu, weights, math)
        thresholds.append(figure(f"{name}: rows", rows, ours))
        if ep:
            crossings.append(figure(f"{name}: EP at 256 tokens", ep, ours / rows_per_ep))
    return Section(
        title="Weight reuse: the rows per expert, and the EP, above which compute binds",
        figures=thresholds + crossings,
        note="The source rounds its EPs, B200's from a round 150 rows.",
    )


def _copies() -> Section:
    top_k = _system("b200").model.top_k
    figures = []
    for ep, per_expert, deduplicated in ((4, 4.50, 2.47), (64, 5.91, 5.68)):
        figures.append(figure(f"EP{ep}, one per expert", per_expert, routing.copies(top_k, ep)))
        figures.append(figure(f"EP{ep}, one per GPU", deduplicated, routing.deduplicated_copies(top_k, ep)))
    return Section(title="Copies of a token that leave its GPU", figures=figures)


def _imbalance() -> Section:
    experts = np.arange(_system("b200").model.experts)

    def hot(ep: int, published: float) -> Figure:
        per_gpu = gpu_loads(np.where(experts == 0, HOT, 1.0)[None, None], experts[None], Topology(ep, 0))
        return figure(f"EP{ep}, one expert at ten times the rest", published, per_gpu.max() / per_gpu.min())

    prefill = predict(
        _system("gb200", "prefill"), [{"gpus": 2}, {"gpus": 4}], tokens_per_gpu=PREFILL_TOKENS, input_len=PREFILL_TOKENS
    )
    ep2, ep4 = np.ravel(prefill.step.work.imbalance)
    decode = predict(_system("gb200"), gpus=64, redundant_experts=64, batch_per_gpu=64, **BENCHMARK)
    return Section(
        title="Imbalance of the busiest GPU",
        figures=[
            hot(8, 1.19),
            hot(64, 2.5),
            figure("Prefill at EP2, with a balancer", 1.045, ep2, "calibrated"),
            figure("Prefill at EP4, with a balancer", 1.074, ep4, "calibrated"),
            figure("Decode at EP64, with a balancer", 1.09, decode.step.work.imbalance, "calibrated"),
        ],
        note="The first two compare with a GPU that lacks the busy expert, as the source's formula does; against the "
        "mean GPU they are 2% lower. The rest are DeepInfer's measurements beside ours on synthetic loads; the "
        "model's skew of one prompt's topic comes from the two in prefill.",
    )


def _maps() -> list[Section]:
    link = _system("b200").gpu.link_bytes_per_s
    return [
        _map("NVLink at 900 GB/s", link, "compute", (8192, 4096, 2048, 1024, 512, 256, 128)),
        _map("a NIC of 100 GB/s", NIC_BYTES_PER_S, "communication", (1024, 512, 256, 128, 64, 32, 32)),
    ]


def _map(link: str, bytes_per_s: float, part: str, published: tuple[int, ...]) -> Section:
    """The source's map has two regions, so the border between them states all of it."""
    layer = bounds.expert_layer(_step(np.array(EPS)[:, None], TOKENS.astype(float)), bytes_per_s)
    slowest = np.argmax(np.broadcast_arrays(*layer), axis=0)  # [EP, tokens]
    borders = TOKENS[np.argmax(slowest == layer._fields.index(part), axis=1)]
    marks = np.array(["math", "read", "link"])[slowest]
    header = ["Tokens", *(f"{tokens // 1024}K" if tokens >= 1024 else str(tokens) for tokens in TOKENS)]
    return Section(
        title=f"Bottleneck map over {link}: tokens per GPU from which {part} is slowest",
        figures=[figure(f"EP{ep}", theirs, ours) for ep, theirs, ours in zip(EPS, published, borders, strict=True)],
        grid=[header, *([f"EP{ep}", *row] for ep, row in zip(EPS, marks.tolist(), strict=True))],
        note="Our map names the slowest of compute (math), the weights' read, and communication (link).",
    )


def _curves() -> Section:
    variants = [{"batch_per_gpu": batch} for batch in BATCHES]
    figures = []
    for ep, redundant in ((8, 0), (64, 64)):
        e = predict(_system("gb200"), variants, gpus=ep, redundant_experts=redundant, balanced=True, **BENCHMARK)
        figures += [
            figure(f"EP{ep}, {batch} requests per GPU", published, ours, "calibrated")
            for batch, published, ours in zip(BATCHES, CURVES[ep], np.ravel(e.tok_s_per_gpu), strict=True)
        ]
    return Section(
        title="DeepInfer's decode at context 131,072 with 3 drafts, tok/s per GPU",
        figures=figures,
        note="The source read these from a chart. GB200 stands in for an unnamed Blackwell GPU, with uniform routing "
        f"and 3.25 tokens per step. {_system('gb200').model.caveat}",
    )
