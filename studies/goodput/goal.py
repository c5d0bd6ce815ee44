"""What `--attain` asks for, and the replays that say whether instances give it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from costmodel.specs import Workload
from optimizer.fleet import Fleet
from optimizer.option import Option
from optimizer.task import Budget, Task
from studies.pools import describe
from studies.replay import Steady, Traffic
from studies.replay.cluster import Cluster, PhaseServers
from studies.replay.server import Server
from studies.replay.steady import LONG, Length

# Of the misses that are allowed, the search uses this share. The rest is for the luck of another seed.
USED_MISSES = 0.8

Counts = Mapping[Option, int]  # one pool for each phase, since the exported router does not weigh unequal instances


@dataclass(frozen=True)
class Goal:
    task: Task
    budget: Budget  # under a demand, only its kinds of GPU count
    traffic: Traffic
    share: float
    demand: float | None = None  # requests per second
    _servers: dict[Option, Server] = field(default_factory=dict)

    @property
    def aim(self) -> float:
        return 1 - USED_MISSES * (1 - self.share)

    def steady(self, counts: Counts, length: Length = LONG, seed: int | None = None) -> Steady:
        """Of a fleet, or of one of its pools alone."""
        cluster = Cluster(tuple(PhaseServers({self._server(option): count}) for option, count in counts.items()))
        return Steady(cluster, self.traffic if seed is None else replace(self.traffic, seed=seed), length)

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
        return Workload.of_trace(self.traffic.sample)
