"""What a placement is worth: a decode instance's throughput before and after it, by the cost model."""

import numpy as np

from constraints import Slo, all_reasons, batch_checks, layout_checks
from costmodel import catalog
from costmodel.deployment import as_run
from costmodel.roles import DECODE
from costmodel.serving import estimate
from costmodel.specs import DEFAULT_WORKLOAD, Engine, Gpu, Model
from costmodel.support import supports
from moeplan.documents.placement import Placement, Throughput
from studies.points import Point, batches

BATCHES = 2 ** np.arange(10)  # requests per GPU
TPOT_S = 0.05


def placement_throughput(
    placement: Placement, imbalance_before: float, model: Model, gpu: Gpu, engine: Engine
) -> Throughput:
    """Before and after, at one batch: the largest of BATCHES that fits and keeps TPOT_S after, or the smallest."""
    assumed = Throughput(gpu=gpu.name, engine=engine.name, context=round(DEFAULT_WORKLOAD.decode_context))
    instance = {
        "model": model,
        "gpu": gpu,
        "engine": engine,
        "phase": DECODE.phase,
        "gpus": placement.gpus,
        "redundant_experts": placement.redundant,
        "node_limited": placement.topology.node_limited,
        "cache_as_planned": True,
        "context": assumed.context,
        "batch_per_gpu": 1,
    }
    point = Point.parse(instance, "the decode instance")
    points = [
        point.replace(batch_per_gpu=float(batch), packing=max(packing, 1.0))
        for packing in (imbalance_before, placement.imbalance)
        for batch in BATCHES
    ]
    [(system, instances, _)] = batches(points, catalog.profile())
    if fault := system.vendor_fault:
        return assumed.replace(note=fault)
    c = as_run(system, instances)
    e = estimate(system, c)
    faults = all_reasons([*layout_checks(system, c), *batch_checks(system, c, e, Slo())], len(points))[len(BATCHES) :]
    if faults[0]:
        return assumed.replace(note=faults[0])

    before, after = np.reshape(e.tok_s_per_gpu, (2, -1)) * placement.gpus
    _, tpot_s = np.reshape(e.tpot_s, (2, -1))
    chosen = max((i for i, fault in enumerate(faults) if not fault and tpot_s[i] <= TPOT_S), default=0)
    no_placement = supports(system, c[:1]).one().no_placement
    return assumed.replace(
        kv_dtype=system.kv_dtype,
        batch_per_gpu=int(BATCHES[chosen]),
        tok_s_before=float(before[chosen]),
        tok_s=float(after[chosen]),
        note=f"{engine.name} {no_placement}" if no_placement else None,
    )
