import json

import pytest

from costmodel.errors import InputError, InputWarning
from moeplan.files.traces import read_trace

pytestmark = pytest.mark.filterwarnings("ignore:.*no cache hits are assumed")
AZURE = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
BURSTGPT = "Timestamp,Session ID,Model,Request tokens,Response tokens,Total tokens\n"


@pytest.fixture
def trace(tmp_path):
    def read(content):
        (tmp_path / "trace").write_text(content)
        return read_trace(tmp_path / "trace")

    return read


def mooncake(*requests):
    keys = "timestamp", "input_length", "output_length", "hash_ids"
    return "\n".join(json.dumps(dict(zip(keys, request, strict=False))) for request in requests)


def test_cache_hits_are_the_leading_blocks_of_earlier_arrivals(trace):
    requests = (2000, 1100, 5, [1, 9, 3]), (500, 1100, 5, [1, 2, 3]), (3000, 1100, 5, [1, 2, 3]), (3000, 9, 5, [7])
    read = trace(mooncake(*requests))
    assert read.arrival_s.tolist() == [0, 1.5, 2.5, 2.5]
    assert read.cached_len.tolist() == [0, 512, 1099, 0]


def test_block_ids_that_are_missing_or_of_another_size_are_reported(trace):
    with pytest.warns(InputWarning, match="no cache hits"):
        assert trace(mooncake((0, 600, 5))).cached_len.tolist() == [0]
    with pytest.warns(InputWarning, match="one id per 512"):
        trace(mooncake((0, 48, 5, [1, 2, 3])))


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
        (AZURE + "2024-01-01 10:00,1,1\n15:46.7,1,1", "line 3.*not a date"),
        (AZURE + "2024-01-01 10:00,-1,1", "line 2: ContextTokens is -1"),
        (AZURE + "2024-01-01 10:00,1", "line 2: GeneratedTokens has no value"),
        ("Timestamp,Request tokens\n1,2", "'Response tokens' is missing"),
        (BURSTGPT + "5,,ChatGPT,400,0,400", "no request"),
        (mooncake((0, 5, 5), (0, 10**12, 5)), "line 2: input_length"),
        (mooncake((0, 5)), "line 1: output_length is missing"),
        ("a,b\n1,2", "Mooncake.*Azure.*BurstGPT"),
    ],
)
def test_faults_are_named(trace, content, cause):
    with pytest.raises(InputError, match=cause):
        trace(content)
