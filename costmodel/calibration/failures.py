"""What layouts that failed on a user's cluster say about those that were never started there.

A failure does not name its cause. So each trait of the failed layout is a suspect, and the suspects share the blame.
A trait is cleared once a layout that has it has run, and it takes more blame if it explains other failures too.
"""

import math

import numpy as np

from costmodel.arrays import Flags, Floats
from costmodel.calibration.error import layout_of
from costmodel.calibration.profile import FailedRun
from costmodel.candidates import Candidates
from costmodel.roles import ROLES
from costmodel.system import System

# How likely each trait is to be the cause, before any evidence: of any failure, and of one for lack of memory. Assumed.
SUSPECTS = {
    "same sizes": (1.0, 1.0),
    "at least as large": (1.0, 0.0),
    "at most as large": (0.5, 1.0),
    "several nodes": (0.5, 0.0),
    "expert parallelism": (0.3, 0.0),
    "attention DP": (0.3, 0.0),
    "attention TP": (0.3, 0.0),
    "pipeline": (1.0, 0.0),
    "context parallelism": (1.0, 0.0),
    "drafts": (1.5, 0.2),
    "microbatches": (1.0, 0.2),
}
REPEATED = 3.0  # the factor on a suspect's blame, for each further failure that it explains
LEAST_CHANCE = 0.25  # no plan has a layout whose chance of running is lower
MARGIN_STEP = 0.05  # the further share of a GPU's memory that stays free after each time that it ran out


def chance_of_running(system: System, c: Candidates) -> Floats:
    """The chance that each layout runs; 1 for all if nothing has failed."""
    chance = np.ones(len(c))
    failures = failures_on(system)
    if not failures:
        return chance
    layouts = np.broadcast_to(layout_of(c), (len(c), len(failures[0].layout)))
    rows = system.posterior.rows
    ran = rows.layout[np.isin(rows.model, _keys(system))]
    failed = np.array([failure.layout for failure in failures])
    for failure in failures:
        cleared = _shared_traits(system, failure, ran).any(axis=1)
        explained = _shared_traits(system, failure, failed).sum(axis=1)
        usual = np.array([odds[failure.out_of_memory] for odds in SUSPECTS.values()])
        blame = usual * (explained > 0) * ~cleared * REPEATED**explained
        same_layout = np.abs(layouts - failure.layout).sum(axis=1) < 1e-3
        if blame.any():
            chance *= (1 - blame @ _shared_traits(system, failure, layouts) / blame.sum()) * ~same_layout
        elif not failure.out_of_memory:  # else it ran before, and the wider margin is the remedy
            chance *= ~same_layout
    return chance


def failures_on(system: System) -> list[FailedRun]:
    setting = (system.gpu.name, system.engine.name)
    keys = _keys(system)
    return [run for run in system.profile.failed if (run.gpu, run.engine) == setting and run.model in keys]


def _keys(system: System) -> list[str]:
    """The model keys that share failures. Decode and aggregated instances start the same kernels; prefill does not."""
    phases = (role.phase for role in ROLES.values() if role.decodes == system.role.decodes)
    return [phase + system.model_key.removeprefix(system.phase) for phase in phases]


def with_wider_margin(system: System) -> System:
    """A layout that ran out of memory shows that the estimate is too low, for every layout that fills its GPUs."""
    times = sum(failure.out_of_memory for failure in failures_on(system))
    if not times:
        return system
    return system.replace(memory_margin=system.memory_margin + MARGIN_STEP * times)


def _shared_traits(system: System, failure: FailedRun, layouts: Floats) -> Flags:
    """The traits that each layout shares with a failed one: [suspect, layout]. Sizes are in doublings."""
    both = np.vstack([failure.layout, layouts]).round(3)
    gpus, tp, ep, pp, cp, drafts, microbatches, _ = both.T
    traits = {
        "same sizes": (both[:, :5] == both[0, :5]).all(axis=1),
        "at least as large": gpus >= gpus[0],
        "at most as large": gpus <= gpus[0],
        "several nodes": gpus > math.log2(system.gpu.gpus_per_node) + 1e-3,
        "expert parallelism": ep > 0,
        "attention DP": gpus - pp > tp + 1e-2,
        "attention TP": tp > 0,
        "pipeline": pp > 0,
        "context parallelism": cp > 0,
        "drafts": drafts > 0,
        "microbatches": microbatches > 0,
    }
    has = np.array([traits[name] for name in SUSPECTS])
    return has[:, :1] & has[:, 1:]
