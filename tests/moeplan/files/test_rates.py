import numpy as np
import pytest

from costmodel.errors import InputError, InputWarning
from moeplan.files.rates import read_rates


@pytest.fixture
def read(tmp_path):
    def rates(text):
        (tmp_path / "day.csv").write_text(text.replace("|", "\n"))
        return read_rates(tmp_path / "day.csv")

    return rates


@pytest.mark.parametrize(
    "text",
    [
        "start_s,requests,mean_output_tokens|0,600,10.5|300,0,|600,1500,20",
        "Start s;Mean output tokens;Requests per s|600;20;5|0;10,5;2|300;0;0",
    ],
)
def test_counts_or_rates_in_any_order(read, text):
    rates = read(text)
    assert (rates.start_s.tolist(), rates.window_s, rates.requests_per_s.tolist()) == ([0, 300, 600], 300, [2, 0, 5])
    np.testing.assert_equal(rates.lengths, {"output_len": [10.5, np.nan, 20]})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("start_s,requests|0,5", "has 1 row"),
        ("requests|5|6", "'start_s' is missing"),
        ("start_s,requests,requests_per_s|0,5,1|5,5,1", "Keep one"),
        ("start_s,requests|0,5|60,-1", "line 3: requests is -1"),
        ("start_s,requests|0,5|60,", "line 3: requests has no value"),
        ("start_s,requests|0,0|60,0", "0 in every window"),
        ("start_s,requests|0,5|60,5|60,5", "lines 3 and 4"),
        ("start_s,requests|0,5|60,5|180,5|240,5", "line 4: the window starts 120 s after"),
        ("start_s,requests,mean_input_tokens|0,5,9|60,5,", "line 3: mean_input_tokens has no value"),
        ("start_s,requests,mean_input_tokens|0,5,0|60,5,9", "line 2: mean_input_tokens is 0"),
    ],
)
def test_a_fault_is_named_with_its_line(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


def test_a_misspelled_column_is_not_dropped_silently(read):
    with pytest.warns(InputWarning, match="ignored input_tokens.*mean_input_tokens"):
        read("start_s,requests,input_tokens|0,5,9|60,5,9")


def test_a_month_of_minutes(read):
    rates = read("start_s,requests|" + "|".join(f"{60 * minute},120" for minute in range(31 * 24 * 60)))
    assert (len(rates.start_s), rates.window_s, rates.requests_per_s.max()) == (44_640, 60, 2)
