"""What `audit` returns, and stores as audit.json."""

from pathlib import Path
from typing import Any, Literal

from pydantic import PrivateAttr

from costmodel.roles import Phase
from costmodel.specs import Workload
from moeplan.api.auditing.changes import AuditAdvice
from moeplan.api.auditing.health import Limit, Pace, Speed
from moeplan.api.auditing.placements import PlacementChange
from moeplan.api.auditing.proposals import BEST_FOLDER
from moeplan.api.plan import Plan
from moeplan.documents.versions import Document
from moeplan.files.metrics.observed import PoolLoad
from moeplan.files.output import write_files
from studies.pools import PoolSummary


class AuditedPool(PoolSummary):
    """A running pool. Its batch is its flags' limit; its figures are for `full_batch`, which memory may keep lower."""

    full_batch: float
    where: str


class Audit(Document):
    format_version: Literal[1] = 1
    model: str
    engine: str
    gpu: str
    pools: list[AuditedPool]
    workload: Workload
    slo: str
    predicted: Speed  # for an ordinary cluster: at the observed load, or else at full load within the SLOs
    measured: Speed | None
    load: dict[Phase, PoolLoad]  # as the metrics show it
    pace: Pace | None
    findings: list[str]  # such as an SLO that is missed, or a queue
    tok_s: float  # the most that it delivers within the SLOs, with what was measured
    tok_s_low: float
    tok_s_high: float
    headroom: float | None  # 0.2 if it takes 20% more than the observed load
    limited_by: Limit
    advice: list[AuditAdvice]
    placements: list[PlacementChange]
    unread_flags: list[str]
    assumptions: list[str]

    _plan: Plan | None = PrivateAttr(None)
    _best: Plan | None = PrivateAttr(None)
    _files: dict[str, Any] = PrivateAttr(default_factory=dict)

    @property
    def plan(self) -> Plan | None:
        """The deployment as it runs. None if the files start only one of its two phases."""
        return self._plan

    @property
    def best(self) -> Plan | None:
        """The best plan on its GPUs."""
        return self._best

    def save(self, out: str | Path) -> None:
        """Write audit.json, calibration.json, the plan as it runs, and the best one in best/; all or none."""
        files = self._files | {"audit.json": self.to_json()}
        if self._best:
            files |= {f"{BEST_FOLDER}/{name}": text for name, text in self._best.files().items()}
        write_files(Path(out), "audit", files | (self._plan.files() if self._plan else {}), self._inputs)

    def _brief(self) -> str:
        limit = f"{self.limited_by.by} in {self.limited_by.pool}"
        return f"{self.tok_s:,.0f} tok/s within the SLOs, limited by {limit}; {len(self.advice)} changes"
