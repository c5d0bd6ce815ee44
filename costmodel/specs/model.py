"""The shape of a Mixture-of-Experts model, and the counts that follow from it."""

from typing import Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from costmodel.arrays import Values
from costmodel.errors import InputError
from costmodel.limits import MAX_EXPERTS, MAX_LAYERS
from costmodel.specs.attention import Attention, Gqa, Mla
from costmodel.specs.base import Spec
from costmodel.specs.dtypes import KvDtype
from costmodel.specs.precision import Precision


class Model(Spec):
    name: str
    hf_ids: tuple[str, ...] = ()  # the first is what launch files load
    aliases: tuple[str, ...] = ()
    caveat: str | None = None  # shown with every result, such as that the shape is known second-hand
    family: str  # the layer implementation in engines; their profiles say what each family can do
    multimodal: bool = False  # the checkpoint also has a vision tower
    vision_params: NonNegativeInt = 0  # engines load them in BF16, though only text is modelled

    hidden: PositiveInt
    vocab: PositiveInt
    tied_embeddings: bool = False
    max_context: PositiveInt | None = None
    attention: tuple[Attention, ...] = Field(min_length=1)

    dense_layer_ids: tuple[NonNegativeInt, ...] = ()
    dense_width: NonNegativeInt = 0
    experts: PositiveInt = Field(le=MAX_EXPERTS)
    top_k: PositiveInt
    expert_width: PositiveInt
    shared_width: NonNegativeInt = 0
    groups: PositiveInt = 1
    groups_per_token: PositiveInt = 1

    mtp_layers: NonNegativeInt = 0
    draft_model: str | None = None  # an EAGLE-style head's checkpoint; it counts as one MTP layer, without experts
    drafts_in_parallel: bool = False  # one pass of the draft layers yields every draft token
    acceptance: tuple[float, ...] = ()  # per draft position, where the publisher reports it; the last one repeats
    prefill_layers: PositiveInt | None = None  # where a prompt runs only an encoder; the rest replay one window

    precision: Precision = Precision()
    kv_dtype: KvDtype | None = None  # set only if the checkpoint names one

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.layers > MAX_LAYERS:
            raise ValueError(f"{self.layers:,} layers are past the limit of {MAX_LAYERS:,}.")
        if self.top_k > self.experts:
            raise ValueError(f"a token cannot use {self.top_k} of {self.experts} experts.")
        if self.experts % self.groups or self.groups_per_token > self.groups:
            raise ValueError(f"{self.experts} experts do not form {self.groups_per_token} of {self.groups} groups.")
        if not self.moe_layer_ids:
            raise ValueError("no layer has experts; moeplan plans Mixture-of-Experts models only.")
        return self

    def with_draft_model(self, checkpoint: str | None) -> Self:
        if checkpoint and self.mtp_layers:
            raise InputError(f"{self.name} drafts with its own MTP layer. Drop --draft-model.")
        return self.replace(mtp_layers=1, draft_model=checkpoint) if checkpoint else self

    @property
    def layers(self) -> int:
        return sum(attention.layers for attention in self.attention)

    @property
    def attention_kinds(self) -> list[str]:
        def kind(a: Attention) -> str:
            if isinstance(a, Gqa) and a.window:
                return "sliding"
            return "sparse" if isinstance(a, Mla) and a.top_k else a.kind

        return sorted({kind(a) for a in self.attention})

    @property
    def moe_layer_ids(self) -> list[int]:
        return sorted(set(range(self.layers)) - set(self.dense_layer_ids))

    @property
    def moe_layers(self) -> int:
        return self.layers - len(self.dense_layer_ids)

    @property
    def expert_params(self) -> int:
        return 3 * self.hidden * self.expert_width

    @property
    def total_params(self) -> int:
        """Parameters of the text model without MTP, ignoring norms and biases."""
        return self._params(self.experts)

    @property
    def active_params(self) -> int:
        """The parameters that one token uses, embedding and head included."""
        return self._params(self.top_k)

    def _params(self, routed: int) -> int:
        attention = sum(a.layers * a.params(self.hidden) for a in self.attention)
        dense = len(self.dense_layer_ids) * 3 * self.hidden * self.dense_width
        moe = routed * self.expert_params + self.hidden * (3 * self.shared_width + self.experts)
        return attention + dense + self.moe_layers * moe + (2 - self.tied_embeddings) * self.vocab * self.hidden

    def kv_bytes_per_token(self, dtype: KvDtype) -> float:
        """The part of the cache that grows with the context."""
        return float(sum(a.layers * a.cache(dtype).per_token for a in self.attention))

    def kv_bytes(self, context: Values, dtype: KvDtype, tp: Values = 1, cp: Values = 1) -> Values:
        """One request's cache on one GPU of an attention group of `tp`, of which `cp` share its tokens."""
        whole = sum(a.layers * a.cache(dtype, tp).bytes(context) for a in self.attention)
        copied = sum(a.layers * a.key_bytes(dtype) for a in self.attention if isinstance(a, Mla)) * context
        return whole / cp + copied * (1 - 1 / cp)
