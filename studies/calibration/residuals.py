"""What measured rows say about the error of each instance in them."""

from typing import NamedTuple

import numpy as np

from costmodel.arrays import Floats, Ints
from costmodel.calibration.error import FURTHER
from costmodel.calibration.evidence import centre_terms, sites
from costmodel.calibration.intervals import adjusted, decoding
from costmodel.calibration.profile import OwnRow, Profile
from costmodel.closed_loop import ClosedLoops, Loop
from costmodel.deployment import Group
from studies.calibration.data import Data, under

# The deviation of each of a closed loop's figures, given both pools' speeds. Assumed; TTFT is mostly queueing.
LOOP_NOISE = {"output_tok_s": 0.07, "tpot_ms": 0.02, "ttft_ms": 0.8}
PACED_TTFT_NOISE = 0.15  # where clients do not start together
POOL_SPREAD = 0.5  # of a pool's error; it only keeps the search for that from running away
MOST_DEVIATION = 0.4  # of a pool's error; past it, a fleet's row says nothing about that pool
NUDGE = 0.1
STEPS = 8


class Residual(NamedTuple):
    row: OwnRow
    observation: int  # the first observation of the row that it comes from
    centre_terms: dict[str, float]


def residuals(data: Data, profile: Profile) -> list[Residual]:
    """The residuals against the profile without the user's rows. An instance's row gives one, a fleet's up to two."""
    prior = profile.replace(own=())
    adjust = under(prior)
    too_fast = data.too_fast(data.predict(prior))
    observation_of = np.full(len(data.probes), -1)  # [probe]
    observation_of[data.probe_of[~data.of_fleet]] = np.flatnonzero(~data.of_fleet)
    deviations = np.where(observation_of >= 0, 0.0, np.inf)
    found = _of_groups(adjusted(data.batches, adjust), too_fast[observation_of], deviations, observation_of)
    if data.loops:
        errors, pool_deviations, loop = _pool_errors(data, data.loops, prior)
        firsts = np.flatnonzero(data.of_fleet & data.first_of_row)
        for groups, error, deviation in zip(
            (data.loops.prefill, decoding(data.loops, loop)), errors, pool_deviations, strict=True
        ):
            found += _of_groups(adjusted(groups, adjust), error, deviation, firsts)
    return sorted(
        (residual for residual in found if data.absolute[residual.observation]),
        key=lambda residual: residual.observation,
    )


def _of_groups(groups: list[Group], errors: Floats, deviations: Floats, observations: Ints) -> list[Residual]:
    found = []
    for system, instances, rows in groups:
        group_sites = sites(system, instances)
        terms = centre_terms(system, instances)
        gpu, engine, decodes = system.cluster
        for i in np.flatnonzero(deviations[rows] <= MOST_DEVIATION):
            row = OwnRow(
                gpu=gpu,
                engine=engine,
                decodes=decodes,
                model=system.model_key,
                layout=group_sites.layout[i].round(4).tolist(),
                load=group_sites.load[i].round(4).tolist(),
                terms={
                    name: round(times, 4) for name, times in zip(FURTHER, group_sites.terms[i], strict=True) if times
                },
                error=round(errors[rows[i]], 4),
                doubt=round(deviations[rows[i]], 4),
            )
            found.append(Residual(row, int(observations[rows[i]]), {name: values[i] for name, values in terms.items()}))
    return found


def _pool_errors(data: Data, loops: ClosedLoops, profile: Profile) -> tuple[Floats, Floats, Loop]:
    """The errors of prefill and decode that best explain each fleet's figures, by Gauss-Newton steps; their deviations,
    both [pool, fleet]; and the loop with those errors."""
    prefill, decode = loops.speeds(under(profile))
    fleets = len(loops.clients)
    measured, weights = np.zeros((2, len(LOOP_NOISE), fleets))  # [figure, fleet]
    for figure, (name, noise) in enumerate(LOOP_NOISE.items()):
        rows = data.of_fleet & (data.figures == name)
        measured[figure, data.fleet_of[rows]] = np.log(data.measured[rows])
        weights[figure, data.fleet_of[rows]] = noise**-2
    weights[-1] *= np.where(loops.start_together, 1, (LOOP_NOISE["ttft_ms"] / PACED_TTFT_NOISE) ** 2)

    def loop_with(errors: Floats) -> Loop:
        return loops.settle(prefill.slowed(np.exp(errors[0])), decode.slowed(np.exp(errors[1])[:, None]))

    def figures(errors: Floats) -> Floats:
        rate, tpot_s, ttft_s = loop_with(errors)
        return np.log([rate * loops.output_len, 1e3 * tpot_s, 1e3 * ttft_s])

    errors = np.zeros((2, fleets))
    nudges = NUDGE * np.eye(2)[..., None]
    prior = np.eye(2) / POOL_SPREAD**2
    for _ in range(STEPS):
        slopes = np.array([figures(errors + nudge) - figures(errors - nudge) for nudge in nudges]) / (2 * NUDGE)
        precision = np.einsum("pfn,fn,qfn->npq", slopes, weights, slopes) + prior
        pull = np.einsum("pfn,fn->np", slopes, weights * (measured - figures(errors))) - errors.T / POOL_SPREAD**2
        errors += np.linalg.solve(precision, pull[..., None])[..., 0].T.clip(-0.5, 0.5)
    total = 1 / np.diagonal(np.linalg.inv(precision), axis1=1, axis2=2).T
    from_row = np.maximum(total - POOL_SPREAD**-2, 1e-6)  # the precision without the prior
    return errors * total / from_row, from_row**-0.5, loop_with(errors)
