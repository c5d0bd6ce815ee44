import json
from pathlib import Path

import numpy as np
import pytest
import yaml

from costmodel import catalog
from costmodel.errors import InputError
from moeplan.api.place import place
from moeplan.documents.engine_placements import FORMATS, engine_placement, read_running
from moeplan.documents.placement import Placement, read_placement
from moeplan.files.loads.counts import Loads

SAMPLE = Path(__file__).parents[2] / "samples" / "placement-v1.json"
ROW = [0, 1, 2, 0, 1, 3]
IN_ORDER = [0, 1, 2, 3, 0, 1]
SMALL = Placement(
    gpus=2,
    num_experts=4,
    loads="recorded",
    imbalance=1.05,
    lower_bound=1,
    layers=[1],
    total_layers=2,
    physical_to_logical_map=[ROW],
)
SMALL_LOADS = Loads(np.ones((1, 1, 4)), [1], 2)
SIZES = {"num_logical_experts": 4, "num_redundant_experts": 2}
V3 = catalog.model("deepseek-v3")


def test_the_stored_sample_of_version_1_opens():
    placement = read_placement(SAMPLE)
    assert (placement.gpus, placement.redundant, placement.layers, len(placement.moves)) == (4, 4, [1, 2], 4)


def test_our_file_reads_back_as_it_was(tmp_path):
    SMALL.save(tmp_path)
    SMALL.save(tmp_path / "other.json")
    assert read_placement(tmp_path / "placement.json") == read_placement(tmp_path / "other.json") == SMALL


@pytest.mark.parametrize(
    ("format", "drafts", "expected"),
    [
        ("sglang", 1, {"physical_to_logical_map": [IN_ORDER, ROW]}),
        ("trtllm", 0, {"num_slots": 6, "layer_updates_per_iter": 0, "initial_global_assignments": {1: ROW}}),
        (
            "trtllm",
            1,
            {"num_slots": 6, "layer_updates_per_iter": 0, "initial_global_assignments": {1: ROW, 2: IN_ORDER}},
        ),
        ("vllm-ascend", 0, {"version": 1, "ep_size": 2, "target": SIZES | {"physical_to_logical_map": [ROW]}}),
    ],
)
def test_engine_files_have_the_documented_keys_and_no_others(format, drafts, expected):
    assert yaml.safe_load(engine_placement(SMALL, format, None, drafts)[1]) == expected


def test_vllm_ascend_gets_a_draft_section_with_mtp():
    document = json.loads(engine_placement(SMALL, "vllm-ascend", None, 1)[1])
    assert document["draft"] == SIZES | {"physical_to_logical_map": [IN_ORDER]}


@pytest.mark.parametrize("format", FORMATS)
def test_engine_files_read_back(tmp_path, format):
    counts = np.random.default_rng(0).random((1, 58, 256))
    placement = place(counts, gpus=8, time_limit=0)
    name, text = engine_placement(placement, format, V3, draft_layers=1)
    (tmp_path / name).write_text(text)
    running = read_running(tmp_path / name, Loads(counts, V3.moe_layer_ids, V3.layers, V3))
    assert np.array_equal(running.slots, placement.slots)


@pytest.mark.parametrize("format", FORMATS)
def test_no_engine_file_comes_from_synthetic_loads(format):
    with pytest.raises(InputError, match="synthetic"):
        engine_placement(SMALL.replace(loads="synthetic"), format, None)


def test_no_engine_file_is_written_for_another_model():
    with pytest.raises(InputError, match="deepseek-v3 has 58 of 256"):
        engine_placement(SMALL, "sglang", V3)


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (SMALL.model_dump() | {"format_version": 2}, "Upgrade moeplan"),
        (SMALL.model_dump() | {"physical_to_logical_map": [[0, 1, 2, 0, 1, 2]]}, "no slot holds expert 3"),
        (SMALL.model_dump() | {"physical_to_logical_map": [[0, 0, 2, 1, 1, 3]]}, "GPU 0 holds expert 0 twice"),
        (
            SMALL.model_dump() | {"nodes": 2, "groups": 2, "physical_to_logical_map": [[0, 2, 1, 3]]},
            "group 0 lies on several nodes",
        ),
        (SMALL.model_dump() | {"layers": [1, 2]}, "needs 2 rows"),
        ({"physical_to_logical_map": [IN_ORDER, [0, 1, 2, -1, 1, 3]]}, "slot 3 of layer 1 holds -1"),
        ({"physical_to_logical_map": [7]}, "layer 0 is not a list"),
        ({"physical_to_logical_map": 7}, "not a whole placement"),
        ({"initial_global_assignments": {"2": ROW}}, r"is for layers \[2\]"),
        ({"target": {"physical_to_logical_map": [ROW]}}, "lacks 'ep_size'"),
        ({"target": {"physical_to_logical_map": [ROW]}, "ep_size": None}, "ep_size is None"),
        ({"logical_count": [[1, 2]]}, "is not a placement"),
    ],
)
def test_a_faulty_placement_is_refused(tmp_path, document, message):
    (tmp_path / "a.json").write_text(json.dumps(document))
    with pytest.raises(InputError, match=message):
        read_running(tmp_path / "a.json", SMALL_LOADS)


def test_spare_rows_are_not_guessed_to_be_dense(tmp_path):
    (tmp_path / "a.json").write_text(engine_placement(SMALL, "sglang", None)[1])
    with pytest.raises(InputError, match="Give --model"):
        read_running(tmp_path / "a.json", Loads(np.ones((1, 1, 4)), [0], 1))
