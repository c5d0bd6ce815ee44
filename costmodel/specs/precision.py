"""How a checkpoint stores each part of a model."""

from typing import Literal, NamedTuple, Self, get_args

from pydantic import PositiveFloat, PositiveInt

from costmodel.specs.base import Spec
from costmodel.specs.dtypes import USUAL_FORMATS, MathDtype, WeightDtype, WeightFormat

WeightPart = Literal["experts", "shared", "attention", "attention_output", "head"]
PARTS: tuple[WeightPart, ...] = get_args(WeightPart)
_USUAL_METHODS = {"fp8": "fp8", "nvfp4": "modelopt", "mxfp4": "mxfp4", "int4": "compressed-tensors", "int8": "gptq"}


class Formats(NamedTuple):
    experts: WeightFormat
    shared: WeightFormat
    attention: WeightFormat
    attention_output: WeightFormat
    head: WeightFormat


class Scheme(Spec):
    """The rest of a part's WeightFormat, where it is not the usual one of its dtype."""

    part: WeightPart
    block: PositiveInt
    bytes: PositiveFloat
    activations: MathDtype


class Precision(Spec):
    """The format of each part's weights. Embedding and router are always BF16."""

    experts: WeightDtype = "bf16"
    shared: WeightDtype = "bf16"  # shared experts and dense layers
    attention: WeightDtype = "bf16"
    attention_output: WeightDtype = "bf16"
    head: WeightDtype = "bf16"
    schemes: tuple[Scheme, ...] = ()
    method: str | None = None  # the checkpoint's quant_method, where it is not the usual one of its experts' dtype
    act_order: bool = False  # GPTQ's desc_act
    float16: bool = False  # what it leaves unquantized is FP16, not BF16

    @classmethod
    def of(cls, formats: Formats, method: str | None, **flags: bool) -> Self:
        parts = dict(zip(PARTS, formats, strict=True))
        schemes = tuple(
            Scheme(part=part, block=weights.block, bytes=weights.bytes, activations=weights.activations)
            for part, weights in parts.items()
            if weights != USUAL_FORMATS[weights.dtype]
        )
        unusual = method if method != _USUAL_METHODS.get(formats.experts.dtype, method) else None
        dtypes = {part: weights.dtype for part, weights in parts.items()}
        return cls(**dtypes, schemes=schemes, method=unusual, **flags)

    @property
    def formats(self) -> Formats:
        parts = {part: USUAL_FORMATS[getattr(self, part)] for part in PARTS}
        for scheme in self.schemes:
            parts[scheme.part] = WeightFormat(parts[scheme.part].dtype, scheme.block, scheme.bytes, scheme.activations)
        return Formats(*parts.values())

    @property
    def quant_method(self) -> str | None:
        return self.method or _USUAL_METHODS.get(self.experts)

    @property
    def tags(self) -> list[str | None]:
        """What an engine's table may ask of the experts' quantization."""
        weight_only = self.experts != "bf16" and self.formats.experts.activations == "bf16"
        tags = [self.quant_method]
        if weight_only:
            tags.append("weight_only")
        if self.act_order:
            tags.append("act_order")
        return tags

    def with_experts(self, dtype: WeightDtype | None) -> Self:
        """Another checkpoint of the model. FP8 and BF16 ones hold every linear layer so; others, only the experts."""
        if dtype is None or dtype == self.experts:
            return self
        changed = PARTS[:-1] if dtype in ("fp8", "bf16") else PARTS[:1]
        kept = tuple(scheme for scheme in self.schemes if scheme.part not in changed)
        return self.replace(**dict.fromkeys(changed, dtype), schemes=kept, method=None, act_order=False, float16=False)
