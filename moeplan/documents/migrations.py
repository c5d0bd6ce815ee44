"""Converts what earlier releases stored, once, as it is read. No other code knows an old format."""

from typing import Any

from pydantic import ConfigDict, NonNegativeFloat

from costmodel import catalog
from costmodel.calibration.profile import Centre, Evidence, OwnRow, Profile
from costmodel.roles import ROLES
from costmodel.specs import NIC_LATENCY_US, Spec

Table = dict[str, Any]

# Profiles of format 1 were fitted before the model had these effects. The factors give each the value that it had then.
FORMAT_1_FACTORS = {
    "idle_rows": 0,
    "overlap_contention": 0,
    "gather_latency": 0,
    "gather_transfer": 0,
    "gather_nic": 0,
    "gather_padding": 0,
    "exchange_launch": 0,
    "launch_stall": 0,
    "nic_handshake": 0,
    "prompt_overhead": 0,
    "rank_spread": 0,
    "topic_skew": 0,
    "prefill_leak": 4,
}
NORMAL_HALF_WIDTH = 1.2816  # of an 80% interval, in deviations


def current_profile(stored: Table, where: str) -> Profile:
    version = stored.get("format_version", 1)
    if version == 1:
        stored = _profile_2(stored, where)
    return _profile_3(stored, where) if version in (1, 2) else Profile.parse(stored, where)


def _profile_2(stored: Table, where: str) -> Table:
    """Format 1 recorded no evidence and knew no caution, so it gets the shipped evidence."""
    factors = Profile.parse({"coefficients": stored.get("coefficients", {})}, where).coefficients
    return stored | {
        "coefficients": factors | {name: was * factors.get(name, 1.0) for name, was in FORMAT_1_FACTORS.items()},
        "evidence": [kind.model_dump() | {"error": 0.0} for kind in catalog.profile().evidence],
        "cautious": False,
        "always_grouped_kernels": True,
    }


class _OwnEvidence(Evidence):
    own_gpu: str | None = None


class _Widths(Spec):
    model_config = ConfigDict(extra="ignore")
    layout: dict[str, NonNegativeFloat] = {}
    fabric: NonNegativeFloat = 0.0
    path: NonNegativeFloat = 0.0
    ep_doubling: NonNegativeFloat = 0.0


class _Profile2(Spec):
    model_config = ConfigDict(extra="ignore")
    evidence: list[_OwnEvidence] = []
    widths: _Widths = _Widths()
    cautious: bool = True


def _profile_3(stored: Table, where: str) -> Profile:
    """It predicts what it did. Its intervals were too narrow, so it gets the shipped sizes, but for caution's.

    A user's rows are in its coefficients already. They still narrow the interval for their phase and family.
    """
    old = _Profile2.parse(stored, where)
    rest = {key: value for key, value in stored.items() if key not in _Profile2.model_fields}
    widths = {
        "model": old.widths.layout.get("new cluster", 0.0),
        "other_fabric": old.widths.fabric,
        "other_path": old.widths.path,
        "size_doubling": old.widths.ep_doubling,
    }
    for_caution = {name: width / NORMAL_HALF_WIDTH for name, width in widths.items() if old.cautious}
    own = [
        OwnRow(gpu=e.own_gpu, engine=e.engine, decodes=ROLES[e.phase].decodes, model=f"{e.phase} {e.family} ", error=0)
        for e in old.evidence
        if e.own_gpu
    ]
    return Profile.parse(rest | {"format_version": 3}, where).replace(
        evidence=tuple(dict.fromkeys(Evidence(**e.model_dump(exclude={"own_gpu"})) for e in old.evidence)),
        centre=Centre(caution=NORMAL_HALF_WIDTH * old.cautious),
        error_sizes=catalog.profile().error_sizes.replace(**for_caution),
        own=tuple(dict.fromkeys(own)),
    )


def current_plan(stored: Table) -> Table:
    """The first plans were all made for the peak, and named a GPU's fabric only by its latency."""
    if not isinstance(stored.get("problem"), dict):
        return stored
    problem = {"prefer": "peak"} | stored["problem"]
    for key in ("gpu", "prefill_gpu"):
        if isinstance(gpu := problem.get(key), dict):
            networks = [name for name, latency_us in NIC_LATENCY_US.items() if latency_us == gpu.get("nic_latency_us")]
            problem[key] = {"network": networks[0] if networks else "infiniband"} | gpu
    if isinstance(profile := problem.get("calibration"), dict) and profile.get("format_version") in (1, 2):
        problem["calibration"] = current_profile(profile, "the plan's calibration")
    return stored | {"problem": problem}


def released_study_texts(peak_problem_json: str) -> list[str]:
    """The problem as a stored study may have hashed it. `--prefer dependable` used to make it another problem."""
    return [peak_problem_json.replace('"prefer":"peak"', '"prefer":"dependable"')]
