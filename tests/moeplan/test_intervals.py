"""A plan's intervals go through its SLOs, and its comparisons count the errors that plans share."""

import numpy as np
import pytest

import moeplan
from costmodel import catalog
from costmodel.calibration.profile import ErrorSizes
from moeplan.cli.summary import summary

SMALL = {"model": "qwen3-30b-a3b", "gpu": "h200", "search": "exhaustive", "mode": "aggregated", "cache_hit": 0}
ONE_GPU = SMALL | {"gpus": 1, "pin": {"aggregated.gpus": 1}}


def optimize(**options):
    return moeplan.optimize(moeplan.Problem(**options))


def profile(slower=0.0, **sizes):
    shipped = catalog.profile()
    centre = shipped.centre.replace(aggregated=shipped.centre.aggregated + slower, caution=0)
    return shipped.replace(centre=centre, error_sizes=ErrorSizes(**sizes))


def test_the_ends_are_what_a_cluster_at_those_ends_would_be_planned_for():
    plan = optimize(**ONE_GPU, slo="60tps", calibration=profile(cluster=0.2))
    end = 1.2816 * 0.2 * 1.04  # the heavy tails add a little
    slow, fast = (optimize(**ONE_GPU, slo="60tps", calibration=profile(error)) for error in (end, -end))
    assert (plan.tok_s_low, plan.tok_s_high) == pytest.approx((slow.tok_s, fast.tok_s), rel=0.05)
    assert plan.tok_s_low < 0.9 * plan.tok_s * np.exp(-end)


def test_without_an_slo_the_batch_stays():
    plan = optimize(**ONE_GPU, slo="none", calibration=profile(cluster=0.2))
    assert np.log(plan.tok_s / plan.tok_s_low) == pytest.approx(1.2816 * 0.2 * 1.04, abs=0.02)


def test_a_slow_end_that_misses_the_slo_is_said_first():
    usual = optimize(**ONE_GPU, slo="20tps")
    assert usual.points[0].tok_s_low > 0 == usual.points[-1].tok_s_low
    assert "slow end" not in summary(usual)
    tight = optimize(
        **SMALL, demand=1, pin=ONE_GPU["pin"], headroom=0, slo=f"{usual.points[-1].tok_s_per_user / 1.1}tps"
    )
    assert summary(tight).startswith("At the slow end of the 80% interval, these layouts miss an SLO at any batch")
    assert (tight.tok_s_low, tight.sizing.gpus_high) == (0, None)


def test_sizing_gives_the_gpus_at_both_ends():
    question = SMALL | {"slo": "60tps", "demand": 100, "headroom": 0, "pin": ONE_GPU["pin"]}
    sizing = optimize(**question, calibration=profile(cluster=0.2)).sizing
    slow, fast = (optimize(**question, calibration=profile(error)).gpus.used for error in (0.267, -0.267))
    assert (sizing.gpus_low, sizing.gpus_high) == pytest.approx((fast, slow), rel=0.06)


def test_goodput_has_an_interval_from_replays():
    question = ONE_GPU | {"slo": "40tps", "ttft": "2s", "attain": 0.9, "input_len": 1000, "output_len": 200}
    goodput = optimize(**question, calibration=profile(cluster=0.2)).goodput
    assert goodput.low == pytest.approx(
        optimize(**question, calibration=profile(0.267)).goodput.requests_per_s, rel=0.15
    )
    assert goodput.high > 1.2 * goodput.requests_per_s


def test_an_error_that_two_plans_share_does_not_blur_their_order():
    def chance(**sizes):
        models = ["qwen3-30b-a3b", "gpt-oss-120b"]
        options = {**SMALL, "model": models, "slo": "none", "gpus": 2, "calibration": profile(**sizes)}
        first, second = moeplan.compare(**options, lower_precision=False).plans
        assert first.chance_first_is_better is None
        return second.chance_first_is_better

    assert 0.5 < chance(model=0.5) < 0.95 < chance(cluster=0.5)


def test_the_shortlist_and_the_mode_have_their_chances():
    plan = optimize(slo="30tps", gpu="h200", gpus=200, search="exhaustive")
    peak, dependable = plan.shortlist
    assert peak.chance_peak_is_better is None
    assert 0.5 < dependable.chance_peak_is_better < 1
    assert (plan.mode_chance > 0.5) == (plan.tok_s > plan.mode_tok_s["aggregated"])
