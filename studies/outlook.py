"""What a deployment delivers within its SLOs if the model is off: its interval, and its chances against others.

A slower step takes a smaller batch to keep an SLO, so it loses more than its own share. A faster one allows a larger
batch, as far as memory does.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from constraints import Slo
from costmodel.arrays import Floats
from costmodel.calibration.error import ENDS, Sites
from costmodel.calibration.evidence import sites
from costmodel.calibration.intervals import joint_errors
from costmodel.deployment import Deployment, Pool, as_run, grouped
from costmodel.serving import estimate, requests_per_gpu_s
from costmodel.specs import Workload
from optimizer.max_batch import Batcher

ERRORS = np.array([-2, -1.2, *np.arange(-8, 9) / 10, 1.2, 2])  # in log time: where each pool is scored
AS_PREDICTED = len(ERRORS) // 2
AT_ITS_LIMIT = 0.98  # a pool below this share of its highest rate within the SLOs has a reason to keep its batch


class Promised(NamedTuple):
    deployment: Deployment
    workload: Workload
    slo: Slo


class Response(NamedTuple):
    """How one pool responds to an error of the model. Arrays are [error]."""

    pool: Pool
    site: Sites
    requests_per_s: float  # one instance's predicted rate
    shares: Floats  # the share of that rate that it delivers; 0 where no batch keeps the SLOs
    batches: Floats  # per GPU

    def share(self, errors: Floats) -> Floats:
        """The share of the predicted rate at each error.

        Between a point where a batch keeps the SLOs and one where none does, the nearer one counts.
        """
        keeps = self.shares > 0
        return np.interp(errors, ERRORS[keeps], self.shares[keeps]) * (np.interp(errors, ERRORS, keeps) >= 0.5)


@dataclass(frozen=True)
class Outlook:
    deployment: Deployment
    responses: Sequence[Response]

    def interval(self) -> tuple[float, float]:
        """The 80% interval, as factors on the predicted rate."""
        low, high = np.quantile(factors([self])[0], ENDS).tolist()
        return min(low, 1.0), max(high, 1.0)

    def gpus_needed(self, loads: Sequence[float], spare: Sequence[int]) -> tuple[int, int | None]:
        """The ends of the 80% interval, for pools with so many instances' worth of load and so many spare ones.

        None if no number of these layouts would do.
        """
        gpus = np.zeros(1)
        for response, errors, load, extra in zip(self.responses, _errors([self]), loads, spare, strict=True):
            with np.errstate(divide="ignore"):
                gpus = gpus + (np.ceil(load / response.share(errors) - 1e-9) + extra) * response.pool.instance.gpus
        low, high = np.quantile(gpus, ENDS, method="nearest").tolist()
        return int(low), None if np.isinf(high) else int(high)

    def at_end(self, slow: bool) -> Deployment | None:
        """The deployment with each pool at that end of its interval, and the batch that fits; None if none fits."""
        pools = []
        for pool, site, _, shares, batches in self.responses:
            error = float(pool.system.posterior.quantiles(site, ENDS)[int(slow), 0])
            slower_point = min(int(np.searchsorted(ERRORS, error)), len(ERRORS) - 1)
            if not shares[slower_point]:
                return None
            changes = {"slowdown": np.exp(error), pool.role.batch_field: batches[slower_point]}
            pools.append(replace(pool, instance=pool.instance.replace(**changes)))
        return Deployment(tuple(pools))

    def factor(self, errors: Floats) -> Floats:
        """The factor on the predicted rate under these errors: [pool, draw] -> [draw]."""
        phases = self.deployment.phases
        rates = [
            response.requests_per_s * sum(peer.count for peer in phases[response.pool.role])
            for response in self.responses
        ]
        moved = [
            rate * response.share(error) for rate, response, error in zip(rates, self.responses, errors, strict=True)
        ]
        return np.min(moved, axis=0) / min(rates)


def outlooks(cases: Sequence[Promised]) -> list[Outlook]:
    """The outlook of each case. Each system's pools are scored together, which is far quicker than one by one."""
    pools = [(pool, case) for case in cases for pool in case.deployment.pools]
    responses = {}
    groups = grouped([(pool.system, pool.instance.serving(case.workload)) for pool, case in pools])
    for system, instances, rows in groups:
        c = as_run(system, instances)
        slos = [pools[row][1].slo for row in rows]
        planned = np.reshape(requests_per_gpu_s(system, c, estimate(system, c)), (-1, 1))
        each = np.repeat(np.arange(len(c)), len(ERRORS))
        batcher = Batcher(system)
        slowed = c[each].replace(slowdown=np.tile(np.exp(ERRORS), len(c)))
        slo = Slo(np.array([slo.tpot_s for slo in slos])[each], slos[0].ttft_s)
        units, most = batcher.max_batch(slowed, slo)
        largest = batcher.with_batch(slowed, units).column(system.role.batch_field).reshape(len(c), -1)
        most = most.reshape(len(c), -1)
        kept = c.column(system.role.batch_field)[:, None]

        highest = most[:, [AS_PREDICTED]]
        is_limited = planned >= AT_ITS_LIMIT * highest
        shares = np.where(is_limited, most / np.maximum(highest, 1e-30), np.minimum(most / planned, np.exp(-ERRORS)))
        batches = np.where(is_limited, largest, np.minimum(largest, kept))
        # A pinned batch may keep the SLOs where no whole number of the search's units does.
        shares = np.where(highest > 0, shares, np.exp(-ERRORS) * (ERRORS <= 0))
        batches = np.where(highest > 0, batches, kept)
        pool_sites = sites(system, c)
        rates = (planned[:, 0] * c.gpus).tolist()
        for i, row in enumerate(rows):
            responses[row] = Response(pools[row][0], pool_sites.take(slice(i, i + 1)), rates[i], shares[i], batches[i])
    in_order = (responses[row] for row in range(len(pools)))
    return [Outlook(case.deployment, [next(in_order) for _ in case.deployment.pools]) for case in cases]


def factors(compared: Sequence[Outlook]) -> Floats:
    """Draws of what each delivers over its prediction, with the errors that they share: [outlook, draw]."""
    errors = iter(_errors(compared))
    return np.array([outlook.factor(np.array([next(errors) for _ in outlook.responses])) for outlook in compared])


def chances_of_first(compared: Sequence[Outlook], merits: Sequence[float]) -> list[float]:
    """How likely the first is to be better than each, where the predicted `merits` grow with the rate."""
    drawn = factors(compared) * np.array(merits)[:, None]
    first = drawn[0]
    return [round(float(np.mean(first > other) + np.mean(first == other) / 2), 2) for other in drawn]


def _errors(compared: Sequence[Outlook]) -> Floats:
    """Draws of each pool's error: [pool, draw]. Pools of equal instances have the same error."""
    responses = [response for outlook in compared for response in outlook.responses]
    keys = [(pool.system.cluster, pool.system.model_key, pool.instance) for pool, *_ in responses]
    distinct = dict(zip(keys, responses, strict=True))
    errors = joint_errors([(response.pool.system, response.site) for response in distinct.values()])
    return errors.T[[list(distinct).index(key) for key in keys]]
