"""What a serving engine can run, and what it does by default. Its speed is in the coefficients, under its name."""

import re
from typing import Literal, Self

import numpy as np
from pydantic import NonNegativeInt, PositiveInt

from costmodel.arrays import Values
from costmodel.errors import InputError
from costmodel.roles import DECODE, PREFILL, Phase, Role
from costmodel.specs.base import Spec
from costmodel.specs.gpu import LEAST_MARGIN, Gpu
from costmodel.specs.model import Model
from costmodel.specs.support import Row

MAX_USUAL_MARGIN = 0.1  # engines leave less free on small GPUs


class DeepEp(Spec):
    """Limits of DeepEP's V1 kernels, for engines that use them."""

    normal_eps: tuple[PositiveInt, ...] = (2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 144, 160)
    max_low_latency_tokens: PositiveInt = 1024  # per GPU and call
    max_low_latency_top_k: PositiveInt = 11
    max_low_latency_hidden: PositiveInt = 8192
    low_latency_hiddens: tuple[PositiveInt, ...] = ()  # the only hidden sizes, unless the engine pads
    slots_per_sm: PositiveInt = 14
    max_slots_within_node: PositiveInt = 128  # per GPU, in normal mode
    queue_pairs: PositiveInt | None = None  # set if the engine fixes them, whatever the SMs
    queue_gib: float | None = None  # set if it fixes the size of each queue, and keeps the link's in decode too
    sized_per_rank: bool = False  # low-latency buffers hold an attention rank's tokens, not one GPU's share of them
    workspace_per_microbatch: bool = False

    @staticmethod
    def queue_bytes(hidden: int, ep: Values, sms: Values) -> tuple[Values, Values]:
        """Normal mode's buffers for NVLink and RDMA. A pair of SMs queues up to 720 tokens a peer, and 256 a node."""
        depth = 288 + 432 * (ep > 64)
        return sms / 2 * np.minimum(ep, 8) * depth * (2 * hidden + 2056), sms * ep * 16 * (2 * hidden + 2072) * (ep > 8)


class Engine(Spec):
    name: str
    about: str
    vendor: str | None = None  # set if it runs on one vendor's GPUs only
    launcher: str | None = None  # the dialect of launch files; None where no launcher is public
    in_house: bool = False  # only its makers run it, so there is no ordinary cluster to slow it to

    versions: tuple[str, ...] = ()  # those whose source was read, oldest first; `at` drops the later ones
    support: tuple[Row, ...] = ()

    # Placement
    dispatch: Literal["even", "nearest"] = "even"  # how tokens are shared among an expert's replicas

    # Layouts
    deepep: DeepEp | None = None
    has_nvlink_backend: bool = False  # an all-to-all of its own within a domain, which it then prefers
    splits_dense_within_rank: bool = False  # without an all-to-all too, each attention rank has its own dense weights
    pairs_generations: bool = True  # prefill and decode may run on different generations of GPU
    all_to_all_without_dp: bool = False  # with one attention rank too, where a library is asked for
    expert_tp: bool = True  # experts may be split over GPUs
    partial_ep: bool = True  # EP may lie between 1 and the instance's GPUs
    partial_attention_dp: bool = True  # attention TP may lie between 1 and the instance's GPUs
    more_gpus_than_experts: bool = True
    uneven_ep_across_domains: bool = True  # an all-to-all over the NIC at an EP that does not divide the experts

    # Overlap and SMs
    overlap: dict[Phase, tuple[str, ...]] = {}  # the families that have a schedule
    overlaps_multimodal: bool = True
    own_expert_kernels: bool = False  # its fused kernels, the ones that were timed, also run behind an all-to-all
    fuses_exchange: bool = False  # one kernel overlaps dispatch and combine with the experts
    comm_sms: tuple[NonNegativeInt, ...] = (0,)  # the choices in prefill; 0: not a setting, the kernels take all

    # Pipelines
    first_chunk: float = 1.0  # times the mean chunk, where a prompt's chunks shrink so that all take equally long
    overlaps_host_in_pipeline: bool = True  # the CPU still prepares the next step while the GPU runs this one
    spare_layers_last: bool = False  # the last stages take the layers left over; else those before the last do
    stage_counts_all_nodes: bool = False  # to find an expert's nearest replica, it divides EP by the pipeline's nodes

    writes_through_to_host: bool = True  # else the host cache takes only the prefixes that the GPU evicts
    host_cache_in_shm: bool = False  # it lies in /dev/shm, which must be that large

    # Usual values
    usual_microbatches: Literal[1, 2] = 1
    usual_comm_sms: NonNegativeInt = 0
    usual_chunk: PositiveInt = 8192  # prompt tokens per attention rank and step
    max_chunk: PositiveInt = 16384  # the most that the search tries
    max_drafts: NonNegativeInt = 3  # the most draft tokens that the search tries

    # Memory
    reserve_gib: float = 3.9  # context, collectives and graphs; the figure is aiconfigurator's
    margin: float = LEAST_MARGIN  # share of the memory that a plan leaves free
    margin_gib: float = 0.0  # a plan also leaves at least this much free
    reserved_tokens: NonNegativeInt = 0  # tokens of cache that a decode instance keeps free for each running request
    cache: Literal["pools", "blocks"] | None = None  # how it lays out its KV cache, where its source was read
    context_margin: NonNegativeInt = 0  # tokens of its context limit that no request may use
    drafts_in_context: bool = False  # a step's drafts also count against that limit

    @property
    def version(self) -> str | None:
        return self.versions[-1] if self.versions else None

    def at(self, asked: str | None) -> Self:
        """The engine at the newest known version of the asked series that is not above `asked`, or else its oldest."""
        if asked is None:
            return self
        wanted = _version_numbers(asked)
        series = [known for known in self.versions if _version_numbers(known)[:2] == (*wanted, 0)[:2]]
        if not series:
            fix = (
                f"Give --engine-version one of {', '.join(self.versions)}" if self.versions else "Drop --engine-version"
            )
            raise InputError(f"moeplan does not know {self.name} {asked!r}. {fix}.")
        not_above = [known for known in series if _version_numbers(known) <= wanted]
        chosen = not_above[-1] if not_above else series[0]
        return self.replace(versions=self.versions[: self.versions.index(chosen) + 1])

    def unusable_context(self, drafts: int) -> int:
        """By how many tokens its context limit must exceed the longest request."""
        if self.drafts_in_context and drafts > 0:
            return self.context_margin + drafts + 1
        return self.context_margin

    def largest_chunk(self, cp: Values) -> Values:
        """Context parallelism splits a chunk, so it is given larger ones."""
        return self.max_chunk * np.minimum(cp, 2)

    def margin_on(self, gpu: Gpu) -> float:
        return min(MAX_USUAL_MARGIN, max(self.margin, self.margin_gib / gpu.memory_gib))

    def comm_sm_choices(self, role: Role) -> list[int]:
        """A prefill instance tunes them; one that also decodes keeps the usual number."""
        if not role.prefills:
            return [0]
        return sorted({0, *([self.usual_comm_sms] if role.decodes else self.comm_sms)})

    def overlaps(self, model: Model, role: Role) -> bool:
        in_prefill = model.family in self.overlap.get(PREFILL.phase, ())
        in_decode = model.family in self.overlap.get(DECODE.phase, ())
        scheduled = (in_prefill or not role.prefills) and (in_decode or not role.decodes)
        return scheduled and (self.overlaps_multimodal or not model.multimodal)


def _version_numbers(version: str) -> tuple[int, ...]:
    """`v1.3.0rc27` gives (1, 3, 0). Text that is not a version gives ()."""
    match = re.fullmatch(r"v?([0-9]{1,4}(?:\.[0-9]{1,4})*)(?:\.?(?:rc|post|dev)[0-9]*)?", version.strip())
    return tuple(map(int, match[1].split("."))) if match else ()
