"""A benchmark as plain data: runs at a fixed rate, each shared by some client processes."""

import math
from typing import NamedTuple

from moeplan.documents.plan import PlanDocument
from moeplan.files.results.tags import Scope, Tag

CLIENT_STREAMS = 1024  # the streams that one Python process keeps up with
CLIENT_TOKENS = 20e6  # the prompt tokens that it prepares in about a minute
MAX_CLIENTS = 16
MAX_COLD_START_LOSS = 0.03  # how much of the hit rate the empty caches at the start may cost


class Load(NamedTuple):
    """Requests of one length, at one rate."""

    cached_len: int  # the tokens of a prompt's shared prefix
    new_len: int
    output_len: int
    requests_per_s: float
    lifetime_s: float  # how long a request is planned to take

    @property
    def input_len(self) -> int:
        return self.cached_len + self.new_len

    @property
    def shared(self) -> float:
        return self.cached_len / self.input_len

    @property
    def streams(self) -> int:
        """The requests in flight, by Little's law."""
        return math.ceil(self.requests_per_s * self.lifetime_s)

    def times(self, share: float) -> "Load":
        return self._replace(requests_per_s=share * self.requests_per_s)

    def clients(self, prompts: int) -> int:
        wanted = max(self.streams / CLIENT_STREAMS, prompts * self.input_len / CLIENT_TOKENS)
        return min(MAX_CLIENTS, self.streams, math.ceil(wanted))


class Run(NamedTuple):
    load: Load
    scope: Scope
    clients: int  # each has prefixes of its own, and an equal part of the rate
    client_streams: int  # the most streams that one client holds open
    client_prefixes: int
    prompts_per_prefix: int
    hit: float  # the share of the prompts' tokens that should be found in a cache
    layout: str = ""  # the digest of the layout, for the tag

    @property
    def tag(self) -> Tag:
        return Tag(self.scope, self.clients, self.hit, self.layout, self.prompts)

    @property
    def client_prompts(self) -> int:
        return self.client_prefixes * self.prompts_per_prefix

    @property
    def prompts(self) -> int:
        return self.clients * self.client_prompts

    @property
    def streams(self) -> int:
        return self.clients * self.client_streams

    @property
    def prompt_tokens(self) -> int:
        return self.prompts * self.load.input_len

    @property
    def duration_s(self) -> float:
        return self.prompts / self.load.requests_per_s + self.load.lifetime_s


def planned_load(plan: PlanDocument, shared: float) -> Load:
    """The mean request, with this share of its prompt in a prefix, at the rate that the plan promises."""
    workload = plan.workload
    new_len = max(1, round(workload.input_len * (1 - shared)))
    rate = plan.goodput.requests_per_s if plan.goodput else min(plan.requests_per_s, plan.problem.demand or math.inf)
    lifetime_s = (plan.ttft_ms + plan.tpot_ms * workload.output_len) / 1e3
    cached_len = max(0, round(workload.input_len) - new_len)
    return Load(cached_len, new_len, max(1, round(workload.output_len)), rate or plan.requests_per_s, lifetime_s)
