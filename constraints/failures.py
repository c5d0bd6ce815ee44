"""Layouts that failed on the user's cluster, and their like."""

from constraints.check import Check, forbid
from costmodel.calibration.failures import LEAST_CHANCE, chance_of_running
from costmodel.candidates import Candidates
from costmodel.system import System


def failure_checks(system: System, c: Candidates) -> list[Check]:
    if not system.profile.failed:
        return []
    message = "it or its like failed in a benchmark that the calibration records"
    return [forbid("failed", chance_of_running(system, c) < LEAST_CHANCE, message)]
