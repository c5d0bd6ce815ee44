"""The 80% intervals of instances at a given batch, and of fleets at a given concurrency."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from costmodel.arrays import Floats
from costmodel.calibration.error import COVERAGE, Sites
from costmodel.calibration.evidence import sites
from costmodel.closed_loop import BATCH_SHARES, Adjust, ClosedLoops, Loop
from costmodel.deployment import Group
from costmodel.system import System

ENDS = (1 - COVERAGE) / 2, (1 + COVERAGE) / 2
DRAWS = 2000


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
    by_cluster = defaultdict(list)
    for column, (system, _) in enumerate(instances):
        by_cluster[system.cluster].append(column)
    result = np.empty((DRAWS, len(instances)))
    for seed, columns in enumerate(by_cluster.values()):
        each = (instances[column][1] for column in columns)
        together = Sites._make(np.concatenate(field) for field in zip(*each, strict=True))
        result[:, columns] = instances[columns[0]][0].posterior.draws(together, DRAWS, np.random.default_rng(seed))
    return result


def adjusted(groups: Sequence[Group], adjust: Adjust) -> list[Group]:
    return [group._replace(system=adjust(group.system)) for group in groups]


def decoding(loops: ClosedLoops, loop: Loop) -> list[Group]:
    """Each deployment's decode instance, at the batch that the loop settles at."""
    batch = loop.requests_per_s * loop.tpot_s * loops.output_len / loops.decode_gpus
    groups = []
    for system, instances, rows in loops.decode:
        own = rows[:: len(BATCH_SHARES)] // len(BATCH_SHARES)
        groups.append(Group(system, instances[:: len(BATCH_SHARES)].replace(batch_per_gpu=batch[own]), own))
    return groups


def loop_errors(loops: ClosedLoops, adjust: Adjust = lambda system: system) -> Loop:
    """The same for the time per request and the TPOT of fleets: [end, deployment].

    Each pool in turn is moved to an end of its interval. Their errors are independent, so the changes add in squares.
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
    return Loop(*np.sqrt((changes**2).sum(axis=0)) * [[-1], [1]])
