"""The fabric, the all-to-all library, and the other paths to the experts. Unfitted, so that a refit moves nothing."""

import polars as pl
import pytest

import moeplan
from costmodel.calibration.profile import Profile


def scores(**columns):
    size = max(len(value) for value in columns.values() if isinstance(value, list))
    rows = {name: value if isinstance(value, list) else [value] * size for name, value in columns.items()}
    return moeplan.estimate(pl.DataFrame({"gpu": "h200", "batch_per_gpu": 4} | rows), calibration=Profile())


def test_the_fabric_matters_only_across_nodes():
    infiniband, roce, efa = scores(gpus=16, network=["infiniband", "roce", "efa"])["tpot_ms"]
    assert infiniband < roce < efa
    assert scores(gpus=8, network=["infiniband", "efa"], a2a_library="deepep")["tpot_ms"].n_unique() == 1


def test_deepep_goes_through_the_cpu_on_efa_alone():
    libraries = {"gpus": 16, "a2a_library": ["deepep", "uccl", None]}
    deepep, uccl, usual = scores(network="efa", **libraries)["tpot_ms"]
    assert deepep > 1.15 * uccl == 1.15 * usual
    assert scores(network="infiniband", **libraries)["tpot_ms"].n_unique() == 1


def test_attention_tp_with_an_all_to_all_pays_for_both():
    tp, dp, plain_tp = scores(gpus=16, attention_tp=[16, 1, 16], a2a_library=["deepep", "deepep", None])["tpot_ms"]
    assert tp > max(dp, plain_tp)


def test_gathering_across_nodes_loses_to_an_all_to_all_in_prefill():
    gathered, exchanged = scores(phase="prefill", gpus=16, a2a_library=["none", "deepep"])["tok_s_per_gpu"]
    assert gathered < 0.5 * exchanged


def test_a_short_prefill_pass_waits_for_launches_and_handshakes():
    lone = {"phase": "prefill", "gpus": 16, "attention_tp": 16, "input_len": 256, "tokens_per_gpu": 16}
    reduced, exchanged = scores(a2a_library=["none", "deepep"], **lone)["ttft_ms"]
    assert exchanged > 1.5 * reduced


def test_waves_see_less_prefill_between_tokens_than_staggered_arrivals():
    instance = {"gpus": 8, "attention_tp": 8, "ep": 1, "input_len": 4000, "output_len": 200}
    rows = scores(phase=["aggregated", "aggregated", "decode"], arrivals=["staggered", "waves", None], **instance)
    staggered, waves, no_prefill = rows["tpot_ms"]
    assert waves - no_prefill == pytest.approx((staggered - no_prefill) / 2, rel=0.2)
    assert rows["ttft_ms"][1] > 5 * rows["ttft_ms"][0]


@pytest.mark.parametrize(("library", "words"), [("mori", "only on amd"), ("nvlink", "within an NVLink domain")])
def test_a_library_runs_only_where_it_can(library, words):
    assert words in scores(gpus=[16], a2a_library=library)["reason"][0]


def test_plans_take_the_fabric_and_the_library(cli):
    def plan(**options):
        return moeplan.optimize(moeplan.Problem(slo="20tps", gpus=48, pin=["prefill.ep=16", "decode.ep=32"], **options))

    usual, efa = plan(), plan(network="EFA", a2a_library="deepep-v2-proxy")
    assert efa.tok_s < 0.95 * usual.tok_s
    assert "efa, with deepep-v2-proxy" in efa.assumptions[0]
    efa.save("plan")
    assert "counts on deepep-v2-proxy" in cli("export", "plan").stderr
    gathering = moeplan.optimize(moeplan.Problem(slo="20tps", gpus=48, a2a_library="none"))
    assert not any(pool.all_to_all for pool in gathering.pools)
    assert "network" in cli("optimize", "--slo", "20tps", "--gpus", 48, "--network", "wifi", status=2).stderr
