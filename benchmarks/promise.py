"""What `optimize` promises where vendors measured their best fleets: python benchmarks/promise.py DATA"""

import warnings
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np

from costmodel.errors import Infeasible
from moeplan import Problem, optimize
from moeplan.api.measurements import read_measurements
from moeplan.cli.common import table
from moeplan.documents.wording import fleet_text
from studies.fleets import FleetPoint
from studies.points import Point, usual_kv_dtype
from studies.pools import FrontPoint

LISTED_ABOVE = 1.5  # a plan that promises so many times the measured throughput is listed by itself


class Promise(NamedTuple):
    fleet: FleetPoint
    free: FrontPoint | None  # None where nothing meets the limits
    pinned: FrontPoint | None


def gpus(fleet: FleetPoint) -> int:
    return int(fleet.prefill_instances * fleet.prefill.gpus + fleet.decode_instances * fleet.decode.gpus)


def measured_fronts(fleets: list[FleetPoint]) -> list[FleetPoint]:
    """Within each workload, the fleets that no other beats in both speed and throughput per GPU."""
    workloads = defaultdict(list)
    for f in fleets:
        d = f.decode
        if d.origin == "inferencex" and f.output_tok_s and f.tpot_ms:
            key = d.model.name, d.gpu.name, d.engine.name, d.expert_dtype, d.input_len, bool(d.draft_tokens)
            workloads[key].append((f.tpot_ms, f.output_tok_s / gpus(f), f))
    front = []
    for entries in workloads.values():
        best = 0.0
        for _, per_gpu, fleet in sorted(entries, key=lambda entry: (entry[0], -entry[1])):
            if per_gpu > best:
                front.append(fleet)
                best = per_gpu
    return front


def planned(options: dict[str, Any]) -> FrontPoint | None:
    try:
        plan = optimize(Problem(**options, prefer="peak"))
    except Infeasible:
        return None
    return FrontPoint(
        **plan.model_dump(include=FrontPoint.model_fields.keys() - {"pools"}), pools=plan.shortlist[0].pools
    )


def promise(fleet: FleetPoint, calibration: Path | None) -> Promise:
    d = fleet.decode
    options = {"slo": f"{fleet.tpot_ms}ms", "gpus": gpus(fleet), "kv_dtype": usual_kv_dtype(d)}
    options |= {"model": d.model.name, "gpu": d.gpu.name, "engine": d.engine.name, "calibration": calibration}
    options |= d.model_dump(include={"expert_dtype", "input_len", "output_len"})
    pins: dict[str, float] = {"decode.draft_tokens": d.draft_tokens or 0}
    free = planned(options | ({"mode": "disaggregated"} if d.draft_tokens else {"pin": pins}))
    for pool, instances in ((fleet.prefill, fleet.prefill_instances), (d, fleet.decode_instances)):
        sizes = {"instances": instances, "gpus": pool.gpus, "ep": pool.ep_size, "attention_tp": pool.tp_size}
        pins |= {f"{pool.phase}.{name}": value for name, value in sizes.items()}
    return Promise(fleet, free, planned(options | {"pin": pins}))


def pool_text(instances: float, p: Point) -> str:
    return f"{instances:g} x {p.gpus}(EP{p.ep_size}/TP{p.tp_size})"


def summary(name: str, plans: list[tuple[FleetPoint, FrontPoint | None]]) -> list[str]:
    found = [(fleet.output_tok_s or 0.0, plan) for fleet, plan in plans if plan]
    ratios = np.array([plan.tok_s / real for real, plan in found])
    inside = np.mean([plan.tok_s_low <= real <= plan.tok_s_high for real, plan in found])
    quantiles = (f"{ratio:.2f}" for ratio in np.quantile(ratios, [0.5, 0.1, 0.9]))
    return [name, f"{len(found)} of {len(plans)}", *quantiles, f"{inside:.0%}"]


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--every", default=1, help="Plan only one fleet in so many.")
@click.option("--calibration", type=click.Path(exists=True, path_type=Path))
def main(folder: Path, every: int, calibration: Path | None) -> None:
    warnings.simplefilter("ignore")
    rows = read_measurements([folder / "field/fleets.csv"], {})
    fleets = measured_fronts([row for row in rows if isinstance(row, FleetPoint)])[::every]
    with ProcessPoolExecutor() as pool:
        results = list(pool.map(partial(promise, calibration=calibration), fleets))
    header = ["Plan over measurement", "Planned", "Median", "p10", "p90", "In 80% interval"]
    free, pinned = ([(r.fleet, getattr(r, name)) for r in results] for name in ("free", "pinned"))
    click.echo(table([header, summary("Free", free), summary("Pinned to the vendor's layouts", pinned)]))
    decoders = [pool for r in results if r.free for pool in r.free.pools if pool.role.decodes]
    odd = sum(pool.dp > 1 and pool.ep < pool.gpus for pool in decoders)
    click.echo(f"\n{odd} of {len(decoders)} decode pools run attention DP over tensor-parallel experts.\n")
    lines = [[f"Above {LISTED_ABOVE}", "Vendor", "Plan", "Free", "Pinned"]]
    for f, free_plan, pinned_plan in results:
        d = f.decode
        real = f.output_tok_s or 0.0
        if free_plan and free_plan.tok_s > LISTED_ABOVE * real:
            name = f"{d.id} {d.gpu.name} {d.engine.name} {d.input_len:g} in, {f.tpot_ms:.0f} ms"
            if d.draft_tokens:
                name += ", MTP"
            vendor = f"{pool_text(f.prefill_instances, f.prefill)}, {pool_text(f.decode_instances, d)}"
            ratios = [f"{plan.tok_s / real:.2f}" if plan else "-" for plan in (free_plan, pinned_plan)]
            lines.append([name, vendor, fleet_text(free_plan.pools), *ratios])
    click.echo(table(lines, left=3))


if __name__ == "__main__":
    main()
