"""Reads a file into a Trace: the requests that succeeded, by arrival in seconds, with what their prompts share."""

import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np

from costmodel.arrays import Floats, Ints
from costmodel.errors import InputError, InputWarning, unknown
from costmodel.limits import MAX_TOKENS
from costmodel.specs import Trace
from moeplan.files.text import within_memory
from moeplan.files.times import unit_s
from moeplan.files.traces import clocks, prefixes, sharing
from moeplan.files.traces.columns import read_columns
from moeplan.files.traces.recording import Recording, record
from moeplan.files.traces.schemas import parse_columns


def read_trace(
    path: Path,
    block_size: int | None = None,
    clock: str | None = None,
    columns: str | None = None,
    tpot_s: float = 0.05,
) -> Trace:
    """The content decides the format; `block_size`, `clock` and `columns` are the options that say what it does not.

    `tpot_s` times the answer that a turn with a delay waits for.
    """
    if clock is not None and not unit_s(clock):
        raise unknown("--trace-clock", clock, clocks.CLOCKS)
    if block_size is not None and not 1 <= block_size <= MAX_TOKENS:
        raise InputError(f"--trace-block-size is {block_size:,}. Give the tokens in a block, 1 to {MAX_TOKENS:,}.")
    given = {} if columns is None else parse_columns(columns)
    with within_memory(path):
        recording = record(read_columns(path, given), block_size)
        arrival_s = clocks.arrivals_s(recording, unit_s(clock or ""), tpot_s)
        recording = replace(recording, time=arrival_s)
        only_new = "new_input" in given or ("input" not in given and sharing.holds_only_new_tokens(recording))
        input_len = sharing.whole_prompts(recording) if only_new else recording.input_len
        blocks = sharing.recorded_blocks(recording, block_size)
        if blocks and only_new and recording.conversations is not None:
            blocks = recording.conversations.continued(input_len, blocks)

        kept = _served(arrival_s, input_len, recording)
        input_len = input_len[kept]
        blocks = blocks[kept] if blocks else sharing.conversation_blocks(recording, kept, input_len, block_size)
        cached_len = prefixes.cached_tokens(blocks, input_len) if blocks else np.zeros(len(kept), np.int64)
        return Trace(arrival_s[kept] - arrival_s[kept[0]], input_len, recording.output_len[kept], cached_len, blocks)


def _served(arrival_s: Floats, input_len: Ints, recording: Recording) -> Ints:
    """The rows of the requests that succeeded, by arrival."""
    path = recording.path
    order = np.argsort(arrival_s, kind="stable")
    kept = order[((input_len > 0) & (recording.output_len > 0))[order]]
    if not len(kept):
        raise InputError(f"{path} has no request with both prompt and output tokens. Use a trace of served requests.")
    if failed := len(order) - len(kept):
        message = f"{path}: dropped {failed:,} of {len(order):,} requests as failed: they have no prompt or no output."
        warnings.warn(message, InputWarning, stacklevel=3)
    return kept
