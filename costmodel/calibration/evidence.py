"""What the measurements behind a profile say about an instance: how far it is from them, and how much to slow it.

The error grows with each way in which the nearest measured kind of layout differs. Unmeasured kinds also turn out
slower than predicted, and a search would pick whichever of them the model flatters. So the centre slows them too.
"""

import math
from typing import NamedTuple

import numpy as np

from costmodel.arrays import Floats, Ints
from costmodel.calibration.error import FURTHER, Sites, correlations, layout_of, load_of
from costmodel.calibration.profile import Evidence
from costmodel.candidates import Candidates
from costmodel.groups import gpu_groups
from costmodel.system import System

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
WORDS = {  # for each field of Evidence that may differ
    "phase": "of",
    "engine": "with",
    "generation": "on",
    "family": "of the family",
    "fabric": "over",
    "path": "with",
    "gpus": "at a GPU count of",
}
KNOWN_ERROR = 0.15  # a kind that the fit misses by more, in logs, is reported


class Trust(NamedTuple):
    terms: dict[str, float]  # for the further sizes of the error, how many times each one's square applies
    reasons: tuple[str, ...] = ()  # what widened the interval


def kinds(system: System, c: Candidates) -> list[Evidence]:
    """Of each candidate."""
    distinct, index = _distinct_kinds(system, c)
    return [distinct[i] for i in index]


def trust(system: System, c: Candidates) -> list[Trust]:
    """In each candidate, by the profile's evidence. A user's own rows do not count here."""
    distinct, index = _distinct_kinds(system, c)
    near = _Nearest(system)
    trusts = [near.trust(kind) for kind in distinct]
    return [trusts[i] for i in index]


def extrapolations(system: System, c: Candidates) -> list[tuple[str, ...]]:
    """For each candidate, what widened its interval. Nothing did where the user has measured its layout."""
    if not system.profile.own:
        return [own.reasons for own in trust(system, c)]
    at = sites(system, c)
    *_, same_kind, _ = correlations(at.model, at.layout, at.load, system.posterior.rows)
    is_measured = list(map(any, same_kind > 0.999))
    return [() if is_own else own.reasons for own, is_own in zip(trust(system, c), is_measured, strict=True)]


def sites(system: System, c: Candidates) -> Sites:
    terms = np.array([[own.terms.get(name, 0.0) for name in FURTHER] for own in trust(system, c)])
    layout, load = (np.broadcast_to(x, (len(c), x.shape[-1])) for x in (layout_of(c), load_of(c, system.role.decodes)))
    return Sites(np.full(len(c), system.model_key), layout, load, terms)


def centre_terms(system: System, c: Candidates) -> dict[str, Floats]:
    """How many times each field of the profile's centre applies to each candidate.

    Caution is for a fabric, path to the experts or size that was never measured in this phase of this engine, with any
    model and GPU.
    """
    is_ordinary = float(not system.engine.in_house)
    across_nics = (c.column("gpus") > system.gpu.domain_gpus) & system.role.decodes
    terms = {system.phase: np.full(len(c), is_ordinary), "across_nics": across_nics * is_ordinary}
    if not (near := _Nearest(system)).evidence:
        return terms | {"caution": np.zeros(len(c))}
    distinct, index = _distinct_kinds(system, c)
    unlike = near.differs["engine"] + 2 * near.differs["phase"]
    alike, apart = unlike == unlike.min(), near.paths == APART
    variances = np.array([near.layout_variances(k)[alike | (apart & (k.path == APART))].min() for k in distinct])
    usual = system.profile.error_sizes.model
    return terms | {"caution": (np.sqrt(usual**2 + variances) - usual)[index]}


def centred(system: System, c: Candidates) -> Candidates:
    """As an ordinary cluster runs them."""
    logs = {name: getattr(system.profile.centre, name) * times for name, times in centre_terms(system, c).items()}
    return c.replace(caution=np.exp(logs.pop("caution")), pace=np.exp(sum(logs.values())))


def _distinct_kinds(system: System, c: Candidates) -> tuple[list[Evidence], Ints]:
    gpu, groups = system.gpu, gpu_groups(system, c)
    paths = np.where(groups.all_to_all, 3 + (c.attention_tp > 1), groups.gathers * (1 + (c.ep < c.stage_gpus)))
    paths = np.where(c.apart, len(PATHS) - 1, paths)
    sizes = np.broadcast_to(c.stage_gpus, len(c)).astype(int)
    codes = (sizes * len(PATHS) + paths) * len(SPLITS) + 2 * (c.pp > 1) + (c.cp > 1)
    codes, first, index = np.unique(codes, return_index=True, return_inverse=True)
    libraries = np.broadcast_to(groups.supports.each(lambda support: support.library_name), len(c))[first]
    shared = {"engine": system.engine.name, "generation": gpu.kernels, "family": system.family, "phase": system.phase}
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
        self.system = system
        self.sizes = system.profile.error_sizes
        self.evidence = system.profile.evidence
        self.fabrics = np.array([e.fabric for e in self.evidence])
        self.paths = np.array([e.path for e in self.evidence])
        self.doublings = np.log2([e.gpus for e in self.evidence])
        own = {"engine": system.engine.name, "generation": system.gpu.kernels, "family": system.family}
        self.differs = {
            name: np.array([getattr(e, name) != value for e in self.evidence], float)
            for name, value in (own | {"phase": system.phase}).items()
        }

    def _layout_terms(self, kind: Evidence) -> dict[str, Floats]:
        return {
            "other_fabric": 1.0 * (self.fabrics != kind.fabric),
            "other_path": 1.0 * (self.paths != kind.path),
            "size_doubling": np.abs(self.doublings - math.log2(kind.gpus)),
        }

    def layout_variances(self, kind: Evidence) -> Floats:
        terms = self._layout_terms(kind)
        return np.sum([times * getattr(self.sizes, name) ** 2 for name, times in terms.items()], axis=0)

    def trust(self, kind: Evidence) -> Trust:
        system = self.system
        if not self.evidence:
            return Trust({}, reasons=("the profile records no measurement",))
        other_system = np.sum(list(self.differs.values()), axis=0)
        i = int(np.argmin(other_system * self.sizes.other_system**2 + self.layout_variances(kind)))
        nearest = self.evidence[i]
        terms = {name: float(times[i]) for name, times in self._layout_terms(kind).items()}
        terms["other_path"] += float(other_system[i] > other_system.min())  # measured, but only on a less like system
        is_untimed = system.kernels.like is not None and self.differs["generation"].all()
        terms |= {"other_system": float(other_system.min()), "untimed": float(is_untimed)}
        different = [name for name in WORDS if getattr(nearest, name) != getattr(kind, name)]
        reasons = []
        if set(different) - {"gpus"} or terms["size_doubling"] > 1:
            is_pipeline = "pipeline" in kind.path  # its `gpus` are those of one stage
            words = WORDS | {"gpus": "at a GPU count per stage of"} if is_pipeline else WORDS
            layout = f"{kind.phase} pipeline" if is_pipeline else f"{kind.gpus}-GPU {kind.phase} layout"
            parts = (f"{words[name]} {getattr(nearest, name)} (not {getattr(kind, name)})" for name in different)
            reasons.append(f"the nearest measurement to this {layout} is {', '.join(parts)}")
        elif abs(error := nearest.error) > KNOWN_ERROR:
            terms["known_error"] = error**2
            reasons.append(
                f"the model is {abs(math.expm1(error)):.0%} too {'fast' if error > 0 else 'slow'} on the nearest "
                f"measurements, of {nearest.engine}'s {nearest.phase} on {nearest.gpus} {nearest.generation} GPUs"
            )
        if system.engine.vendor not in (None, system.vendor):
            reasons.append(f"{system.engine.name} runs only on {system.engine.vendor} GPUs")
        return Trust({name: times for name, times in terms.items() if times}, tuple(reasons))
