import json

import pytest

from costmodel.errors import InputError, InputWarning
from moeplan.api.notes import describe_trace
from moeplan.files.traces.reader import read_trace

pytestmark = pytest.mark.filterwarnings("ignore:.*no cache hits are assumed")
AZURE = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
BURSTGPT = "Timestamp,Session ID,Model,Request tokens,Response tokens,Total tokens\n"


@pytest.fixture
def trace(tmp_path):
    def read(content, encoding="utf-8", **options):
        (tmp_path / "trace").write_text(content, encoding)
        return read_trace(tmp_path / "trace", **options)

    return read


def lines(objects):
    return "\n".join(map(json.dumps, objects))


def leading_ids(read):
    return [
        read.blocks.ids[start:stop].tolist() for start, stop in zip(read.blocks.start, read.blocks.stop, strict=True)
    ]


def mooncake(*requests):
    keys = "timestamp", "input_length", "output_length", "hash_ids"
    return "\n".join(json.dumps(dict(zip(keys, request, strict=False))) for request in requests)


def test_cache_hits_are_the_leading_blocks_of_earlier_arrivals(trace):
    requests = (2000, 1100, 5, [1, 9, 3]), (500, 1100, 5, [1, 2, 3]), (3000, 1100, 5, [1, 2, 3]), (3000, 9, 5, [7])
    read = trace(mooncake(*requests))
    assert read.arrival_s.tolist() == [0, 1.5, 2.5, 2.5]
    assert read.cached_len.tolist() == [0, 512, 1099, 0]


def test_missing_block_ids_are_reported(trace):
    with pytest.warns(InputWarning, match="no cache hits"):
        read = trace(mooncake((0, 600, 5)))
    assert (read.cached_len.tolist(), read.blocks) == ([0], None)


@pytest.mark.parametrize("size", [1, 16, 48, 512])
def test_the_ids_per_prompt_show_the_block_size(trace, size):
    read = trace(mooncake((0, 60 * size, 5, [*range(60)]), (1, 90 * size, 5, [*range(30), *range(100, 160)])))
    assert (read.blocks.tokens, read.cached_len.tolist()) == (size, [0, 30 * size])


def test_a_block_size_that_the_file_does_not_show_is_asked_for(trace):
    content = mooncake((0, 5000, 5, [1, 2]), (1, 300, 5, [1, 3, 4]))
    with pytest.warns(InputWarning, match="512 are assumed.*--trace-block-size"):
        trace(content)
    with pytest.warns(InputWarning, match="not 100"):
        assert trace(content, block_size=100).cached_len.tolist() == [0, 100]


def test_bailian_counts_seconds_and_blocks_of_16(trace):
    turn = {"input_length": 40, "output_length": 5, "parent_chat_id": -1}
    read = trace(lines(turn | {"chat_id": n, "timestamp": n / 2, "hash_ids": [0, 10 + n, 20 + n]} for n in range(5)))
    assert describe_trace(read) == [
        "The trace as read: 5 requests over 2.0 s, 2.00 requests/s; 32.0% cached if nothing is evicted, "
        "in blocks of 16 tokens. The mean is 40 tokens in and 5 out."
    ]


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("arrived_at,num_prefill_tokens,num_decode_tokens\n1,10,2\n2.5,30,4\nTotal,40,6", {}),
        (
            lines({"input_toks": n, "output_toks": m, "arrival_time_ns": t} for n, m, t in [(10, 2, 0), (30, 4, 15e8)]),
            {},
        ),
        (mooncake((1.7e9, 10, 2), (1.7e9 + 1.5, 30, 4), (0, 0, 0)), {}),
        ('prompt,arrived_at,num_prefill_tokens,num_decode_tokens\n"# Fix:\n{}",0,10,2\nhi,1.5,30,4', {}),
        ('{"requests": [' + mooncake((0, 10, 2), (1500, 30, 4)).replace("\n", ",") + "]}", {}),
        (mooncake((0, 10, 2), (1.5, 30, 4)), {"clock": "s"}),
        ("Sent (ms);In;Out\n0;10;2\n1500;30;4", {"columns": "time=Sent (ms),input=in,output=out"}),
        ("t,a,b\n0,10,2\n1500000,30,4", {"columns": "t,a,b", "clock": "us"}),
        ("t,a,b\n2024-01-01 10:00:00,10,2\n2024-01-01 10:00:01.5,30,4", {"columns": "t,a,b"}),
        (lines([{"t": 17e11, "a": 10, "b": 2}, {"t": 17e11 + 1500, "a": 30, "b": 4}]), {"columns": "t,a,b"}),
    ],
)
@pytest.mark.filterwarnings("ignore:.*'Total'")
def test_forms_of_one_trace(trace, content, options):
    read = trace(content, **options)
    assert (read.arrival_s.tolist(), read.input_len.tolist(), read.output_len.tolist()) == ([0, 1.5], [10, 30], [2, 4])


@pytest.mark.parametrize(
    ("content", "options"),
    [(mooncake(*((n * 0.21, 10, 2) for n in range(20))), {}), ("t,a,b\n0,10,2\n15,30,4", {"columns": "t,a,b"})],
)
def test_a_clock_that_the_file_does_not_show_is_asked_for(trace, content, options):
    with pytest.raises(InputError, match="--trace-clock"):
        trace(content, **options)


TURNS = [
    {"session_id": "a", "timestamp": 0, "input_length": 130, "output_length": 100},
    {"session_id": "b", "timestamp": 500, "input_length": 70, "output_length": 10},
    {"session_id": "a", "delay": 2000, "input_length": 300, "output_length": 50},
    {"session_id": "a", "delay": 1000, "input_length": 400, "output_length": 10},
]


@pytest.mark.filterwarnings("ignore::costmodel.errors.InputWarning")
def test_a_later_turn_waits_for_the_answer_and_shares_its_conversations_blocks(trace):
    read = trace(lines(TURNS), tpot_s=0.01)
    assert read.arrival_s.tolist() == [0, 0.5, 3, 4.5]
    assert read.cached_len.tolist() == [0, 0, 128, 256]
    assert leading_ids(read) == [[0, 1], [6], [0, 1, 2, 3], [0, 1, 2, 3, 4, 5]]


def test_token_ids_become_blocks(trace):
    prompts = [*range(40)], [*range(20), *range(100, 120)]
    read = trace(lines({"input_toks": 40, "output_toks": 1, "arrival_time_ns": 0, "input_tok_ids": p} for p in prompts))
    assert read.cached_len.tolist() == [0, 16]


@pytest.mark.parametrize("content", [AZURE + "1,x,x\n" * 6, "{not parsed\n" * 6])
def test_too_many_requests_are_refused_unparsed(trace, monkeypatch, content):
    for module in "sheets", "traces.columns":
        monkeypatch.setattr(f"moeplan.files.{module}.MAX_REQUESTS", 5)
    with pytest.raises(InputError, match="past the limit of 5 "):
        trace(content)


@pytest.mark.parametrize(
    ("first", "second", "seconds"),
    [
        ("2023-11-16 23:59:59.7500000", "2023-11-17 00:00:01.0000000", 1.25),
        ("2024-05-10T00:00:00+00:00", "2024-05-10 02:00:01.5+02:00", 1.5),
        ("2024-05-10T00:00:00Z", "2024-05-10 00:00:02 UTC", 2),
        ("11/16/2023 11:59:59 AM", "11/16/2023 1:00 PM", 3601),
        ("30.11.2023 23:59", "01.12.2023 00:00", 60),
        ("01/02/24 10:00:00", "01/02/24 10:00:07", 7),
        ("16-Nov-2023 10:00:00", "17-Nov-2023 10:00:00", 86400),
    ],
)
def test_azure_times(trace, first, second, seconds):
    read = trace(f"{AZURE}{second},30,4\n{first},10,2")
    assert (read.arrival_s.tolist(), read.input_len.tolist()) == ([0, seconds], [10, 30])


def test_burstgpt_drops_failures_and_says_so(trace):
    with pytest.warns(InputWarning, match="dropped 1 of 3"):
        read = trace(BURSTGPT + "5,,ChatGPT,400,20,420\n9,,GPT-4,300,0,300\n45.5,s,GPT-4,1000,200,1200")
    assert (read.arrival_s.tolist(), read.output_len.tolist()) == ([0, 40.5], [20, 200])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (AZURE + "01/02/2024 10:00,1,1\n01/03/2024 10:00,1,1", "line 3.*day or its month"),
        (AZURE + "2024-01-01 10:00,1,1\n15:46.7,1,1", "line 3.*only minutes and seconds"),
        (AZURE + "2024-01-01 10:00,-1,1", "line 2: ContextTokens is -1"),
        (AZURE + "2024-01-01 10:00,1", "line 2: GeneratedTokens has no value"),
        ("Timestamp,Request tokens\n1,2", "'Response tokens' is missing"),
        (BURSTGPT + "5,,ChatGPT,400,0,400", "no request"),
        (mooncake((0, 5, 5), (0, 10**12, 5)), "line 2: input_length"),
        (mooncake((0, 5)), "'output_length' is missing"),
        ("a,b\n1,2", "Mooncake.*Azure.*BurstGPT"),
    ],
)
def test_faults_are_named(trace, content, cause):
    with pytest.raises(InputError, match=cause):
        trace(content)
