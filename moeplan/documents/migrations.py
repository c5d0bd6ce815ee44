"""Converts what earlier releases stored, once, as it is read. No other code knows an old format."""

from typing import Any, Literal

from pydantic import NonNegativeFloat

from costmodel import catalog
from costmodel.calibration.profile import Centre, Evidence, Measured, OwnRow, Profile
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


class _OldEvidence(Evidence):
    own_gpu: str | None = None


class _Widths(Spec):
    layout: dict[str, NonNegativeFloat] = {}
    model: NonNegativeFloat = 0.0
    gpu: NonNegativeFloat = 0.0
    engine: NonNegativeFloat = 0.0
    phase: NonNegativeFloat = 0.0
    fabric: NonNegativeFloat = 0.0
    path: NonNegativeFloat = 0.0
    ep_doubling: NonNegativeFloat = 0.0
    untimed: NonNegativeFloat = 0.0


class _OldProfile(Spec):
    """Formats 1 and 2, with their fields in the order in which a stored study hashed them."""

    format_version: Literal[1, 2] = 2
    coefficients: dict[str, NonNegativeFloat] = {}
    measured: tuple[Measured, ...] = ()
    evidence: tuple[_OldEvidence, ...] = ()
    widths: _Widths = _Widths()
    own_rows: int = 0


def current_profile(stored: Table, where: str) -> Profile:
    """An old profile predicts what it did. Its intervals were too narrow, so it gets the shipped error sizes."""
    if (version := stored.get("format_version", 1)) not in (1, 2):
        return Profile.parse(stored, where)
    old = _OldProfile.parse(stored, where)
    shipped = catalog.profile()
    kept = old.model_dump(include={"coefficients", "measured", "own_rows"})
    profile = Profile.parse(kept, where).replace(error_sizes=shipped.error_sizes)
    if version == 2:
        return _with_evidence_of(old, profile)
    restored = {name: factor * old.coefficients.get(name, 1.0) for name, factor in FORMAT_1_FACTORS.items()}
    return profile.replace(
        coefficients=old.coefficients | restored,
        evidence=tuple(kind.replace(error=0.0) for kind in shipped.evidence),  # it recorded none
        always_grouped_kernels=True,
    )


def _with_evidence_of(old: _OldProfile, profile: Profile) -> Profile:
    """Keeps the old widths for caution. A user's rows are in the coefficients already, and narrow the interval."""
    widths = {
        "model": old.widths.layout.get("new cluster", 0.0),
        "other_fabric": old.widths.fabric,
        "other_path": old.widths.path,
        "size_doubling": old.widths.ep_doubling,
    }
    sizes = {name: width / NORMAL_HALF_WIDTH for name, width in widths.items()}
    user_rows = [
        OwnRow(gpu=e.own_gpu, engine=e.engine, decodes=ROLES[e.phase].decodes, model=f"{e.phase} {e.family} ", error=0)
        for e in old.evidence
        if e.own_gpu
    ]
    return profile.replace(
        evidence=tuple(dict.fromkeys(Evidence(**e.model_dump(exclude={"own_gpu"})) for e in old.evidence)),
        centre=Centre(caution=NORMAL_HALF_WIDTH),
        error_sizes=profile.error_sizes.replace(**sizes),
        own=tuple(dict.fromkeys(user_rows)),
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
    profile = problem.get("calibration")
    if isinstance(profile, dict) and profile.get("format_version") in (1, 2):
        problem["calibration"] = current_profile(profile, "the plan's calibration")
    return stored | {"problem": problem}


def released_study_texts(peak_problem_json: str, stored_profile: Table | None) -> list[str]:
    """The problem as a stored study may have hashed it: with its preference, and its profile in the file's format."""
    text = peak_problem_json
    if stored_profile and stored_profile.get("format_version", 1) in (1, 2):
        current = current_profile(stored_profile, "")
        old = _OldProfile.parse(stored_profile, "")
        hashed = old.model_dump_json(exclude={"format_version"}, exclude_defaults=True)
        text = text.replace(current.model_dump_json(exclude_defaults=True), hashed)
    return [text.replace(',"prefer":"peak"', preference) for preference in ("", ',"prefer":"dependable"')]
