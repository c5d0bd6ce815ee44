"""What real clusters are known to do must come out of the model."""

import polars as pl
import pytest

import moeplan


def tok_s(**columns):
    size = max(len(value) for value in columns.values() if isinstance(value, list))
    rows = pl.DataFrame({name: value if isinstance(value, list) else [value] * size for name, value in columns.items()})
    return moeplan.estimate(rows)["tok_s_per_gpu"].to_list()


def test_overlap_gains_at_a_large_batch_and_loses_at_a_small_one():
    instance = {"gpu": "h100", "gpus": 72, "context": 2000, "microbatches": [1, 2]}
    one, two = tok_s(batch_per_gpu=256, **instance)
    assert 1.15 <= two / one <= 1.35
    one, two = tok_s(batch_per_gpu=32, **instance)
    assert two < one


@pytest.mark.parametrize("engine", ["deepinfer", "vllm"])
def test_ep64_beats_ep8_inside_a_rack(engine):
    system = {"model": "deepseek-v4.1-flash", "gpu": "gb200", "engine": engine}
    narrow, wide = tok_s(gpus=[8, 64], batch_per_gpu=64, draft_tokens=3, context=131072, **system)
    assert wide > narrow


def test_over_infiniband_a_wider_ep_loses_a_little_once_the_batch_is_large():
    narrow, wide = tok_s(gpus=[72, 144], batch_per_gpu=256, context=2000, microbatches=2)
    assert 0.8 < wide / narrow < 1


def test_deepseeks_profiles_are_met():
    """Calibration, not validation: the fit saw both (deepseek-ai/profile-data, as the SGLang team read them)."""
    instance = {"engine": "deepseek", "microbatches": 2, "balanced": 1, "input_len": 4096}
    [prefill] = tok_s(phase="prefill", gpus=[32], tokens_per_gpu=16384, **instance)
    [decode] = tok_s(gpus=[128], batch_per_gpu=128, context=4096, draft_tokens=1, accept_length=1.6, **instance)
    assert (prefill, decode) == pytest.approx((7839, 2325), rel=0.15)


def test_too_few_sms_starve_the_transfers_and_too_many_the_compute():
    few, some, many = tok_s(phase="prefill", gpus=32, microbatches=2, tokens_per_gpu=16384, comm_sms=[4, 16, 48])
    assert few < some > many


def test_redundancy_helps_where_slots_are_few():
    without, spare = tok_s(gpus=128, redundant_experts=[0, 128], batch_per_gpu=128)
    assert spare > without


def test_fp8_combine_helps_over_the_network():
    wide, narrow = tok_s(gpus=72, batch_per_gpu=128, combine_dtype=["bf16", "fp8"])
    assert narrow > wide


def test_the_v3_papers_decode_unit_fits_and_routes_its_shared_expert(cli):
    unit = [
        "--engine",
        "deepseek",
        "--gpus",
        320,
        "--attention-tp",
        4,
        "--redundant-experts",
        64,
        "--batch-per-gpu",
        16,
    ]
    replicated, routed = (cli("estimate", *unit, *extra).stdout for extra in ([], ["--shared-expert-gpus", 32]))
    assert "It fits" in routed
    assert "shared up" in replicated
    assert "shared up" not in routed


def test_the_interval_widens_away_from_what_was_measured():
    rows = pl.DataFrame(
        {
            "model": ["deepseek-v3", "deepseek-v3", "deepseek-v4-flash"],
            "gpus": [64, 256, 256],
            "gpu": "h100",
            "batch_per_gpu": 32,
        }
    )
    scores = moeplan.estimate(rows)
    measured, wider, also_new = (scores["high"] / scores["low"]).to_list()
    assert 1 < measured < wider < also_new
    assert scores["extrapolation"][0] is None
    assert "(not 256)" in scores["extrapolation"][1]
