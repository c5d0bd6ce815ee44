"""When a trace's requests arrive, in seconds. A unit that the file does not show is asked for."""

import numpy as np

from costmodel.arrays import Floats
from costmodel.errors import InputError, warn
from moeplan.files.times import DAY_S, may_be_spreadsheet_days, named_unit_s, shown_unit_s
from moeplan.files.traces.conversations import Conversations
from moeplan.files.traces.recording import Recording
from moeplan.files.traces.schemas import AZURE, MOONCAKE

CLOCKS = ["s", "ms", "us", "ns", "days"]
_ASK = "Give --trace-clock s, ms, us or ns, or days for a spreadsheet's dates."
_FLOOD_PER_S = 1000  # a rate that no recording is believed to have
_LEAST_REQUESTS = 10


def arrivals_s(recording: Recording, given_s: float | None, tpot_s: float) -> Floats:
    """`given_s` is the unit that the user gave. `tpot_s` times the answer that a turn with a delay waits for."""
    path = recording.path
    names = recording.names
    if recording.time is None:
        warn(
            f"{path} has no times, so its requests arrive at once. "
            "Name their column with --trace-columns time=NAME, or replay at a --rate."
        )
        return np.zeros(len(recording.input_len))
    if recording.is_dated:
        unit_s = 1.0
    else:
        unit_s = given_s or _time_unit_s(_without_failures(recording.time, recording), recording)
    times = _in_seconds(recording.time - np.nanmin(recording.time), unit_s)
    if recording.session is not None:
        turns = Conversations(recording.session)
        untimed = np.isnan(times).sum()
        if recording.delay is not None and untimed:
            delay_s = _in_seconds(recording.delay, _delay_unit_s(recording, given_s))
            times = turns.arrivals_s(times, delay_s, recording.output_len * tpot_s)
            warn(
                f"{path}: {untimed:,} later turns of {turns.count:,} conversations wait for the answer before them, "
                f"which is taken to run at {tpot_s * 1e3:.4g} ms a token."
            )
        if turns.count > 1 and times.any() and not times[turns.first_turns].any():
            warn(f"{path} starts all its {turns.count:,} conversations at once, which is a burst of first turns.")
    if np.isnan(times).any():
        raise InputError(
            f"{path}, request {np.argmax(np.isnan(times)) + 1:,}: {names['time']} has no value. "
            "Fill it in, or give a later turn of a conversation its session_id and delay."
        )
    return times


def _without_failures(times: Floats, recording: Recording) -> Floats:
    """The times of the requests that succeeded, if any did. A log may give a request that failed the time 0."""
    served = times[(recording.output_len > 0) & ~np.isnan(times)]
    return served if len(served) else times


def _in_seconds(times: Floats, unit_s: float) -> Floats:
    return times * unit_s if unit_s >= 1 else times / round(1 / unit_s)


def _time_unit_s(times: Floats, recording: Recording) -> float:
    path = recording.path
    schema = recording.schema
    column = recording.names["time"]
    first, last = np.nanmin(times), np.nanmax(times)
    if unit_s := shown_unit_s(times, column, path, _ASK):
        return unit_s
    if first == last:
        return 1
    if schema == AZURE and may_be_spreadsheet_days(times):  # it is published with dates
        return DAY_S
    if schema.clock_s is None:
        raise InputError(
            f"{path}: {column} runs from {first:.12g} to {last:.12g}, in a unit that it does not say. {_ASK}"
        )
    if schema.name == MOONCAKE.name:
        _check_milliseconds(times[~np.isnan(times)], recording)
    return schema.clock_s


def _check_milliseconds(times: Floats, recording: Recording) -> None:
    """Mooncake writes whole milliseconds, and block ids. guidellm and others write seconds under the same keys."""
    rate = (len(times) - 1) / np.ptp(times)
    two_readings = (
        f"{recording.path} has {rate * 1e3:,.1f} requests/s if its times are milliseconds, "
        f"or {rate:,.3g} if they are seconds."
    )
    if (times % 1).any() or (len(times) >= _LEAST_REQUESTS and rate * 1e3 > _FLOOD_PER_S):
        raise InputError(f"{two_readings} Give --trace-clock ms or --trace-clock s.")
    if recording.blocks is None and rate > 1 / 60:  # as seconds, fewer would be no traffic to plan for
        warn(f"{two_readings} Whole numbers are read as Mooncake's milliseconds; for seconds, give --trace-clock s.")


def _delay_unit_s(recording: Recording, given_s: float | None) -> float:
    column = recording.names["delay"]
    if unit_s := named_unit_s(column) or given_s or recording.schema.clock_s:
        return unit_s
    raise InputError(f"{recording.path}: {column} is in a unit that it does not say. {_ASK}")
