"""Traces and rate curves read times alike."""

from datetime import UTC, datetime

import numpy as np
import pytest

from costmodel.errors import InputError, InputWarning
from moeplan.files.rates import read_rates
from moeplan.files.traces.reader import read_trace

pytestmark = pytest.mark.filterwarnings("ignore:.*no cache hits are assumed")
HOURS = [datetime(2026, 1, 31, 22, tzinfo=UTC).timestamp() + 3600 * hour for hour in range(4)]  # past midnight


def written(form):
    return [datetime.fromtimestamp(moment, UTC).strftime(form) for moment in HOURS]


SPELLINGS = {
    **{f"unix {unit}": [f"{moment * unit:.0f}" for moment in HOURS] for unit in (1, 10**3, 10**6, 10**9)},
    "a spreadsheet's days": [f"{moment / 86400 + 25569:.8f}" for moment in HOURS],
    **{
        form: written(form)
        for form in [
            *("%Y-%m-%dT%H:%M:%SZ", "%Y-%m-%d %H:%M:%S.%f+05:30", "%Y/%m/%d %H:%M", "%d.%m.%Y %H:%M:%S"),
            *("%m/%d/%y %I:%M %p", "%d %b %Y %H:%M UTC", "%H:%M:%S", "%I:%M:%S %p"),
        ]
    },
}


@pytest.fixture
def trace(tmp_path):
    def read(times, header="TIMESTAMP,ContextTokens,GeneratedTokens", **options):
        (tmp_path / "trace.csv").write_text("\n".join([header, *(f"{time},10,2" for time in times)]))
        return read_trace(tmp_path / "trace.csv", **options).arrival_s.tolist()

    return read


def curve(times, column="start_s"):
    return read_rates("day.csv", "\n".join([f"{column},requests", *(f"{t},{3600 * n}" for n, t in enumerate(times))]))


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_same_hours(trace, spelling):
    assert trace(SPELLINGS[spelling]) == pytest.approx([0, 3600, 7200, 10800], abs=0.01)
    rates = curve(SPELLINGS[spelling])
    assert (rates.window_s, rates.requests_per_s.tolist()) == (3600, [0, 1, 2, 3])
    assert rates.start_s[0] % 86400 == 22 * 3600


@pytest.mark.parametrize(
    ("times", "column", "window_s", "order"),
    [
        (["00:00", "08:00", "16:00"], "start_s", 28_800, [0, 1, 2]),
        (["16:00", "0:00", "8:00"], "Time", 28_800, [0, 1, 2]),
        (["02:00", "00:00", "03:00", "01:00"], "start_s", 3600, [1, 3, 0, 2]),
        (["01:00", "00:00", "23:00"], "start_s", 3600, [2, 1, 0]),
        (["2026-02-28", "2026-03-01"], "date", 86_400, [0, 1]),
        ([46023, 46023.00069, 46023.00139], "start_s", 60, [0, 1, 2]),
        (["1/30/2024", "1/31/2024"], "date", 86_400, [0, 1]),
        (["26/01/15 23:00", "26/01/16 00:00"], "time", 3600, [0, 1]),
        (["2024-03-31 01:00 GMT+1", "2024-03-31 03:00 GMT+2", "2024-03-31 07:30 +5:30"], "time", 3600, [0, 1, 2]),
        (["2024-01-02,00:00", "2024-01-01,12:00"], "date,time", 43_200, [1, 0]),
        ([46023, 46024], "start_days", 86_400, [0, 1]),
        ([43200, 43800], "start_s", 600, [0, 1]),
        ([0, 5], "Start (min)", 300, [0, 1]),
    ],
)
def test_windows(times, column, window_s, order):
    rates = curve(times, column)
    assert (rates.window_s, (rates.requests_per_s * window_s / 3600).round().tolist()) == (window_s, order)


@pytest.mark.parametrize(
    ("times", "column", "message"),
    [
        ([46023, 46024], "start_s", "seconds or a spreadsheet's days"),
        ([0, 600], "time", "unit that it does not say"),
        ([1767225600, 1767229200], "start_ms", "Unix times in another unit"),
        (["22:00", "01:00", "23:00", "00:00"], "start_s", "may or may not pass midnight"),
        (["00:00", "25:00"], "start_s", "line 3.*no date or time of day"),
        (["2026-01-01 00:00 PST", "2026-01-01 01:00 PST"], "start_s", "line 2.*no date or time of day"),
    ],
)
def test_a_curve_that_does_not_show_its_times_is_refused(times, column, message):
    with pytest.raises(InputError, match=message):
        curve(times, column)


@pytest.mark.parametrize(
    ("times", "message"), [(["15:46.6", "15:50.9"], "only minutes and seconds"), (["15:46", "15:50"], "hh:mm or mm:ss")]
)
def test_times_that_lost_their_hours_are_refused(trace, times, message):
    with pytest.raises(InputError, match=message):
        trace(times)


def test_days_under_a_name_of_the_users_own_are_asked_about(trace):
    times = [45246.25, 45246.5]
    options = {"header": "when,a,b", "columns": "when,a,b"}
    with pytest.raises(InputError, match="days for a spreadsheet's dates"):
        trace(times, **options)
    assert trace(times, clock="days", **options) == [0, 21_600]


def test_seconds_under_mooncakes_keys_are_asked_about_at_any_rate(trace):
    times = 1234513.653 + 15.25 * np.arange(150)
    header = "timestamp,input_length,output_length"
    with pytest.raises(InputError, match=r"65.6 requests/s if its times are milliseconds, or 0.0656 if"):
        trace(times, header)
    assert trace(times, header, clock="s")[-1] == pytest.approx(15.25 * 149)
    with pytest.warns(InputWarning, match="Whole numbers are read as Mooncake's milliseconds"):
        assert trace([0, 15], header) == [0, 0.015]
