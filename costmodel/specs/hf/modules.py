"""The names of a checkpoint's weight matrices, and the patterns that quantizers pick them by."""

import fnmatch
import re
from collections.abc import Callable, Sequence

from costmodel.specs.hf.keys import ConfigKeys

Module = Sequence[str]  # one weight matrix, under every name that a checkpoint may give it
Matcher = Callable[[Module], bool]

# No name has "gate" in it, which patterns use for the router.
HEAD = ("lm_head", "language_model.lm_head", "thinker.lm_head")
EXPERT = (
    *("mlp.experts.0.up_proj", "mlp.experts.down_proj", "block_sparse_moe.experts.0.w1", "moe.up_proj"),
    *("feed_forward.experts.0.up_proj", "ffn.experts.0.w1", "ffn.experts.mlp.w1"),
)
SHARED = (
    *("mlp.shared_experts.up_proj", "mlp.shared_expert.up_proj", "mlp.shared_mlp.up_proj", "share_expert.up_proj"),
    *("feed_forward.shared_expert.up_proj", "ffn.shared_experts.w1"),
)
DENSE = ("mlp.up_proj", "feed_forward.up_proj")
EXPERT_PARALLEL_TO_DENSE = ("experts.0.up_proj", "experts.down_proj", "moe.experts.0.up_proj")
QUERY = ("self_attn.q_proj", "self_attn.q_b_proj", "self_attn.qkv_proj", "attn.wq_b", "attention.query_key_value")
OUTPUT = ("self_attn.o_proj", "attn.wo_b", "attention.dense")
LINEAR_INPUT = ("linear_attn.in_proj_qkv", "linear_attn.in_proj_qkvz")
LINEAR_OUTPUT = ("linear_attn.out_proj",)
_PREFIXES = ("model", "language_model.model", "model.language_model", "thinker.model")


def in_layer(layer: int, names: Module) -> Module:
    return [f"{prefix}.layers.{layer}.{name}" for prefix in _PREFIXES for name in names]


def is_head(module: Module) -> bool:
    return module == HEAD


def is_routed(module: Module) -> bool:
    return ".experts." in module[0]


def listed_under(settings: ConfigKeys, *keys: str) -> Matcher:
    return matcher([str(pattern) for key in keys for pattern in settings.items(key)], settings)


def matcher(patterns: Sequence[str], settings: ConfigKeys) -> Matcher:
    """Tests a module against names, globs, and regexes that start with `re:`. A name covers all that is under it."""
    names = {pattern.strip(".") for pattern in patterns}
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
