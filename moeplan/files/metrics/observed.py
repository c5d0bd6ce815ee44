"""What a deployment's metrics say. A figure is None where they do not."""

from costmodel.roles import Phase
from costmodel.specs import Spec


class PoolLoad(Spec):
    """The load on all the instances of one phase whose metrics were given, taken together."""

    targets: int  # distinct endpoints; where they came and went, as many as were up at a time
    servers: int = 0  # those that count requests, and so give the rate: not the further nodes of an SGLang instance
    ranks: int | None = None  # the attention ranks that they speak for; None where the pages do not tell
    running: float | None = None  # requests, as the mean over the scrapes
    queued: float | None = None  # in all of the phase's queues
    cache_used: float | None = None  # 0 to 1, as the mean over ranks and scrapes
    preempted_share: float | None = None  # preemptions for each finished request
    requests_per_s: float | None = None  # None without two scrapes and the time between them
    imbalance: float | None = None  # of the experts: the busiest GPU over the mean


class Observed(Spec):
    """Means over the window; or since the servers started, where each has only one scrape."""

    engine: str | None = None  # the name of a preset; None for Dynamo's frontend alone
    models: list[str] = []  # the names that are served
    window_s: float | None = None
    requests: float = 0.0  # the number of requests that the means are over
    input_len: float | None = None
    output_len: float | None = None
    cache_hit: float | None = None
    accept_length: float | None = None  # tokens per step; None without drafts
    ttft_ms: float | None = None
    tpot_ms: float | None = None  # per token, also with drafts
    pools: dict[Phase, PoolLoad] = {}
    whole_requests_per_s: float | None = None  # from a frontend that sees all of the deployment's requests
    whole_running: float | None = None  # the requests in progress at that frontend, queued ones included
    notes: list[str] = []  # such as a restart
