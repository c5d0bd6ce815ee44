"""The kinds of attention: their shapes, parameters and caches. Each spec stands for `layers` equal layers."""

from typing import Annotated, Literal, NamedTuple

import numpy as np
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from costmodel.arrays import Values
from costmodel.specs.base import Spec
from costmodel.specs.dtypes import KV_BYTES, KvDtype


class Cache(NamedTuple):
    """What one layer stores for one request on one GPU. Fields are arrays where the attention TP is."""

    per_token: Values = 0.0  # bytes for every token of the context
    window: int = 0
    per_window_token: Values = 0.0  # bytes for each of the last `window` tokens
    state: Values = 0.0  # bytes whatever the context

    def bytes(self, context: Values) -> Values:
        return self.per_token * context + self.per_window_token * np.minimum(context, self.window) + self.state


class Indexer(Spec):
    """Scores the whole context so that sparse attention can read only the best entries."""

    heads: PositiveInt
    head_dim: PositiveInt

    def params(self, hidden: int, q_rank: int) -> int:
        return q_rank * self.heads * self.head_dim + hidden * self.heads


class Gqa(Spec):
    """Grouped-query attention; with `window`, sliding or chunked."""

    kind: Literal["gqa"] = "gqa"
    layers: PositiveInt
    heads: PositiveInt
    kv_heads: PositiveInt
    head_dim: PositiveInt
    window: PositiveInt | None = None
    gated: bool = False
    v_dim: PositiveInt | None = None  # None if it equals head_dim
    keys_are_values: bool = False  # one projection gives both; engines load it twice, and cache both

    @property
    def pair_dim(self) -> int:
        """The width of a key and its value together."""
        return self.head_dim + (self.v_dim or self.head_dim)

    @property
    def output_width(self) -> int:
        return self.heads * (self.v_dim or self.head_dim)

    def params(self, hidden: int) -> int:
        stored = self.kv_heads * (self.head_dim if self.keys_are_values else self.pair_dim)
        return hidden * ((1 + self.gated) * self.heads * self.head_dim + stored + self.output_width)

    def cache(self, dtype: KvDtype, tp: Values = 1) -> Cache:
        entry = np.maximum(1, self.kv_heads / tp) * self.pair_dim * KV_BYTES[dtype]
        return Cache(window=self.window, per_window_token=entry) if self.window else Cache(entry)


class Mla(Spec):
    """Multi-head latent attention; with `top_k`, sparse. A sparse layer without an indexer reuses another's picks."""

    kind: Literal["mla"] = "mla"
    layers: PositiveInt
    heads: PositiveInt
    q_rank: PositiveInt | None
    kv_rank: PositiveInt
    nope_dim: PositiveInt
    rope_dim: NonNegativeInt
    v_dim: PositiveInt
    top_k: PositiveInt | None = None
    indexer: Indexer | None = None

    @property
    def output_width(self) -> int:
        return self.heads * self.v_dim

    def params(self, hidden: int) -> int:
        query = self.heads * (self.nope_dim + self.rope_dim)
        total = (hidden + query) * self.q_rank if self.q_rank else hidden * query
        total += hidden * (self.kv_rank + self.rope_dim) + self.kv_rank * self.heads * (self.nope_dim + self.v_dim)
        if self.indexer:
            total += self.indexer.params(hidden, self.q_rank or hidden) + hidden * self.indexer.head_dim
        return total + self.output_width * hidden

    def entry_bytes(self, dtype: KvDtype) -> float:
        if self.top_k and dtype == "fp8":  # FlashMLA's layout: a scale per 128 values, and RoPE kept in BF16
            return self.kv_rank * (1 + 4 / 128) + 2 * self.rope_dim
        return (self.kv_rank + self.rope_dim) * KV_BYTES[dtype]

    def key_bytes(self, dtype: KvDtype) -> float:
        """An indexer key is FP8 with one scale, whatever the cache's dtype."""
        return self.indexer.head_dim + 4 if self.indexer else 0

    def cache(self, dtype: KvDtype, tp: Values = 1) -> Cache:
        return Cache(self.entry_bytes(dtype) + self.key_bytes(dtype))


class Compressed(Spec):
    """DeepSeek-V4's attention: a window of recent tokens, plus one entry per `ratio` older ones (0: none)."""

    kind: Literal["compressed"] = "compressed"
    layers: PositiveInt
    heads: PositiveInt
    head_dim: PositiveInt
    rope_dim: NonNegativeInt = 64
    q_rank: PositiveInt
    o_rank: PositiveInt
    o_groups: PositiveInt
    window: PositiveInt
    ratio: NonNegativeFloat
    top_k: PositiveInt | None = None
    indexer: Indexer | None = None
    streams: PositiveInt = 1  # residual streams that hyper-connections mix
    shares_cache: bool = False  # reads the entries of another layer, and stores only its window
    cache_dtype: KvDtype | None = None  # set only if the model fixes it

    @property
    def output_width(self) -> int:
        return self.o_groups * self.o_rank

    def compressor_width(self) -> int:
        """Outputs of the projections that make entries and indexer keys; indexed layers overlap two windows."""
        if not self.ratio or self.shares_cache:
            return 0
        return 4 * (self.head_dim + self.indexer.head_dim) if self.indexer else 2 * self.head_dim

    def mixer_params(self, hidden: int) -> int:
        """Parameters of the hyper-connections, before attention and before the experts."""
        return 2 * (2 + self.streams) * self.streams**2 * hidden

    def params(self, hidden: int) -> int:
        width = self.heads * self.head_dim
        total = (hidden + width) * self.q_rank + hidden * self.head_dim + (width + self.o_groups * hidden) * self.o_rank
        total += self.mixer_params(hidden) + hidden * self.compressor_width()
        return total + (self.indexer.params(hidden, self.q_rank) if self.indexer else 0)

    def entry_bytes(self, dtype: KvDtype) -> float:
        dtype = self.cache_dtype or dtype
        return self._fp8_entry_bytes if dtype == "fp8" else self.head_dim * KV_BYTES[dtype]

    @property
    def _fp8_entry_bytes(self) -> int:
        """RoPE is kept in BF16, and there are eight bytes of scales."""
        return self.head_dim + self.rope_dim + 8

    def key_bytes(self, dtype: KvDtype) -> float:
        if not self.indexer:
            return 0
        width = self.indexer.head_dim
        return {"bf16": 2 * width, "fp8": width + 4, "fp4": width / 2 + 4}[self.cache_dtype or dtype]

    def cache(self, dtype: KvDtype, tp: Values = 1) -> Cache:
        """The window is kept in at least FP8."""
        entry = self.entry_bytes(dtype)
        stores = self.ratio and not self.shares_cache
        per_token = (entry + self.key_bytes(dtype)) / self.ratio if stores else 0.0
        return Cache(per_token, self.window, max(entry, self._fp8_entry_bytes))


class Linear(Spec):
    """Gated DeltaNet: a state of fixed size in place of a cache."""

    kind: Literal["linear"] = "linear"
    layers: PositiveInt
    key_heads: PositiveInt
    key_dim: PositiveInt
    value_heads: PositiveInt
    value_dim: PositiveInt
    conv_width: PositiveInt
    state_element_bytes: Literal[2, 4] = 4

    @property
    def conv_channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def input_width(self) -> int:
        return self.conv_channels + self.value_heads * (self.value_dim + 2)

    @property
    def output_width(self) -> int:
        return self.value_heads * self.value_dim

    def params(self, hidden: int) -> int:
        return hidden * (self.input_width + self.output_width) + self.conv_channels * self.conv_width

    def cache(self, dtype: KvDtype, tp: Values = 1) -> Cache:
        recurrent = self.value_heads * self.value_dim * self.key_dim * self.state_element_bytes
        return Cache(state=(recurrent + self.conv_channels * (self.conv_width - 1) * 2) / tp)


Attention = Annotated[Gqa | Mla | Compressed | Linear, Field(discriminator="kind")]
