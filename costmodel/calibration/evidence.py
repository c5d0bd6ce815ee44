"""What the measurements behind a profile say about an instance: how far it is from them, and how much to slow it.

The error grows with each way in which the nearest measured kind of layout differs. Unmeasured kinds also turn out
slower than predicted, and a search would pick whichever of them the model flatters. So the centre slows them too.
"""

import numpy as np

from costmodel.arrays import Floats, Ints
from costmodel.calibration.error import FURTHER, Sites, correlations, layout_of, load_of
from costmodel.calibration.nearest import Trust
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


def kinds(system: System, c: Candidates) -> list[Evidence]:
    """The kind of layout of each candidate."""
    distinct, index = _distinct_kinds(system, c)
    return [distinct[i] for i in index]


def trust(system: System, c: Candidates) -> list[Trust]:
    """The trust in each candidate, by the profile's evidence. A user's own rows do not count here."""
    distinct, index = _distinct_kinds(system, c)
    trusts = [system.nearest_evidence.trust(kind) for kind in distinct]
    return [trusts[i] for i in index]


def extrapolations(system: System, c: Candidates) -> list[tuple[str, ...]]:
    """For each candidate, what widened its interval. Nothing did where the user has measured its layout."""
    if not system.profile.own:
        return [row_trust.reasons for row_trust in trust(system, c)]
    at = sites(system, c)
    *_, same_kind, _ = correlations(at.model, at.layout, at.load, system.posterior.rows)
    measured = list(map(any, same_kind > 0.999))
    trusts = trust(system, c)
    return [() if is_measured else row_trust.reasons for row_trust, is_measured in zip(trusts, measured, strict=True)]


def sites(system: System, c: Candidates) -> Sites:
    terms = np.array([[row_trust.terms.get(name, 0.0) for name in FURTHER] for row_trust in trust(system, c)])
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
    near = system.nearest_evidence
    if not near.evidence:
        return terms | {"caution": np.zeros(len(c))}
    distinct, index = _distinct_kinds(system, c)
    distance = near.differs["engine"] + 2 * near.differs["phase"]
    is_closest = distance == distance.min()
    both_apart = np.outer([kind.path == APART for kind in distinct], near.paths == APART)
    is_relevant = is_closest | both_apart  # [kind, evidence]
    variances = near.layout_variances(distinct).min(axis=1, where=is_relevant, initial=np.inf)
    usual = system.profile.error_sizes.model
    return terms | {"caution": (np.sqrt(usual**2 + variances) - usual)[index]}


def centred(system: System, c: Candidates) -> Candidates:
    """The candidates at the pace at which an ordinary cluster runs them."""
    logs = {name: getattr(system.profile.centre, name) * times for name, times in centre_terms(system, c).items()}
    return c.replace(caution=np.exp(logs.pop("caution")), pace=np.exp(sum(logs.values())))


def _distinct_kinds(system: System, c: Candidates) -> tuple[list[Evidence], Ints]:
    gpu = system.gpu
    groups = gpu_groups(system, c)
    paths = np.where(groups.all_to_all, 3 + (c.attention_tp > 1), groups.gathers * (1 + (c.ep < c.stage_gpus)))
    paths = np.where(c.apart, len(PATHS) - 1, paths)
    sizes = np.broadcast_to(c.stage_gpus, len(c)).astype(int)
    codes = (sizes * len(PATHS) + paths) * len(SPLITS) + 2 * (c.pp > 1) + (c.cp > 1)
    codes, first, index = np.unique(codes, return_index=True, return_inverse=True)
    libraries = np.broadcast_to(groups.supports.each(lambda support: support.library_name), len(c))[first]
    shared = {"engine": system.engine.name, "generation": gpu.kernels, "family": system.family, "phase": system.phase}
    distinct = []
    for code, library in zip(codes.tolist(), libraries, strict=True):
        gpus, path = divmod(code // len(SPLITS), len(PATHS))
        split = SPLITS[code % len(SPLITS)]
        if gpus <= gpu.gpus_per_node:
            fabric = "one node"
        elif gpus <= gpu.domain_gpus:
            fabric = "an NVLink rack"
        elif path >= PATHS.index("an all-to-all"):
            fabric = f"{gpu.network} with {library}"
        else:
            fabric = gpu.network
        distinct.append(Evidence(**shared, fabric=fabric, path=PATHS[path] + split, gpus=gpus))
    return distinct, index
