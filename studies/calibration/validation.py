"""Predicted against measured: with a given profile, or refitted with part of the rows left out."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from costmodel.arrays import Flags, Floats, Ints
from costmodel.calibration.error import Sites
from costmodel.calibration.evidence import kinds, sites
from costmodel.calibration.intervals import joint_errors
from costmodel.calibration.profile import Centre, Evidence, Measured, Profile
from costmodel.candidates import Candidates
from costmodel.errors import InputError
from costmodel.specs import Spec
from costmodel.system import System
from studies.calibration.data import Data
from studies.points import Point

LeftOut = Literal["origin", "layout", "model", "gpu", "engine"]
PairKey = Callable[[Point], object]  # rows of one origin that have the same key are compared
FOLDS = 5
SURE = 0.8  # the chance from which a ranking counts as sure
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
    interval: Floats  # the 80% interval of `too_fast`: [end, observation]
    chances: dict[tuple[int, int], float]  # for each clear pair, the chance that the first is the faster

    @property
    def too_fast(self) -> Floats:
        return self.data.too_fast(self.predicted)

    @property
    def groups(self) -> NDArray[np.str_]:
        return np.array([FLEET_GROUPS[o.figure] if o.of_fleet else o.point.group for o in self.data.observations])

    def rows(self) -> list[dict[str, Any]]:
        columns = self.data.observations, self.groups.tolist(), self.data.measured.tolist(), self.predicted.tolist()
        return [
            {"id": o.point.id, "group": group, "measured": measured, "predicted": predicted, "unit": UNITS[o.figure]}
            for o, group, measured, predicted in zip(*columns, strict=True)
            if not o.point.ratio_only
        ]

    def accuracy(self) -> list[Accuracy]:
        """The accuracy over all rows, by group, and by vendor where there are several.

        A fleet counts once, by its first figure.
        """
        data = self.data
        masks = {"all": self.data.first_of_row}
        groups = sorted(set(self.groups.tolist()))
        if len(groups) > 1:
            masks |= {group: self.groups == group for group in groups}
        vendors = np.array([system.vendor for system in data.systems])
        if len(set(vendors)) > 1:
            masks |= {vendor: data.first_of_row & (vendors == vendor) for vendor in sorted(set(vendors.tolist()))}
        return [self.summary(name, mask) for name, mask in masks.items() if np.any(mask & data.absolute)]

    def by_origin(self, rows: Flags) -> list[Accuracy]:
        origins = sorted(set(self.data.origins[rows & self.data.absolute].tolist()))
        return [self.summary(origin, rows & (self.data.origins == origin)) for origin in origins]

    def summary(self, name: str, rows: Flags) -> Accuracy:
        rows = rows & self.data.absolute
        errors = np.abs(self.predicted / self.data.measured - 1)[rows]
        too_fast = self.too_fast[rows]
        fast, slow = self.interval[:, rows]
        has_interval = not np.all(self.data.queued[rows])
        return Accuracy(
            group=name,
            rows=rows.sum(),
            median_error=np.median(errors),
            mean_error=errors.mean(),
            bias=np.expm1(np.median(too_fast)),
            coverage=np.mean((fast <= too_fast) & (too_fast <= slow)) if has_interval else None,
        )

    def ranked_pairs(self) -> list[tuple[float, bool]]:
        """For each clear pair, how sure the model is of the row that it names as faster, and whether it is right."""
        measured = np.log(self.data.measured)
        predicted = self.predicted
        return [
            (max(chance, 1 - chance), bool((measured[i] - measured[j]) * (predicted[i] - predicted[j]) > 0))
            for (i, j), chance in self.chances.items()
        ]


def _pair(point: Point) -> str | None:
    return point.pair


def clear_pairs(data: Data, key: PairKey) -> list[tuple[int, int]]:
    """Each two instances of one origin and `key` whose measurements clearly differ."""
    members = defaultdict(list)
    for i, o in enumerate(data.observations):
        if key(o.point) and not o.of_fleet:
            members[o.point.origin, key(o.point), o.figure].append(i)
    measured = np.log(data.measured)
    pairs = (pair for rows in members.values() for pair in itertools.combinations(rows, 2))
    return [(i, j) for i, j in pairs if abs(measured[i] - measured[j]) > np.log1p(CLEAR_PAIR)]


def with_profile(data: Data, profile: Profile, pair_key: PairKey = _pair) -> Predictions:
    predicted = data.predict(profile)
    log_time = np.log(predicted) * np.where(data.timed, 1, -1)
    places = data.by_probe(profile, _single_sites)
    chances = {}
    for pair in clear_pairs(data, pair_key):
        instances = [places[probe] for probe in data.probe_of[list(pair)]]
        first, second = (log_time[list(pair)] + joint_errors(instances)).T
        chances[pair] = float(np.mean(first < second))
    return Predictions(data, predicted, data.intervals(profile), chances)


def _single_sites(system: System, c: Candidates) -> list[tuple[System, Sites]]:
    all_sites = sites(system, c)
    return [(system, all_sites.take(slice(i, i + 1))) for i in range(len(c))]


def with_evidence(data: Data, rows: Flags, profile: Profile) -> Profile:
    """`profile`, with these rows as what it has seen, and how far off it is on each kind of them.

    A row that lies between a tuned cluster and an ordinary one is not off.
    """
    tuned, ordinary = (profile.replace(evidence=(), centre=centre) for centre in (Centre(), profile.centre))
    errors_of_both = [data.too_fast(data.predict(either)) for either in (tuned, ordinary)]
    by_probe = data.by_probe(profile, kinds)
    too_fast = np.median([*errors_of_both, np.zeros(len(data))], axis=0)
    errors: dict[Evidence, list[float]] = {}
    for i in np.flatnonzero(rows & data.absolute):
        o = data.observations[i]
        for probe in range(o.probe - o.of_fleet, o.probe + 1):
            kind_errors = errors.setdefault(by_probe[probe], [])
            if probe == o.probe and (o.figure == "tpot_ms" or not o.of_fleet):
                kind_errors.append(too_fast[i])
    evidence = [kind.replace(error=round(float(np.median(logs or 0.0)), 2)) for kind, logs in errors.items()]
    return with_measured(data, rows, profile).replace(evidence=tuple(sorted(evidence, key=str)))


def with_measured(data: Data, rows: Flags, profile: Profile) -> Profile:
    """`profile`, with the widest EP of each setting in these rows."""
    widest = {(m.model, m.gpu, m.engine, m.phase): m.ep for m in profile.measured}
    for o in itertools.compress(data.observations, rows & data.absolute):
        for p in data.probes[o.probe - o.of_fleet : o.probe + 1]:
            key = p.model.name, p.gpu.name, p.engine.name, p.phase
            widest[key] = max(widest.get(key, 1), p.ep_size)
    measured = [Measured(model=m, gpu=g, engine=e, phase=p, ep=ep) for (m, g, e, p), ep in sorted(widest.items())]
    return profile.replace(measured=tuple(measured))


def rows_in_seen_settings(data: Data, profile: Profile) -> int:
    seen = {(m.model, m.gpu, m.engine, m.phase) for m in profile.measured}
    return sum(point.layout[:4] in seen for point in itertools.compress(data.points, data.first_of_row))


def folds(data: Data, left_out: LeftOut, seed: int = 0) -> Ints:
    """The fold of each observation.

    Layouts go into five random folds, a fleet with its decode layout. Any other kind has a fold for each value.
    """
    values = [getattr(point, left_out) for point in data.points]
    keys = [str(value) if isinstance(value, str | tuple) else value.name for value in values]
    distinct, index = np.unique(keys, return_inverse=True)
    if len(distinct) < 2:
        raise InputError(f"leaving one {left_out} out needs rows of at least two. Add measurements of another.")
    return np.random.default_rng(seed).permutation(len(distinct))[index] % FOLDS if left_out == "layout" else index


def cross_validate(data: Data, fitted: Iterable[tuple[Flags, Profile]], pair_key: PairKey = _pair) -> Predictions:
    """Each profile predicts the observations that it left out."""
    predicted = np.zeros(len(data))
    interval = np.zeros((2, len(data)))
    chances: dict[tuple[int, int], float] = {}
    for rows, profile in fitted:
        fold = with_profile(data.subset(rows), profile, pair_key)
        index = np.flatnonzero(rows).tolist()
        predicted[rows], interval[:, rows] = fold.predicted, fold.interval
        chances |= {(index[i], index[j]): chance for (i, j), chance in fold.chances.items()}
    return Predictions(data, predicted, interval, chances)
