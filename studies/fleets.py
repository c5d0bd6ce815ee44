"""Rows that describe a whole deployment, a prefill pool and a decode pool, at one concurrency."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from costmodel.calibration.profile import Profile
from costmodel.delivery import Case
from costmodel.deployment import Deployment, Pool
from costmodel.limits import MAX_GPUS, MAX_REQUESTS
from costmodel.specs import Spec
from costmodel.traffic import Traffic
from studies.points import Measured, Point, batches

USUAL_DRAFTS = 2  # where a row says that it speculates, but not how far
Instances = Annotated[float, Field(gt=0, le=MAX_GPUS)]


class FleetPoint(Spec):
    """A deployment at one concurrency, and what was measured on it, if anything."""

    prefill: Point  # one instance of each pool
    decode: Point
    prefill_instances: Instances
    decode_instances: Instances
    concurrency: float = Field(ge=1, le=MAX_REQUESTS)
    paced: bool = False  # clients joined one by one, and the figures are those of the filled fleet
    output_tok_s: Measured | None = None
    tpot_ms: Measured | None = None
    ttft_ms: Measured | None = None

    @property
    def instances(self) -> tuple[Point, Point]:
        """The two instances at their limits.

        Prefill has its largest chunk unless one is given, and decode has room for every client.
        """
        prefill = self.prefill
        chunk = prefill.tokens_per_gpu or prefill.engine.max_chunk / prefill.tp_size / (prefill.cp or 1)
        batch = self.concurrency / (self.decode_instances * self.decode.gpus)
        return prefill.replace(tokens_per_gpu=chunk), self.decode.replace(batch_per_gpu=batch)

    @property
    def traffic(self) -> Traffic:
        workload = self.prefill.workload.replace(decode_context=self.decode.workload.decode_context)
        return Traffic(workload, concurrency=self.concurrency, paced=self.paced)


def cases(fleets: Sequence[FleetPoint], profile: Profile) -> list[Case]:
    """Each row as a deployment with its traffic."""
    counts = [count for fleet in fleets for count in (fleet.prefill_instances, fleet.decode_instances)]
    pools = {
        row: Pool(system, instances.single(index), counts[row])
        for system, instances, rows in batches([point for fleet in fleets for point in fleet.instances], profile)
        for index, row in enumerate(rows)
    }
    return [(Deployment((pools[2 * row], pools[2 * row + 1])), fleet.traffic) for row, fleet in enumerate(fleets)]
