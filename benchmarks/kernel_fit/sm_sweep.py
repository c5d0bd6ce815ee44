"""How DeepEP V1's normal mode across H100 nodes speeds up with its SMs. `FORWARDING_SM_SHARE` comes from here."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from costmodel import catalog
from costmodel.operators import collectives
from kernel_fit import solve, timings
from kernel_fit.forms import Kernel, time_us

NIC_GB_S = 43.0
FAMILY = "across_nodes"
GPU = "h100"


def report(folder: Path, links: Mapping[str, float]) -> Iterator[str]:
    """`links` are Hopper's inside one node: the sweep gives only the product of `sm_gb_s` and the share."""
    rows = timings.read(folder, FAMILY, gpu=GPU)
    gpu = catalog.gpu(GPU)
    given = {"sm_gb_s": links["sm_gb_s"], "normal_gb_s": links["normal_gb_s"], "nic_gb_s": NIC_GB_S}
    fixed_us = links["normal_us"] + collectives.NORMAL_HOPS * gpu.nic_latency_us

    def fit(*free: str, **more: float) -> solve.Fit:
        return solve.fit(FAMILY, None, {GPU: rows}, free, given | more)

    fits = {
        "norm": fit("t0_us", "forwarding_share", "p"),
        "max": fit("t0_us", "forwarding_share"),
    }
    yield "Normal mode across H100 nodes, with " + " ".join(f"{name}={x:g}" for name, x in given.items())
    for label, found in fits.items():
        values = " ".join(f"{name}={x:g}" for name, x in found.values.items() if name not in given)
        yield f"  {label:10} {values:48} {solve.describe(found)}"
    for way in collectives.FORWARDING_SM_SHARE:
        one_way = {GPU: timings.take(rows, rows["way"] == way)}
        one_way_fit = solve.fit(FAMILY, None, one_way, ["forwarding_share"], given | {"t0_us": fixed_us})
        share = one_way_fit.values["forwarding_share"]
        yield f"  {way} alone: forwarding_share={share:g}"
    largest = timings.take(rows, rows["tokens_per_gpu"] == rows["tokens_per_gpu"].max())
    fitted = [time_us(Kernel(FAMILY, None, gpu, found.values), largest) for found in fits.values()]
    times_ms = np.array([largest["time_us"], *fitted]).T / 1e3
    yield f"\nMilliseconds for {largest['tokens_per_gpu'][0]:.0f} tokens per GPU, as dispatch / combine"
    yield "nodes  SMs" + "".join(f"{label:>17}" for label in ("measured", *fits))
    for nodes, sms in sorted(set(zip(largest["nodes"], largest["sms"], strict=True))):
        here = (largest["nodes"] == nodes) & (largest["sms"] == sms)
        dispatch, combine = (times_ms[here & (largest["way"] == way)][0] for way in ("dispatch", "combine"))
        yield f"{nodes:5.0f}{sms:5.0f}" + "".join(f"{d:9.2f} /{c:6.2f}" for d, c in zip(dispatch, combine, strict=True))
