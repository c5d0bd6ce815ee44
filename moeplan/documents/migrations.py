"""Converts what earlier releases stored, once, as it is read. No other code knows an old format."""

from typing import Any

from costmodel import catalog
from costmodel.calibration.profile import Profile
from costmodel.specs import NIC_LATENCY_US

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


def current_profile(stored: Table, where: str) -> Profile:
    """Format 1 recorded no evidence, and its intervals were too narrow, so it gets the shipped ones."""
    profile = Profile.parse(stored | {"format_version": 2}, where)
    if stored.get("format_version", 1) != 1:
        return profile
    restored = {name: factor * profile.coefficients.get(name, 1.0) for name, factor in FORMAT_1_FACTORS.items()}
    shipped = catalog.profile()
    return profile.replace(
        coefficients=profile.coefficients | restored,
        evidence=tuple(kind.replace(error=0.0) for kind in shipped.evidence),
        widths=shipped.widths,
        cautious=False,
        always_grouped_kernels=True,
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
    if isinstance(profile := problem.get("calibration"), dict) and profile.get("format_version") == 1:
        problem["calibration"] = current_profile(profile, "the plan's calibration")
    return stored | {"problem": problem}


def released_study_texts(peak_problem_json: str) -> list[str]:
    """The problem as a stored study may have hashed it. `--prefer dependable` used to make it another problem."""
    return [peak_problem_json.replace('"prefer":"peak"', '"prefer":"dependable"')]
