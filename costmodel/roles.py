"""What an instance does: prefill, decode, or both. Code asks a role what it does, and never compares its name."""

from dataclasses import dataclass
from typing import Literal

Phase = Literal["prefill", "decode", "aggregated"]  # a role's name in options and files


@dataclass(frozen=True, eq=False)
class Role:
    phase: Phase
    prefills: bool = False
    decodes: bool = False
    sends_cache: bool = False  # hands each request on after its prompt, with the KV cache
    receives_cache: bool = False

    def __str__(self) -> str:
        return self.phase

    @property
    def disaggregated(self) -> bool:
        return self.sends_cache or self.receives_cache

    @property
    def batch_field(self) -> str:
        """The layout field that says how much work one step holds."""
        return "batch_per_gpu" if self.decodes else "tokens_per_gpu"


PREFILL = Role("prefill", prefills=True, sends_cache=True)
DECODE = Role("decode", decodes=True, receives_cache=True)
AGGREGATED = Role("aggregated", prefills=True, decodes=True)
ROLES: dict[str, Role] = {role.phase: role for role in (PREFILL, DECODE, AGGREGATED)}


Mode = Literal["disaggregated", "aggregated"]
MODES: dict[Mode, tuple[Role, ...]] = {"disaggregated": (PREFILL, DECODE), "aggregated": (AGGREGATED,)}
