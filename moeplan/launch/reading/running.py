"""A deployment as its launch files describe it."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from costmodel.roles import ROLES, Phase
from costmodel.specs import KvDtype, LibraryName, Spec, WeightDtype
from moeplan.launch.reading.line import Line


class Settings(Spec):
    """One instance's settings, with the engine's defaults and what its flags imply. Layout fields are as in a plan."""

    phase: Phase
    gpus: int
    ep: int
    attention_tp: int
    pp: int = 1
    cp: int = 1
    redundant_experts: int = 0
    node_limited: bool | None = None  # whether experts are balanced by node group; None if the files do not say
    microbatches: int = 1
    comm_sms: int | None = None  # None for the engine's usual number
    draft_tokens: int = 0  # as it is started; a prefill instance may have them too
    batch_per_gpu: float | None = None  # the limit on running requests; None if only memory limits them, or in prefill
    tokens_per_gpu: float | None = None  # the limit on a step's prompt tokens; None where it is unlimited, or in decode
    a2a_library: LibraryName | None = None  # "none" for ordinary collectives; None where the engine chooses
    kv_dtype: KvDtype | None = None  # None for the checkpoint's type
    expert_dtype: WeightDtype | None = None  # None for the checkpoint's type
    combine_in_fp8: bool = False
    balancer: bool = False  # the engine's online balancer is on
    cuda_graphs: bool = True  # False only where an instance that decodes turns them off
    prefix_cache: bool = True
    host_cache_gib: float | None = 0.0  # the size on each node; None if it is on, with no size in the files
    max_context: int | None = None  # the engine's flag, as given


@dataclass(frozen=True)
class RunningPool:
    """Instances with the same settings."""

    engine: str  # the name of a preset
    settings: Settings
    instances: int
    where: str  # the file, and the line or the object, that starts the first of them
    model: str | None = None  # the checkpoint, as it is named there
    served_name: str | None = None
    draft_model: str | None = None
    engine_version: str | None = None  # where an image's tag or a header says
    placement: Path | None = None  # a fixed expert placement that it loads, if that file was found
    expert_slots: int | None = None  # a layer's slots, where the files give them in place of the redundant experts
    line: Line | None = field(default=None, repr=False, compare=False)  # the flags that were read, for `flag_changes`


@dataclass(frozen=True)
class Running:
    pools: list[RunningPool]  # those that prefill come first
    unread_flags: list[str] = field(default_factory=list)  # by name, without their values
    notes: list[str] = field(default_factory=list)  # what was assumed

    @property
    def lacks_prefix_cache(self) -> bool:
        first = self.pools[0].settings
        return ROLES[first.phase].prefills and not first.prefix_cache

    def with_prefix_cache(self) -> "Running":
        first, *others = self.pools
        return replace(self, pools=[replace(first, settings=first.settings.replace(prefix_cache=True)), *others])


class FlagChanges(Spec):
    """Changes to the user's launch line, in its spelling. A key of an engine's YAML is written `key: value`.

    Dots lead into its objects, and an environment variable is written `NAME=value`.
    """

    add: list[str] = []  # such as "--enable-dp-attention" or "--dp-size 8"
    change: list[str] = []  # each with its new value
    remove: list[str] = []
    unmet: list[str] = []  # fields of the wanted settings that no flag of this engine gives
    notes: list[str] = []  # what was assumed
