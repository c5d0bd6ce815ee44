import numpy as np
import pytest

from costmodel.errors import InputError
from moeplan.api.place import place

LOADS = [[0, 0, 0, 0], [90, 60, 30, 20]]


def test_a_small_layer_is_placed_and_proven(capfd):
    placement = place(LOADS, gpus=2, redundant=2)
    assert (placement.layers, placement.loads, placement.moves) == ([1], "recorded", None)
    assert placement.imbalance == pytest.approx(1.05)  # 45 + 30 + 30 of 200
    assert placement.lower_bound == pytest.approx(1.05, rel=1e-4)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(("gpus", "redundant"), [(64, 0), (72, 32), (320, 64)])
def test_the_default_redundancy_is_the_fewest_that_divide(gpus, redundant):
    assert place(np.ones((1, 256)), gpus=gpus, time_limit=0).redundant == redundant


def test_the_moves_lead_from_the_running_placement_and_have_a_size():
    rng = np.random.default_rng(0)
    running = place(rng.random((58, 256)), gpus=8, time_limit=0)
    placement = place(rng.random((58, 256)), gpus=8, start=running, max_moves=2, model="deepseek-v3", time_limit=0)
    slots = running.slots
    for move in placement.moves:
        assert (slots[move.layer - 3, move.slot], move.gpu) == (move.old_expert, move.slot // 32)
        slots[move.layer - 3, move.slot] = move.new_expert
    assert np.array_equal(slots, placement.slots)
    assert 2 * 55 <= len(placement.moves) <= 2 * 58  # one swap gains nothing in a layer with two busiest GPUs
    assert placement.moved_bytes == pytest.approx(len(placement.moves) * 44_040_192, rel=1e-3)
    assert placement.imbalance < placement.imbalance_before == placement.before.imbalance
    assert (placement.before.placement, placement.before.moved_experts) == ("running", len(placement.moves))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loads": [[1, 2], [3]]}, "layer 1 has 1 experts"),
        ({"loads": np.array([[1, np.inf]])}, "layer 0, expert 1 is inf"),
        ({"loads": "loads.npy"}, "expected an array of numbers"),
        ({"loads": np.empty((0, 4))}, r"shape \[0, 4\]"),
        ({"gpus": 0}, "gpus is 0"),
        ({"gpus": 2.5}, "gpus is 2.5"),
        ({"gpu": "h2000"}, "unknown GPU"),
        ({"engine": "sglnag"}, "unknown engine"),
        ({"redundant": 1}, "Use 0 or 2"),
        ({"groups": 2}, "--nodes"),
        ({"dispatch": "nearest"}, "--nodes"),
        ({"time_limit": float("nan")}, "time-limit is nan"),
        ({"max_moves": 2}, "needs the running placement"),
        ({"start": [[0, 1, 2, 3]], "max_moves": -1}, "max_moves is -1"),
        ({"start": [[0, 1, 2, 3]], "redundant": 2}, "has 0 redundant experts, not 2"),
        ({"start": [[0, 1, 2, 2]]}, "layer 1 of the running placement, no slot holds expert 3"),
        ({"start": [[0, 1], [2]]}, "1 rows"),
    ],
)
def test_bad_input_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        place(**{"loads": LOADS, "gpus": 2} | options)
