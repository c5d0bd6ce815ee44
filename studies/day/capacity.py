"""What an instance sustains when the lengths of the requests change and its settings do not."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from constraints import Slo, memory_check, passing, slo_checks
from costmodel.arrays import Floats
from costmodel.candidates import Candidates
from costmodel.memory import memory
from costmodel.serving import estimate, requests_per_gpu_s
from costmodel.system import System
from optimizer.max_batch import chunks
from optimizer.option import Option, instances_of
from studies.day.curve import Day

HALVINGS = 9  # they find a batch to about 1%
TRAFFIC = (
    "input_len",
    "new_len",
    "output_len",
    "decode_context",
    "prefill_context",
    "longest",
    "context_spread",
    "length_spread",
)


def capacities(options: Sequence[Option], day: Day) -> Floats:
    """The requests per second of one instance at full load: [option, workload]. 0 where it misses the SLOs.

    The options must all be of one space.
    """
    space = options[0].space
    workloads = day.workloads
    option, workload = np.divmod(np.arange(len(options) * len(workloads)), len(workloads))
    traffic = {name: np.array([getattr(mix, name) for mix in workloads])[workload] for name in TRAFFIC}
    c = instances_of(options)[option]
    if space.hit_curve:  # each option keeps the hits that it counts on
        longer = traffic["input_len"] / c.input_len
        traffic |= {"new_len": c.new_len * longer, "prefill_context": c.prefill_context * longer}
        traffic["context_spread"] = c.column("context_spread")
    c = c.replace(**traffic)
    rates = np.concatenate([_within_cap(space.system, c[rows], space.task.slo) for rows in chunks(len(c))])
    rates = rates.reshape(len(options), len(workloads))
    in_busiest = np.array([[option.capacity] for option in options])
    return rates / np.maximum(rates[:, [day.workload_of[day.busiest]]], 1e-30) * in_busiest


def _within_cap(system: System, c: Candidates, slo: Slo) -> Floats:
    """Requests per second and GPU, at the largest batch up to each candidate's own that keeps the SLOs and fits.

    Buffers are sized at launch, for the cap, so a smaller batch frees only its cache.
    """
    field = system.role.batch_field
    at_cap = memory(system, c)

    def rate(batch: Floats) -> Floats:
        at_batch = c.replace(**{field: batch})
        e = estimate(system, at_batch)
        held = replace(e, memory=at_cap._replace(kv_cache=e.memory.kv_cache))
        checks = [memory_check(system, held), *slo_checks(system, at_batch, e, slo)]
        return requests_per_gpu_s(system, at_batch, e) * passing(checks, len(c))

    one_per_rank = (c.microbatches if system.role.decodes else c.new_len) / c.rank_gpus
    high = c.column(field)
    low = np.minimum(one_per_rank, high)
    best = np.maximum(rate(low), rate(high))
    for _ in range(HALVINGS):
        middle = np.sqrt(low * high)
        tried = rate(middle)
        low, high = np.where(tried, middle, low), np.where(tried, high, middle)
        best = np.maximum(best, tried)
    return best
