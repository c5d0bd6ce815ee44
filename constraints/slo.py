"""Whether an instance is as quick as was promised."""

from dataclasses import dataclass

import numpy as np

from constraints.check import Check, at_most, forbid
from costmodel.arrays import Values
from costmodel.candidates import Candidates
from costmodel.serving import Estimates
from costmodel.system import System

MIN_BATCH = 0.5  # rounds to one request


@dataclass(frozen=True)
class Slo:
    tpot_s: Values = np.inf  # the front asks for several speeds at once
    ttft_s: float = np.inf
    receive_s: Values = 0.0  # that decode needs for a cache; prefill's TTFT includes what that adds to sending it


def ttft_s(e: Estimates, slo: Slo) -> Values:
    return e.ttft_s + np.maximum(slo.receive_s - e.transfer_s, 0.0) if np.any(slo.receive_s) else e.ttft_s


def slo_checks(system: System, c: Candidates, e: Estimates, slo: Slo) -> list[Check]:
    slow_token = "a token takes {need:.4g} ms, and {limit:.4g} ms are allowed"
    late_token = "the first token takes {need:.3g} s, and {limit:.3g} s are allowed"
    checks = [
        at_most("tpot", e.tpot_s * 1e3, slo.tpot_s * 1e3, slow_token),
        at_most("ttft", ttft_s(e, slo), slo.ttft_s, late_token),
    ]
    if system.role.decodes:
        requests = c.batch_per_gpu * c.gpus
        message = "a batch of {requests:g} requests per instance is less than one"
        checks.append(forbid("batch", requests < MIN_BATCH, message, requests=requests))
    return checks
