"""The table of what an engine runs. Each row of an engine's preset says when it applies, and what then holds."""

from collections.abc import Iterable, Mapping, Set
from typing import Any, Literal, NamedTuple

from pydantic import PositiveInt, field_validator

from costmodel.roles import Phase
from costmodel.specs.base import Spec
from costmodel.specs.dtypes import KvDtype, WeightDtype
from costmodel.specs.network import LIBRARIES, Library, LibraryName

Reach = Literal["node", "rack", "network"]  # the widest link that a pipeline stage crosses
Balancing = Literal["placement", "balancer", "none"]  # our placement; the engine's greedy one; checkpoint order
Home = Literal["rank", "instance", "pool"]
Part = Literal["embedding", "dense", "vision"]
Facts = Mapping[str, Set[object]]  # by the fields of When


class When(Spec):
    """Every field that is given must hold one of its values."""

    version: tuple[str, ...] = ()
    gpu: tuple[str, ...] = ()  # a vendor, a generation, or `rack`
    family: tuple[str, ...] = ()
    attention: tuple[str, ...] = ()
    multimodal: tuple[bool, ...] = ()
    parallel_drafts: tuple[bool, ...] = ()
    draft_model: tuple[bool, ...] = ()
    experts: tuple[WeightDtype, ...] = ()
    expert_count: tuple[int, ...] = ()
    quantization: tuple[str, ...] = ()  # a quant_method, `weight_only` or `act_order`
    cache: tuple[KvDtype, ...] = ()
    phase: tuple[Phase, ...] = ()
    library: tuple[LibraryName, ...] = ()  # those with another's interface count as that one too
    all_to_all: tuple[bool, ...] = ()
    attention_dp: tuple[bool, ...] = ()
    overlap: tuple[bool, ...] = ()  # two microbatches
    pipeline: tuple[bool, ...] = ()
    context_parallel: tuple[bool, ...] = ()  # prefill's or decode's, by the phase
    reach: tuple[Reach, ...] = ()

    @field_validator("*", mode="before")
    @classmethod
    def _one_or_many(cls, value: object) -> object:
        return value if isinstance(value, list | tuple) else (value,)

    def holds(self, facts: Facts) -> bool:
        """Whether none of these facts contradicts it."""
        return not any(facts[name].isdisjoint(getattr(self, name)) for name in self.model_fields_set & facts.keys())


class Row(Spec):
    """Each text finishes a sentence that starts with the engine's name. A later row overrides an earlier one."""

    when: When = When()
    unless: When | None = None
    refuses: str | None = None
    unconfirmed: str | None = None  # nothing shows that it runs as modelled, so it is not chosen by default
    no_placement: str | None = None
    no_balancer: str | None = None
    no_redundancy: str | None = None
    no_drafts: str | None = None  # of a prefill layout: the decode instances that it sends to cannot draft
    no_host_cache: str | None = None
    no_attention_tp: str | None = None
    no_partial_cp: str | None = None  # decode's context parallelism must span the attention rank
    no_prefill_pipeline: str | None = None  # of a decode layout, like the next two: what cannot send it a cache
    no_prefill_cp: str | None = None
    no_other_stages: str | None = None
    no_other_tp: str | None = None  # of a prefill layout, like the next two: decode's attention TP must be the same
    stages_other_tp: str | None = None  # another needs staging buffers, so it is chosen only where pins ask for it
    no_smaller_tp_from_copies: str | None = None  # where its GPUs outnumber the KV heads
    follows_prefix_to: Home = "rank"  # how near to its prefix the engine's own router sends a prompt
    host_cache_by_ratio: bool = False  # its size is given as a multiple of the GPU's cache
    shares_host_cache: bool = False  # a rank's GPUs in one node keep a single copy there
    draft_has_redundancy: bool = True  # a draft layer gets the redundant slots too
    runner: str | None = None  # the experts' kernel, where the export has to name one
    draft_runner: str | None = None
    pads_to: tuple[PositiveInt, PositiveInt] | None = None  # the multiples of an expert's hidden size and width
    loading_bytes: float | None = None  # of an expert's parameter until it is repacked, where that is more than after
    router_bytes: PositiveInt = 2
    copies: tuple[Part, ...] = ()  # each GPU has them whole, whatever the attention TP
    copies_uneven_shared: bool = False  # each has a whole shared expert if shards would split its scale blocks
    scatters: bool = True  # a rank's GPUs may divide its tokens after attention, each with a whole shared expert
    head_over_instance: bool = False  # the LM head is split over all GPUs, not over those of an attention rank
    embedding_over_instance: bool = False  # so is the embedding
    token_factor: float = 1.0  # what it stores for a token of context, over the model's own format
    window_factor: float = 1.0  # the same factor for a token of a window
    verifying_state: float = 1.0  # the share of a linear-attention state that it keeps for each token that it verifies
    page_tokens: PositiveInt | None = None  # where the export has to name the cache's page size


class Support(NamedTuple):
    """How an engine runs one kind of layout: all the rows that apply."""

    library_name: LibraryName
    refuses: str | None = None
    unconfirmed: str | None = None
    no_placement: str | None = None
    no_balancer: str | None = None
    no_redundancy: str | None = None
    no_drafts: str | None = None
    no_host_cache: str | None = None
    no_attention_tp: str | None = None
    no_partial_cp: str | None = None
    no_prefill_pipeline: str | None = None
    no_prefill_cp: str | None = None
    no_other_stages: str | None = None
    no_other_tp: str | None = None
    stages_other_tp: str | None = None
    no_smaller_tp_from_copies: str | None = None
    follows_prefix_to: Home = "rank"
    host_cache_by_ratio: bool = False
    shares_host_cache: bool = False
    draft_has_redundancy: bool = True
    runner: str | None = None
    draft_runner: str | None = None
    pads_to: tuple[int, int] = (1, 1)
    loading_bytes: float | None = None
    router_bytes: int = 2
    copies: tuple[Part, ...] = ()
    copies_uneven_shared: bool = False
    scatters: bool = True
    head_over_instance: bool = False
    embedding_over_instance: bool = False
    token_factor: float = 1.0
    window_factor: float = 1.0
    verifying_state: float = 1.0
    page_tokens: int | None = None
    passed_over: str | None = None  # why it has no all-to-all, where it could use one

    @classmethod
    def of(cls, rows: Iterable[Row], facts: Facts, library: LibraryName) -> "Support":
        interface = LIBRARIES[library].interface
        has_all_to_all = LIBRARIES[library].has_all_to_all
        facts = {**facts, "library": {library, interface}, "all_to_all": {has_all_to_all}}
        values: dict[str, Any] = {}
        for row in rows:
            if row.when.holds(facts) and not (row.unless and row.unless.holds(facts)):
                values |= {name: getattr(row, name) for name in row.model_fields_set - {"when", "unless"}}
        return cls(library, **values)

    @property
    def library(self) -> Library:
        return LIBRARIES[self.library_name]

    def balancing(self, recorded_loads: bool) -> Balancing:
        """Without recorded loads the balancer runs until there are some, so a pool that lacks it stays unbalanced."""
        if not self.no_placement and (recorded_loads or not self.no_balancer):
            return "placement"
        return "none" if self.no_balancer else "balancer"
