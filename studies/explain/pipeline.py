"""One prompt's chunks on their way through the stages of a pipeline."""

from dataclasses import replace

import numpy as np

from costmodel.arrays import one
from costmodel.groups import stage_layers
from costmodel.schedule import Pass
from costmodel.specs import Spec

MOST_CHUNKS = 64  # that are kept; a prompt with more is drawn with fewer and longer ones


class Pipeline(Spec):
    layers: list[int]  # [stage]
    start_ms: list[list[float]]  # [chunk, stage]
    length_ms: list[list[float]]  # [chunk, stage]


def pipeline(mean_pass: Pass) -> Pipeline:
    """Schedules the chunks. A chunk enters a stage when it has left the one before, and this stage is free."""
    w = mean_pass.work
    c = mean_pass.work.c
    layers = stage_layers(w.system, int(one(c.pp)))
    passes = max(1.0, one(c.new_len / c.chunk))
    chunks = min(round(passes), MOST_CHUNKS)
    position = (np.arange(chunks) + 0.5) / chunks - 0.5 if w.system.engine.first_chunk == 1 else np.zeros(chunks)
    chunk_s = Pass(replace(w, context=np.maximum(w.context + position * c.new_len, 1))).time_s * passes / chunks
    length_ms = np.outer(chunk_s, layers) / sum(layers) * 1e3
    end_ms = np.zeros((chunks + 1, len(layers) + 1))
    for chunk, stage in np.ndindex(length_ms.shape):
        end_ms[chunk + 1, stage + 1] = max(end_ms[chunk, stage + 1], end_ms[chunk + 1, stage]) + length_ms[chunk, stage]
    return Pipeline(layers=layers, start_ms=(end_ms[1:, 1:] - length_ms).tolist(), length_ms=length_ms.tolist())
