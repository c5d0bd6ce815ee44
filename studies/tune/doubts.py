"""How far some layouts can be counted on, and how a benchmark of one would change that.

A layout counts as half a standard deviation slower than predicted, times its chance of running at all.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from costmodel.arrays import Flags, Floats, one
from costmodel.calibration.error import Sites
from costmodel.calibration.failures import chance_of_running
from costmodel.deployment import Deployment, Pool
from costmodel.roles import Phase
from costmodel.specs import Workload
from optimizer.fleet import Fleet
from optimizer.option import Option, instances_of
from studies.outlook import Promised, Response, outlooks
from studies.tune.sweep import RUNS

RISK = 0.5  # standard deviations. A judgement.
NEVER_STARTED = 0.98  # the chance that a layout runs, where nothing has failed. Assumed.

Key = tuple[Phase, int]  # a layout, by its row in its phase's space
Factors = Mapping[Key, float]  # a factor on each of the layouts' predicted rates


class Doubts(NamedTuple):
    """Arrays are [layout]."""

    options: Sequence[Option]
    responses: Sequence[Response]
    covariance: Floats  # of their errors
    chances: Floats  # of running

    @classmethod
    def of(cls, options: Sequence[Option], workload: Workload, measured: Mapping[Phase, Flags]) -> Self:
        instances = [instances_of([option]) for option in options]
        systems = [option.space.system for option in options]
        pools = (Pool(system, c.single(0), 1) for system, c in zip(systems, instances, strict=True))
        cases = [
            Promised(Deployment((pool,)), workload, option.slo) for pool, option in zip(pools, options, strict=True)
        ]
        responses = [outlook.responses[0] for outlook in outlooks(cases)]

        covariance = np.zeros((len(options), len(options)))
        for cluster in {system.cluster for system in systems}:
            members = [i for i, system in enumerate(systems) if system.cluster == cluster]
            sites = Sites._make(map(np.concatenate, zip(*(responses[i].site for i in members), strict=True)))
            covariance[np.ix_(members, members)] = systems[members[0]].posterior.covariance(sites)
        chances = [
            1.0 if measured[option.phase][option.row] else NEVER_STARTED * one(chance_of_running(system, c))
            for option, system, c in zip(options, systems, instances, strict=True)
        ]
        return cls(options, responses, covariance, np.array(chances))

    def factors(self, shifts: Floats | float = 0.0) -> Factors:
        """The factor on each layout's predicted rate, if the layouts' mean errors have moved by `shifts`."""
        errors = shifts + RISK * np.sqrt(np.diagonal(self.covariance).clip(0))
        return {
            (option.phase, option.row): chance * float(response.share(error))
            for option, response, error, chance in zip(self.options, self.responses, errors, self.chances, strict=True)
        }

    def after(self, index: int) -> tuple[Self, Floats]:
        """The doubts once that layout has run, and how far a result of one standard deviation moves each mean error."""
        noise = self.options[index].space.system.profile.error_sizes.row ** 2 / RUNS + 1e-6
        pull = self.covariance[index] / math.sqrt(self.covariance[index, index] + noise)
        chances = np.where(np.arange(len(pull)) == index, 1.0, self.chances)
        return self._replace(covariance=self.covariance - np.outer(pull, pull), chances=chances), pull


def scaled(option: Option, factors: Factors) -> Option:
    return option._replace(capacity=option.capacity * factors[option.phase, option.row])


def scaled_fleet(fleet: Fleet, factors: Factors) -> Fleet:
    return fleet._replace(options=tuple(scaled(option, factors) for option in fleet.options))
