"""DeepSeek's production deployment of V3: each phase's operators and overlap, and the fleet."""

from collections import defaultdict
from typing import NamedTuple

from constraints import Slo
from costmodel import bounds
from costmodel.arrays import Values
from costmodel.kernel_time import Stage
from costmodel.roles import Phase
from costmodel.schedule import DECODE_OVERLAP, Pass, slot_s
from costmodel.serving import Estimates
from costmodel.specs import DEFAULT_WORKLOAD, MathDtype
from costmodel.traffic import Traffic
from optimizer.budget import Budget, Supply
from optimizer.fleet import Preference, best_within
from optimizer.option import Option
from optimizer.placer import Effort, Placer
from optimizer.promise import Promise
from optimizer.space import Space
from optimizer.sweep import Sweep
from optimizer.task import Pins, Task
from studies.reproductions.figures import Analysis, Basis, Figure, Section, by_planner, figure
from studies.reproductions.instances import predict, v3

NAME = "deployment"
SOURCE = "DeepSeek V3/R1 Inference Efficiency (2): Reverse-Engineering the Production Deployment (Zhihu, 2025)"


class Row(NamedTuple):
    """A line of the source's tables. Where it times finer parts than we do, they are summed."""

    name: str
    gflops: float | None
    us: float
    ops: tuple[str, ...] = ()  # our operators, unless one has the row's name
    slip: str | None = None


SMALL = ("norms and RoPE", "router", "top-k and activation")
PREFILL = (
    Row("down projection", 248, 268),
    Row("query up", 618.5, 922),
    Row("KV up", 274, 533),
    Row("core attention", 1392, 2683, slip="The source writes 196 for the width of a query head, which is 192."),
    Row("output projection", 1924, 1652),
    Row("shared up", 481, 439),
    Row("shared down", 240.5, 306),
    Row("routed experts", 5772, 7551),
    Row("norms and router", None, 1310, SMALL),
    Row("dispatch", None, 5069),
    Row("combine", None, 9633),
)
DECODE = (
    Row("down projection", 1.94, 10),
    Row("query up", 4.83, 17),
    Row("absorb keys", 1.07, 10),
    Row("core attention", 89.1, 196),
    Row("absorb values", 1.07, 8),
    Row("output projection", 15, 46),
    Row("shared up", 3.76, 14),
    Row("shared down", 1.88, 7),
    Row("routed experts", 45, 61),
    Row("norms and router", None, 15, SMALL),
    Row("dispatch", None, 88),
    Row("combine", None, 175),
)
DECODE_STAGE_US: dict[Stage, float] = {"shared": 25, "qkv": 46, "experts": 61, "attention": 255}
DECODE_TRANSFER_US: dict[Stage, float] = {"dispatch": 88, "combine": 175}
PREFILL_BYTES_PER_S, DECODE_BYTES_PER_S = 38e9, 39e9
MIB_SLIP = "The source divides MiB by GB/s."

PINS: dict[Phase, Pins] = {
    "prefill": {"ep": (32,), "attention_tp": (1,), "redundant_experts": (32,)},
    "decode": {"ep": (144,), "attention_tp": (1,), "redundant_experts": (32,), "draft_tokens": (0,)},
}
FLEET_NODES = 226.75
# New prompt tokens and output tokens, per second and GPU of the phase.
DAY_RATES, PEAK_RATES = (4025, 1850), (7735, 2560)


def analysis() -> Analysis:
    common = {"redundant_experts": 32, "microbatches": 2, "balanced": True}
    prefill = predict(v3("prefill"), gpus=32, tokens_per_gpu=16_384, input_len=4096, comm_sms=24, **common)
    decode = predict(v3("decode"), gpus=144, batch_per_gpu=128, context=5000, **common)
    sections = [
        _flops("Prefill GFLOPs: one layer, 2 × 4,096 tokens, EP32", prefill.step, PREFILL, 10_950),
        _times("Prefill µs, with 24 of 132 SMs communicating", prefill.step, PREFILL, "DeepSeek's trace"),
        _prefill_pass(prefill),
        _flops("Decode GFLOPs: one layer, 64 tokens, context 5,000, EP144", decode.step, DECODE, 164),
        _times("Decode µs, with all SMs computing", decode.step, DECODE, "the source's own kernel runs and estimates"),
        _decode_step(decode),
        *_fleets(),
    ]
    return Analysis(name=NAME, source=SOURCE, sections=sections)


def _flops(title: str, step: Pass, rows: tuple[Row, ...], total: float) -> Section:
    flops = bounds.layer_flops(step)
    figures = [figure(row.name, row.gflops, flops[row.name] / 1e9, slip=row.slip) for row in rows if row.gflops]
    return Section(title=title, figures=by_planner([*figures, figure("total", total, sum(f.ours for f in figures))]))


def _times(title: str, step: Pass, rows: tuple[Row, ...], origin: str) -> Section:
    us = {op.name: op.time_s * 1e6 for op in step.ops}
    return Section(
        title=title,
        figures=[figure(r.name, r.us, sum(us[op] for op in r.ops or [r.name]), "calibrated") for r in rows],
        note=f"Published times are from {origin}. Routed experts include their permutation and activation, and "
        "dispatch and combine their handshakes.",
    )


def _prefill_pass(e: Estimates) -> Section:
    w = e.step.work
    model = e.step.work.system.model
    other_nodes = w.c.gpus / w.system.gpu.gpus_per_node - 1
    dispatch_bytes = bounds.exchange_bytes(model, w.tokens * other_nodes, "fp8", scales=False)
    network = bounds.network_ceiling(model, other_nodes * model.moe_layers, "bf16", PREFILL_BYTES_PER_S)
    total_slip = "The source divides by 12,341 GFLOPs a layer, where its own table sums to 10,950."
    return Section(
        title="A prefill pass of 16,384 tokens",
        figures=[
            figure("Dispatch to 3 other nodes, MiB", 168, dispatch_bytes / 2**20),
            figure("Network ceiling at 38 GB/s, tok/s per GPU", 10_900, network, slip=MIB_SLIP),
            figure("Compute ceiling, tok/s per GPU", 21_524, bounds.compute_ceiling(e.step), slip=total_slip),
            figure("Pass, ms", 2118, e.step.time_s * 1e3, "calibrated"),
            figure("Throughput, tok/s per GPU", 7735, e.tok_s_per_gpu, "calibrated"),
        ],
        note="The fit saw another reading of the same trace, 7,839 tok/s per GPU, and the slowdown of overlapped "
        "transfers comes from its dispatch and combine. The source sends each token to all three other nodes; we send "
        "it only to those that hold its experts.",
    )


def _decode_step(e: Estimates) -> Section:
    w = e.step.work
    model = e.step.work.system.model

    def layer_us(stage_us: dict[Stage, float]) -> Values:
        return sum(slot_s(slot, defaultdict(float, stage_us)) for slot in DECODE_OVERLAP)

    def wire_us(dtype: MathDtype) -> Values:
        return bounds.exchange_bytes(model, w.tokens * model.top_k, dtype, scales=False) / DECODE_BYTES_PER_S * 1e6

    moe_us, dense_us = layer_us(DECODE_STAGE_US | DECODE_TRANSFER_US), layer_us(DECODE_STAGE_US)
    step_ms = w.c.microbatches * (model.moe_layers * moe_us + len(model.dense_layer_ids) * dense_us) / 1e3
    slip = "The source adds 71 µs for the routed experts, which it has just timed at 61."
    return Section(
        title="A decode step of 128 requests per GPU",
        figures=[
            figure("Dispatch at 39 GB/s, µs", 88, wire_us("fp8"), slip=MIB_SLIP),
            figure("Combine at 39 GB/s, µs", 175, wire_us("bf16"), slip=MIB_SLIP),
            figure("Layer from the source's times, µs", 414, moe_us, slip=slip),
            figure("Step from the source's times, ms", 50, step_ms, slip=slip),
            figure("Step, ms", 50, e.step.time_s * 1e3, "calibrated"),
            figure("Throughput, tok/s per GPU", 2560, e.tok_s_per_gpu, "calibrated"),
        ],
        note="The source's step is an estimate with perfect overlap, no LM head and no scheduling. The fit saw a "
        "near relative: DeepSeek's trace of EP128 with one draft token.",
    )


def _fleets() -> list[Section]:
    ours = _options()
    day, peak = (
        [
            option._replace(capacity=rate * option.gpus / _tokens(option))
            for option, rate in zip(ours, rates, strict=True)
        ]
        for rates in (DAY_RATES, PEAK_RATES)
    )
    node = ours[0].space.system.gpu.gpus_per_node
    gpus = round(FLEET_NODES * node)
    prefill, decode = _fractions(day, gpus)
    published = Section(
        title="The fleet of 226.75 nodes, at the published rates of its instances",
        figures=[
            figure("Context of the mean output token", 4989, DEFAULT_WORKLOAD.decode_context),
            figure("Prefill nodes", 96, prefill * day[0].gpus / node),
            figure("Decode nodes", 131, decode * day[1].gpus / node),
            figure("Prefill instances of EP32", 24, round(prefill)),
            figure("Decode instances of EP144", 7, round(decode)),
            figure("Output over the day, tok/s per GPU", 1072, _tok_s(day, gpus) / gpus),
            figure("Output at the peak rates, tok/s per GPU", None, _tok_s(peak, gpus) / gpus),
        ],
        note="These are means over a day, rounded; 1,072 is the day's 168 billion tokens over all GPUs.",
    )
    predicted = Section(
        title="The same fleet in whole instances, at our rates for 20 tok/s per user",
        figures=[
            *_whole(ours, gpus, (24, 7, None), "calibrated"),
            figure("Decode, tok/s per GPU", 1850, ours[1].capacity * _tokens(ours[1]) / ours[1].gpus, "calibrated"),
        ],
        note="Ours are at full load, without drafts and on synthetic expert loads. DeepSeek's are means over a day, "
        "in which its prefill instances ran at about half their peak rate; so a saturated fleet needs fewer of them.",
    )
    small = Section(
        title="What 226 GPUs, not nodes, hold of those instances",
        figures=_whole(day, 226, (None, None, None), "exact"),
        note="`moeplan optimize --slo 20tps --gpus 226` chooses sizes that suit this budget.",
    )
    return [published, predicted, small]


def _options() -> list[Option]:
    """DeepSeek's prefill and decode instance, each at the best batch that we find for it."""
    systems = {phase: v3(phase) for phase in PINS}
    placers = dict.fromkeys(PINS, Placer.synthetic(systems["decode"].model))
    task = Task(systems, placers, Traffic(DEFAULT_WORKLOAD), Promise(Slo(tpot_s=1 / 20)), PINS)
    options = []
    for phase in PINS:
        sweep = Sweep(Space(task, phase))
        sweep.place(sweep.rows, Effort.QUICK)
        options += sweep.options(sweep.rows[[sweep.rate.argmax()]])
    return options


def _tokens(option: Option) -> float:
    """The tokens of a request that the option's phase counts."""
    return DEFAULT_WORKLOAD.output_len if option.space.system.role.decodes else DEFAULT_WORKLOAD.new_len


def _rate(options: list[Option], gpus: int) -> float:
    """The requests per second of a balanced fleet, were fractions of instances allowed."""
    return gpus / sum(option.gpus / option.capacity for option in options)


def _tok_s(options: list[Option], gpus: int) -> float:
    return _rate(options, gpus) * DEFAULT_WORKLOAD.output_len


def _fractions(options: list[Option], gpus: int) -> list[float]:
    return [_rate(options, gpus) / option.capacity for option in options]


def _whole(options: list[Option], gpus: int, published: tuple[int | None, ...], basis: Basis) -> list[Figure]:
    budget = Budget((Supply.of(v3("decode").gpu, gpus, tuple(PINS)),))
    fleet = best_within([[[option] for option in options]], budget, Preference())
    assert fleet, "every budget here holds an instance of each phase"
    names = ("Prefill instances of EP32", "Decode instances of EP144", "Idle GPUs")
    ours = (*fleet.counts, gpus - fleet.gpus)
    return [figure(*line, basis) for line in zip(names, published, ours, strict=True)]
