"""A plan counts only on the cache hits that its exported router can find."""

import polars as pl
import pytest

import moeplan

pytestmark = pytest.mark.usefixtures("without_fronts")
VLLM = {"engine": "vllm", "slo": "20tps", "mode": "disaggregated"}
WIDE = ["prefill.gpus=16", "decode.gpus=32"]


def plan(**options):
    return moeplan.optimize(moeplan.Problem(**VLLM | options))


def loses_hits(planned):
    return any("lower than planned" in note for note in moeplan.export(planned).notes)


@pytest.mark.parametrize(("cache_hit", "keeps_hits"), [(0.3, False), (0.97, True)])
def test_it_gives_up_either_dp_attention_or_the_hits(cache_hit, keeps_hits):
    question = {"gpus": 96, "pin": WIDE, "input_len": 8000, "output_len": 200}
    planned = plan(**question, cache_hit=cache_hit)
    one_rank = plan(**question | {"pin": [*WIDE, "prefill.dp=1"]}, cache_hit=cache_hit)
    no_hits = plan(**question, cache_hit=0)
    assert (planned.workload.cache_hit > 0, planned.pools[0].dp == 1) == (keeps_hits, keeps_hits)
    assert planned.tok_s == pytest.approx(max(one_rank.tok_s, no_hits.tok_s))
    assert not loses_hits(planned)


def test_the_screen_says_how_to_keep_both_and_that_works(cli):
    question = ["--engine", "vllm", "--slo", "20tps", "--gpus", 96, "--pin", WIDE[0], "--pin", WIDE[1]]
    assert "counts on no cache hits" in cli("optimize", *question).stdout
    for option, export_warns in ((["--conversations", 1], False), (["--allow-unconfirmed"], True)):
        cli("optimize", *question, *option)
        planned = moeplan.load_plan("moeplan-out")
        assert (planned.workload.cache_hit, planned.pools[0].dp) == (0.563, 16)
        assert loses_hits(planned) == export_warns


def test_an_slo_that_needs_both_names_the_router():
    question = {"gpus": 16, "gpu": "h200", "input_len": 100_000, "cache_hit": 0.95, "ttft": "8s"}
    with pytest.raises(moeplan.Infeasible, match=r"(?s)router of vllm.*--allow-unconfirmed"):
        plan(**question, pin=["prefill.gpus=8", "prefill.dp=8", "decode.gpus=8"])


def test_a_schedule_does_without_them_too():
    day = pl.DataFrame({"start_s": [0, 3600], "requests_per_s": [30, 60]})
    question = VLLM | {"pin": WIDE, "input_len": 4000, "output_len": 500, "headroom": 0}
    with_hits, without = (moeplan.schedule(day, **question, cache_hit=hit) for hit in (0.3, 0))
    assert with_hits.gpu_hours == without.gpu_hours
    assert with_hits.plan.workload.cache_hit == 0
