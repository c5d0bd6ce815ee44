"""Predicted against measured: with a given profile, or refitted with part of the rows left out."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from costmodel.arrays import Flags, Floats, Ints
from costmodel.calibration.evidence import Trust, kinds, trust
from costmodel.calibration.profile import Evidence, Measured, Profile, Widths
from costmodel.errors import InputError
from costmodel.specs import Spec
from studies.calibration.data import Data
from studies.calibration.training import Trainer

LeftOut = Literal["origin", "layout", "model", "gpu", "engine"]
FOLDS = 5
COVERAGE = 0.8
CLEAR_PAIR = 0.05  # two measurements that differ by less do not say which layout is faster
UNITS = {"tpot_ms": "ms", "ttft_ms": "ms", "tok_s_per_gpu": "tok/s/GPU", "output_tok_s": "tok/s"}
FLEET_GROUPS = {"output_tok_s": "fleet throughput", "tpot_ms": "fleet TPOT", "ttft_ms": "fleet TTFT"}


class Accuracy(Spec):
    group: str
    rows: int
    median_error: float
    mean_error: float
    bias: float  # median of predicted over measured speed, less 1
    coverage: float | None  # share of rows inside their 80% interval; a fleet's TTFT has none


@dataclass(frozen=True)
class Predictions:
    """Arrays are [observation]."""

    data: Data
    predicted: Floats  # in the units of data.measured
    trusts: list[Trust]  # against what its fit saw
    folds: Ints

    @property
    def too_fast(self) -> Floats:
        """The log of the predicted speed over the measured one."""
        return np.log(self.predicted / self.data.measured) * np.where(self.data.timed, -1, 1)

    @property
    def groups(self) -> NDArray[np.str_]:
        return np.array([FLEET_GROUPS[o.figure] if o.of_fleet else o.point.group for o in self.data.observations])

    def half_widths(self, widths: Widths) -> Floats:
        return np.array([trusted.half_width(widths) for trusted in self.trusts])

    def scaled_widths(self, widths: Widths, rows: Flags) -> Widths:
        """`widths` times the factor at which the intervals hold 80% of these instances, each origin counting alike."""
        rows = rows & self.data.absolute & self.data.first_of_row
        rows = instances if (instances := rows & ~self.data.of_fleet).any() else rows
        _, origin, counts = np.unique(self.data.origins[rows], return_inverse=True, return_counts=True)
        further = np.array([t._replace(known_error=0.0).half_width(widths) for t in self.trusts])
        excess = np.sqrt(np.maximum(self.too_fast**2 - np.array([t.known_error for t in self.trusts]) ** 2, 0))
        factor = np.quantile((excess / further)[rows], COVERAGE, weights=1 / counts[origin], method="inverted_cdf")
        return widths.times(float(factor))

    def held_out_half_widths(self, widths: Widths) -> Floats:
        """Each fold's widths are scaled on the other folds' errors."""
        result = np.zeros(len(self.folds))
        for fold in np.unique(self.folds):
            own = self.folds == fold
            result[own] = self.half_widths(self.scaled_widths(widths, ~own))[own]
        return result

    def rows(self) -> list[dict[str, Any]]:
        columns = self.data.observations, self.groups.tolist(), self.data.measured.tolist(), self.predicted.tolist()
        return [
            {"id": o.point.id, "group": group, "measured": real, "predicted": ours, "unit": UNITS[o.figure]}
            for o, group, real, ours in zip(*columns, strict=True)
            if not o.point.ratio_only
        ]

    def accuracy(self, half_widths: Floats) -> list[Accuracy]:
        """Over all rows, by group, and by vendor where there are several. A fleet counts once, by its first figure."""
        data, masks = self.data, {"all": self.data.first_of_row}
        if len(groups := sorted(set(self.groups.tolist()))) > 1:
            masks |= {group: self.groups == group for group in groups}
        if len(set(vendors := np.array([system.vendor for system in data.systems]))) > 1:
            masks |= {vendor: data.first_of_row & (vendors == vendor) for vendor in sorted(set(vendors.tolist()))}
        return [self.summary(name, mask, half_widths) for name, mask in masks.items() if np.any(mask & data.absolute)]

    def by_origin(self, half_widths: Floats, rows: Flags) -> list[Accuracy]:
        origins = sorted(set(self.data.origins[rows & self.data.absolute].tolist()))
        return [self.summary(origin, rows & (self.data.origins == origin), half_widths) for origin in origins]

    def summary(self, name: str, rows: Flags, half_widths: Floats) -> Accuracy:
        rows = rows & self.data.absolute
        errors, too_fast = np.abs(self.predicted / self.data.measured - 1)[rows], self.too_fast[rows]
        has_interval = not np.all(self.data.queued[rows])
        return Accuracy(
            group=name,
            rows=rows.sum(),
            median_error=np.median(errors),
            mean_error=errors.mean(),
            bias=np.expm1(np.median(too_fast)),
            coverage=np.mean(np.abs(too_fast) <= half_widths[rows]) if has_interval else None,
        )

    def ranked_pairs(self) -> list[tuple[int, int, bool]]:
        """Each two rows of one `pair` that clearly differ, and whether the model names the faster one."""
        members = defaultdict(list)
        for i, o in enumerate(self.data.observations):
            if o.point.pair:
                members[o.point.origin, o.point.pair, o.figure].append(i)
        real, ours = np.log(self.data.measured), self.predicted
        return [
            (i, j, bool((real[i] - real[j]) * (ours[i] - ours[j]) > 0))
            for own in members.values()
            for i, j in itertools.combinations(own, 2)
            if abs(real[i] - real[j]) > np.log1p(CLEAR_PAIR)
        ]


def with_profile(data: Data, profile: Profile) -> Predictions:
    trusts, widths = data.by_probe(profile, trust), profile.widths
    own = [
        max(trusts[o.probe - o.of_fleet : o.probe + 1], key=lambda trusted: trusted.half_width(widths))
        for o in data.observations
    ]
    return Predictions(data, data.predict(profile), own, np.zeros(len(data), int))


def with_evidence(data: Data, rows: Flags, profile: Profile, own: bool = False) -> Profile:
    """`profile`, with these rows among what it has seen, and how far off it is on each kind of them."""
    seen, by_probe = np.flatnonzero(rows & data.absolute), data.by_probe(profile, kinds)
    too_fast = np.log(data.predict(profile.replace(evidence=())) / data.measured) * np.where(data.timed, -1, 1)
    errors: dict[Evidence, list[float]] = {}
    widest = {(m.model, m.gpu, m.engine, m.phase): m.ep for m in profile.measured}
    for i in seen:
        o = data.observations[i]
        for probe in range(o.probe - o.of_fleet, o.probe + 1):
            p = data.probes[probe]
            key = p.model.name, p.gpu.name, p.engine.name, p.phase
            widest[key] = max(widest.get(key, 1), p.ep_size)
            speaks_for_it = probe == o.probe and (o.figure == "tpot_ms" or not o.of_fleet)
            kind = by_probe[probe].replace(own_gpu=p.gpu.name if own else None)
            errors.setdefault(kind, []).extend([too_fast[i]] * speaks_for_it)
    new = [kind.replace(error=round(float(np.median(logs or 0.0)), 2)) for kind, logs in errors.items()]
    earlier = [kind for kind in profile.evidence if kind.replace(error=0.0) not in errors]
    measured = [Measured(model=m, gpu=g, engine=e, phase=p, ep=ep) for (m, g, e, p), ep in sorted(widest.items())]
    return profile.replace(evidence=(*earlier, *sorted(new, key=str)), measured=tuple(measured))


def rows_in_seen_settings(data: Data, profile: Profile) -> int:
    seen = {(m.model, m.gpu, m.engine, m.phase) for m in profile.measured}
    return sum(point.layout[:4] in seen for point in itertools.compress(data.points, data.first_of_row))


def folds(data: Data, left_out: LeftOut, seed: int = 0) -> Ints:
    """[observation]. Layouts go into five random folds, a fleet with its decode layout; others one to a fold."""
    keys = [str(value) if isinstance(value := getattr(p, left_out), str | tuple) else value.name for p in data.points]
    distinct, index = np.unique(keys, return_inverse=True)
    if len(distinct) < 2:
        raise InputError(f"leaving one {left_out} out needs rows of at least two. Add measurements of another.")
    return np.random.default_rng(seed).permutation(len(distinct))[index] % FOLDS if left_out == "layout" else index


def refit(trainer: Trainer, widths: Widths, left_out: Flags) -> tuple[Flags, Profile]:
    """The observations that were left out, with a profile fitted on all others."""
    return left_out, with_evidence(trainer.data, ~left_out, trainer.train(~left_out).replace(widths=widths))


def refits(trainer: Trainer, fold_of: Ints, widths: Widths) -> Iterator[tuple[Flags, Profile]]:
    return (refit(trainer, widths, fold_of == fold) for fold in np.unique(fold_of))


def cross_validate(data: Data, fitted: Iterable[tuple[Flags, Profile]]) -> Predictions:
    predicted, trusts, fold_of = np.zeros(len(data)), [Trust({})] * len(data), np.zeros(len(data), int)
    for fold, (rows, profile) in enumerate(fitted):
        own = with_profile(data, profile)
        predicted[rows], fold_of[rows] = own.predicted[rows], fold
        trusts = [new if left_out else old for new, old, left_out in zip(own.trusts, trusts, rows, strict=True)]
    return Predictions(data, predicted, trusts, fold_of)
