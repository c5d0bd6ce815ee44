"""Whether the caches of a prefill pool reach a decode pool."""

import math

from constraints.check import Check, forbid
from costmodel.arrays import Condition, Values
from costmodel.candidates import Candidates
from costmodel.specs import Gqa
from costmodel.support import Supports, supports
from costmodel.system import System


def pairing_fault(prefill: System, decode: System) -> str | None:
    """Why the caches of one kind of GPU would not reach the other."""
    engine = decode.engine
    route = f"from {prefill.gpu.name} to {decode.gpu.name}"
    if not engine.pairs_generations and prefill.kernels.tags != decode.kernels.tags:
        return (
            f"{engine.name} sends no KV cache {route}, since their attention backends differ. "
            "Give a --prefill-gpu of the same generation, or plan with another engine."
        )
    if prefill.vendor != decode.vendor and not decode.allow_unconfirmed:
        return f"nothing confirms that {engine.name} sends a KV cache {route}; --allow-unconfirmed plans it anyway."
    return None


def pairing_checks(prefill: System, p: Candidates, decode: System, d: Candidates) -> list[Check]:
    """Whether a prefill layout's cache reaches a decode layout. One side may be many candidates."""
    sender, receiver = supports(prefill, p), supports(decode, d)
    rules: list[tuple[Supports, str, Condition]] = [
        (sender, "no_drafts", d.draft_tokens > 0),
        (receiver, "no_prefill_pipeline", p.pp > 1),
        (receiver, "no_prefill_cp", p.cp > 1),
        (receiver, "no_other_stages", p.pp != d.pp),
    ]
    return _rule_checks(decode, rules)


def attention_tp_checks(prefill: System, p: Candidates, decode_tp: Values) -> list[Check]:
    """Whether prefill layouts can send to a decode layout with this attention TP."""
    sender = supports(prefill, p)
    differs = p.attention_tp != decode_tp
    kv_heads = min((a.kv_heads for a in prefill.model.attention if isinstance(a, Gqa)), default=math.inf)
    rules: list[tuple[Supports, str, Condition]] = [
        (sender, "no_other_tp", differs),
        (sender, "stages_other_tp", differs & (not prefill.unequal_tp)),
        (sender, "no_smaller_tp_from_copies", (p.attention_tp > kv_heads) & (p.attention_tp > decode_tp)),
    ]
    return _rule_checks(prefill, rules)


def _rule_checks(system: System, rules: list[tuple[Supports, str, Condition]]) -> list[Check]:
    """Each rule is a key of the engine's table, with the candidates that it bars."""
    return [
        forbid("pairing", broken & (table.of == number), f"{system.engine.name} {text}")
        for table, rule, broken in rules
        for number, support in enumerate(table.distinct)
        if (text := getattr(support, rule))
    ]
