"""The requests per second that one instance gets through when its queue is never empty."""

import math
from dataclasses import replace

import numpy as np

from costmodel.arrays import Floats
from costmodel.specs import Trace
from optimizer.replay.cluster import Cluster, Stage
from optimizer.replay.requests import Requests
from optimizer.replay.run import Window
from optimizer.replay.server import Server

FILL_TURNOVERS = MEASURED_TURNOVERS = 2
LEAST_MEASURED, MOST_OF_A_SAMPLE = 20_000, 100_000  # requests
SHIFT_EVERY = 100  # prompts


def instance_rate(server: Server, requests: Requests) -> float:
    alone = Cluster((Stage({server: 1}),))
    turnover = alone.turnover(math.inf, requests.sample)
    start = FILL_TURNOVERS * turnover
    stop = start + max(MEASURED_TURNOVERS * turnover, LEAST_MEASURED, min(len(requests.sample), MOST_OF_A_SAMPLE))
    queue = replace(requests.shuffled(stop + turnover), home=None)  # every rank has work, wherever the prefixes are
    if not server.role.decodes:
        queue, left = _prompts_out_of_step(queue, server.ranks, requests.seed)
        run = alone.run(queue, requests.seed)
        return float(left[run.completed].sum() / np.nanmax(run.ttft_s)) if run.completed.any() else 0.0
    run = alone.run(_answers_out_of_step(queue, min(server.slots, turnover), requests.seed), requests.seed)
    answers = run.output_len[start:][run.completed[start:]]
    return run.tok_s(Window(start, stop, turnover)) / float(answers.mean()) if len(answers) else 0.0


def _prompts_out_of_step(queue: Trace, ranks: int, seed: int) -> tuple[Trace, Floats]:
    """The queue with a few prompts partly done, and the share of each that is left.

    Ranks with prompts of one length would keep their distance for ever, and a pass waits for the one that is deepest.
    """
    done = np.zeros(len(queue))
    if ranks > 1:
        shifted = np.union1d(np.arange(ranks), np.arange(0, len(queue), SHIFT_EVERY))
        done[shifted] = np.random.default_rng([seed, 6]).random(len(shifted))
    skipped = (done * (queue.input_len - queue.cached_len)).astype(np.int64)
    return replace(queue, cached_len=queue.cached_len + skipped), 1 - done


def _answers_out_of_step(queue: Trace, batch: int, seed: int) -> Trace:
    """The queue with the first batch partly done, and each answer a token longer or shorter at random.

    Answers of one length that began together would end together for ever, and their successors share one wave.
    """
    rng = np.random.default_rng([seed, 5])
    output_len = queue.output_len + rng.integers(-1, 2, len(queue)) * (queue.output_len > 1)
    output_len[:batch] = rng.integers(output_len[:batch]) + 1
    return replace(queue, output_len=output_len)
