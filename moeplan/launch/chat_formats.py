"""How each checkpoint writes tool calls and reasoning, and what each engine calls the parsers for that."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from costmodel.specs import Model

ENGINES = "sglang", "vllm", "trtllm", "dynamo"  # Dynamo parses in its frontend, whatever the engine
KIMI_VOCAB = 163_840
GLM5_VOCAB = 154_880
QWEN35_VOCAB = 248_320
MISTRAL_VOCAB = 131_072


class Parsers(NamedTuple):
    tools: str | None = None
    reasoning: str | None = None


class ChatFormat(NamedTuple):
    family: str  # a pattern
    tools: Mapping[str, str | None] = {}  # by engine
    reasoning: Mapping[str, str | None] = {}
    # What tells it from the family's other formats:
    vocab: int | None = None
    attention: str | None = None
    multimodal: bool = False
    name: str | None = None  # a pattern, found in the checkpoint's id or path

    def parsers(self, engine: str) -> Parsers:
        return Parsers(self.tools.get(engine), self.reasoning.get(engine))

    @property
    def has_custom_tokenizer(self) -> bool:
        """Whether the tokenizer is code in the checkpoint, with a tiktoken.model and no tokenizer.json, as Kimi's."""
        return self.vocab == KIMI_VOCAB

    def fits(self, model: Model, name: str) -> bool:
        return bool(
            re.fullmatch(self.family, model.family)
            and self.vocab in (None, model.vocab)
            and self.attention in (None, *model.attention_kinds)
            and (model.multimodal or not self.multimodal)
            and re.search(self.name or "", name, re.IGNORECASE)
        )


def _names(*names: str | None) -> dict[str, str | None]:
    return dict(zip(ENGINES, names, strict=True))


_KIMI_TOOLS = _names("kimi_k2", "kimi_k2", "kimi_k2", "kimi_k2")
_V3_TOOLS = _names("deepseekv3", "deepseek_v3", "deepseek_v3", "deepseek_v3")
_V4_TOOLS = _names("deepseekv4", "deepseek_v4", "deepseek_v4", "deepseek_v4")
_QWEN_TOOLS = _names("qwen", "hermes", "qwen3", "hermes")
_QWEN_CODER_TOOLS = _names("qwen3_coder", "qwen3_coder", "qwen3_coder", "qwen3_coder")
_QWEN_REASONING = _names("qwen3", "qwen3", "qwen3", "qwen3")

# The first that fits applies. A checkpoint that never reasons gets no parser for it, which could take its whole answer.
FORMATS = (
    ChatFormat(
        "deepseek", _KIMI_TOOLS, _names("kimi_k2", "kimi_k2", "kimi_k25", "kimi_k25"), vocab=KIMI_VOCAB, multimodal=True
    ),
    ChatFormat(
        "deepseek", _KIMI_TOOLS, _names("kimi_k2", "kimi_k2", "kimi_k2", "kimi_k2"), vocab=KIMI_VOCAB, name="thinking"
    ),
    ChatFormat("deepseek", _KIMI_TOOLS, vocab=KIMI_VOCAB),
    ChatFormat("deepseek", _names("mistral", "mistral", None, "mistral"), vocab=MISTRAL_VOCAB),
    ChatFormat(
        "deepseek|deepseek-shared-index",
        _names("glm47", "glm47", "glm47", "glm47"),
        _names("glm45", "glm45", "glm_moe_dsa", "glm45"),
        vocab=GLM5_VOCAB,
    ),
    ChatFormat(
        "deepseek",
        _names("deepseekv31", "deepseek_v31", "deepseek_v31", "deepseek_v3_1"),
        _names("deepseek-v3", "deepseek_v3", "deepseek-r1", "deepseek_v3_1"),
        name=r"v3[._]1|v3[._]2-exp",
    ),
    ChatFormat(
        "deepseek",
        _names("deepseekv32", "deepseek_v32", "deepseek_v32", "deepseek_v3_2"),
        _names("deepseek-v3", "deepseek_v3", "deepseek-r1", "deepseek_v3_2"),
        attention="sparse",
    ),
    ChatFormat(
        "deepseek", _V3_TOOLS, _names("deepseek-r1", "deepseek_r1", "deepseek-r1", "deepseek_r1"), name=r"deepseek.r1"
    ),
    ChatFormat("deepseek", _V3_TOOLS),
    ChatFormat(
        "deepseek-v4",
        _names("deepseekv41", "deepseek_v41", "deepseek_v41", "deepseek_v41"),
        _names("deepseek-v41", "deepseek_v41", "deepseek_v41", "deepseek_v41"),
        name=r"v4[._]1",
    ),
    ChatFormat("deepseek-v4", _V4_TOOLS, _names("deepseek-v4", "deepseek_v4", "deepseek_v4", "deepseek_v4")),
    ChatFormat(
        "glm4", _names("glm47", "glm47", "glm47", "glm47"), _names("glm45", "glm45", None, "glm45"), name=r"4[._]7"
    ),
    ChatFormat("glm4", _names("glm", "glm45", "glm4", "glm45"), _names("glm45", "glm45", None, "glm45")),
    ChatFormat(
        "gpt-oss", _names("gpt-oss", "openai", None, "harmony"), _names("gpt-oss", "openai_gptoss", None, "gpt_oss")
    ),
    ChatFormat(
        "minimax",
        _names("minimax-m2", "minimax_m2", "minimax_m2", "minimax_m2"),
        _names("minimax", "minimax_m2", None, "minimax_m2"),
    ),
    ChatFormat("qwen3-hybrid", _QWEN_CODER_TOOLS, _QWEN_REASONING, vocab=QWEN35_VOCAB),
    ChatFormat("qwen3|qwen3-hybrid", _QWEN_CODER_TOOLS, name="coder"),
    ChatFormat(
        "qwen3|qwen3-hybrid",
        _QWEN_TOOLS,
        _names("qwen3-thinking", "deepseek_r1", "deepseek-r1", "deepseek_r1"),  # its template opens the <think>
        name="thinking",
    ),
    ChatFormat("qwen3", _QWEN_TOOLS, name="instruct"),
    ChatFormat("qwen3", _QWEN_TOOLS, _QWEN_REASONING),
    ChatFormat("qwen3-hybrid", _QWEN_TOOLS),
)
UNKNOWN = ChatFormat("")


def chat_format(model: Model, names: Sequence[str]) -> ChatFormat:
    """The format that the first of the checkpoint's names points to, or else the one that its shape fits."""
    found = [next((row for row in FORMATS if row.fits(model, name)), UNKNOWN) for name in names]
    return next((row for row in found if row.name), found[0])
