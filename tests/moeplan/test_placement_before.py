"""A placement against what it replaces: imbalance, moves and throughput."""

import json

import numpy as np
import polars as pl
import pytest

import moeplan
from moeplan.api.placement_before import placement_before
from moeplan.files.loads.counts import Loads

SMALL = Loads(np.array([[[90.0, 60, 10, 40]]]), [0], 1)
SKEWED = np.random.default_rng(0).lognormal(size=(58, 256))
V3 = {"model": "deepseek-v3", "gpus": 32, "redundant": 32, "time_limit": 0}


@pytest.mark.parametrize(
    ("running", "imbalance", "moved"),
    [
        (None, 1.5, 2),  # 90 + 60 of 200
        ([[2, 0, 3, 1]], 1.0, 0),  # the order within a GPU is no move
        ([[1, 3, 0, 2]], 1.0, 4),
        ([[0, 1, 2, 0, 1, 3]], 1.15, 0),  # 45 + 30 + 40
    ],
)
def test_known_answers(running, imbalance, moved):
    ours = moeplan.place(SMALL, gpus=2).replace(physical_to_logical_map=[[0, 2, 1, 3]])
    before = placement_before(SMALL, ours, None if running is None else np.array(running))
    assert (before.imbalance, before.moved_experts) == (pytest.approx(imbalance), moved)


@pytest.mark.parametrize("running", [[[0, 1, 2, 3, 0]], [[0, 1, 2, 2]], [[0, 1, 2, 3]] * 2])
def test_a_placement_of_another_instance_is_refused(running):
    with pytest.raises(moeplan.InputError, match="running placement"):
        placement_before(SMALL, moeplan.place(SMALL, gpus=2), np.array(running))


def test_a_placement_is_its_own_before_under_groups_and_nearest_dispatch():
    loads = Loads(SKEWED[None, :4], [0, 1, 2, 3], 4)
    ours = moeplan.place(loads, gpus=32, redundant=32, nodes=4, groups=8, dispatch="nearest", time_limit=0)
    before = placement_before(loads, ours, ours.slots)
    assert (before.imbalance, before.moved_experts) == (pytest.approx(ours.imbalance), 0)


def test_the_throughput_is_what_estimate_gives_for_the_stated_instance():
    placement = moeplan.place(SKEWED, **V3, gpu="b200")
    said = placement.throughput
    instance = said.model_dump(include={"gpu", "engine", "context", "batch_per_gpu"})
    packings = [placement.before.imbalance, placement.imbalance]
    rows = pl.DataFrame(instance | {"gpus": 32, "redundant_experts": 32, "packing": packings})
    scores = moeplan.estimate(rows)
    assert (scores["tok_s_per_gpu"] * 32).to_list() == pytest.approx([said.tok_s_before, said.tok_s])
    assert said.tok_s > 1.05 * said.tok_s_before
    assert scores["fits"][1] and scores["tpot_ms"][1] <= 50
    larger = moeplan.estimate(rows.with_columns(pl.col("batch_per_gpu") * 2))
    assert not larger["fits"][1] or larger["tpot_ms"][1] > 50
    assert (placement.moves, placement.imbalance_before, placement.moved_bytes) == (None, None, None)
    assert moeplan.Placement(**json.loads(placement.to_json())) == placement


@pytest.mark.parametrize(
    ("options", "shown"),
    [
        ("", "give --model, with your --gpu"),
        ("--model deepseek-v3 --gpu h200", "16 x h200 with sglang: a batch of"),
        ("--model deepseek-v3 --gpu h200 --engine vllm", "But vllm takes no placement"),
        ("--model deepseek-v3 --gpu mi355x --engine trtllm", "trtllm does not run on mi355x"),
        ("--model deepseek-v3 --gpus 8", "would not run with this placement: memory"),
    ],
)
def test_the_command_says_what_it_assumed_or_lacks(cli, options, shown):
    np.save("loads.npy", SKEWED)
    screen = " ".join(cli("place", "loads.npy", "--gpus", 16, "--time-limit", 0, *options.split()).stdout.split())
    assert shown in screen and "(checkpoint order)" in screen
    assert ("tok/s before," in screen) == ("h200" in options)
