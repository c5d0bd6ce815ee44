"""Reads one weight format, as each quantizer describes it."""

from collections.abc import Mapping

from costmodel.specs.dtypes import USUAL_FORMATS, MathDtype, WeightFormat
from costmodel.specs.hf.keys import ConfigKeys

BF16, BLOCK_FP8, NVFP4, MXFP4 = (USUAL_FORMATS[dtype] for dtype in ("bf16", "fp8", "nvfp4", "mxfp4"))
CHANNEL_FP8 = WeightFormat("fp8", 1, 1.0, "fp8")  # or one scale for the tensor: neither has blocks to keep whole
MXFP8 = WeightFormat("fp8", 32, 1 + 1 / 32, "fp8")


def integers(
    settings: ConfigKeys, bits: int, group: int | None, zero_points: bool = False, activations: MathDtype = "bf16"
) -> WeightFormat:
    """Each group of weights has a 16-bit scale, and may have a zero point. Without groups, each channel has."""
    if bits == 16:
        return BF16
    if bits not in (4, 8):
        raise settings.error(f"its weights have {bits} bits; engines serve experts of 4, 8 or 16. Use such an upload.")
    extra = (2 + zero_points * bits / 8) / group if group else 0
    return WeightFormat("int4" if bits == 4 else "int8", group or 1, bits / 8 + extra, activations)


def blocks(settings: ConfigKeys, key: str) -> WeightFormat:
    """FP8 with a 32-bit scale for each block, if `key` gives their rows and columns."""
    value = settings.get(key)
    sizes = value.split("x") if isinstance(value, str) else settings.items(key)
    if not sizes:
        return CHANNEL_FP8
    if len(sizes) != 2:
        raise settings.error(f"{key} is {value!r:.40}. Write a block's rows and columns, such as [128, 128].")
    rows, columns = (settings.whole(key, size) for size in sizes)
    return WeightFormat("fp8", max(rows, columns), 1 + 4 / (rows * columns), "fp8")


def gptq(settings: ConfigKeys) -> WeightFormat:
    """The format of GPTQ, AWQ or AutoRound. All store zero points, symmetric or not."""
    kind = str(settings.get("data_type", "int")).lower()
    if not kind.startswith(("int", "float", "bf")):
        raise settings.unsupported("data_type", f"is {kind!r}, not int")
    bits = settings.count("bits", "w_bit")
    return integers(settings, bits, settings.limit("group_size", "q_group_size"), zero_points=True)


def compressed_tensors(group: ConfigKeys) -> WeightFormat:
    weights = group.section("weights")
    inputs = group.section("input_activations")
    if not weights.values:
        return BF16
    kind = str(weights.get("type", "int")).lower()
    bits = weights.count("num_bits")
    size = weights.limit("group_size", default=0)
    activations = _activations(inputs.count("num_bits", default=16))
    if str(weights.get("strategy")).lower() == "group" and not size:
        raise weights.error("strategy is 'group', but group_size is missing. Use the checkpoint's whole config.json.")
    if kind == "int":
        return integers(weights, bits, size, not weights.flag("symmetric", default=True), activations)
    if kind != "float" or bits not in (4, 8):
        raise weights.unsupported("num_bits", f"is {bits} with type {kind!r}")
    return _floats(bits, size, blocks(weights, "block_structure"), activations)


def quark(scheme: ConfigKeys) -> WeightFormat:
    """Reads Quark's format. In a list of stages, the last describes the weights, and the first the activations."""

    def stage(key: str, index: int) -> ConfigKeys:
        value = scheme.get(key)
        stages = value if isinstance(value, list) and all(isinstance(item, Mapping) for item in value) else None
        return ConfigKeys(stages[index], f"{scheme.where}, {key}") if stages else scheme.section(key)

    def bits_of(spec: ConfigKeys) -> int:
        dtype = str(spec.get("dtype", "bfloat16")).lower().partition("_")[0]
        known = {"fp4": 4, "int4": 4, "uint4": 4, "fp8": 8, "int8": 8, "uint8": 8, "float16": 16, "bfloat16": 16}
        if dtype not in known:
            raise spec.unsupported("dtype", f"is {dtype!r}, which is none of {', '.join(known)}")
        return known[dtype]

    weights = stage("weight", 0) if stage("weight", 0).get("dtype") == "fp4" else stage("weight", -1)
    bits = bits_of(weights)
    size = weights.limit("group_size", default=0)
    activations = _activations(bits_of(stage("input_tensors", 0)))
    if str(weights.get("dtype")).lower().startswith("fp"):
        return _floats(bits, size, blocks(weights, "block_size"), activations)
    return integers(weights, bits, size, not weights.flag("symmetric", default=True), activations)


def modelopt(settings: ConfigKeys) -> WeightFormat:
    algorithm = str(settings.get("quant_algo")).strip().upper()
    group = settings.limit("group_size", default=128)
    zero_points = settings.flag("has_zero_point")
    known = {
        **dict.fromkeys(("FP8", "FP8_PER_CHANNEL_PER_TOKEN"), CHANNEL_FP8),
        **dict.fromkeys(("FP8_BLOCK_SCALES", "FP8_PB_WO", "FP8_PB"), BLOCK_FP8),
        **dict.fromkeys(("NVFP4", "NVFP4_AWQ"), NVFP4),
        **dict.fromkeys(("MXFP4", "W4A8_MXFP4_FP8", "W4A8_MXFP4_MXFP8", "W4A16_MXFP4"), MXFP4),
        "MXFP8": MXFP8,
        "W4A16_NVFP4": NVFP4._replace(activations="bf16"),
        "W4A8_NVFP4_FP8": NVFP4._replace(activations="fp8"),
        "W4A16_AWQ": integers(settings, 4, group, zero_points),
        "W4A8_AWQ": integers(settings, 4, group, zero_points, "fp8"),
        "INT8_PB_WO": integers(settings, 8, group),
    }
    if algorithm not in known:
        raise settings.unsupported("quant_algo", f"is {algorithm!r}, which is none of {', '.join(known)}")
    return known[algorithm]


def _activations(bits: int) -> MathDtype:
    return "bf16" if bits > 8 else "fp8"


def _floats(bits: int, group: int | None, fp8: WeightFormat, activations: MathDtype) -> WeightFormat:
    """The size of a group tells the 4-bit formats apart."""
    if bits == 4:
        if group != 16:
            return MXFP4
        return NVFP4._replace(activations="bf16") if activations == "bf16" else NVFP4
    grouped = WeightFormat("fp8", group, 1 + 1 / group, "fp8") if group else fp8
    return grouped._replace(activations=activations)
