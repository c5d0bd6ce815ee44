"""Loads that are not counts by expert: counts by rank and local expert, and each token's expert ids."""

import base64
import json

import numpy as np
import pytest

import moeplan
from costmodel import catalog
from costmodel.errors import InputError
from moeplan.files.loads.reader import read_loads
from moeplan.files.loads.shapes import Known

pytestmark = pytest.mark.filterwarnings("ignore::costmodel.errors.InputWarning")
QWEN = catalog.model("qwen3-30b-a3b")  # 48 layers of 128 experts
V3 = catalog.model("deepseek-v3")  # 3 dense layers, and 58 of 256 experts


def counts(*shape):
    return (1000 * np.random.default_rng(0).lognormal(sigma=0.65, size=shape)).astype(int) + 1


def routed(tokens, layers, experts, dense=0):
    """Each token's eight experts in each layer, and how often each was picked."""
    ids = np.random.default_rng(0).random((tokens, layers, experts)).argsort()[..., :8].astype(np.uint8)
    ids[:, :dense] = 0
    return ids, [[(ids[:, layer] == expert).sum() for expert in range(experts)] for layer in range(dense, layers)]


@pytest.fixture
def read(tmp_path):
    def loads(*arrays, **known):
        for number, array in enumerate(arrays):
            np.save(tmp_path / f"{number}.npy", array)
        return read_loads([tmp_path / f"{number}.npy" for number in range(len(arrays))], Known(**known)).counts.tolist()

    return loads


def test_a_shape_with_two_readings_is_refused_with_both(read):
    array = counts(6, 4, 8)
    with pytest.raises(InputError, match=r"6 windows of 4 layers of 8 .*6 layers of 32 experts.*--read-as by-rank"):
        read(array, gpus=4)
    assert read(array, gpus=4, read_as="by-rank") == [array.reshape(6, 32).tolist()]
    assert read(array, gpus=4, read_as="by-expert") == array.tolist()
    assert moeplan.place(array, gpus=4, read_as="by-rank", time_limit=0).num_experts == 32


def test_the_model_settles_counts_by_rank(read):
    array = counts(3, 48, 16, 8)
    assert read(array[0], model=QWEN) == [array[0].reshape(48, 128).tolist()]
    assert read(array, model=QWEN) == array.reshape(3, 48, 128).tolist()
    with pytest.raises(InputError, match="two ways"):
        read(array[0], gpus=32)
    with pytest.raises(InputError, match="experts rather than slots"):
        read(counts(48, 16, 9), model=QWEN)


def test_equal_totals_or_steady_experts_show_windows(read):
    rng = np.random.default_rng(0)
    recorded = rng.multinomial(8000, rng.dirichlet(np.ones(8), (6, 4)))
    steady = counts(4, 8) * rng.lognormal(sigma=0.2, size=(6, 4, 8))
    for windows in recorded, steady:
        assert read(windows, gpus=4) == windows.tolist()
    with pytest.raises(InputError, match="two ways"):
        read(rng.multinomial(8000, rng.dirichlet(np.ones(40), 6)).reshape(6, 5, 8), gpus=8)


@pytest.mark.parametrize(
    ("column", "known"), [("local_expert", {}), ("expert", {"model": QWEN}), ("expert", {"read_as": "by-rank"})]
)
def test_a_table_by_rank_and_local_expert(tmp_path, column, known):
    array = counts(48, 4, 32)
    path = tmp_path / "a.csv"
    rows = (f"{layer},{rank},{local},{count}" for (layer, rank, local), count in np.ndenumerate(array))
    path.write_text("\n".join([f"layer,rank,{column},count", *rows]))
    assert read_loads([path], Known(**known)).counts.tolist() == [array.reshape(48, 128).tolist()]
    if column == "expert":
        with pytest.raises(InputError, match=r"48 layers of 32 experts.*48 layers of 128 experts"):
            read_loads([path], Known())


@pytest.mark.parametrize(("model", "dense"), [(QWEN, 0), (V3, 3)])
def test_expert_ids_are_counted(read, model, dense):
    ids, expected = routed(40, model.layers, model.experts, dense)
    assert read(ids) == read(ids, model=model) == [expected]
    assert read(ids[:15], ids[15:]) == [expected]


def test_a_few_ids_are_asked_about(read):
    ids = routed(3, 2, 8)[0][..., :4]
    with pytest.raises(InputError, match="--read-as expert-ids"):
        read(ids)
    expected = [np.bincount(ids[:, layer].ravel(), minlength=ids.max() + 1).tolist() for layer in range(2)]
    assert read(ids, read_as="expert-ids") == [expected]


def test_vllms_completions_are_counted(tmp_path):
    ids, expected = routed(40, 48, 128)
    lines = []
    for part in ids[:15], ids[15:]:
        np.save(tmp_path / "part.npy", part)
        encoded = base64.b64encode((tmp_path / "part.npy").read_bytes()).decode()
        lines.append(json.dumps({"id": "cmpl", "choices": [{"text": "", "routed_experts": encoded}]}))
    (tmp_path / "completions.jsonl").write_text("\n".join(lines))
    assert read_loads([tmp_path / "completions.jsonl"], Known(QWEN)).counts.tolist() == [expected]
