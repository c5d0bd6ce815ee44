"""What a serving engine can run, and what it does by default. Its speed is in the coefficients, under its name."""

from typing import Literal

import numpy as np
from pydantic import NonNegativeInt, PositiveInt

from costmodel.arrays import Values
from costmodel.roles import DECODE, PREFILL, Phase, Role
from costmodel.specs.base import Spec
from costmodel.specs.model import Model


class DeepEp(Spec):
    """Limits of DeepEP's V1 kernels, for engines that use them."""

    normal_eps: tuple[PositiveInt, ...] = (2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 144, 160)
    max_low_latency_tokens: PositiveInt = 1024  # per GPU and call
    max_low_latency_top_k: PositiveInt = 11
    max_low_latency_hidden: PositiveInt = 8192
    slots_per_sm: PositiveInt = 14

    @staticmethod
    def queue_bytes(hidden: int, ep: Values, sms: Values) -> tuple[Values, Values]:
        """Normal mode's buffers for NVLink and RDMA. A pair of SMs queues up to 720 tokens a peer, and 256 a node."""
        depth = 288 + 432 * (ep > 64)
        return sms / 2 * np.minimum(ep, 8) * depth * (2 * hidden + 2056), sms * ep * 16 * (2 * hidden + 2072) * (ep > 8)


class Engine(Spec):
    name: str
    about: str
    vendor: str | None = None  # where it runs on one vendor's GPUs only
    launcher: str | None = None  # the dialect of launch files; None where no launcher is public

    # Placement
    takes_placement: bool = True  # otherwise its own greedy balancer places the experts
    no_balancer: tuple[str, ...] = ()  # model families whose experts stay in checkpoint order
    dispatch: Literal["even", "nearest"] = "even"  # how tokens are shared among an expert's replicas

    # Layouts
    deepep: DeepEp | None = None
    no_all_to_all: tuple[str, ...] = ()  # model families whose tokens it gathers instead
    aggregated_all_to_all: bool = True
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

    # Usual values
    usual_microbatches: Literal[1, 2] = 1
    usual_comm_sms: NonNegativeInt = 0
    usual_chunk: PositiveInt = 8192  # prompt tokens per attention rank and step
    max_chunk: PositiveInt = 16384  # the most that the search tries
    max_drafts: NonNegativeInt = 3  # likewise
    reserve_gib: float = 3.9  # context, collectives and graphs; the figure is aiconfigurator's

    def has_all_to_all(self, model: Model, role: Role) -> bool:
        return model.family not in self.no_all_to_all and (role.disaggregated or self.aggregated_all_to_all)

    def comm_sm_choices(self, role: Role) -> list[int]:
        """A prefill instance tunes them; one that also decodes keeps the usual number."""
        if not role.prefills:
            return [0]
        return sorted({0, *([self.usual_comm_sms] if role.decodes else self.comm_sms)})

    def overlaps(self, model: Model, role: Role) -> bool:
        in_prefill, in_decode = (model.family in self.overlap.get(own.phase, ()) for own in (PREFILL, DECODE))
        scheduled = (in_prefill or not role.prefills) and (in_decode or not role.decodes)
        return scheduled and (self.overlaps_multimodal or not model.multimodal)
