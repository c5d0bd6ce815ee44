from dataclasses import replace

import numpy as np
import pytest

from costmodel.specs import Trace, Workload
from costmodel.traffic import Traffic
from moeplan import Problem
from moeplan.documents import tasks
from optimizer.space import Space
from optimizer.sweep import Sweep
from studies.day import Changes, Day, Timetable
from studies.day.capacity import capacities

USUAL, LONG, SHORT = Workload.fixed(2000, 500), Workload.fixed(16_000, 500), Workload.fixed(200, 500)


def fastest(phase, workload, row=None):
    problem = Problem(slo="50tps", ttft="2s", model="qwen3-30b-a3b", demand=1, max_instance_gpus=1).resolved()
    sweep = Sweep(Space(replace(tasks.task(problem, None), traffic=Traffic(workload)), phase))
    return sweep.options(np.array([sweep.rate.argmax() if row is None else row]))[0]


def test_longer_requests_shrink_the_batch_and_shorter_ones_cannot_raise_the_cap():
    option = fastest("decode", USUAL)
    day = Day(600, np.array([1.0, 2, 1, 1]), np.array([16_000, 2000, 200, 1e7]), np.full(4, 500.0))
    long, usual, short, endless = capacities([option], day)[0][day.workload_of]
    assert usual == pytest.approx(option.capacity)
    assert long == pytest.approx(fastest("decode", LONG, option.row).capacity, rel=0.1)
    assert endless == 0 < long < usual < short < fastest("decode", SHORT, option.row).capacity


@pytest.mark.parametrize(("phase", "needed"), [("decode", [2, 10, 10, 2]), ("prefill", [2, 10, 2, 2])])
def test_long_answers_hold_their_places_into_the_next_window(phase, needed):
    day = Day(600, np.full(4, 5.0), np.full(4, 100.0), np.array([100.0, 500, 100, 100]))
    timetable = Timetable(fastest(phase, USUAL), day, np.array([5.0, 1, 5, 5]), np.full(4, 0.5), Changes(0, 0))
    assert timetable.needed.tolist() == needed


def test_a_trace_lends_its_spread_and_its_hits_to_the_windows_means():
    trace = Trace(np.arange(2.0), np.array([100, 300]), np.array([10, 30]), np.array([50, 150]))
    day = Day(600, np.ones(2), np.array([200.0, 2000]), np.array([20.0, 40]), trace=trace)
    assert day.workload(0) == Workload.of_trace(trace).replace(longest=3060)
    assert (day.workload(1).input_len, day.workload(1).output_len, day.workload(1).cache_hit) == (2000, 40, 0.5)


def test_a_month_of_minutes_is_timed_at_few_lengths_and_none_shorter_than_its_windows():
    rate, prompts, answers = np.random.default_rng(0).lognormal([[3], [7], [6]], 0.1, (3, 31 * 24 * 60))
    rate[0], prompts[0], answers[0] = 100, prompts.mean(), answers.mean()
    day = Day(60, rate, prompts, answers)
    timed = np.array([(workload.input_len, workload.output_len) for workload in day.workloads])[day.workload_of]
    excess = timed / np.column_stack([prompts, answers])
    assert len(day.workloads) <= 601
    assert excess.min() >= 1 and excess.max() < 1.04
    assert excess[day.busiest].tolist() == [1, 1]
