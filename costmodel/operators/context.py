"""What context parallelism sends between the GPUs of an attention rank, in each layer."""

import numpy as np

from costmodel.kernel_time import Op
from costmodel.operators.collectives import all_gather
from costmodel.specs import Attention, Gqa, Mla
from costmodel.work import Work


def context_exchange(w: Work, a: Attention) -> list[Op]:
    c = w.c
    if not np.any(c.cp > 1):
        return []
    cache = a.cache(w.system.kv_dtype, c.attention_tp)
    span = c.rank_gpus
    entry_bytes = cache.per_token + cache.per_window_token
    if w.system.role.sends_cache:
        return [all_gather(w, "KV all-gather", w.tokens * entry_bytes, c.cp, span)]
    if w.prefill:  # each chunk needs the whole prefix again
        return [all_gather(w, "KV all-gather", w.requests * w.context * entry_bytes / c.cp, c.cp, span)]
    if not isinstance(a, Gqa | Mla):
        return []
    query, value = (a.kv_rank + a.rope_dim, a.kv_rank) if isinstance(a, Mla) else (a.head_dim, a.head_dim)
    heads = w.tokens * a.heads / c.attention_tp
    return [
        all_gather(w, "query all-gather", heads * 2 * query, c.cp, span),
        all_gather(w, "partial outputs", heads * (2 * value + 4), c.cp, span),  # BF16, with an FP32 log-sum-exp
    ]
