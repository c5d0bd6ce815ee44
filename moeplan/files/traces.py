"""Reads request traces: Mooncake's JSON lines, and Azure's and BurstGPT's tables."""

import re
import warnings
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from costmodel.errors import InputError, InputWarning
from costmodel.limits import MAX_REQUESTS, MAX_TOKENS
from costmodel.specs import Blocks, Trace
from moeplan.files.records import Record, read_records
from moeplan.files.tables import read_table
from moeplan.files.text import fold, read_text

BLOCK_TOKENS = 512  # of the prompt, per Mooncake block id
_AZURE = ("ContextTokens", "GeneratedTokens")
_BURSTGPT = ("Request tokens", "Response tokens")
_TIME = "Timestamp"

# Arrival in seconds, prompt tokens and output tokens, each [request]; and each prompt's block ids, if recorded.
_Requests = tuple[NDArray[np.float64], NDArray[np.int64], NDArray[np.int64], list[list[int]] | None]


class _MooncakeRequest(Record):
    timestamp: float  # ms
    input_length: int = Field(ge=0, le=MAX_TOKENS)
    output_length: int = Field(ge=0, le=MAX_TOKENS)
    hash_ids: list[int] = Field(default_factory=list)


def read_trace(path: Path) -> Trace:
    """The requests that succeeded, by arrival, the first at time zero. The content decides the format."""
    text = read_text(path)
    is_json = re.search(r"^[\[ \t]*\{", text[:4096], re.MULTILINE)
    arrival_s, input_len, output_len, blocks = _mooncake(path, text) if is_json else _table(path, text)

    order = np.argsort(arrival_s, kind="stable")
    kept = order[(input_len[order] > 0) & (output_len[order] > 0)]
    if not len(kept):
        raise InputError(f"{path} has no request with both prompt and output tokens. Use a trace of served requests.")
    if failed := len(order) - len(kept):
        _warn(f"{path}: dropped {failed:,} of {len(order):,} requests as failed: they have no prompt or no output.")
    prefixes = None
    if blocks is None:
        _warn(f"{path} does not say which prompts share a prefix, so no cache hits are assumed.")
        cached_len = np.zeros(len(kept), np.int64)
    else:
        cached_len = _cached_tokens([blocks[index] for index in kept], input_len[kept], path)
        prefixes = Blocks.of(np.concatenate(blocks), np.array([len(ids) for ids in blocks]), BLOCK_TOKENS)[kept]
    return Trace(arrival_s[kept] - arrival_s[kept[0]], input_len[kept], output_len[kept], cached_len, prefixes)


def _warn(message: str) -> None:
    warnings.warn(message, InputWarning, stacklevel=3)


def _mooncake(path: Path, text: str) -> _Requests:
    arrival_ms, input_len, output_len, blocks = [], [], [], []
    for _, request in read_records(_MooncakeRequest, path, text):
        arrival_ms.append(request.timestamp)
        input_len.append(request.input_length)
        output_len.append(request.output_length)
        blocks.append(request.hash_ids)
        if len(blocks) > MAX_REQUESTS:
            raise InputError(f"{path} is past the limit of {MAX_REQUESTS:,} requests. Use a part of it.")
    return np.array(arrival_ms) / 1e3, np.array(input_len), np.array(output_len), blocks if any(blocks) else None


def _cached_tokens(blocks: list[list[int]], input_len: NDArray[np.int64], path: Path) -> NDArray[np.int64]:
    """The leading blocks that an earlier request had, in a cache that never evicts. One token is always computed."""
    if mismatched := np.count_nonzero(np.abs([len(ids) for ids in blocks] - input_len / BLOCK_TOKENS) >= 1):
        _warn(f"{path}: {mismatched:,} requests lack one id per {BLOCK_TOKENS} tokens, so cache hits may be wrong.")
    seen: set[int] = set()
    hits = []
    for ids in blocks:
        hits.append(next((index for index, block in enumerate(ids) if block not in seen), len(ids)))
        seen.update(ids)
    return np.minimum(np.array(hits) * BLOCK_TOKENS, input_len - 1)


def _table(path: Path, text: str) -> _Requests:
    from moeplan.files.timestamps import elapsed_seconds

    top = fold(text[: 2**14])
    if any(fold(name) in top for name in _AZURE):
        lengths, table = _AZURE, read_table(path, text=[_TIME], whole=_AZURE, content=text)
    elif any(fold(name) in top for name in _BURSTGPT):
        lengths, table = _BURSTGPT, read_table(path, numbers=[_TIME], whole=_BURSTGPT, content=text)
    else:
        raise InputError(
            f"{path} is not a trace that moeplan knows. Give Mooncake's JSON lines, or a table with the columns "
            f"{_TIME}, {', '.join(_AZURE)} (Azure) or {_TIME}, {', '.join(_BURSTGPT)} (BurstGPT)."
        )
    table.check(required=[_TIME, *lengths])
    for name in lengths:
        for row in (~table.frame[name].is_between(0, MAX_TOKENS)).arg_true().head(1):
            raise InputError(
                f"{path}, line {table.lines[row]}: {name} is {table.frame[name][row]:.0f}. "
                f"Write a count from 0 to {MAX_TOKENS:,}."
            )
    arrival_s = elapsed_seconds(table, _TIME) if lengths == _AZURE else table.frame[_TIME]
    input_len, output_len = (table.frame[name].to_numpy().astype(np.int64) for name in lengths)
    return arrival_s.to_numpy(), input_len, output_len, None
