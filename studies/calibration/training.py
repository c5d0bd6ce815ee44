"""Coefficients from scratch: a fit of every plausible offset, pruned to the few that the data needs most."""

import itertools
from collections import defaultdict

import numpy as np

from costmodel.arrays import Flags
from costmodel.calibration.parameters import SPREAD
from costmodel.system import System
from studies.calibration.fit import Data, Fit

MAX_COEFFICIENTS = 100
MIN_LAYOUTS = 3  # behind an offset, lest it stand for one layout
GROUP_SPREAD = {
    "all": 0.1,
    "compute": 0.08,
    "memory": 0.15,
    "latency": 0.3,
    "fused": 0.3,
    "grouped": 0.2,
    "attention": 0.3,
    "host": 0.4,
}
SHRINKAGE = {1: 0.7, 2: 0.3}  # of the spread, by the number of tags in the scope
UNMEASURED = 1.6  # times the spread, where no kernel timings lie behind a scope

# Offsets for the very kernels that were timed. A fit would hide other faults in them, which a search then exploits.
TIMED = {"grouped@fp8", "grouped@hopper", "grouped@nvidia"}

# What each trait of a system, or pair of traits, may plausibly change. None names a model, a layout or a row.
OFFSETS = {
    ("hardware",): [
        *GROUP_SPREAD,
        *("fused_latency", "fused_compute", "fused_memory", "attention_memory"),
        *("reduce_latency", "reduce_member", "reduce_transfer", "exchange_latency"),
    ],
    ("engine",): [
        *GROUP_SPREAD,
        *("step_overhead", "request_overhead", "rank_sync", "draft_overhead", "eager_launch"),
        *("exchange_transfer", "fused_compute", "peer_latency"),
        *("drift", "interruption", "prompt_bunching", "reduce_latency", "exchange_latency"),
    ],
    ("weights",): [
        "fused",
        "fused_latency",
        "fused_compute",
        "fused_memory",
        "expert_tile",
        "narrow_width",
        "grouped",
        "gemm_latency",
    ],
    ("attention",): [
        "attention",
        "attention_latency",
        "attention_memory",
        "prefill_attention_compute",
        "small_latency",
        "latency",
        "skew",
    ],
    ("phase",): ["drift", "skew", "host", "compute"],
    ("hardware", "engine"): ["all", "latency", "fused", "attention", "host"],
    ("hardware", "weights"): ["fused", "fused_memory", "fused_latency"],
    ("hardware", "attention"): ["attention", "latency", "attention_memory"],
    ("engine", "weights"): ["fused", "latency"],
    ("engine", "attention"): ["attention", "latency"],
}


def train(data: Data, rows: Flags) -> dict[str, float]:
    """Coefficients from the chosen rows alone; those also decide which offsets stay."""
    fit = Fit(data, data.weights(rows), _plausible(data, rows), {})
    fit.run(8)
    _prune(fit, 2 * MAX_COEFFICIENTS)
    fit.run(3)
    _prune(fit, MAX_COEFFICIENTS)
    fit.run(6)
    return fit.rounded()


def _plausible(data: Data, rows: Flags) -> dict[str, float]:
    """Every parameter, and every offset whose scope has enough layouts among the rows, with their spreads."""
    spreads, own_spread = dict(SPREAD), SPREAD | GROUP_SPREAD
    layouts: dict[str, set[object]] = defaultdict(set)
    for batch in data.batches:
        seen = {data.points[row].layout for row in batch.rows if rows[row]}
        for traits, targets in OFFSETS.items():
            for target, *scope in itertools.product(targets, *(batch.system.traits[trait] for trait in traits)):
                name = f"{target}@{'+'.join(scope)}"
                layouts[name] |= seen
                if len(layouts[name]) >= MIN_LAYOUTS and name not in TIMED:
                    unmeasured = UNMEASURED if _unmeasured(batch.system, scope) else 1.0
                    spreads[name] = own_spread[target] * SHRINKAGE[len(scope)] * unmeasured
    return spreads


def _unmeasured(system: System, scope: list[str]) -> bool:
    return bool(system.kernels.like and set(scope) & set(system.kernels.tags)) or bool({"widened", "int4"} & set(scope))


def _prune(fit: Fit, count: int) -> None:
    """Drop, one at a time, the coefficient whose loss the others can best make up for."""
    matrix, target = fit.normal_equations()
    inverse = np.linalg.inv(matrix)
    logs, kept = inverse @ target, np.ones(len(target), bool)
    while kept.sum() > count:
        drop = np.flatnonzero(kept)[np.argmin(logs[kept] ** 2 / inverse.diagonal()[kept])]
        column = inverse[:, drop] / inverse[drop, drop]
        logs, inverse, kept[drop] = logs - column * logs[drop], inverse - np.outer(column, inverse[drop]), False
    fit.logs = logs
    fit.keep(list(itertools.compress(fit.spreads, kept)))
