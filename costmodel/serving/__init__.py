"""From the time of a pass to an instance's throughput, TPOT and TTFT."""

from costmodel.candidates import Candidates
from costmodel.roles import AGGREGATED, DECODE, PREFILL
from costmodel.serving.aggregated import estimate_aggregated, prompt_wave
from costmodel.serving.decode import estimate_decode
from costmodel.serving.estimates import CHUNK, Estimates
from costmodel.serving.prefill import estimate_prefill, lone_ttft_s
from costmodel.serving.requests import requests_per_gpu_s
from costmodel.system import System

_BY_ROLE = {PREFILL: estimate_prefill, DECODE: estimate_decode, AGGREGATED: estimate_aggregated}


def estimate(system: System, c: Candidates) -> Estimates:
    """Scores all candidates in one numpy pass."""
    return _BY_ROLE[system.role](system, c)
