"""What `--attain` asks for, and the replays that say whether instances give it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import inf

from costmodel.specs import Workload
from optimizer.fleet import Fleet
from optimizer.option import Option, lost_instances
from optimizer.task import Budget, Task
from studies.pools import describe
from studies.replay import Reuse, Steady, Traffic
from studies.replay.cluster import Cluster
from studies.replay.server import Server
from studies.replay.steady import LONG, Length

# Of the misses that are allowed, the search uses this share. The rest is for the luck of another seed.
USED_MISSES = 0.85

# Instances at work, without the spare ones. Each phase has one pool, since the exported router gives all the same load.
Counts = Mapping[Option, int]


@dataclass(frozen=True)
class Goal:
    task: Task
    budget: Budget  # under a demand, only its kinds of GPU count
    traffic: Traffic
    share: float
    demand: float | None = None  # requests per second
    survive: int = 0  # each phase holds the goal without so many of its nodes
    reuse: Reuse | None = None  # where the traffic's hits depend on the fleet's caches
    _servers: dict[Option, Server] = field(default_factory=dict)

    @property
    def aim(self) -> float:
        return 1 - USED_MISSES * (1 - self.share)

    def spare(self, option: Option) -> int:
        """The instances that the lost nodes can take."""
        return lost_instances(option, self.survive)

    def with_spares(self, counts: Counts) -> dict[Option, int]:
        return {option: count + self.spare(option) for option, count in counts.items()}

    def steady(self, counts: Counts, length: Length = LONG, seed: int | None = None, rate: float = inf) -> Steady:
        """Of a fleet, or of one of its pools alone. Its cache hits are those at this rate, or else at full load."""
        cluster = Cluster.of_servers({self._server(option): count for option, count in counts.items()})
        traffic = self.traffic if seed is None else replace(self.traffic, seed=seed)
        if self.reuse and cluster.stages[0].prefills:
            rate = min(rate, self.demand or inf, cluster.requests_per_s)
            traffic = replace(traffic, sample=self.reuse.through(cluster.stages[0], rate, traffic.seed))
        return Steady(cluster, traffic, length)

    def holds(self, steady: Steady, rate: float) -> bool:
        return steady.attainment(rate, self.task.slo) >= self.aim

    def _server(self, option: Option) -> Server:
        """Kept, for its tables of step times."""
        if option not in self._servers:
            [[pool]] = describe([Fleet({option: 1}, self.budget, 0.0)], [self.task.slo])
            self._servers[option] = Server(option.space.system, pool, self._workload, self.task.acceptance)
        return self._servers[option]

    @cached_property
    def _workload(self) -> Workload:
        return self.task.workload if self.reuse else Workload.of_trace(self.traffic.sample)
