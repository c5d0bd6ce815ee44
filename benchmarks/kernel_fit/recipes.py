"""Where each value of each NVIDIA preset comes from. What is neither assumed nor borrowed is fitted."""

from typing import NamedTuple

_ATTENTION = ("t0_us", "compute", "memory")
_ROOFLINE = (*_ATTENTION, "p", "a")
FIELDS = {
    **dict.fromkeys(("gemm", "fused_experts", "masked_experts", "contiguous_experts"), _ROOFLINE),
    **dict.fromkeys(("mla_decode", "gqa_decode"), _ATTENTION),
    **dict.fromkeys(("mla_prefill", "gqa_prefill"), (*_ATTENTION, "k0")),
    "sparse_attention": _ATTENTION,
    "indexer": (*_ATTENTION, "p"),
    "low_latency": ("low_latency_us", "low_latency_gb_s"),
    "normal": ("normal_us", "normal_gb_s", "sm_gb_s"),
    "reduce": ("reduce_us", "reduce_a", "reduce_gb_s"),
}


class Key(NamedTuple):
    preset: str
    family: str
    dtype: str | None = None  # None for links


class Recipe(NamedTuple):
    gpus: tuple[str, ...]  # the GPUs whose timings it is fitted on
    given: dict[str, float | Key]  # an assumed number, or the form whose value of that name it borrows
    why: str


class Preset(NamedTuple):
    generation: str
    gpus: tuple[str, ...]
    about: str


PRESETS = {
    "hopper": Preset("hopper", ("h100", "h200"), "H100 and H200. The H800 has the same die, so it shares them."),
    "blackwell": Preset("blackwell", ("b200", "gb200"), "B200 and GB200."),
    "blackwell-ultra": Preset("blackwell", ("b300", "gb300"), "B300 and GB300."),
    "hopper-lite": Preset("hopper", ("h20",), "H20."),
    "ampere": Preset("ampere", ("a100",), "A100."),
}
RECIPES: dict[Key, Recipe] = {}

UNTIMED = "there are no timings"
NO_COMPUTE = "the timings hardly reach the compute limit"
NO_MEMORY = "the timings hardly reach the memory limit"
NO_FORM = "no form fits the timed kernel well"


def _fit(key: Key, why: str = "", on: tuple[str, ...] | None = None, **given: float | Key) -> Key:
    RECIPES[key] = Recipe(PRESETS[key.preset].gpus if on is None else on, given, why)
    return key


def _borrow(key: Key, lender: Key, why: str = UNTIMED, **given: float | Key) -> Key:
    RECIPES[key] = Recipe((), dict.fromkeys(FIELDS[key.family], lender) | given, why)
    return key


def _fully_timed(name: str, dtypes: tuple[str, ...], indexer_p: float) -> None:
    for dtype in dtypes:
        _fit(Key(name, "gemm", dtype))
        _fit(Key(name, "fused_experts", dtype))
    _fit(Key(name, "masked_experts", "fp8"))
    _fit(Key(name, "contiguous_experts", "fp8"))
    for dtype in ("bf16", "fp8"):
        mla = _fit(Key(name, "mla_decode", dtype))
        _fit(Key(name, "gqa_decode", dtype), NO_COMPUTE, compute=mla)
        _fit(Key(name, "mla_prefill", dtype), NO_MEMORY, memory=1.0)
        _fit(Key(name, "gqa_prefill", dtype), NO_MEMORY, memory=1.0)
    _fit(Key(name, "sparse_attention", "bf16"), NO_MEMORY, memory=Key(name, "mla_decode", "bf16"))
    _fit(Key(name, "indexer", "fp8"), NO_MEMORY, memory=0.82, p=indexer_p)


def _hopper() -> None:
    _fully_timed("hopper", ("bf16", "fp8"), indexer_p=5.9)
    _fit(Key("hopper", "gemm", "fp8"), "it is near the fit, and the cost model has a quick path for it", p=1.5)
    _fit(Key("hopper", "mla_decode", "fp8"), "the H200's timings never reach the memory limit", memory=0.7)
    for links in ("low_latency", "normal", "reduce"):
        _fit(Key("hopper", links))


def _blackwell() -> None:
    base, ultra = "blackwell", "blackwell-ultra"
    for name, indexer_p, bf16, fp8 in ((base, 4.9, 0.58, 0.55), (ultra, 6.9, 0.6, 0.54)):
        _fully_timed(name, ("bf16", "fp8", "fp4"), indexer_p)
        _fit(Key(name, "mla_decode", "bf16"), NO_COMPUTE, compute=bf16)
        _fit(Key(name, "mla_decode", "fp8"), NO_COMPUTE, compute=fp8)
    _fit(Key(base, "masked_experts", "fp8"), "the B200's fit leaves no activation traffic", on=("gb200",))
    contiguous = Key(base, "contiguous_experts", "fp8")
    _fit(contiguous._replace(preset=ultra), "the GB300's own is twice the B300's", t0_us=contiguous)
    all_four = (*PRESETS[base].gpus, *PRESETS[ultra].gpus)
    for links in (
        _fit(Key(base, "low_latency"), "the GB200 and GB300 were timed with only four GPUs", on=("b200", "b300")),
        _fit(Key(base, "normal"), "24 SMs do not fill the link", on=all_four, normal_gb_s=620),
        _fit(Key(base, "reduce"), on=all_four),
    ):
        _borrow(links._replace(preset=ultra), links, "the link is the same")


def _hopper_lite() -> None:
    name = "hopper-lite"

    def borrow_from_hopper(family: str, dtype: str | None = None, why: str = UNTIMED, **given: float | Key) -> None:
        _borrow(Key(name, family, dtype), Key("hopper", family, dtype), why, **given)

    gemm = _fit(Key(name, "gemm", "fp8"), NO_MEMORY, memory=1.0)
    borrow_from_hopper("gemm", "bf16", compute=gemm, p=gemm)
    partial = "only the GEMMs were timed, where the H20's few tensor cores reach a high share"
    borrow_from_hopper("fused_experts", "bf16", partial, compute=0.95, p=1.96)
    borrow_from_hopper("fused_experts", "fp8", partial, compute=0.9, p=1.96)
    borrow_from_hopper("masked_experts", "fp8", partial, compute=0.95, p=1.96)
    borrow_from_hopper("contiguous_experts", "fp8", partial, compute=0.95, p=1.96)
    mla = _fit(Key(name, "mla_decode", "bf16"), NO_MEMORY, memory=0.8)
    borrow_from_hopper("mla_decode", "fp8", t0_us=mla, compute=0.68)
    for dtype in ("bf16", "fp8"):
        _fit(Key(name, "gqa_decode", dtype), NO_COMPUTE, compute=Key(name, "mla_decode", dtype))
    _borrow(Key(name, "mla_prefill", "bf16"), _fit(Key(name, "gqa_prefill", "bf16"), NO_MEMORY, memory=1.0))
    borrow_from_hopper("sparse_attention", "bf16", compute=mla, memory=mla)
    borrow_from_hopper("indexer", "fp8", compute=0.8)
    for links in ("low_latency", "normal", "reduce"):
        borrow_from_hopper(links)


def _ampere() -> None:
    name = "ampere"
    _fit(Key(name, "gemm", "bf16"))
    fused = Key("hopper", "fused_experts", "bf16")
    _borrow(fused._replace(preset=name), fused, NO_FORM, compute=0.6, memory=0.63, p=3.0, a=2.57)
    gqa = _fit(Key(name, "gqa_decode", "bf16"), NO_COMPUTE, compute=0.5)
    mla = _borrow(Key(name, "mla_decode", "bf16"), gqa, NO_FORM, memory=0.63)
    _fit(Key(name, "mla_prefill", "bf16"), NO_MEMORY, memory=1.0)
    _fit(Key(name, "gqa_prefill", "bf16"), NO_MEMORY, memory=1.0)
    _borrow(Key(name, "sparse_attention", "bf16"), mla)
    _borrow(Key(name, "indexer", "bf16"), Key("hopper", "indexer", "fp8"))
    for links in ("low_latency", "normal"):
        _borrow(Key(name, links), Key("hopper", links))
    _fit(Key(name, "reduce"))


# In this order, a form comes after those that it borrows from. A later recipe for a form replaces an earlier one.
_hopper()
_blackwell()
_hopper_lite()
_ampere()
