"""Tunes plans on simulated clusters: the cost model itself, with other hardware and fixed costs, and with noise."""

import tempfile
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

import moeplan
from costmodel import catalog
from costmodel.arrays import one
from costmodel.calibration.profile import Profile
from costmodel.deployment import Deployment
from costmodel.specs import Gpu
from moeplan.api.rows import as_points, table_rows
from moeplan.documents import tasks
from moeplan.files.points import POINTS
from optimizer.judges import deliver
from optimizer.max_batch import Batcher
from studies.tune.results import predicted

NOISE = 0.03
PROBLEMS: list[dict[str, Any]] = [
    {"slo": "20tps", "gpus": 226},
    {"slo": "30tps", "gpus": 128, "gpu": "h200", "engine": "vllm", "input_len": 2000, "output_len": 1000},
    {"slo": "40tps", "gpus": 144, "gpu": "gb200", "model": "kimi-k2.5", "input_len": 8000, "output_len": 1000},
    {"slo": "50tps", "gpus": 32, "gpu": "h100", "model": "qwen3-235b-a22b-fp8", "input_len": 1000, "output_len": 1000},
    {"slo": "25tps", "ttft": "3s", "gpus": 2000, "gpu": "b200", "input_len": 4000, "output_len": 800},
]


class Cluster(NamedTuple):
    gpu: Gpu
    profile: Profile

    @classmethod
    def drawn_around(cls, gpu: Gpu, rng: np.random.Generator) -> "Cluster":
        """A random cluster around this GPU. Each factor is drawn evenly in its logarithm."""

        def factor(least: float, most: float) -> float:
            return float(np.exp(rng.uniform(np.log(least), np.log(most))))

        hardware = {
            "hbm_tb_s": gpu.hbm_tb_s * factor(0.65, 1.15),
            "link_gb_s": gpu.link_gb_s * factor(0.6, 1.15),
            "nic_gb_s": gpu.nic_gb_s * factor(0.4, 1.3),
            "nic_latency_us": gpu.nic_latency_us * factor(0.7, 3),
        }
        shipped = catalog.profile().coefficients
        fixed_costs = {name: shipped.get(name, 1.0) * factor(0.6, 2) for name in ("latency", "host")}
        return cls(gpu.replace(**hardware), catalog.profile().replace(coefficients=shipped | fixed_costs))

    def measure(self, folder: Path, rng: np.random.Generator) -> None:
        """Fills in a benchmark's points.csv, as a program of --run would."""
        points = [
            point.replace(gpu=self.gpu) for _, point in as_points(table_rows(folder / "points.csv", {}, False, POINTS))
        ]
        slowdowns = np.exp(rng.normal(0, NOISE, len(points)))
        figures = pl.DataFrame([prediction.model_dump() for prediction in predicted(points, self.profile)])
        measured = {"tok_s_per_gpu": figures["tok_s_per_gpu"] / slowdowns}
        measured["tpot_ms"] = figures["tpot_ms"].cast(pl.Float64) * slowdowns
        pl.read_csv(folder / "points.csv").with_columns(**measured).write_csv(folder / "measured.csv")

    def delivers(self, plan: moeplan.Plan) -> float:
        """The plan's tok/s on this cluster. Where a pool's batch would miss an SLO, it is cut until it keeps them."""
        problem = plan.problem.replace(gpu=self.gpu, calibration=self.profile)
        task = tasks.task(problem, None)
        pools = []
        for pool in plan.deployment(task.systems).pools:
            batcher = Batcher(pool.system)
            field = pool.role.batch_field
            c = pool.serving(plan.workload)
            units = batcher.max_batch(c, task.slo)[0]
            if not one(units):
                return 0.0
            batch = min(one(batcher.with_batch(c, units).column(field)), getattr(pool.instance, field))
            pools.append(replace(pool, instance=pool.instance.replace(**{field: batch})))
        return deliver([Deployment(tuple(pools))], task.traffic)[0].tok_s


class Outcome(NamedTuple):
    """Shares of the best plan's throughput, and the plans' own figures over what they deliver."""

    share_before: float
    share_after: float
    figure_before: float
    figure_after: float
    is_in_interval: bool
    benchmarks: int
    most_gpus: int  # of one benchmark


def tuned(seed: int, benchmarks: int = 4) -> Outcome:
    problem = moeplan.Problem(**PROBLEMS[seed % len(PROBLEMS)])
    rng = np.random.default_rng(seed)
    cluster = Cluster.drawn_around(problem.gpu_spec(), rng)
    with tempfile.TemporaryDirectory() as out, warnings.catch_warnings(action="ignore"):
        best = moeplan.optimize(problem.replace(gpu=cluster.gpu, calibration=cluster.profile))
        before = moeplan.optimize(problem)
        tuning = moeplan.tune(problem, out=out, benchmarks=benchmarks, run=lambda folder: cluster.measure(folder, rng))
    after = tuning.plan
    delivered = [cluster.delivers(plan) for plan in (before, after)]
    figures = [plan.tok_s / max(tok_s, 1e-9) for plan, tok_s in zip((before, after), delivered, strict=True)]
    is_in_interval = after.tok_s_low <= delivered[1] <= after.tok_s_high
    sizes = [benchmark.gpus for benchmark in tuning.benchmarks]
    return Outcome(*(tok_s / best.tok_s for tok_s in delivered), *figures, is_in_interval, len(sizes), max(sizes))
