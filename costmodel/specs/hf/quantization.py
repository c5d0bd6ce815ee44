"""Reads which number format a checkpoint gives each part of the model."""

import fnmatch
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from costmodel.specs.attention import Attention, Linear
from costmodel.specs.dtypes import KvDtype, WeightDtype
from costmodel.specs.hf.keys import ConfigKeys
from costmodel.specs.model import Precision

Module = Sequence[str]  # one weight matrix, under every name that a checkpoint may give it
Rule = Callable[[Module], WeightDtype]

_PREFIXES = ("model", "language_model.model", "model.language_model")
_HEAD = ("lm_head", "language_model.lm_head")
_EXPERT = (
    "mlp.experts.0.up_proj",
    "mlp.experts.gate_up_proj",
    "block_sparse_moe.experts.0.w1",
    "feed_forward.experts.0.up_proj",
    "ffn.experts.0.w1",
)
_SHARED = (
    "mlp.shared_experts.up_proj",
    "mlp.shared_expert.up_proj",
    "feed_forward.shared_expert.up_proj",
    "ffn.shared_experts.w1",
)
_QUERY = ("self_attn.q_proj", "self_attn.q_b_proj", "self_attn.qkv_proj", "attn.wq_b")
_OUTPUT = ("self_attn.o_proj", "attn.wo_b")
_LINEAR_INPUT = ("linear_attn.in_proj_qkv", "linear_attn.in_proj_qkvz")
_LINEAR_OUTPUT = ("linear_attn.out_proj",)


def read_quantization(
    config: ConfigKeys,
    hf_quant_config: Mapping[str, Any] | None,
    attention: Sequence[Attention],
    dense_layer_ids: Collection[int],
) -> tuple[Precision, KvDtype | None]:
    """The format that most layers give each part, and the cache's if the checkpoint names one."""
    settings = config.section("quantization_config")
    rule = _rule(settings)
    if hf_quant_config is not None:
        beside = ConfigKeys(hf_quant_config, f"hf_quant_config.json beside {config.where}")
        settings = beside.section("quantization") if "quantization" in beside else beside
        rule = _modelopt(settings, unlisted=rule)

    def commonest(layers: Iterable[tuple[int, Sequence[str]]]) -> WeightDtype:
        modules = ([f"{prefix}.layers.{i}.{name}" for prefix in _PREFIXES for name in names] for i, names in layers)
        votes = Counter(map(rule, modules))
        return max(votes, key=votes.__getitem__, default="bf16")

    moe_ids = [i for i in range(len(attention)) if i not in dense_layer_ids]
    linear = [isinstance(layer, Linear) for layer in attention]
    experts = commonest((i, _EXPERT) for i in moe_ids)
    precision = Precision(
        experts=_expert_dtype(config, experts),
        shared=commonest((i, _SHARED) for i in moe_ids),
        attention=commonest(enumerate(_LINEAR_INPUT if is_linear else _QUERY for is_linear in linear)),
        attention_output=commonest(enumerate(_LINEAR_OUTPUT if is_linear else _OUTPUT for is_linear in linear)),
        head=rule(_HEAD),
    )
    return precision, _kv_dtype(settings)


def _rule(settings: ConfigKeys) -> Rule:
    method = str(settings.get("quant_method", "modelopt" if "quant_algo" in settings else "")).strip().lower()
    if not settings.values:
        return lambda module: "bf16"
    if method == "fp8":
        skipped = _matcher(settings, "modules_to_not_convert", "ignored_layers")
        return lambda module: "bf16" if module == _HEAD or skipped(module) else "fp8"
    if method == "mxfp4":
        return lambda module: "mxfp4" if ".experts." in module[0] else "bf16"
    if method == "compressed-tensors":
        return _compressed_tensors(settings)
    if method.startswith("modelopt"):
        return _modelopt(settings, unlisted=lambda module: "bf16")
    raise settings.error(
        f"quant_method is {method!r}; moeplan reads fp8, mxfp4, compressed-tensors and modelopt. "
        "Use the unquantized model with --expert-dtype."
    )


def _compressed_tensors(settings: ConfigKeys) -> Rule:
    groups = settings.section("config_groups")
    if not groups.values:
        raise settings.error("config_groups is missing. Use the checkpoint's whole config.json.")
    ignored = _matcher(settings, "ignore")
    named: list[tuple[Callable[[Module], bool], WeightDtype]] = []
    rest: WeightDtype = "bf16"
    for group in map(groups.section, groups.values):
        dtype = _group_dtype(group.section("weights"))
        named.append((_matcher(group, "targets"), dtype))
        if "Linear" in (group.items("targets") or ["Linear"]):
            rest = dtype
    return lambda module: "bf16" if ignored(module) else next((d for matches, d in named if matches(module)), rest)


def _group_dtype(weights: ConfigKeys) -> WeightDtype:
    kind, bits = str(weights.get("type")).lower(), weights.count("num_bits")
    match kind, bits:
        case "float", 8:
            return "fp8"
        case "float", 4:
            return "nvfp4" if weights.count("group_size") == 16 else "mxfp4"
        case "int", 4:
            return "int4"
    raise weights.unsupported("num_bits", f"is {bits} with type {kind!r}")


def _modelopt(settings: ConfigKeys, unlisted: Rule) -> Rule:
    if str(settings.get("quant_algo")).upper() != "MIXED_PRECISION":
        dtype, excluded = _algorithm(settings), _matcher(settings, "ignore", "exclude_modules")
        return lambda module: "bf16" if excluded(module) else dtype
    layers = settings.section("quantized_layers")
    if not layers.values:
        raise settings.error("quant_algo is MIXED_PRECISION, but quantized_layers is missing. Use the whole file.")
    names: dict[WeightDtype, list[str]] = {}
    for name in layers.values:
        names.setdefault(_algorithm(layers.section(name)), []).append(name)
    matchers = {dtype: _compile(patterns, layers) for dtype, patterns in names.items()}
    return lambda module: next((d for d, matches in matchers.items() if matches(module)), None) or unlisted(module)


def _algorithm(settings: ConfigKeys) -> WeightDtype:
    algorithm = str(settings.get("quant_algo")).strip().upper()
    if algorithm.startswith("FP8"):
        return "fp8"
    if algorithm in ("NVFP4", "MXFP4"):
        return "nvfp4" if algorithm == "NVFP4" else "mxfp4"
    raise settings.unsupported("quant_algo", f"is {algorithm!r}, not FP8, NVFP4 or MXFP4")


def _expert_dtype(config: ConfigKeys, quantized: WeightDtype) -> WeightDtype:
    """DeepSeek-V4 marks its FP4 experts outside `quantization_config`, which says FP8."""
    named = str(config.get("expert_dtype", "")).strip().lower()
    if named not in ("", "fp4", "fp8"):
        raise config.unsupported("expert_dtype", f"is {named!r}, not fp4 or fp8")
    return "mxfp4" if named == "fp4" and quantized in ("fp8", "bf16") else quantized


def _kv_dtype(settings: ConfigKeys) -> KvDtype | None:
    scheme = settings.get("kv_cache_quant_algo") or settings.get("kv_cache_scheme")
    if isinstance(scheme, Mapping):
        scheme = f"fp{scheme.get('num_bits')}"
    dtypes: dict[str, KvDtype] = {"fp8": "fp8", "fp4": "fp4", "nvfp4": "fp4"}
    return dtypes.get(str(scheme).lower())


def _matcher(settings: ConfigKeys, *keys: str) -> Callable[[Module], bool]:
    return _compile([str(pattern) for key in keys for pattern in settings.items(key)], settings)


def _compile(patterns: Sequence[str], settings: ConfigKeys) -> Callable[[Module], bool]:
    """Tests a module against names, globs, and regexes that start with `re:`. A name covers all that is under it."""
    names = set(patterns)
    regexes = [p.removeprefix("re:") for p in patterns if p.startswith("re:")]
    regexes += [fnmatch.translate(p + end) for p in patterns if "*" in p and p[:3] != "re:" for end in ("", ".*")]
    try:
        regex = re.compile("|".join(f"(?:{pattern})" for pattern in regexes) or "(?!)")
    except re.error as error:
        raise settings.error(f"a module pattern is not a valid regex: {error.msg}.") from None

    def matches(name: str) -> bool:
        parts = name.split(".")
        runs = (".".join(parts[start:end]) for end in range(1, len(parts) + 1) for start in range(end))
        return bool(regex.match(name)) or not names.isdisjoint(runs)

    return lambda module: bool(patterns) and any(map(matches, module))
