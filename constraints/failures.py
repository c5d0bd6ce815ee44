"""Rules out layouts that failed on the user's cluster, and those that resemble them."""

from constraints.check import Check, forbid
from costmodel.calibration.failures import LEAST_CHANCE, chance_of_running
from costmodel.candidates import Candidates
from costmodel.system import System


def failure_checks(system: System, c: Candidates) -> list[Check]:
    if not system.profile.failed:
        return []
    message = "this layout or a similar one failed in a benchmark that the calibration records"
    return [forbid("failed", chance_of_running(system, c) < LEAST_CHANCE, message)]
