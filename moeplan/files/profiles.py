"""Reads calibration profiles."""

from pathlib import Path

from costmodel.profile import Profile
from moeplan.files.documents import read_document


def read_profile(path: Path) -> Profile:
    return Profile.parse(read_document(path, "calibration.json", "coefficients"), str(path))
