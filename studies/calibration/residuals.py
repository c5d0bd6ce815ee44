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
MOST_DOUBT = 0.4  # past which a fleet's row says nothing about a pool
NUDGE, STEPS = 0.1, 8


class Residual(NamedTuple):
    row: OwnRow
    observation: int  # the first of the row that it comes from
    centre_terms: dict[str, float]


def residuals(data: Data, profile: Profile) -> list[Residual]:
    """Against the profile without any own row. An instance's row gives one, and a fleet's row up to two."""
    prior = profile.replace(own=())
    adjust, too_fast = under(prior), data.too_fast(data.predict(prior))
    observation_of = np.full(len(data.probes), -1)  # [probe]
    observation_of[data.probe_of[~data.of_fleet]] = np.flatnonzero(~data.of_fleet)
    doubts = np.where(observation_of >= 0, 0.0, np.inf)
    found = _of_groups(adjusted(data.batches, adjust), too_fast[observation_of], doubts, observation_of)
    if data.loops:
        errors, pool_doubts, loop = _pool_errors(data, data.loops, prior)
        firsts = np.flatnonzero(data.of_fleet & data.first_of_row)
        for groups, error, doubt in zip(
            (data.loops.prefill, decoding(data.loops, loop)), errors, pool_doubts, strict=True
        ):
            found += _of_groups(adjusted(groups, adjust), error, doubt, firsts)
    return sorted((own for own in found if data.absolute[own.observation]), key=lambda own: own.observation)


def _of_groups(groups: list[Group], errors: Floats, doubts: Floats, observations: Ints) -> list[Residual]:
    found = []
    for system, instances, rows in groups:
        at, terms = sites(system, instances), centre_terms(system, instances)
        gpu, engine, decodes = system.cluster
        for i in np.flatnonzero(doubts[rows] <= MOST_DOUBT):
            row = OwnRow(
                gpu=gpu,
                engine=engine,
                decodes=decodes,
                model=system.model_key,
                layout=at.layout[i].round(4).tolist(),
                load=at.load[i].round(4).tolist(),
                terms={name: round(times, 4) for name, times in zip(FURTHER, at.terms[i], strict=True) if times},
                error=round(errors[rows[i]], 4),
                doubt=round(doubts[rows[i]], 4),
            )
            found.append(Residual(row, int(observations[rows[i]]), {name: own[i] for name, own in terms.items()}))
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

    def settled(errors: Floats) -> Loop:
        return loops.settle(prefill.slowed(np.exp(errors[0])), decode.slowed(np.exp(errors[1])[:, None]))

    def figures(errors: Floats) -> Floats:
        rate, tpot_s, ttft_s = settled(errors)
        return np.log([rate * loops.output_len, 1e3 * tpot_s, 1e3 * ttft_s])

    errors, nudges, prior = np.zeros((2, fleets)), NUDGE * np.eye(2)[..., None], np.eye(2) / POOL_SPREAD**2
    for _ in range(STEPS):
        slopes = np.array([figures(errors + nudge) - figures(errors - nudge) for nudge in nudges]) / (2 * NUDGE)
        precision = np.einsum("pfn,fn,qfn->npq", slopes, weights, slopes) + prior
        pull = np.einsum("pfn,fn->np", slopes, weights * (measured - figures(errors))) - errors.T / POOL_SPREAD**2
        errors += np.linalg.solve(precision, pull[..., None])[..., 0].T.clip(-0.5, 0.5)
    total = 1 / np.diagonal(np.linalg.inv(precision), axis1=1, axis2=2).T
    from_row = np.maximum(total - POOL_SPREAD**-2, 1e-6)  # the precision without the prior
    return errors * total / from_row, from_row**-0.5, settled(errors)
