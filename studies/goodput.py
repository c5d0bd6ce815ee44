"""The objective behind `--attain`: a fleet serves a demand only if a replay keeps enough requests within the SLOs."""

from dataclasses import dataclass, field

from constraints import Slo
from optimizer.fleet import Fleet
from optimizer.objective import Objective
from optimizer.task import Task
from studies.pools import describe
from studies.replay import Steady, Traffic


@dataclass
class Goodput(Objective):
    task: Task
    traffic: Traffic
    requests_per_s: float
    share: float
    too_small: list[Fleet] = field(default_factory=list)  # those that had the capacity, but failed in replay

    def serves(self, fleet: Fleet, tok_s: float) -> bool:
        if not super().serves(fleet, tok_s):
            return False
        if self.attainment(fleet, self.task.slo) < self.share:
            self.too_small.append(fleet)
            return False
        return True

    def attainment(self, fleet: Fleet, slo: Slo) -> float:
        """The share of requests within `slo` when the demand is replayed."""
        steady = Steady.of(describe([fleet], [slo])[0], self.task.systems, self.task.acceptance, self.traffic)
        return steady.attainment(self.requests_per_s, slo)

    def binding_slos(self) -> list[str]:
        """The SLO that the largest rejected fleet missed most; none if replay rejected no fleet."""
        if not self.too_small:
            return []
        nearest = max(self.too_small, key=lambda fleet: fleet.gpus)
        alone = {"tpot": Slo(tpot_s=self.task.slo.tpot_s), "ttft": Slo(ttft_s=self.task.slo.ttft_s)}
        return [min(alone, key=lambda name: self.attainment(nearest, alone[name]))]
