"""`moeplan compare`: its rows, their precisions, and what has to be bought."""

import json
import re
from pathlib import Path

import pytest

import moeplan
from moeplan import Problem
from moeplan.api.precision import RISKS, lower_precisions

pytestmark = pytest.mark.usefixtures("without_fronts")
SMALL = {"slo": "20tps", "model": "qwen3-30b-a3b", "mode": "aggregated", "max_instance_gpus": 2}
FP8_CACHE = {"kv_dtype": "fp8"}


@pytest.mark.parametrize(
    ("options", "lower"),
    [
        ({"gpu": "h200"}, FP8_CACHE),
        ({"gpu": "gb300"}, FP8_CACHE | {"expert_dtype": "nvfp4"}),
        ({"gpu": "mi355x"}, FP8_CACHE | {"expert_dtype": "mxfp4"}),
        ({"gpu": "h200", "model": "qwen3-30b-a3b"}, FP8_CACHE | {"expert_dtype": "fp8"}),
        ({"gpu": "a100", "model": "qwen3-30b-a3b"}, FP8_CACHE),
        ({"gpu": "b200", "prefill_gpu": "h200", "prefill_gpus": 8}, FP8_CACHE),
        ({"gpu": "b200", "model": "kimi-k2.5"}, FP8_CACHE),  # its experts have four bits already
        ({"gpu": "b200", "model": "deepseek-v4-flash"}, {}),
        ({"gpu": "b200", "model": "deepseek-v4.1-flash", "engine": "deepinfer"}, {}),  # the model fixes its cache
        ({"gpu": "a100", "engine": "vllm"}, {}),
        ({"gpu": "mi355x", "engine": "trtllm"}, {}),
    ],
)
def test_lower_precisions_are_those_that_run_and_have_none_below_them(options, lower):
    problem = Problem(slo="20tps", gpus=8, **options)
    assert lower_precisions(problem) == lower
    assert lower_precisions(problem.replace(**lower)) == {}


def test_each_row_is_the_plan_of_its_precision_and_a_lower_one_says_its_risks(tmp_path):
    result = moeplan.compare(**SMALL, gpus=2, gpu="b200")
    lower, original = json.loads(result.to_json())["plans"]
    assert (original["label"], original["lower_precision"], original["risks"]) == ("b200", None, [])
    assert (lower["label"], lower["risks"]) == ("b200 (lower precision)", list(RISKS.values()))
    for row in (original, lower):
        alone = moeplan.optimize(Problem(**SMALL, gpus=2, gpu="b200", **row["lower_precision"] or {}))
        assert json.loads(alone.to_json()).items() <= row.items()
    assert result.ranking["lower_precision"].to_list() == [True, False]
    result.save(tmp_path)
    for page in ((tmp_path / "compare.html").read_text(), result._repr_html_()):
        assert all(text in page for text in (*RISKS.values(), "8 (1 node)"))


def test_given_dtypes_are_kept_and_no_row_comes_twice(tmp_path):
    (tmp_path / "problem.toml").write_text('slo = "20tps"\nkv_dtype = "bf16"')
    result = moeplan.compare(tmp_path / "problem.toml", **SMALL, gpus=2, gpu="a100,h200", expert_dtype="h200=bf16")
    assert sorted(plan.label for plan in result.plans) == ["a100", "h200"]


def test_a_lower_precision_has_a_study_of_its_own(tmp_path):
    assert len(moeplan.compare(**SMALL, gpus=2, storage=tmp_path / "study.journal", study="mine").plans) == 2


def test_a_demand_is_ranked_by_whole_nodes_and_racks():
    options = {**SMALL, "demand": 15, "headroom": 0, "gpu": "gb200,h200", "lower_precision": False}
    node, rack = moeplan.compare(**options).plans
    assert (node.label, rack.label) == ("h200", "gb200")
    assert rack.gpus.used < node.gpus.used < 8
    assert (node.purchase.gpus, node.purchase.nodes, node.purchase.racks) == (8, 1, None)
    assert (rack.purchase.gpus, rack.purchase.nodes, rack.purchase.racks) == (72, 18, 1)

    node, rack = moeplan.compare(**options, price="1,2").plans
    assert (node.purchase.cost_per_hour, rack.purchase.cost_per_hour) == (16, 72)
    assert (node.cost_per_hour, rack.cost_per_hour) == (2 * node.gpus.used, rack.gpus.used)
    assert rack.chance_first_is_better > 0.9


def test_a_budget_is_ranked_by_the_cost_of_what_is_bought():
    node, rack = moeplan.compare(**SMALL, gpus=4, gpu="gb200,h200", price=1, lower_precision=False).plans
    assert (node.label, rack.label) == ("h200", "gb200")
    assert rack.cost_per_million_tokens < node.cost_per_million_tokens
    assert rack.purchase.cost_per_million_tokens == pytest.approx(rack.cost_per_million_tokens * 72 / 4)


def test_each_kind_of_gpu_is_bought_by_itself():
    kinds = {"gpu": "h200", "gpus": 2, "price": 1, "prefill_gpu": "gb200", "prefill_gpus": 72, "prefill_price": 3}
    pins = ["prefill.gpus=2", "prefill.instances=36"]
    [plan] = moeplan.compare(**SMALL | {"mode": "auto"}, **kinds, pin=pins, lower_precision=False).plans
    assert (plan.purchase.gpus, plan.purchase.racks, plan.purchase.cost_per_hour) == (80, 1, 8 + 72 * 3)


def test_an_engine_is_not_ranked_on_a_gpu_that_it_does_not_run_on():
    result = moeplan.compare(**SMALL, gpus=2, gpu="h200,mi355x", engine="trtllm")
    assert {plan.problem.gpu for plan in result.plans} == {"h200"}
    [(label, reason)] = result.infeasible.rows()
    assert label == "mi355x" and "trtllm does not run on mi355x" in reason


def test_compare_ranks_by_cost_and_lists_what_has_no_plan(cli):
    common = ("compare", "--slo", "20tps", "--gpus", 8, "--gpu", "h200,b200,h100", "--no-lower-precision", "--json")
    result = json.loads(cli(*common, "--price", "h200=1,b200=100,h100=1").stdout)
    assert [plan["label"] for plan in result["plans"]] == ["h200", "b200"]
    assert result["plans"][0]["tok_s"] < result["plans"][1]["tok_s"]
    assert [case["label"] for case in result["infeasible"]] == ["h100"]
    assert [plan["cost_per_hour"] for plan in result["plans"]] == [8, 800]
    assert Path("moeplan-out/compare.html").exists()
    assert "none for b200" in cli(*common, "--price", "h200=1,h100=1", status=2).stderr


def test_compare_takes_a_precision_for_each_gpu_and_shows_the_shortlists(cli):
    common = ("compare", "--slo", "20tps", "--gpus", 2, "--gpu", "h200,b200", "--model", "qwen3-30b-a3b")
    screen = cli(*common, "--expert-dtype", "b200=nvfp4", "--kv-dtype", "bf16,fp8", "--verbose").stdout
    rows = re.findall(r"^(\w+(?: \(lower precision\))?)\*? +(\w+, \w+) +\d", screen, re.MULTILINE)
    assert dict(rows) == {"b200": "nvfp4, fp8", "h200 (lower precision)": "fp8, bf16", "h200": "bf16, bf16"}
    unwrapped = " ".join(screen.split())
    assert RISKS["expert_dtype"] in unwrapped and RISKS["kv_dtype"] not in unwrapped
    assert screen.count("dependable (plan)") == 3
    assert "--kv-dtype: " in cli(*common, "--kv-dtype", "h100=fp8", status=2).stderr


def test_a_full_node_is_less_sure_to_win_than_one_with_room():
    def chance(demand):
        options = {**SMALL, "demand": demand, "headroom": 0, "gpu": "h200,b200", "price": "1,1.9"}
        first, second = moeplan.compare(**options, lower_precision=False).plans
        assert (first.label, first.purchase.nodes, second.purchase.nodes) == ("h200", 1, 1)
        return second.chance_first_is_better

    assert chance(22) < 0.8 < 0.99 <= chance(2)
