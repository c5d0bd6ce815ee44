"""What each request of a trace would see on an idle fleet. No number of instances does better."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from constraints import Slo
from costmodel.arrays import Floats
from costmodel.roles import Phase
from costmodel.schedule import Pass
from costmodel.serving.prefill import lone_prefill_s, lone_ttft_s
from costmodel.specs import Trace, Workload
from costmodel.system import System
from costmodel.work import Work
from studies.pools import Pool

MOST_REQUESTS = 5_000  # taken evenly from a longer trace


class Idle(NamedTuple):
    ttft_s: Floats  # [request]
    tpot_s: Floats  # [request], at the mean acceptance of drafts

    def missed(self, slo: Slo) -> float:
        return float(np.mean((self.ttft_s > slo.ttft_s) | (self.tpot_s > slo.tpot_s)))


def idle_times(pools: Sequence[Pool], systems: Mapping[Phase, System], trace: Trace) -> Idle:
    """The instances of a phase take the requests in turn."""
    count, workload = min(len(trace), MOST_REQUESTS), Workload.of_trace(trace)
    taken, idle = np.arange(count) * len(trace) // count, Idle(np.zeros(count), np.zeros(count))
    for phase in {pool.phase for pool in pools}:
        own = [pool for pool in pools if pool.phase == phase]
        owners = np.resize(np.repeat(np.arange(len(own)), [pool.instances for pool in own]), count)
        for number in np.unique(owners):
            pool, system, mine = own[number], systems[phase], owners == number
            prompt, cached, output = (a[taken[mine]] for a in (trace.input_len, trace.cached_len, trace.output_len))
            c = pool.candidate(workload).replace(
                input_len=prompt,
                new_len=prompt - cached,
                prefill_context=(prompt + cached) / 2,
                decode_context=prompt + output / 2,
                batch_per_gpu=1 / pool.gpus,
            )
            if pool.role.prefills:
                idle.ttft_s[mine] = (lone_ttft_s if pool.role.sends_cache else lone_prefill_s)(system, c)
            if pool.role.decodes:
                steps_per_token = np.ceil((output - 1) / c.accept_length) / np.maximum(output - 1, 1)
                idle.tpot_s[mine] = steps_per_token * Pass(Work.of_decode(system, c)).time_s
    return idle
