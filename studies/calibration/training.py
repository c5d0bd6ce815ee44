"""Coefficients from scratch: a fit of every plausible offset, pruned to those that the data needs most."""

import itertools

import numpy as np

from costmodel.arrays import Flags
from costmodel.calibration.parameters import GROUPS, SPREAD
from costmodel.calibration.profile import Profile
from costmodel.system import System
from studies.calibration.data import Data
from studies.calibration.fit import Bounds, Fit, scaling, weights

MAX_COEFFICIENTS = 100
MIN_MODELS, MIN_LAYOUTS = 2, 3  # among the rows that a coefficient moves, lest it stand for one of them
ORIGIN_SPREAD = 0.07  # how much clusters and builds differ in their overall pace, in logs
GROUP_SPREAD = {"fused": 0.3, "grouped": 0.2, "attention": 0.3, "host": 0.4}  # each is one family of operators
SHRINKAGE = {0: 0.4, 1: 0.5, 2: 0.5}  # a factor on the spread, by the number of tags in the scope; cross-validated
LEAST_TOTAL_WEIGHT = 300  # in rows. The shrinkage suits thousands, and would drown a user's few.
UNTIMED = 0.8  # the least spread where no kernel timings lie behind a scope

# How far all coefficients together may move a kernel that was timed. A fit would hide other faults there, which a
# search then exploits. Fixed costs get more room, since kernels in a CUDA graph overlap their launches.
RATE_BOUND, LATENCY_BOUND = 1.2, 1.3
TIMED = (
    *("gemm_latency", "gemm_compute", "gemm_memory", "exchange_latency", "exchange_transfer"),
    *("attention_latency", "attention_memory", "prefill_attention_compute", "decode_attention_compute"),
)

_KERNELS = ("gemm_latency", "gemm_compute", "gemm_memory", "small_latency", "small_traffic", "expert_traffic")
_FUSED = ("fused", "fused_latency", "fused_compute", "fused_memory")
_ATTENTION = ("attention", "attention_latency", "attention_memory", "prefill_attention_compute")
_REDUCE = ("reduce_latency", "reduce_member", "reduce_transfer")
_HOST = ("host", "step_overhead", "request_overhead", "rank_sync", "draft_overhead", "eager_launch", "exchange_launch")

# What each trait of a system, or pair of traits, may plausibly change. None names a model, a layout or a row.
OFFSETS = {
    ("hardware",): [
        *_KERNELS,
        *_FUSED,
        *_ATTENTION,
        *_REDUCE,
        "grouped",
        "host",
        "exchange_latency",
        "exchange_transfer",
        "peer_latency",
    ],
    ("network",): ["nic_delay", "reduce_nic", "nic_handshake"],
    ("engine",): [
        *(*_KERNELS, *_FUSED, *_HOST, "attention", "grouped", "reduce_latency", "exchange_transfer", "peer_latency"),
        *("drift", "idle_rows", "interruption", "prompt_bunching", "gather_latency", "rank_spread"),
        *("prompt_overhead", "handoff", "burst", "startup", "ramp", "first_acceptance", "later_acceptance"),
        *("stage_overhead", "pipeline_stall"),
    ],
    ("weights",): [*_FUSED, "expert_tile", "narrow_width", "grouped", "gemm_latency"],
    ("attention",): [*_ATTENTION, "small_latency", "small_traffic", "eager_launch", "skew"],
    ("phase",): ["drift", "skew", "host"],
    ("hardware", "engine"): [
        *("small_latency", "small_traffic", "gemm_compute", "fused", "fused_latency", "fused_compute", "attention"),
        *("host", "request_overhead", "draft_overhead", "reduce_latency", "peer_latency"),
    ],
    ("hardware", "weights"): ["fused", "fused_memory", "fused_latency"],
    ("hardware", "attention"): ["attention", "small_latency", "attention_memory"],
    ("engine", "phase"): ["host", "fused_compute", "small_traffic"],
    ("engine", "weights"): ["fused", "fused_latency", "small_latency"],
    ("engine", "attention"): ["attention", "small_latency"],
}


class Trainer:
    """Fits on any subset of the observations. All fits start from the same run of the cost model."""

    def __init__(self, data: Data) -> None:
        self.data = data
        self.spreads = _plausible(data)
        self.start = data.linearize(Profile())
        self.bounds = _bounds(data, tuple(self.spreads))

    def train(self, rows: Flags) -> Profile:
        """Fits a profile to the chosen observations alone. They also decide which offsets stay."""
        row_weights = weights(self.data, rows) * max(1, LEAST_TOTAL_WEIGHT / rows.sum())
        fit = Fit(self.data, row_weights, self.spreads, Profile(), self.bounds, ORIGIN_SPREAD)
        fit.linearize(self.start)
        fit.keep(_supported(fit))
        fit.step(3)
        fit.run(1)
        _prune(fit, 2 * MAX_COEFFICIENTS)
        fit.run(1)
        _prune(fit, MAX_COEFFICIENTS)
        fit.run(2, most=0.4)
        return fit.profile


def _plausible(data: Data) -> dict[str, float]:
    """Every parameter, and every offset that applies to some system, with their spreads."""
    spreads = {name: SHRINKAGE[0] * spread for name, spread in SPREAD.items()}
    usual_spread = SPREAD | GROUP_SPREAD
    for system in (batch.system for batch in data.batches):
        for traits, targets in OFFSETS.items():
            for target, *scope in itertools.product(targets, *(system.traits[trait] for trait in traits)):
                borrowed = system.kernels.like and set(scope) & set(system.kernels.tags)
                untimed = borrowed or {"widened", "int4"} & set(scope)
                spread = max(usual_spread[target], UNTIMED) if untimed else usual_spread[target]
                spreads[f"{target}@{'+'.join(scope)}"] = spread * SHRINKAGE[len(scope)]
    return spreads


def _supported(fit: Fit) -> Flags:
    """[coefficient]: whether it moves the rows of enough models and layouts."""
    used = fit.weights > 0
    moves = np.abs(fit.jacobian[used]) > 1e-3
    points = list(itertools.compress(fit.data.points, used))

    unscoped = np.array(["@" not in name for name in fit.spreads])

    def enough(keys: list[str], least: int) -> Flags:
        names, index = np.unique(keys, return_inverse=True)
        moved = np.sum([moves[index == number].any(axis=0) for number in range(len(names))], axis=0)
        return (moved >= least) | (unscoped & (moved == len(names)))  # a user's few rows may be all of one model

    return enough([p.model.name for p in points], MIN_MODELS) & enough([str(p.layout) for p in points], MIN_LAYOUTS)


def timed_parameters(system: System) -> list[str]:
    """The parameters whose kernels were timed on this system's GPU."""
    if system.kernels.like:
        return []
    native = "widened" not in system.tags
    fused = GROUPS["fused"] if native and system.engine.own_expert_kernels else []
    return [*TIMED, *GROUPS["grouped"], *fused]


def _bounds(data: Data, names: tuple[str, ...]) -> Bounds:
    """The bounds for every timed GPU with every engine and model among the rows, measured together or not."""
    systems = [batch.system for batch in data.batches]
    gpus = {s.gpu.name: s.gpu for s in systems}
    engines = {s.engine.name: s.engine for s in systems}
    models = {(s.model.name, s.precision.experts): s for s in systems}
    rows = {}
    for gpu, engine, model_system in itertools.product(gpus.values(), engines.values(), models.values()):
        system = model_system.replace(gpu=gpu, engine=engine)
        if timed := timed_parameters(system):
            sums = dict(zip(SPREAD, scaling(names, system.tags - {f"gpu={gpu.name}"}), strict=True))
            for name in timed:
                rows[name, sums[name].tobytes()] = sums[name], LATENCY_BOUND if "latency" in name else RATE_BOUND
    sums_of, most = zip(*rows.values(), strict=True) if rows else ((), ())
    return Bounds(np.reshape(sums_of, (-1, len(names))), np.log(most))


def _prune(fit: Fit, count: int) -> None:
    """Drop, one at a time, the coefficient whose loss the others can best make up for."""
    matrix, vector = fit.normal_equations()
    inverse = np.linalg.inv(matrix)
    size = len(fit.logs)
    logs = (inverse @ vector)[:size]
    kept = np.ones(size, bool)
    inverse = inverse[:size, :size].copy()
    while kept.sum() > count:
        drop = np.flatnonzero(kept)[np.argmin(logs[kept] ** 2 / inverse.diagonal()[kept])]
        column = inverse[:, drop] / inverse[drop, drop]
        logs = logs - column * logs[drop]
        kept[drop] = False
        inverse -= np.outer(column, inverse[drop])
    fit.logs = logs
    fit.keep(kept)
