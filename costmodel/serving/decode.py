"""A decode instance: steps over a full batch, no faster than its NICs receive the caches."""

import numpy as np

from costmodel.candidates import Candidates
from costmodel.memory import memory
from costmodel.operators.kv_transfer import prompt_transfer_s
from costmodel.schedule import Pass
from costmodel.serving.estimates import Estimates
from costmodel.system import System
from costmodel.work import Work


def estimate_decode(system: System, c: Candidates) -> Estimates:
    step = Pass(Work.of_decode(system, c))
    transfer_s = prompt_transfer_s(system, c)
    receiving_s = c.rank_requests * c.pp * transfer_s / c.output_len  # per token of the batch
    tpot_s = np.maximum(step.time_s / c.accept_length, receiving_s)
    used = memory(system, c, step.work.groups)
    return Estimates(c.batch_per_gpu / tpot_s, tpot_s, 0.0, used, step, tpot_s == receiving_s, transfer_s)
