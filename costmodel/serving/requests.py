"""From an instance's tokens per second to its requests per second."""

import numpy as np

from costmodel.arrays import Values
from costmodel.candidates import Candidates
from costmodel.serving.estimates import Estimates
from costmodel.system import System

OVERSHOOT = 2 / 3  # about this share of the last step's accepted drafts lies past the end of the answer


def steps_per_request(c: Candidates) -> Values:
    """The steps for which a request holds its place in the batch.

    Its first token comes from prefill. Engines plan a step while the last one runs, so it also stays a step too long.
    """
    return (c.output_len - 1 + OVERSHOOT * (c.accept_length - 1)) / c.accept_length + 1


def requests_per_gpu_s(system: System, c: Candidates, e: Estimates) -> Values:
    if not system.role.decodes:
        return e.tok_s_per_gpu / c.new_len
    wasted_s = (steps_per_request(c) - c.output_len / c.accept_length) * e.step.time_s
    batch = e.step.work.c.batch_per_gpu
    return batch / (c.output_len * batch / e.tok_s_per_gpu + wasted_s * np.logical_not(e.waits_for_caches))
