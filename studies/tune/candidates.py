"""Chooses among the rows of a user's own list, by the expected improvement on the best one measured within the SLOs."""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from constraints import Slo
from costmodel.arrays import Floats
from costmodel.calibration.evidence import sites
from costmodel.calibration.failures import chance_of_running
from costmodel.calibration.intervals import decoding
from costmodel.calibration.profile import Profile
from costmodel.closed_loop import ClosedLoops, speeds
from costmodel.deployment import Group
from studies.calibration.data import Row
from studies.fleets import FleetPoint, cases
from studies.points import Point, batches
from studies.tune.benchmark import START_HOURS, Benchmark, Cells, Figures, Run, net_gain
from studies.tune.results import predicted

HOURS = START_HOURS + 0.1
DECODE_SHARES = (np.arange(41) + 0.5) / 41  # the quantiles of an instance's error at which a row is scored
PREFILL_SHARES = (np.arange(7) + 0.5) / 7
NORMALS = np.array([NormalDist().inv_cdf(share) for share in PREFILL_SHARES])
# The deviations that are left once the instances' speeds are known, in logs. Assumed; TTFT is mostly queueing.
THROUGHPUT_NOISE = 0.07
TTFT_NOISE = 0.6


class Outcomes(NamedTuple):
    """What each row may measure, in cases that are equally likely: [case, row]."""

    tok_s_per_gpu: Floats
    tpot_s: Floats
    ttft_s: Floats


class Candidate(NamedTuple):
    columns: Cells
    row: Row

    @property
    def gpus(self) -> int:
        row = self.row
        if isinstance(row, Point):
            return row.gpus
        return math.ceil(row.prefill_instances * row.prefill.gpus + row.decode_instances * row.decode.gpus)

    @property
    def concurrency(self) -> float:
        row = self.row
        return row.concurrency if isinstance(row, FleetPoint) else (row.batch_per_gpu or 0) * row.gpus

    def achieved(self, figures: Figures, slo: Slo) -> float:
        """Its tok/s per GPU; 0 if it misses an SLO. Little's law gives a figure that was not measured."""
        row = self.row
        decoder = row.decode if isinstance(row, FleetPoint) else row
        in_flight = self.concurrency
        tok_s = figures.output_tok_s or (figures.tok_s_per_gpu or 0) * self.gpus
        ttft_s = (figures.ttft_ms or 0) / 1e3
        waiting_s = ttft_s / decoder.workload.output_len  # for each token
        if figures.tpot_ms:
            tpot_s = figures.tpot_ms / 1e3
        elif tok_s:
            tpot_s = in_flight / tok_s - waiting_s
        else:
            tpot_s = math.inf
        tok_s = tok_s or in_flight / (tpot_s + waiting_s)
        return tok_s / self.gpus if tpot_s <= slo.tpot_s and ttft_s <= slo.ttft_s else 0.0


def best_measured(
    candidates: Sequence[Candidate], benchmarks: Sequence[Benchmark], slo: Slo
) -> tuple[Candidate | None, float]:
    """The fastest candidate that was measured within the SLOs, with its tok/s per GPU."""
    best, highest = None, 0.0
    for benchmark in benchmarks:
        candidate = candidates[benchmark.parameters["row"]]
        for run in benchmark.trusted:
            tok_s_per_gpu = candidate.achieved(run.measured, slo) if run.measured else 0.0
            if tok_s_per_gpu > highest:
                best, highest = candidate, tok_s_per_gpu
    return best, highest


class CandidatePrior(NamedTuple):
    candidates: Sequence[Candidate]  # all instances, or all fleets
    profile: Profile
    slo: Slo
    most_gpus: float = math.inf

    @property
    def parameters(self) -> Sequence[str]:
        return ["row"]

    def choose(self, benchmarks: Sequence[Benchmark], left: int) -> Benchmark | None:
        gpus = np.array([candidate.gpus for candidate in self.candidates])
        is_open = gpus <= self.most_gpus
        is_open[[benchmark.parameters["row"] for benchmark in benchmarks if benchmark.status != "refused"]] = False
        _, to_beat = best_measured(self.candidates, benchmarks, self.slo)
        improvements = self._improvements(to_beat, benchmarks)
        gains = improvements / (to_beat or max(improvements[is_open].max(initial=0.0), 1e-9))
        net_gains = np.where(is_open, [net_gain(g, gpus.max(), n, HOURS) for g, n in zip(gains, gpus, strict=True)], -1)
        if net_gains.max() <= 0:
            return None
        index = int(net_gains.argmax())
        columns, row = self.candidates[index]
        return Benchmark(
            gpus=gpus[index],
            hours=HOURS,
            expected_gain=gains[index] if to_beat else None,
            parameters={"row": index},
            asked=[Run(columns=columns, predicted=predicted([row], self.profile)[0])],
        )

    def _improvements(self, to_beat: float, benchmarks: Sequence[Benchmark]) -> Floats:
        """[row]: the tok/s per GPU that measuring it is expected to add."""
        rows = [candidate.row for candidate in self.candidates]
        points = [row.decode if isinstance(row, FleetPoint) else row for row in rows]
        groups = batches(points, self.profile)
        running_chance = np.empty(len(rows))
        for system, instances, indices in groups:
            running_chance[indices] = chance_of_running(system, instances)
        fleets = [row for row in rows if isinstance(row, FleetPoint)]
        tok_s_per_gpu, tpot_s, ttft_s = _fleet_outcomes(fleets, self.profile) if fleets else _instance_outcomes(groups)
        ttft_s = ttft_s * _ttft_factor(np.median(ttft_s, axis=0), benchmarks)
        noise = NORMALS[:, None, None]
        gains = np.maximum(tok_s_per_gpu * np.exp(THROUGHPUT_NOISE * noise) - to_beat, 0).mean(axis=0)
        in_time = (ttft_s * np.exp(TTFT_NOISE * noise) <= self.slo.ttft_s).mean(axis=0)
        return running_chance * (gains * in_time * (tpot_s <= self.slo.tpot_s)).mean(axis=0)


def _ttft_factor(predicted_s: Floats, benchmarks: Sequence[Benchmark]) -> float:
    """The factor by which the measured TTFTs exceed the predicted ones. The model itself counts as one more row.

    The instances' speeds leave much of the queueing unexplained.
    """
    runs = ((benchmark.parameters["row"], run.measured) for benchmark in benchmarks for run in benchmark.trusted)
    ratios = [
        measured.ttft_ms / 1e3 / predicted_s[row]
        for row, measured in runs
        if measured and measured.ttft_ms and predicted_s[row]
    ]
    return math.prod(ratios) ** (1 / (len(ratios) + 1))


def _slowdowns(groups: Sequence[Group], shares: Floats) -> Floats:
    """The factor on each row's time at these quantiles of its error: [share, row]."""
    errors = np.empty((len(shares), sum(len(group.rows) for group in groups)))
    for system, instances, rows in groups:
        errors[:, rows] = system.posterior.quantiles(sites(system, instances), shares.tolist())
    return np.exp(errors)


def _instance_outcomes(groups: Sequence[Group]) -> Outcomes:
    slowed = speeds(groups, lambda system: system).slowed(_slowdowns(groups, DECODE_SHARES))
    return Outcomes(slowed.tok_s_per_gpu, slowed.tpot_s, slowed.ttft_s)


def _fleet_outcomes(fleets: Sequence[FleetPoint], profile: Profile) -> Outcomes:
    loops = ClosedLoops(cases(fleets, profile))
    prefill, decode = loops.speeds()
    prefill_slowdowns = _slowdowns(loops.prefill, PREFILL_SHARES)
    decode_slowdowns = _slowdowns(decoding(loops, loops.settle(prefill, decode)), DECODE_SHARES)
    settled = loops.settle(prefill.slowed(prefill_slowdowns[:, None]), decode.slowed(decode_slowdowns[..., None]))
    rate, tpot_s, ttft_s = (figure.reshape(-1, len(fleets)) for figure in settled)
    return Outcomes(rate * loops.output_len / (loops.prefill_gpus + loops.decode_gpus), tpot_s, ttft_s)
