"""Reads which number format a checkpoint gives each part of the model, and its cache."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from costmodel.specs.attention import Attention, Linear
from costmodel.specs.dtypes import KvDtype, WeightFormat
from costmodel.specs.hf import modules
from costmodel.specs.hf.formats import BF16, MXFP4
from costmodel.specs.hf.keys import ConfigKeys
from costmodel.specs.hf.methods import Rule, method_of, modelopt, rule_of
from costmodel.specs.precision import Formats, Precision


def read_quantization(
    config: ConfigKeys,
    hf_quant_config: Mapping[str, Any] | None,
    attention: Sequence[Attention],
    dense_layer_ids: Collection[int],
    has_shared: bool,
) -> tuple[Precision, KvDtype | None]:
    """The format that most layers give each part, and the cache's if the checkpoint names one."""
    key = next((key for key in ("quantization_config", "compression_config", "quantization") if key in config), "")
    settings = config.section(key)
    method = method_of(settings)
    rule = rule_of(settings)
    expert_dtype = _expert_dtype(config if "expert_dtype" in config else settings)
    act_order = settings.flag("desc_act") and settings.limit("group_size") is not None
    if hf_quant_config is not None:
        quant_file = ConfigKeys(hf_quant_config, f"hf_quant_config.json beside {config.where}")
        settings = quant_file.section("quantization") if "quantization" in quant_file else quant_file
        if method != "w4afp8":  # whose file says no more than MIXED_PRECISION
            method = "modelopt"
            rule = modelopt(settings, unlisted=rule)
    formats = _formats(config, rule, attention, dense_layer_ids, has_shared)
    if expert_dtype == "fp4" and formats.experts.dtype in ("fp8", "bf16"):
        method = "mxfp4"
        formats = formats._replace(experts=MXFP4)
    if method == "modelopt" and (formats.experts.dtype, formats.experts.activations) == ("int4", "fp8"):
        method = "w4afp8"  # as SGLang loads it
    float16 = method is not None and "float16" in (config.get("dtype"), config.get("torch_dtype"))
    return Precision.of(formats, method, act_order=act_order, float16=float16), _kv_dtype(settings)


def _formats(
    config: ConfigKeys, rule: Rule, attention: Sequence[Attention], dense_ids: Collection[int], has_shared: bool
) -> Formats:
    def commonest(layers: Iterable[tuple[int, modules.Module]]) -> WeightFormat:
        votes = Counter(rule(modules.in_layer(i, names)) for i, names in layers)
        return max(votes, key=votes.__getitem__, default=BF16)

    def by_kind(linear: modules.Module, other: modules.Module) -> WeightFormat:
        return commonest(enumerate(linear if isinstance(layer, Linear) else other for layer in attention))

    moe_ids = [i for i in range(len(attention)) if i not in dense_ids]
    parallel_dense = config.flag("enable_moe_block")
    shared = [(i, modules.DENSE if parallel_dense else modules.SHARED) for i in moe_ids]
    return Formats(
        experts=commonest((i, modules.EXPERT_PARALLEL_TO_DENSE if parallel_dense else modules.EXPERT) for i in moe_ids),
        shared=commonest(shared if has_shared or not dense_ids else [(i, modules.DENSE) for i in dense_ids]),
        attention=by_kind(modules.LINEAR_INPUT, modules.QUERY),
        attention_output=by_kind(modules.LINEAR_OUTPUT, modules.OUTPUT),
        head=rule(modules.HEAD),
    )


def _expert_dtype(keys: ConfigKeys) -> str:
    """DeepSeek-V4 marks its FP4 experts apart from its quant_method, which says FP8."""
    named = str(keys.get("expert_dtype", "")).strip().lower()
    if named not in ("", "fp4", "fp8"):
        raise keys.unsupported("expert_dtype", f"is {named!r}, not fp4 or fp8")
    return named


def _kv_dtype(settings: ConfigKeys) -> KvDtype | None:
    if settings.get("kv_cache_quant_config") or settings.section("export").get("kv_cache_group"):
        return "fp8"  # Quark has no other
    scheme = settings.get("kv_cache_quant_algo") or settings.get("kv_cache_scheme")
    if isinstance(scheme, Mapping):
        scheme = f"fp{scheme.get('num_bits')}"
    dtypes: dict[str, KvDtype] = {"fp8": "fp8", "fp4": "fp4", "nvfp4": "fp4"}
    return dtypes.get(str(scheme).lower())
