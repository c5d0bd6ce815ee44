import json
from pathlib import Path

import numpy as np
import pytest

from moeplan.cli.place import command
from moeplan.documents.engine_placements import FORMATS

OUT = Path("moeplan-out")


@pytest.fixture
def place(cli):
    """`moeplan place`, beside two recordings of a dense layer and two MoE layers."""
    for seed, name in enumerate(["monday.npy", "tuesday.npy"]):
        np.save(name, np.random.default_rng(seed).integers(1, 1000, (3, 16)) * [[0], [1], [1]])
    return lambda *args, **check: cli("place", *args, "--time-limit", 0, **check)


def test_json_prints_the_file_and_nothing_else(place):
    printed = place("monday.npy", "tuesday.npy", "--gpus", 6, "--json").stdout
    document = json.loads(printed)
    assert printed == (OUT / "placement.json").read_text()
    assert (document["layers"], np.shape(document["physical_to_logical_map"])) == ([1, 2], (2, 18))


def test_every_format_can_be_asked_for():
    assert list(next(option for option in command.params if option.name == "format").type.choices) == list(FORMATS)


@pytest.mark.parametrize("format", FORMATS)
def test_an_engines_file_is_a_start_for_the_next_run(place, format):
    first = json.loads(place("monday.npy", "--gpus", 4, "--redundant", 4, "--format", format, "--json").stdout)
    (running,) = OUT.glob(f"placement.{format}.*")
    second = json.loads(place("tuesday.npy", "--gpus", 4, "--from", running, "--max-moves", 3, "--json").stdout)
    changed = np.not_equal(first["physical_to_logical_map"], second["physical_to_logical_map"])
    assert 0 < changed.sum() == len(second["moves"]) <= 6
    assert running.exists()


@pytest.mark.parametrize(
    ("options", "topology"),
    [([], ("nearest", 2)), (["--gpu", "gb200"], ("nearest", 4)), (["--dispatch", "even"], ("even", 1))],
)
def test_sglangs_file_is_placed_for_its_dispatch(place, options, topology):
    printed = place("monday.npy", "--gpus", 16, "--redundant", 16, "--format", "sglang", *options, "--json").stdout
    document = json.loads(printed)
    assert (document["dispatch"], document["nodes"]) == topology


def test_our_own_file_lends_its_topology_and_is_kept(place):
    first = place("monday.npy", "--gpus", 4, "--redundant", 4, "--nodes", 2, "--groups", 4, "--json").stdout
    summary = place("tuesday.npy", "--from", OUT / "placement.json", "--max-moves", 2).stdout
    assert "4 routing groups on 2 nodes" in summary
    assert "New expert" in summary
    assert (OUT / "placement.previous.json").read_text() == first
    assert (
        "is for 4 GPUs, not 5" in place("tuesday.npy", "--from", OUT / "placement.json", "--gpus", 5, status=2).stderr
    )


def test_dense_rows_are_not_left_out_unnoticed(place):
    np.save("v3.npy", np.ones((58, 256)))
    assert "Give --model" in place("v3.npy", "--gpus", 8, "--format", "sglang", status=2).stderr
    assert not OUT.exists()
    place("v3.npy", "--gpus", 8, "--format", "sglang", "--model", "deepseek-v3")
    assert len(json.loads((OUT / "placement.sglang.json").read_text())["physical_to_logical_map"]) == 61
    np.save("other.npy", np.ones((2, 8)))
    assert "no dense layers" in place("other.npy", "--gpus", 8, "--format", "sglang").stderr


def test_a_failure_leaves_earlier_output_untouched(place):
    before = place("monday.npy", "--gpus", 4, "--json").stdout
    assert "Use 0 or 4 redundant" in place("monday.npy", "--gpus", 4, "--redundant", 3, status=2).stderr
    assert "Give --gpus" in place("monday.npy", status=2).stderr
    assert (OUT / "placement.json").read_text() == before
