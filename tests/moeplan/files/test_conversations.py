"""Traces of conversations: rows of new tokens, ids of their own, and a conversation to a line."""

import json

import pytest

from costmodel.errors import InputError, InputWarning
from moeplan.files.traces.reader import read_trace

pytestmark = pytest.mark.filterwarnings("ignore::costmodel.errors.InputWarning")


@pytest.fixture
def trace(tmp_path):
    def read(objects, **options):
        (tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, objects)))
        return read_trace(tmp_path / "trace.jsonl", **options)

    return read


def turn(session, tokens, ids, **when):
    return {"session_id": session, "input_length": tokens, "output_length": 100, "hash_ids": list(ids), **when}


# As AIPerf's agentic-code generator writes them. Both conversations start with the same two blocks of 512.
NEW_TOKENS = [
    turn("a", 2000, [0, 1, 2, 3], timestamp=0.5),
    turn("a", 600, [4, 5], delay=1000.5),
    turn("a", 400, [6], delay=1000),
    turn("b", 1500, [0, 1, 7], timestamp=60_000.5),
    turn("b", 700, [8, 9], delay=1000),
]


def test_rows_of_new_tokens_are_added_to_their_conversation(trace):
    with pytest.warns(InputWarning, match="read as a turn's new tokens"):
        read = trace(NEW_TOKENS, tpot_s=0.01)
    assert read.input_len.tolist() == [2000, 2700, 3200, 1500, 2300]
    assert read.cached_len.tolist() == [0, 1536, 2560, 1024, 1024]
    assert read.arrival_s.tolist() == pytest.approx([0, 2.0005, 4.0005, 60, 62])


def test_new_tokens_show_without_ids_too(trace):
    read = trace(row | {"hash_ids": None} for row in NEW_TOKENS)
    assert read.input_len.tolist() == [2000, 2700, 3200, 1500, 2300]
    assert read.cached_len.tolist() == [0, 1984, 2688, 0, 1472]


def test_rows_that_may_be_either_are_asked_about(trace):
    rows = [
        turn(row["session_id"], row["input_length"], row["hash_ids"], timestamp=n) for n, row in enumerate(NEW_TOKENS)
    ]
    with pytest.raises(InputError, match=r"1,040 tokens if .* or 2,340 if .*new_input=input_length"):
        trace(rows)
    assert trace(rows, columns="input=input_length").input_len.mean() == 1040
    assert trace(rows, columns="new_input=input_length").input_len.mean() == 2340


def test_a_prompt_that_was_cut_short_still_holds_its_conversation(trace):
    rows = [turn("a", 2000, [0, 1, 2, 3], timestamp=0), turn("a", 1100, [0, 4, 5], delay=5)]
    assert trace(rows).input_len.tolist() == [2000, 1100]


def conversation(lengths, start=0, **more):
    """As WEKA records it: every conversation numbers its blocks from 1."""
    requests = [
        {"t": start + 10.5 * n, "in": tokens, "out": 50, "hash_ids": list(range(1, tokens // 64 + 1))}
        for n, tokens in enumerate(lengths)
    ]
    return {"id": f"c{start}", "block_size": 64, "hash_id_scope": "local", "requests": requests} | more


CONVERSATIONS = [conversation([200, 400, 700]), conversation([260, 600], 1), conversation([330, 500], 2)]
LOCAL_HITS = [0, 0, 0, 192, 256, 320, 384]


def flattened(**more):
    return [
        turn(recorded["id"], row["in"], row["hash_ids"], timestamp=row["t"] * 1000, **more)
        for recorded in CONVERSATIONS
        for row in recorded["requests"]
    ]


@pytest.mark.parametrize(
    "objects",
    [
        CONVERSATIONS,
        [recorded | {"hash_id_scope": None} for recorded in CONVERSATIONS],
        flattened(hash_id_scope="local"),
        flattened(),
    ],
)
def test_local_ids_are_shared_only_within_a_conversation(trace, objects):
    read = trace(objects)
    assert read.arrival_s.tolist() == [0, 1, 2, 10.5, 11.5, 12.5, 21]
    assert (read.input_len.tolist(), read.cached_len.tolist()) == ([200, 260, 330, 400, 600, 500, 700], LOCAL_HITS)


def test_ids_are_shared_where_the_file_says_so(trace):
    assert trace(flattened(hash_id_scope="global")).cached_len.tolist() == [0, 192, 256, 320, 384, 448, 576]


def test_copies_of_a_conversation_share_its_blocks(trace):
    rows = [turn(name, 64 * n, range(n), timestamp=start + n) for name, start in [("a", 0), ("b", 100)] for n in (4, 8)]
    assert trace(rows).cached_len.tolist() == [0, 256, 255, 511]


@pytest.mark.parametrize("inner_t", [1, 6])
def test_a_subagents_requests_count_from_its_start_or_the_conversations(trace, inner_t):
    parent = conversation([200, 400])
    inner = {"t": inner_t, "in": 130, "out": 9, "hash_ids": [1, 50]}
    parent["requests"].insert(1, {"t": 5, "type": "subagent", "requests": [inner]})
    read = trace([parent])
    assert (read.arrival_s.tolist(), read.cached_len.tolist()) == ([0, 6, 10.5], [0, 64, 192])


def test_turns_take_their_conversations_time_and_name(trace):
    turns = [{"input_length": 500, "output_length": 100}, {"input_length": 50, "output_length": 10, "delay": 2000}]
    read = trace([{"session_id": name, "timestamp": start, "turns": turns} for name, start in [("a", 0), ("b", 500)]])
    assert (read.arrival_s.tolist(), read.input_len.tolist()) == ([0, 0.5, 7, 7.5], [500, 500, 650, 650])


def test_conversations_without_a_start_of_their_own_are_reported(trace):
    with pytest.warns(InputWarning, match="all its 2 conversations at once"):
        trace([conversation([200, 400]), conversation([300, 500])])


def test_turns_that_are_listed_newest_first(trace):
    rows = [turn("a", 1000 * n, [], timestamp=100_000 * n) for n in (3, 2, 1)]
    assert trace(rows).cached_len.tolist() == [0, 960, 1984]
