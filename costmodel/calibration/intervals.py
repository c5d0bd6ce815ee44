"""The 80% intervals of instances at a given batch, and of fleets at a given concurrency."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from costmodel.arrays import Floats
from costmodel.calibration.error import ENDS, Sites
from costmodel.calibration.evidence import sites
from costmodel.closed_loop import BATCH_SHARES, Adjust, ClosedLoops, Loop
from costmodel.deployment import Group
from costmodel.system import System

DRAWS = 2000
# The correlation between the errors of one cluster's phases. Assumed from ten origins that measured both prefill and
# decode, where it is 0.8, or 0.5 without the slowest.
PHASES_SHARE = 0.6


def time_errors(groups: Sequence[Group]) -> Floats:
    """The log of an instance's time over the predicted one, at the fast end and at the slow: [end, row]."""
    result = np.empty((2, sum(len(group.rows) for group in groups)))
    for system, instances, rows in groups:
        result[:, rows] = system.posterior.quantiles(sites(system, instances), ENDS)
    return result


def joint_errors(instances: Sequence[tuple[System, Sites]]) -> Floats:
    """Draws of the errors of single instances that are compared, or run together: [draw, instance].

    Those on one cluster share much of their error. The draws are always the same.
    """
    by_phase = defaultdict(list)
    for column, (system, _) in enumerate(instances):
        by_phase[system.gpu.name, system.engine.name, system.phase].append(column)
    rng = np.random.default_rng(0)
    result = np.empty((DRAWS, len(instances)))
    of_cluster = {key[:2]: _normals(rng, 1) for key in by_phase}
    for key, columns in by_phase.items():
        normals = _normals(rng, len(columns))
        level = normals.mean(axis=1, keepdims=True)  # what moves all of the phase's instances together
        shared = np.sqrt(PHASES_SHARE / len(columns)) * of_cluster[key[:2]] + np.sqrt(1 - PHASES_SHARE) * level
        phase_sites = (instances[column][1] for column in columns)
        together = Sites._make(np.concatenate(field) for field in zip(*phase_sites, strict=True))
        result[:, columns] = instances[columns[0]][0].posterior.draws(together, normals - level + shared, rng)
    return result


def _normals(rng: np.random.Generator, count: int) -> Floats:
    """Each draw comes with its opposite, which halves the luck in a quantile: [draw, count]."""
    half = rng.standard_normal((DRAWS // 2, count))
    return np.concatenate([half, -half])


def adjusted(groups: Sequence[Group], adjust: Adjust) -> list[Group]:
    return [group._replace(system=adjust(group.system)) for group in groups]


def decoding(loops: ClosedLoops, loop: Loop) -> list[Group]:
    """Each deployment's decode instance, at the batch that the loop settles at."""
    batch = loop.requests_per_s * loop.tpot_s * loops.output_len / loops.decode_gpus
    groups = []
    for system, instances, rows in loops.decode:
        deployments = rows[:: len(BATCH_SHARES)] // len(BATCH_SHARES)
        groups.append(
            Group(system, instances[:: len(BATCH_SHARES)].replace(batch_per_gpu=batch[deployments]), deployments)
        )
    return groups


def loop_errors(loops: ClosedLoops, adjust: Adjust = lambda system: system) -> Loop:
    """The log errors of fleets' time per request and TPOT, at both ends: [end, deployment].

    Each pool in turn is moved to an end of its interval. The changes add as two errors with that correlation do.
    """
    prefill, decode = loops.speeds(adjust)
    centre = loops.settle(prefill, decode)
    prefill_ends = np.exp(time_errors(adjusted(loops.prefill, adjust)))
    decode_ends = np.exp(time_errors(adjusted(decoding(loops, centre), adjust)))
    moved = (
        loops.settle(prefill.slowed(prefill_ends), decode),
        loops.settle(prefill, decode.slowed(decode_ends[..., None])),
    )
    changes = np.log(np.array(moved) / np.array(centre)[:, None])  # [pool, figure, end, deployment]
    return Loop(*np.sqrt((changes**2).sum(axis=0) + 2 * PHASES_SHARE * changes.prod(axis=0)) * [[-1], [1]])
