"""From a file to a Trace: the requests that succeeded, by arrival in seconds, with what their prompts share."""

import warnings
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from costmodel.arrays import Floats, Ints
from costmodel.errors import InputError, InputWarning, unknown
from costmodel.limits import MAX_TOKENS
from costmodel.specs import Blocks, Trace
from moeplan.files.text import within_memory
from moeplan.files.timestamps import unit_s
from moeplan.files.traces import clocks, prefixes
from moeplan.files.traces.conversations import BLOCK_TOKENS, Conversations
from moeplan.files.traces.pieces import read_pieces
from moeplan.files.traces.recording import Recording, gather
from moeplan.files.traces.schemas import Schema, parse_columns

T = TypeVar("T", bound=np.number)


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
        raise unknown("--trace-clock", clock, ["s", "ms", "us", "ns"])
    if block_size is not None and not 1 <= block_size <= MAX_TOKENS:
        raise InputError(f"--trace-block-size is {block_size:,}. Give the tokens in a block, 1 to {MAX_TOKENS:,}.")
    given = {} if columns is None else parse_columns(columns)
    with within_memory(path):
        schema, pieces = read_pieces(path, given)
        recording = gather(pieces, path, block_size)
        arrival_s = _arrivals_s(recording, schema, unit_s(clock or ""), tpot_s, path)
        if "new_input" in given:
            _add_earlier_turns(recording, path)
        kept = _served(arrival_s, recording, path)
        arrival_s = _taken(arrival_s, kept)
        input_len, output_len = _taken(recording.input_len, kept), _taken(recording.output_len, kept)
        blocks, cached_len = _shared(recording, kept, input_len, block_size, schema, path)
        arrival_s -= arrival_s[0]
        return Trace(arrival_s, input_len, output_len, cached_len, blocks)


def describe_trace(trace: Trace | None) -> list[str]:
    """What was read, if anything, for people to check against what they know of their traffic."""
    if trace is None:
        return []
    span_s, hits = float(trace.arrival_s[-1]), "no cache hits"
    pace = f"over {span_s:,.1f} s, {_figure((len(trace) - 1) / span_s)} requests/s" if span_s else "all at once"
    if trace.blocks:
        share = trace.cached_len.sum() / trace.input_len.sum()
        hits = f"{share:.1%} cached if nothing is evicted, in blocks of {trace.blocks.tokens:,} tokens"
    return [f"The trace as read: {len(trace):,} requests {pace}; {hits}."]


def _figure(rate: float) -> str:
    return f"{rate:,.2f}" if rate >= 1 else f"{rate:.3g}"


def _arrivals_s(recording: Recording, schema: Schema, given_s: float | None, tpot_s: float, path: Path) -> Floats:
    times, names = recording.time, recording.names
    if times is None:
        _warn(
            f"{path} has no times, so its requests arrive at once. "
            "Name their column with --trace-columns time=NAME, or replay at a --rate."
        )
        return np.zeros(len(recording.input_len))
    unit = 1.0 if recording.is_dated else given_s or clocks.time_unit_s(times, names["time"], schema, path)
    times -= np.nanmin(times)
    times /= round(1 / unit)
    if recording.session is not None and recording.delay is not None and (untimed := np.isnan(times).sum()):
        delay_s = recording.delay * clocks.delay_unit_s(names["delay"], given_s, schema, path)
        turns = Conversations(recording.session)
        times = turns.arrivals_s(times, delay_s, recording.output_len * tpot_s)
        _warn(
            f"{path}: {untimed:,} later turns of {turns.count:,} conversations wait for the answer before them, "
            f"which is taken to run at {tpot_s * 1e3:.4g} ms a token."
        )
    for row in np.flatnonzero(np.isnan(times))[:1]:
        raise InputError(
            f"{path}, request {row + 1:,}: {names['time']} has no value. "
            "Fill it in, or give a later turn of a conversation its session_id and delay."
        )
    return times


def _add_earlier_turns(recording: Recording, path: Path) -> None:
    """The file's lengths and ids are of each turn's new tokens alone."""
    if recording.session is None:
        raise InputError(f"{path} has no conversations, which new_input needs. Add session=NAME to --trace-columns.")
    recording.input_len = Conversations(recording.session).whole_prompts(recording.input_len, recording.output_len)
    recording.ids = None
    if (longest := recording.input_len.max()) > MAX_TOKENS:
        raise InputError(f"{path}: a conversation grows to {longest:,} tokens, past the limit of {MAX_TOKENS:,}.")


def _served(arrival_s: Floats, recording: Recording, path: Path) -> Ints:
    """The rows of the requests that succeeded, by arrival."""
    order = np.argsort(arrival_s, kind="stable")
    kept = order[((recording.input_len > 0) & (recording.output_len > 0))[order]]
    if not len(kept):
        raise InputError(f"{path} has no request with both prompt and output tokens. Use a trace of served requests.")
    if failed := len(order) - len(kept):
        _warn(f"{path}: dropped {failed:,} of {len(order):,} requests as failed: they have no prompt or no output.")
    return kept


def _taken(column: NDArray[T], rows: Ints) -> NDArray[T]:
    """`column[rows]`, in the column's own memory."""
    column[: len(rows)] = column[rows]
    return column[: len(rows)]


def _shared(
    recording: Recording, kept: Ints, input_len: Ints, size: int | None, schema: Schema, path: Path
) -> tuple[Blocks | None, Ints]:
    """Which prompts share a prefix, and their cached tokens: by their block ids, or else by their conversations."""
    if recording.ids is not None and recording.id_counts is not None and (counts := recording.id_counts[kept]).any():
        size = prefixes.block_tokens(input_len, counts, size or recording.block_tokens, schema.block_tokens, path)
        blocks = Blocks.of(recording.ids, recording.id_counts, size)[kept]
        recording.ids = None
        return blocks, prefixes.cached_tokens(blocks, input_len)
    turns = None if recording.session is None else Conversations(recording.session[kept])
    if turns is None or turns.count == len(kept):
        _warn(f"{path} does not say which prompts share a prefix, so no cache hits are assumed.")
    elif turns.prompts_grow(input_len):
        _warn(f"{path} has no block ids, so each prompt is taken to start with the one before it in its conversation.")
        return turns.shared(input_len, size or BLOCK_TOKENS)
    else:
        _warn(
            f"{path}: later prompts are often too short to hold their conversations, so no cache hits are assumed. "
            f"If they count only a turn's new tokens, give --trace-columns new_input={recording.names['input']}."
        )
    return None, np.zeros(len(kept), np.int64)


def _warn(message: str) -> None:
    warnings.warn(message, InputWarning, stacklevel=4)
