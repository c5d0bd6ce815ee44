"""How far to trust a prediction, from the nearest kind of layout that was measured.

The 80% interval widens with each way in which that kind differs. A search would still pick whichever unmeasured kind
the model happens to flatter, so `with_caution` also slows such a layout, by as much as it widens the interval. Layouts
then compete on the low ends of their intervals.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from costmodel.arrays import Floats, Ints
from costmodel.calibration.profile import Evidence, Widths
from costmodel.candidates import Candidates
from costmodel.groups import gpu_groups
from costmodel.system import System

NEW_CLUSTER, CALIBRATED = "new cluster", "calibrated"
APART = "experts on GPUs of their own"  # only research engines run it, so their measurements speak for all
PATHS = (
    "tensor parallelism",
    "attention DP that gathers tokens for whole experts",
    "attention DP over tensor-parallel experts",
    "an all-to-all",
    "an all-to-all with attention TP",
    APART,
)
SPLITS = ("", " and context parallelism", " in a pipeline", " and context parallelism in a pipeline")
WORDS = {  # for each term of Widths, the field of Evidence that it compares
    "phase": ("of", "phase"),
    "engine": ("with", "engine"),
    "gpu": ("on", "generation"),
    "model": ("of the family", "family"),
    "fabric": ("over", "fabric"),
    "path": ("with", "path"),
    "ep_doubling": ("at a GPU count of", "gpus"),
}
KNOWN_ERROR = 0.15  # a kind that the fit misses by more, in logs, is reported


class Trust(NamedTuple):
    terms: dict[str, float]  # for each of Widths' further terms, how many times it applies
    calibrated: bool = False
    known_error: float = 0.0
    reasons: tuple[str, ...] = ()  # what widened the interval

    def half_width(self, widths: Widths) -> float:
        """In natural logs."""
        base = widths.layout.get(CALIBRATED if self.calibrated else NEW_CLUSTER, 0.0)
        further = sum(times * getattr(widths, term) ** 2 for term, times in self.terms.items())
        return math.sqrt(base**2 + further + self.known_error**2)


def kinds(system: System, c: Candidates) -> list[Evidence]:
    """Of each candidate."""
    distinct, index = _distinct_kinds(system, c)
    return [distinct[i] for i in index]


def trust(system: System, c: Candidates) -> list[Trust]:
    """In each candidate."""
    distinct, index = _distinct_kinds(system, c)
    near = _Nearest(system)
    trusts = [near.trust(kind) for kind in distinct]
    return [trusts[i] for i in index]


def interval_factor(system: System, trusted: Trust) -> float:
    """The truth lies within this factor of a prediction four times in five."""
    return math.exp(trusted.half_width(system.profile.widths))


def with_caution(system: System, c: Candidates) -> Candidates:
    """Slows a layout whose fabric, path to the experts or size was never measured in this phase of this engine.

    Any model and GPU will do for that.
    """
    if not system.profile.cautious or not (near := _Nearest(system)).evidence:
        return c.replace(caution=1.0)
    distinct, index = _distinct_kinds(system, c)
    base = system.profile.widths.layout.get(NEW_CLUSTER, 0.0)
    unlike = near.differences["engine"] + 2 * near.differences["phase"]
    alike, apart = unlike == unlike.min(), near.paths == APART
    variances = np.array([near.layout_variances(k)[alike | (apart & (k.path == APART))].min() for k in distinct])
    return c.replace(caution=np.exp(np.sqrt(base**2 + variances) - base)[index])


def _family(system: System) -> str:
    return "/".join([system.model.family, *system.model.attention_kinds])


def _distinct_kinds(system: System, c: Candidates) -> tuple[list[Evidence], Ints]:
    gpu, groups = system.gpu, gpu_groups(system, c)
    paths = np.where(groups.all_to_all, 3 + (c.attention_tp > 1), groups.gathers * (1 + (c.ep < c.stage_gpus)))
    paths = np.where(c.apart, len(PATHS) - 1, paths)
    sizes = np.broadcast_to(c.stage_gpus, len(c)).astype(int)
    codes = (sizes * len(PATHS) + paths) * len(SPLITS) + 2 * (c.pp > 1) + (c.cp > 1)
    codes, first, index = np.unique(codes, return_index=True, return_inverse=True)
    libraries = np.broadcast_to(groups.supports.each(lambda support: support.library_name), len(c))[first]
    shared = {"engine": system.engine.name, "generation": gpu.kernels, "family": _family(system), "phase": system.phase}
    distinct = []
    for code, library in zip(codes.tolist(), libraries, strict=True):
        (gpus, path), split = divmod(code // len(SPLITS), len(PATHS)), SPLITS[code % len(SPLITS)]
        network = gpu.network + f" with {library}" * (path >= 3)
        fabric = "one node" if gpus <= gpu.gpus_per_node else "an NVLink rack" if gpus <= gpu.domain_gpus else network
        distinct.append(Evidence(**shared, fabric=fabric, path=PATHS[path] + split, gpus=gpus))
    return distinct, index


class _Nearest:
    """The evidence, as one system sees it. Arrays are [evidence]."""

    def __init__(self, system: System) -> None:
        profile = system.profile
        own = system.gpu.name, system.engine.name, system.phase
        self.system, self.widths = system, profile.widths
        self.evidence = [e for e in profile.evidence if e.own_gpu is None or (e.own_gpu, e.engine, e.phase) == own]
        self.fabrics = np.array([e.fabric for e in self.evidence])
        self.paths = np.array([e.path for e in self.evidence])
        self.doublings = np.log2([e.gpus for e in self.evidence])
        family = _family(system)
        self.differences: dict[str, Floats] = {
            "engine": np.array([e.engine != system.engine.name for e in self.evidence], float),
            "gpu": np.array([e.generation != system.gpu.kernels for e in self.evidence], float),
            "model": np.array([e.family != family for e in self.evidence], float),
            "phase": np.array([e.phase != system.phase for e in self.evidence], float),
        }

    def _variance(self, differences: Mapping[str, Floats]) -> Floats:
        return np.sum([times * getattr(self.widths, term) ** 2 for term, times in differences.items()], axis=0)

    def _layout_differences(self, kind: Evidence) -> dict[str, Floats]:
        doublings = np.abs(self.doublings - math.log2(kind.gpus))
        return {
            "fabric": 1.0 * (self.fabrics != kind.fabric),
            "path": 1.0 * (self.paths != kind.path),
            "ep_doubling": doublings,
        }

    def layout_variances(self, kind: Evidence) -> Floats:
        return self._variance(self._layout_differences(kind))

    def trust(self, kind: Evidence) -> Trust:
        system, base = self.system, self.widths.layout
        if not self.evidence:
            return Trust({}, reasons=("the profile records no measurement",))
        own = np.array([e.own_gpu is not None for e in self.evidence])
        untimed = float(system.kernels.like is not None)
        bases = np.where(
            own, base.get(CALIBRATED, 0) ** 2, base.get(NEW_CLUSTER, 0) ** 2 + untimed * self.widths.untimed**2
        )
        i = int(np.argmin(bases + self._variance(self.differences) + self.layout_variances(kind)))
        nearest, differences = self.evidence[i], self.differences | self._layout_differences(kind)
        terms = {term: float(times[i]) for term, times in differences.items() if times[i]}
        alike = terms.keys() <= {"ep_doubling"} and terms.get("ep_doubling", 0) <= 1
        reasons = [] if alike else [_difference(kind, nearest, terms)]
        known = alike and abs(nearest.error) > KNOWN_ERROR
        error = nearest.error * known
        if error:
            reasons.append(
                f"the model is {abs(math.expm1(error)):.0%} too {'fast' if error > 0 else 'slow'} on the nearest "
                f"measurements, of {nearest.engine}'s {nearest.phase} on {nearest.gpus} {nearest.generation} GPUs"
            )
        if system.engine.vendor not in (None, system.vendor):
            reasons.append(f"{system.engine.name} runs only on {system.engine.vendor} GPUs")
        return Trust(terms | {"untimed": untimed * (not own[i])}, bool(own[i]), error, tuple(reasons))


def _difference(kind: Evidence, nearest: Evidence, terms: Mapping[str, float]) -> str:
    parts = (
        f"{word} {getattr(nearest, name)} (not {getattr(kind, name)})"
        for term, (word, name) in WORDS.items()
        if term in terms
    )
    return f"the nearest measurement to this {kind.gpus}-GPU {kind.phase} layout is {', '.join(parts)}"
