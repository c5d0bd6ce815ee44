"""The shipped coefficients: a fit of every plausible offset, pruned to the few that the data needs most."""

import itertools

import numpy as np

from costmodel.candidates import Array
from costmodel.knobs import SPREAD
from studies.fit import Data, Fit

MAX_COEFFICIENTS = 100

KERNELS = ["latency", "compute", "memory", "experts", "attention"]
# What each trait of a system, or pair of traits, may plausibly change.
OFFSETS = {
    ("hardware",): [
        "all",
        *KERNELS,
        "host",
        "expert_memory",
        "expert_latency",
        "expert_compute",
        "reduce_latency",
        "reduce_transfer",
        "exchange_latency",
        "attention_memory",
    ],
    ("engine",): [
        "all",
        *KERNELS,
        "host",
        "step_overhead",
        "request_overhead",
        "rank_sync",
        "eager_launch",
        "interruption",
        "reduce_latency",
        "exchange_latency",
        "draft_overhead",
        "prompt_bunching",
    ],
    ("weights",): ["experts", "expert_latency", "expert_compute", "expert_memory", "expert_tile", "gemm_latency"],
    ("attention",): ["attention", "attention_latency", "attention_memory", "small_latency", "latency", "skew"],
    ("phase",): ["drift", "skew", "overlap_leak", "host", "compute"],
    ("hardware", "engine"): ["all", "latency", "experts", "attention", "host"],
    ("hardware", "weights"): ["experts", "expert_memory", "expert_latency"],
    ("hardware", "attention"): ["attention", "latency", "attention_memory"],
    ("engine", "weights"): ["experts", "latency"],
    ("engine", "attention"): ["attention", "latency"],
}


def plausible(data: Data, train: Array) -> dict[str, float]:
    """Every knob, and every offset whose scope the training rows have, with their spreads."""
    spreads = dict(SPREAD)
    for batch in data.batches:
        if train[batch.rows].any():
            for traits, targets in OFFSETS.items():
                for scope in itertools.product(*(batch.system.traits[trait] for trait in traits)):
                    for target in targets:
                        spread = SPREAD.get(
                            target, {"all": 0.1, "compute": 0.15, "memory": 0.15, "host": 0.4}.get(target, 0.3)
                        )
                        spreads[f"{target}@{'+'.join(scope)}"] = spread * 0.7 ** len(scope)
    return spreads


def train(data: Data, rows: Array) -> dict[str, float]:
    """Coefficients from the chosen rows alone: those decide which offsets stay, too."""
    fit = Fit(data, data.weights(rows), plausible(data, rows), {})
    fit.run(8)
    _prune(fit, 2 * MAX_COEFFICIENTS)
    fit.run(3)
    _prune(fit, MAX_COEFFICIENTS)
    fit.run(6)
    return {name: round(factor, 4) for name, factor in sorted(fit.coefficients.items())}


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
