"""What the engines' readers share."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from costmodel.errors import InputError
from costmodel.limits import MAX_INSTANCE_GPUS
from costmodel.roles import ROLES, Phase
from costmodel.specs import Gpu, KvDtype, LibraryName, WeightDtype
from moeplan.launch.engines.flags import Flag
from moeplan.launch.reading.line import Line
from moeplan.launch.reading.running import Settings

Edits = dict[Flag, Any]  # None removes a flag
Step = tuple[str, Edits]  # the names of some settings, and the flags that give them
LAYOUT = "gpus ep attention_tp pp cp"
# Keys that change no speed, in any engine.
HARMLESS = (
    r"(.*-)?(host|hostname|ports?|addr|address|endpoint|parser|parser-plugin|template|timeout|seed|key|revision)"
    r"|(.*-)?(log|logs|logging|metrics|ssl|otlp|trace|traces|cors|uvicorn|watchdog|timeout)(-.*)?|(allowed|bucket|dyn)-.*"
    r"|dtype|trust-.*|(.*-)?chat-template-.*|download-dir|load-format|model-loader-extra-config|weight-loader-.*|hf-token"
    r"|tokenizer(-path|-mode)?|root-path|uds|middleware|namespace|kv-events-config|publish-.*|stream-interval"
    r"|(.*-)?generation-config|skip-server-warmup|enable-auto-tool-choice|tool-server|show-time-cost|mem-frac(tion)?"
)
_EXPERT_DTYPES: dict[str, WeightDtype] = {
    r"(w8a8_|modelopt_|ptpc_)?fp8": "fp8",
    r"modelopt_fp4|nvfp4": "nvfp4",
    r"mxfp4": "mxfp4",
    r"(awq|gptq)(_marlin)?|moe_wna16|w4afp8": "int4",
    r"(w8a8|experts)_int8": "int8",
}


class Dialect(ABC):
    table: ClassVar[type[Flag]]
    accepted: ClassVar[str]  # keys that change no speed, or that `export` derives from the settings

    def __init__(self, line: Line, gpu: Gpu) -> None:
        self.line = line
        self.gpu = gpu

    @abstractmethod
    def role(self) -> Phase | None:
        """The role that its flags give, if any."""

    def transfers(self) -> bool:
        """Whether it is set up to send or receive caches, in a role that its flags may not say."""
        return False

    def likely_role(self) -> Phase | None:
        return None

    def is_follower(self) -> bool:
        """Whether it runs on a node other than its instance's first."""
        return False

    def replicas(self) -> int:
        """How many instances the line starts."""
        return 1

    @abstractmethod
    def _read(self, phase: Phase) -> dict[str, Any]: ...

    @abstractmethod
    def steps(self, wanted: Settings, version: str | None, experts: int | None) -> Iterator[Step]: ...

    @abstractmethod
    def buffers(self, wanted: Settings, changed: set[str]) -> Edits:
        """What must grow to hold a step, once the line gives the wanted settings."""

    def settings(self, phase: Phase) -> Settings:
        read = self._read(phase)
        role = ROLES[phase]
        if read["gpus"] > MAX_INSTANCE_GPUS:
            raise InputError(f"{self.line.where}: its sizes come to over {MAX_INSTANCE_GPUS:,} GPUs. Correct them.")
        if not role.decodes:
            read |= {"batch_per_gpu": None, "cuda_graphs": True}
        if not role.prefills:
            read["tokens_per_gpu"] = None
        return Settings(phase=phase, **read)

    def _divided(self, whole: int, part: int, flag: Flag) -> int:
        if whole % part:
            raise InputError(
                f"{self.line.where}: {self.line.name(flag)} does not divide the {whole} GPUs that it splits, so the "
                "engine would not start. Correct the sizes."
            )
        return whole // part

    def _kv_dtype(self, flag: Flag) -> KvDtype | None:
        text = self.line.text(flag)
        kinds: dict[str, KvDtype] = {"fp8": "fp8", "fp4": "fp4", "16": "bf16", "int8": "fp8", "int4": "fp4"}
        found = next((dtype for part, dtype in kinds.items() if part in text), None)
        if text.startswith("int") or (not found and text not in ("", "auto")):
            self.line.note(f"moeplan does not know this {self.line.name(flag)}, and took it as {found or 'auto'}.")
        return found

    def _expert_dtype(self, flag: Flag) -> WeightDtype | None:
        text = self.line.text(flag)
        return next((dtype for pattern, dtype in _EXPERT_DTYPES.items() if re.fullmatch(pattern, text)), None)

    def _quantization(self, flag: Flag, wanted: Settings) -> Iterator[Step]:
        """The step that sets the experts' type. The engines make FP8 as they load; others need another checkpoint."""
        if wanted.expert_dtype in (None, "fp8"):
            yield "expert_dtype", {flag: wanted.expert_dtype}

    def _library(self, flag: Flag, names: Mapping[str, LibraryName]) -> LibraryName:
        """The all-to-all library that the flag names. The keys of `names` are patterns, and the first match counts."""
        found = next((library for pattern, library in names.items() if re.match(pattern, self.line.text(flag))), None)
        if not found:
            self.line.note(f"moeplan does not know this {self.line.name(flag)}, and took it for DeepEP.")
        return found or "deepep"

    def _size(self, flag: Flag, value: int, default: int = 1) -> Edits:
        """The edit that sets a size. A default is written only over a flag that is there."""
        return {flag: value if value != default or self.line.has(flag) else None}

    def _graphs(self, largest: int) -> Edits:
        """The edits that make the line's graph sizes reach `largest`. A list goes on in powers of two."""
        limit = self.table["GRAPH"]
        listed = self.table["GRAPH_SIZES"]
        edits: Edits = {limit: largest} if largest > (self.line.hint(limit) or largest) else {}
        sizes = self.line.sizes(listed)
        if sizes and largest > max(sizes):
            powers = (2**exponent for exponent in range(max(sizes).bit_length(), (largest - 1).bit_length()))
            edits[listed] = [*sorted(sizes), *powers, largest]
        return edits

    def _node_gpus(self, gpus: int) -> int:
        return min(gpus, self.gpu.gpus_per_node)

    def _nodes(self, gpus: int) -> int:
        return math.ceil(gpus / self.gpu.gpus_per_node)

    @property
    def _under_dynamo(self) -> bool:
        return self.line.module.startswith("dynamo")


def rank_gpus(settings: Settings) -> int:
    """The GPUs of an attention rank in one stage."""
    return settings.attention_tp * (settings.cp if ROLES[settings.phase].sends_cache else 1)


def ranks(settings: Settings) -> int:
    return max(1, settings.gpus // settings.pp // rank_gpus(settings))


def per_rank(settings: Settings, per_gpu: float | None) -> int:
    return math.ceil(round((per_gpu or 0) * rank_gpus(settings), 6))


def prompt_tokens(phase: Phase, budget: int, decode_tokens: int) -> int:
    """What a full batch leaves of a step's tokens. A batch that would leave none is a limit that is never reached."""
    return budget - decode_tokens if ROLES[phase].decodes and budget > decode_tokens else budget


def batch_tokens(settings: Settings) -> int:
    return per_rank(settings, settings.batch_per_gpu) * (1 + settings.draft_tokens)


def step_tokens(settings: Settings) -> int:
    return per_rank(settings, settings.tokens_per_gpu) + batch_tokens(settings)
