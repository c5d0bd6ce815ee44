"""--survive, --prefer, ties and remedies, from the problem to the plan. A small model keeps them quick."""

import re

import pytest

from moeplan import Infeasible, Problem, load_plan, optimize, replay

SMALL = {"slo": "20tps", "model": "qwen3-30b-a3b", "gpu": "h100", "max_instance_gpus": 4}
SAME_HITS = {"cache_hit": 0.563, "conversations": 1}  # whatever nodes are lost
pytestmark = pytest.mark.usefixtures("without_fronts")


def planned(**options):
    return optimize(Problem(**SMALL | options))


def left_without(plan, node):
    """From the plan's pools alone."""
    served = dict.fromkeys((pool.phase for pool in plan.pools), 0.0)
    for pool in plan.pools:
        per_token = plan.workload.output_len / plan.workload.new_len if pool.phase == "prefill" else 1
        served[pool.phase] += (
            sum(node not in nodes for nodes in pool.nodes) * pool.gpus * pool.tok_s_per_gpu * per_token
        )
    return min(served.values())


@pytest.mark.parametrize(
    ("options", "node"),
    [
        ({"demand": 25, "mode": "disaggregated", "pin": ["prefill.gpus=1", "decode.gpus=2"]}, 8),
        ({"demand": 250, "gpu": "gb200", "pin": ["prefill.ep=2", "decode.ep=4,8"], "max_instance_gpus": 8}, 4),
    ],
    ids=["shared nodes", "trays of a rack"],
)
def test_a_demand_is_met_without_any_node_and_one_node_fewer_fails(options, node):
    options = options | {"prefer": "peak", "headroom": 0} | SAME_HITS
    plan = planned(survive=1, **options)
    demand = options["demand"] * plan.workload.output_len
    nodes = {n for p in plan.pools for o in p.nodes for n in o}
    assert min(left_without(plan, lost) for lost in nodes) == pytest.approx(plan.surviving_tok_s, rel=1e-4)
    assert plan.surviving_tok_s >= demand
    assert plan.node_loss.tok_s == pytest.approx(plan.tok_s - plan.surviving_tok_s)
    peak, surviving, dependable = plan.shortlist
    assert peak.gpus < surviving.gpus == plan.gpus.used
    assert peak.surviving_tok_s < demand <= dependable.surviving_tok_s
    fewer = planned(survive=1, **options | {"demand": None, "headroom": None, "gpus": (len(nodes) - 1) * node})
    assert fewer.surviving_tok_s < demand


def test_a_budget_that_only_unequal_instances_would_fill_gets_equal_ones():
    plan = planned(gpus=7, mode="disaggregated", pin=["prefill.gpus=1", "decode.gpus=1,2,4"], prefer="peak")
    assert [pool.phase for pool in plan.pools] == ["prefill", "decode"]
    assert replay(plan, requests=5000, search=False).saturated_rate == pytest.approx(plan.requests_per_s, rel=0.01)


@pytest.mark.parametrize("options", [{}, {"survive": 1, "prefer": "peak", "search": "exhaustive"}])
def test_under_any_preference_the_shortlist_has_the_peak_plan_and_the_gap_bounds_it(options):
    problem = {"gpus": 32, "model": "gpt-oss-120b", "max_instance_gpus": 8}
    peak = planned(**problem, prefer="peak")
    plan = planned(**problem, **options)
    assert plan.node_loss.share < peak.node_loss.share
    assert plan.tok_s < peak.tok_s <= plan.tok_s * (1 + plan.optimality_gap) * (1 + 1e-9)
    assert plan.shortlist[0].tok_s == peak.tok_s


def test_the_default_plan_says_what_it_gave_up(cli):
    screen = " ".join(cli("optimize", "--slo=30tps", "--gpu=h200", "--gpus=200").stdout.split())
    peak, plan = load_plan("moeplan-out").shortlist
    assert (peak.label, plan.label, peak.node_loss.share) == ("peak", "dependable", 1)
    assert f"{1 - plan.tok_s / peak.tok_s:.1%}" in screen and plan.node_loss.share <= 0.5


def test_a_phase_with_capacity_to_spare_has_no_redundant_experts():
    pins = ["prefill.ep=8", "prefill.attention_tp=1", "decode.gpus=2", "decode.instances=1"]
    problem = {"gpus": 10, "max_instance_gpus": 8}
    prefill = planned(**problem, pin=[*pins, "prefill.redundant_experts=0,32"]).pools[0]
    faster = planned(**problem, pin=[*pins, "prefill.redundant_experts=32"]).pools[0]
    assert prefill.redundant_experts == 0
    assert prefill.tok_s_per_gpu < faster.tok_s_per_gpu


REMEDIES = {
    r"smallest budget that works is (\d+) GPUs": lambda gpus: {"gpus": gpus, "nodes": None},
    r"fastest reachable is ([\d.]+) tok/s": lambda speed: {"slo": f"{speed}tps"},
    r"shortest reachable TTFT is (\d+) ms": lambda ms: {"ttft": f"{ms}ms"},
    r"can serve ([\d.]+) requests/s": lambda rate: {"demand": rate},
    r"Raise --max-instance-gpus to (\d+)": lambda gpus: {"max_instance_gpus": gpus},
    r"Lower --survive to (\d+)": lambda nodes: {"survive": nodes},
    r"Drop --(survive|memory-margin)": lambda name: {name.replace("-", "_"): None},
}


def followed(options, remedies):
    for remedy in remedies:
        if pin := re.search(r"Drop --pin (\w+\.\w+)", remedy):
            options = options | {"pin": [text for text in options["pin"] if not text.startswith(pin[1])]}
        else:
            matches = [(re.search(words, remedy), change) for words, change in REMEDIES.items()]
            [change] = (change(match[1]) for match, change in matches if match)
            options = options | change
    return options


@pytest.mark.parametrize(
    ("options", "together"),
    [
        ({"gpus": 4, "slo": "9000tps", "ttft": "1ms", "mode": "aggregated"}, True),
        ({"gpus": 1, "slo": "9000tps", "mode": "disaggregated"}, True),
        ({"demand": 3, "slo": "9000tps", "pin": ["aggregated.ep=3"]}, True),
        ({"nodes": 2, "survive": 3, "mode": "aggregated"}, False),
        ({"demand": 90, "headroom": 0.5, "pin": ["aggregated.instances=2"], "max_instance_gpus": 2}, False),
        ({"gpus": 4, "memory_margin": 0.5, "max_instance_gpus": 1, "mode": "aggregated"}, False),
    ],
)
def test_each_remedy_leads_to_a_plan_and_names_only_what_was_given(options, together):
    with pytest.raises(Infeasible) as caught:
        planned(**options)
    cause, *remedies = str(caught.value).split("\n")
    assert {name.replace("-", "_") for name in re.findall(r"--([\w-]+)", str(caught.value))} <= set(SMALL | options)
    assert len(remedies) >= 2
    assert ("together" in cause) == together
    choices = [remedies] if together else [[remedy] for remedy in remedies]
    for chosen in choices:
        assert planned(**followed(options, chosen)).tok_s > 0


def test_a_single_remedy_names_no_pin_or_cap_that_was_not_given():
    with pytest.raises(Infeasible, match=r"lower --demand to that\.$") as caught:
        planned(demand=1e9, mode="aggregated", max_instance_gpus=None)
    assert re.findall(r"--[\w-]+", str(caught.value)) == ["--demand"]
