"""Turns the settings of each quant_method into a rule that gives any module its format."""

from collections.abc import Callable, Iterable

from costmodel.specs.dtypes import WeightFormat
from costmodel.specs.hf import formats
from costmodel.specs.hf.formats import BF16
from costmodel.specs.hf.keys import ConfigKeys
from costmodel.specs.hf.modules import Matcher, Module, is_head, is_routed, listed_under, matcher

Rule = Callable[[Module], WeightFormat]
Case = tuple[Matcher, WeightFormat]

_SKIPPED = ("modules_to_not_convert", "ignored_layers")
_SPELLINGS = {"compressed_tensors": "compressed-tensors", "auto_round": "auto-round", "autoround": "auto-round"}


def method_of(settings: ConfigKeys) -> str | None:
    """The quant_method, without the name of a kernel or format that some tools append."""
    if not settings.values:
        return None
    method = str(settings.get("quant_method", "modelopt" if "quant_algo" in settings else "")).strip().lower()
    method = "modelopt" if method.startswith("modelopt") else _SPELLINGS.get(method, method.removesuffix("_marlin"))
    if method not in _RULES:
        raise settings.error(
            f"quant_method is {method!r}; moeplan reads {', '.join(_RULES)}. "
            "Use such a checkpoint, or the unquantized model with --expert-dtype."
        )
    return method


def rule_of(settings: ConfigKeys) -> Rule:
    method = method_of(settings)
    return _RULES[method](settings) if method else _always(BF16)


def modelopt(settings: ConfigKeys, unlisted: Rule = lambda module: BF16) -> Rule:
    if str(settings.get("quant_algo")).upper() != "MIXED_PRECISION":
        excluded = listed_under(settings, "ignore", "exclude_modules")
        return _first([(excluded, BF16)], _always(formats.modelopt(settings)))
    layers = settings.section("quantized_layers")
    if not layers.values:
        raise settings.error(
            "quant_algo is MIXED_PRECISION, but quantized_layers is missing. Use the whole file, "
            'or for W4AFP8 give config.json a quantization_config of {"quant_method": "w4afp8"}.'
        )
    return _first(_by_format(layers, lambda name: formats.modelopt(layers.section(name))), unlisted)


def _always(weights: WeightFormat) -> Rule:
    return lambda module: weights


def _first(cases: Iterable[Case], otherwise: Rule) -> Rule:
    listed = list(cases)
    return lambda module: next((weights for matches, weights in listed if matches(module)), None) or otherwise(module)


def _by_format(table: ConfigKeys, read: Callable[[str], WeightFormat]) -> list[Case]:
    """A table may name every expert, so the names of one format share a matcher."""
    names: dict[WeightFormat, list[str]] = {}
    for name in table.values:
        names.setdefault(read(name), []).append(name)
    return [(matcher(patterns, table), weights) for weights, patterns in names.items()]


def _layers(settings: ConfigKeys, others: WeightFormat, experts: WeightFormat | None = None) -> Rule:
    """A rule that quantizes every module but the head and those that are skipped."""
    cases = [(is_head, BF16), (listed_under(settings, *_SKIPPED), BF16), (is_routed, experts or others)]
    return _first(cases, _always(others))


def _w4afp8(settings: ConfigKeys) -> Rule:
    experts = formats.integers(settings, 4, settings.limit("group_size", default=128), activations="fp8")
    return _layers(settings, formats.BLOCK_FP8, experts)


def _gptq(settings: ConfigKeys) -> Rule:
    """The rule of GPTQ, AWQ or AutoRound. Their lists of modules hold any part of a name."""

    def overridden(table: ConfigKeys, name: str) -> WeightFormat:
        return formats.gptq(ConfigKeys(settings.values | table.section(name).values, table.where))

    def containing(parts: list[str]) -> Matcher:
        return lambda module: any(part in name for name in module for part in parts)

    dynamic = settings.section("dynamic")
    extra = settings.section("extra_config")
    usual = formats.gptq(settings)
    skipped = [str(part) for key in _SKIPPED for part in settings.items(key)]
    cases = [(containing(skipped), BF16), (listed_under(settings, *_SKIPPED), BF16)]
    cases.append((is_head, usual if settings.flag("lm_head") else BF16))
    for pattern in dynamic.values:
        matches = matcher([f"re:{pattern.removeprefix('-:').removeprefix('+:')}"], dynamic)
        cases.append((matches, BF16 if pattern.startswith("-:") else overridden(dynamic, pattern)))
    as_regexes = {f"re:{name}" if "*" in name else name: value for name, value in extra.values.items()}
    extra = ConfigKeys(as_regexes, extra.where)
    cases += _by_format(extra, lambda name: overridden(extra, name))
    rows = [row if isinstance(row, list) else [row] for row in settings.items("modules_in_block_to_quantize")]
    chosen = [str(name) for row in rows for name in row]
    if chosen:
        return _first([*cases, (containing(chosen), usual)], _always(BF16))
    return _first(cases, _always(usual))


def _compressed_tensors(settings: ConfigKeys) -> Rule:
    groups = settings.section("config_groups")
    if not groups.values and "kv_cache_scheme" not in settings:
        raise settings.error("config_groups is missing. Use the checkpoint's whole config.json.")
    cases = [(listed_under(settings, "ignore"), BF16)]
    rest = BF16
    for group in map(groups.section, groups.values):
        weights = formats.compressed_tensors(group)
        cases.append((listed_under(group, "targets"), weights))
        if "Linear" in (group.items("targets") or ["Linear"]):
            rest = weights
    return _first(cases, _always(rest))


def _quark(settings: ConfigKeys) -> Rule:
    if "global_quant_config" not in settings:
        raise settings.error("global_quant_config is missing. Use the checkpoint's whole config.json.")
    named = settings.section("layer_quant_config")
    typed = settings.section("layer_type_quant_config")
    rest = typed.section("Linear") if "Linear" in typed else settings.section("global_quant_config")
    cases = _by_format(named, lambda name: formats.quark(named.section(name)))
    return _first([(listed_under(settings, "exclude"), BF16), *cases], _always(formats.quark(rest)))


_RULES: dict[str, Callable[[ConfigKeys], Rule]] = {
    "fp8": lambda settings: _layers(settings, formats.blocks(settings, "weight_block_size")),
    "fbgemm_fp8": lambda settings: _layers(settings, formats.CHANNEL_FP8),
    "w8a8_fp8": lambda settings: _layers(settings, formats.CHANNEL_FP8),
    "w8a8_int8": lambda settings: _layers(settings, formats.CHANNEL_FP8._replace(dtype="int8")),
    "blockwise_int8": lambda settings: _layers(
        settings, formats.blocks(settings, "weight_block_size")._replace(dtype="int8")
    ),
    "mxfp8": lambda settings: _layers(settings, formats.MXFP8),
    "mxfp4": lambda settings: _first([(is_routed, formats.MXFP4)], _always(BF16)),
    "w4afp8": _w4afp8,
    "awq": _gptq,
    "gptq": _gptq,
    "auto-round": _gptq,
    "compressed-tensors": _compressed_tensors,
    "quark": _quark,
    "modelopt": modelopt,
}
