"""A trace's whole prompts, and which of them share a prefix: by their block ids, or by their conversations."""

from dataclasses import replace

import numpy as np

from costmodel.arrays import Flags, Ints
from costmodel.errors import InputError, warn
from costmodel.limits import MAX_TOKENS
from costmodel.specs import Blocks
from moeplan.files.traces import prefixes
from moeplan.files.traces.conversations import BLOCK_TOKENS, NO_SESSION, Conversations
from moeplan.files.traces.recording import Recording
from moeplan.files.traces.schemas import AIPERF, MOONCAKE


def holds_only_new_tokens(recording: Recording) -> bool:
    """Whether a row leaves out its conversation so far. Under Mooncake's keys, both kinds of row are written."""
    if recording.schema.name not in (MOONCAKE.name, AIPERF.name):
        return False
    turns = recording.conversations
    if turns is None or not turns.is_later.any():
        return False
    prompts_grow = turns.prompts_grow(recording.input_len)
    ids_repeat = None if recording.blocks is None else turns.ids_repeat(recording.blocks)
    if ids_repeat or (ids_repeat is None and prompts_grow):
        return False
    path = recording.path
    column = recording.names["input"]
    if recording.schema.name == AIPERF.name and not prompts_grow:
        warn(
            f"{path}: later turns do not hold their conversations, so {column} is read as a turn's new tokens, as "
            f"AIPerf does, and the turns before are added. For whole prompts, give --trace-columns input={column}."
        )
        return True
    whole = turns.whole_prompts(recording.input_len, recording.output_len)
    raise InputError(
        f"{path}: later turns do not seem to hold their conversations. The mean prompt is "
        f"{recording.input_len.mean():,.0f} tokens if {column} is the whole prompt, or {whole.mean():,.0f} if it is "
        f"only the turn's new tokens. Give --trace-columns input={column} or --trace-columns new_input={column}."
    )


def whole_prompts(recording: Recording) -> Ints:
    """The length of each whole prompt, for a recording that holds only each turn's new tokens."""
    path = recording.path
    if recording.conversations is None:
        raise InputError(f"{path} has no conversations, which new_input needs. Add session=NAME to --trace-columns.")
    input_len = recording.conversations.whole_prompts(recording.input_len, recording.output_len)
    longest = input_len.max()
    if longest > MAX_TOKENS:
        raise InputError(f"{path}: a conversation grows to {longest:,} tokens, past the limit of {MAX_TOKENS:,}.")
    return input_len


def recorded_blocks(recording: Recording, size: int | None) -> Blocks | None:
    """The file's blocks, with their size, and with ids that mean the same in all conversations."""
    blocks = recording.blocks
    if blocks is None:
        return None
    counts = blocks.stop - blocks.start
    usual = recording.schema.block_tokens
    size = prefixes.block_tokens(recording.input_len, counts, size or blocks.tokens, usual, recording.path)
    is_local = _has_local_ids(recording, blocks)
    if is_local is None or not is_local.any():
        return replace(blocks, tokens=size)
    if recording.conversations is None:
        raise InputError(f"{recording.path} has local ids, but no conversations. Give --trace-columns session=NAME.")
    scope = np.where(is_local, recording.conversations.numbers + 1, 0)
    return Blocks.of(np.repeat(scope, counts) * len(blocks.ids) + blocks.ids, counts, size)


def _has_local_ids(recording: Recording, blocks: Blocks) -> Flags | None:
    if recording.has_local_ids is not None or recording.conversations is None:
        return recording.has_local_ids
    if not recording.conversations.ids_collide(blocks, recording.input_len):
        return None
    warn(
        f"{recording.path}: the blocks that later turns add have the same ids in other conversations, so each "
        'conversation is taken to number its own. If they do share them, add "hash_id_scope": "global" to the rows.'
    )
    return np.asarray(recording.session != NO_SESSION)


def conversation_blocks(recording: Recording, kept: Ints, input_len: Ints, size: int | None) -> Blocks | None:
    """The blocks that follow from the conversations, for a file without block ids.

    They are those of the `kept` requests, whose prompts have `input_len`.
    """
    path = recording.path
    turns = None if recording.session is None else Conversations(recording.session[kept])
    if turns is None or turns.count == len(kept):
        warn(f"{path} does not say which prompts share a prefix, so no cache hits are assumed.")
    elif turns.prompts_grow(input_len):
        warn(f"{path} has no block ids, so each prompt is taken to start with the one before it in its conversation.")
        return turns.shared(input_len, size or BLOCK_TOKENS)
    else:
        warn(
            f"{path}: later prompts are often too short to hold their conversations, so no cache hits are assumed. "
            f"If they count only a turn's new tokens, give --trace-columns new_input={recording.names['input']}."
        )
    return None
