import importlib
import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import moeplan

SMALL = {"slo": "50tps", "ttft": "2s", "model": "qwen3-30b-a3b", "max_instance_gpus": 1}
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items()]
EP16 = {"gpus": 16, "ep": 16, "attention_tp": 1, "redundant_experts": 0}
DAY = pl.DataFrame(
    {
        "start_s": range(0, 1080, 120),
        "requests": [10, 0, 10, 100, 100, 60, 10, 10, 10],
        "mean_input_tokens": [5000.0] * 4 + [3000.0] + [5000.0] * 4,
        "mean_output_tokens": [100.0] * 4 + [200.0] + [100.0] * 4,
    }
)
pytestmark = pytest.mark.usefixtures("without_fronts")


@pytest.fixture(scope="module")
def day():
    return moeplan.schedule(DAY, peak=60, start_minutes=1, change_cost=0, price=2, mode="disaggregated", **SMALL)


@pytest.fixture
def replay_windows(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("day").replay_windows


def test_gpu_hours_are_those_that_serve_start_and_drain(day):
    seconds = 0
    for i, pool in enumerate(day.pools.iter_rows(named=True)):
        counts = np.array([pools[i]["instances"] for pools in day.windows["pools"]])
        starts = (counts - np.roll(counts, 1)).clip(min=0).sum()
        assert (pool["min_replicas"], pool["max_replicas"], pool["starts"]) == (1, counts.max(), starts)
        assert pool["drain_s"] == (200 / 50 if pool["phase"] == "decode" else 0)
        seconds += pool["gpus"] * (120 * counts.sum() + starts * (60 + pool["drain_s"]))
    assert day.gpu_hours == pytest.approx(seconds / 3600) == day.windows["gpu_hours"].sum()
    assert day.gpu_hours < day.static_gpu_hours == pytest.approx(day.plan.gpus.used * 1080 / 3600)
    assert (day.cost, day.static_cost) == pytest.approx((2 * day.gpu_hours, 2 * day.static_gpu_hours))
    assert day.windows["requests_per_s"].to_list() == pytest.approx(DAY["requests"] * 0.6)
    assert len(repr(day)) < 80


def test_a_replay_keeps_the_slos_in_every_window_but_not_at_twice_the_rate(day, replay_windows):
    offered, kept = replay_windows(day, 0, len(DAY))
    assert offered.sum() > 20_000
    assert (kept >= 0.95 * offered).all()
    offered, kept = replay_windows(day, 4, 1, load=2)
    assert kept < 0.9 * offered


@pytest.mark.parametrize(
    ("rate", "input_len", "output_len", "pins"),
    [
        pytest.param(40, 1000, 600, {"aggregated": EP16 | {"attention_tp": 2, "draft_tokens": 2}}, id="even prompts"),
        pytest.param(1300, 100, 15, {"prefill": EP16, "decode": EP16}, id="a flood from a pass"),
    ],
)
def test_headroom_allows_for_arrivals_that_are_not_poisson(replay_windows, rate, input_len, output_len, pins):
    flat = pl.DataFrame({"start_s": [0, 40], "requests_per_s": rate})
    s = moeplan.schedule(flat, slo="20tps", input_len=input_len, output_len=output_len, pin=pins)
    offered, kept = replay_windows(s, 0, 1)
    assert kept >= 0.95 * offered
    assert s.gpu_hours == pytest.approx(s.static_gpu_hours)


def test_a_pool_that_needs_one_instance_gets_a_spare_on_another_node():
    flat = pl.DataFrame({"start_s": [0, 3600], "requests_per_s": 0.1})
    plan = moeplan.schedule(flat, survive=1, mode="aggregated", **SMALL).plan
    assert plan.pools[0].nodes == [[0], [1]]


def test_the_peak_fleet_can_be_replayed_and_exported(day, cli):
    day.save("out")
    plan = moeplan.load_plan("out")
    assert [(pool.instances, pool.gpus) for pool in plan.pools] == day.pools["max_replicas", "gpus"].rows()
    assert plan.workload.longest == 5100
    assert json.loads(cli("replay", "out", "--requests=5000", "--no-search", "--json").stdout)["slo_attainment"] > 0.99
    cli("export", "out")
    assert pl.read_csv("out/schedule.csv")["gpus"].equals(day.windows["gpus"])


def test_the_command_takes_lengths_from_its_options_and_says_what_it_assumed(cli):
    DAY["start_s", "requests"].write_csv("day.csv")
    Path("old.toml").write_text("gpus = 8\nheadroom = 1\nmode = 'disaggregated'")
    flags = *FLAGS, "--peak=60", "--input-len=3000", "--output-len=20", "--attain=0.9", "--config=old.toml"
    screen = " ".join(cli("schedule", "day.csv", *flags, "--verbose").stdout.split())
    assert "10 minutes before it serves (assumed; set --start-minutes)" in screen
    document = json.loads(Path("moeplan-out/schedule.json").read_text())
    assert (document["format_version"], document["cost"], document["peak_requests_per_s"]) == (1, None, 60)
    assert {(window["input_len"], window["output_len"]) for window in document["windows"]} == {(3000, 20)}
    assert document["least_headroom"] > 1


@pytest.mark.parametrize(
    ("flag", "status", "message"),
    [
        ("--demand=5", 2, "Scale it with --peak"),
        ("--gpus=8", 2, "takes no --gpus"),
        ("--storage=study.journal", 2, "takes no --storage"),
        ("--pin=decode.instances=2", 2, "Drop --pin decode.instances=2"),
        ("--peak=0", 2, "--peak is 0"),
        ("--start-minutes=nan", 2, "--start-minutes is nan"),
        ("--ttft=1ms", 1, "requests of 5,000 tokens in and 100 out"),
    ],
)
def test_a_failure_names_its_cause_and_writes_nothing(cli, flag, status, message):
    DAY.write_csv("day.csv")
    assert message in cli("schedule", "day.csv", *FLAGS, flag, status=status).stderr
    assert not Path("moeplan-out").exists()


def test_python_refuses_what_the_command_does():
    with pytest.raises(moeplan.InputError, match="takes no --nodes"):
        moeplan.schedule(DAY, nodes=2, **SMALL)
    with pytest.raises(moeplan.InputError, match="Did you mean 'peak'"):
        moeplan.schedule(DAY, peek=2, **SMALL)
