"""Reads calibration profiles."""

from pathlib import Path
from typing import Any

from costmodel import catalog
from costmodel.calibration.profile import Profile
from moeplan.documents.migrations import current_profile
from moeplan.documents.versions import read_document


def resolve_profile(given: str | Path | Profile | None) -> Profile:
    """The profile in a file; without one, the shipped profile."""
    if given is None or isinstance(given, Profile):
        return given or catalog.profile()
    return current_profile(stored_profile(given), str(given))


def stored_profile(path: str | Path) -> dict[str, Any]:
    return read_document(Path(path), "calibration.json", "coefficients", newest=3)
