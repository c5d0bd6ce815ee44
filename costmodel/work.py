"""The work of one microbatch in one forward pass, as the busiest GPU of an instance sees it.

A pipeline has a pass in each stage at once, and divides its running requests among them.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from costmodel import routing
from costmodel.arrays import Condition, Values
from costmodel.candidates import Candidates
from costmodel.groups import Groups, gpu_groups
from costmodel.system import System


@dataclass(frozen=True)
class Work:
    system: System
    c: Candidates
    groups: Groups
    prefill: bool
    requests: Values  # on the busiest attention rank
    tokens: Values  # on that rank; under prefill's context parallelism, on each of its parts
    instance_tokens: Values  # on all ranks
    context: Values  # tokens that the mean token attends to

    @classmethod
    def of_decode(cls, system: System, c: Candidates) -> "Work":
        groups = gpu_groups(system, c)
        parameters = system.parameters
        batch = c.batch_per_gpu / c.microbatches
        queries = 1 + c.draft_tokens
        ranks = groups.attention.ranks
        requests = np.maximum(1.0, c.rank_requests / c.microbatches)
        running = np.maximum(1.0, batch * c.stage_gpus)
        running = running + (requests * ranks - running) * groups.gathers * np.minimum(parameters.gather_padding, 1.0)
        return cls(system, c, groups, False, requests, requests * queries, running * queries, c.decode_context)

    @classmethod
    def of_prefill(cls, system: System, c: Candidates, rank_tokens: Values, instance_tokens: Values) -> "Work":
        tokens = rank_tokens / c.microbatches
        requests = np.maximum(1.0, tokens / c.new_len)
        groups = gpu_groups(system, c)
        context = _deepest_context(c, rank_tokens, instance_tokens) if np.any(c.context_spread) else c.prefill_context
        return cls(system, c, groups, True, requests, tokens / c.prompt_cp, instance_tokens / c.microbatches, context)

    @cached_property
    def ffn_tokens(self) -> Values:
        """Tokens that pass this GPU's router, shared expert and dense layers."""
        gathered = self.tokens if self.system.engine.splits_dense_within_rank else self.instance_tokens
        return np.where(self.groups.scatters, self.tokens / self.groups.attention.tp, gathered)

    @cached_property
    def longest_contexts(self) -> Values:
        """The contexts on the decoding rank that has the longest, over the mean. All other ranks wait for it."""
        if self.prefill:
            return 1.0
        busy_ranks = np.clip(self.instance_tokens / self.tokens, 1.0, self.groups.attention.ranks)
        deviations = routing.expected_max(busy_ranks) / np.sqrt(self.requests) * np.logical_not(self.c.balanced)
        return 1 + self.system.parameters.rank_spread * deviations

    @cached_property
    def compute_share(self) -> Values:
        """Share of the SMs left for compute. Only overlapped prefill keeps some for communication."""
        if not self.prefill:
            return 1.0
        return 1 - self.c.comm_sms * (self.groups.all_to_all & (self.c.microbatches > 1)) / self.system.gpu.sms

    @property
    def crosses_nics(self) -> Condition:
        """Whether tokens cross NICs between attention GPUs and separate expert GPUs."""
        return (self.c.gpus > self.system.gpu.domain_gpus) | (self.system.expert_gpu is not None)

    @cached_property
    def slots(self) -> Values:
        return np.ceil((self.system.model.experts + self.c.redundant_experts) / self.groups.experts.ranks)

    @cached_property
    def mean_rows(self) -> Values:
        """Token-expert pairs on the mean GPU of those that hold routed experts."""
        return self.instance_tokens * self.system.model.top_k / (self.groups.experts.ranks - self.c.shared_expert_gpus)

    @cached_property
    def peak(self) -> Values:
        return routing.expected_max(self.groups.experts.ranks)

    @cached_property
    def imbalance(self) -> Values:
        c = self.c
        skewed = np.logical_not(self.c.balanced)
        packing = 1 + (c.packing - 1) * skewed
        drift = self.system.parameters.drift
        if self.prefill:  # a prompt's tokens share a topic, which averages out only over many prompts
            prompts = np.maximum(self.instance_tokens / c.new_len, 1.0)
            drift = np.hypot(drift, self.system.parameters.topic_skew / np.sqrt(prompts))
        return routing.imbalance(packing, drift * skewed, self.slots, self.mean_rows, self.peak)

    @cached_property
    def rows(self) -> Values:
        """Token-expert pairs on the busiest GPU, which may be one that holds a routed shared expert."""
        shared_gpus = self.c.shared_expert_gpus
        shared_rows = self.instance_tokens * ((shared_gpus > 0) / np.maximum(shared_gpus, 1))
        return np.maximum(self.mean_rows * self.imbalance, shared_rows)

    @cached_property
    def touched(self) -> Values:
        """Experts whose weights the busiest GPU reads."""
        skew = self.system.parameters.skew * np.logical_not(self.c.balanced)
        return routing.busiest_touched(self.slots, routing.touched_share(self.mean_rows / self.slots, skew), self.peak)


def _deepest_context(c: Candidates, rank_tokens: Values, instance_tokens: Values) -> Values:
    """Where prompts differ, a pass waits for the rank that is deepest into a long one.

    A chunk of several prompts evens that out. The square is for the long tail: with it, exponentials come out right.
    """
    prompts = np.maximum(1.0, rank_tokens / (2 * c.prefill_context))
    ahead = c.context_spread / np.sqrt(prompts) * routing.expected_max(np.maximum(instance_tokens / rank_tokens, 1.0))
    return np.minimum(c.prefill_context * (1 + ahead + ahead**2 / 5), np.maximum(c.longest, c.prefill_context))
