"""Whether a candidate may run, and by how much it misses."""

from constraints.check import TOLERANCE, Check, all_reasons, excesses, passing, reasons
from constraints.engine import deepep_batch_checks, deepep_checks, engine_checks
from constraints.failures import failure_checks
from constraints.memory import expert_side_checks, loading_checks, memory_check
from constraints.pairing import attention_tp_checks, pairing_checks, pairing_fault
from constraints.sharding import sharding_checks
from constraints.slo import Slo, slo_checks, ttft_s
from constraints.topology import topology_checks
from costmodel.candidates import Candidates
from costmodel.serving import Estimates
from costmodel.system import System


def layout_checks(system: System, c: Candidates) -> list[Check]:
    """The checks that hold or fail whatever the batch."""
    groups = (topology_checks, sharding_checks, engine_checks, deepep_checks, loading_checks, failure_checks)
    return [check for checks in groups for check in checks(system, c)]


def batch_checks(system: System, c: Candidates, e: Estimates, slo: Slo) -> list[Check]:
    """The checks that limit the batch."""
    memory = [memory_check(system, e), *expert_side_checks(system, c)]
    return [*memory, *slo_checks(system, c, e, slo), *deepep_batch_checks(system, c, e)]
