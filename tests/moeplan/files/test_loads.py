import io
import json
import pickle
import zipfile
from contextlib import nullcontext

import numpy as np
import pytest
from safetensors.numpy import save_file

from costmodel import catalog
from costmodel.errors import InputError, InputWarning
from moeplan.files.loads.reader import read_loads
from moeplan.files.loads.shapes import Known

COUNTS = np.array([[0, 0, 0, 0], [90, 60, 30, 20], [5, 0, 1700, 8]])  # layer 0 is dense
V3 = catalog.model("deepseek-v3")


def write_pt(path, array, key="logical_count", shape=None, strides=None):
    """A file as torch.save writes it, with a tensor that was on an accelerator."""

    def value(item):
        return pickle.dumps(item, protocol=2)[2:-1]

    strides = strides or tuple(step // array.itemsize for step in array.strides)
    storage = (
        b"(" + value("storage") + b"ctorch\nIntStorage\n" + value("0") + value("cuda:0") + value(array.size) + b"tQ"
    )
    rest = value(0) + value(shape or array.shape) + value(strides) + value(False) + b"ccollections\nOrderedDict\n)R"
    tensor = b"ctorch._utils\n_rebuild_tensor_v2\n(" + storage + rest + b"tR"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("dump/data.pkl", b"\x80\x02}(" + value("rank") + value(0) + value(key) + tensor + b"u.")
        archive.writestr("dump/data/0", array.astype("<i4").tobytes(order="A"))
    return path


def write_trtllm(folder, ranks=(0, 1), experts=4):
    folder.mkdir()
    (folder / "meta_info.json").write_text(json.dumps({"num_experts": experts, "num_experts_per_token": 2}))
    for rank, part in zip(ranks, [COUNTS // 3, COUNTS - COUNTS // 3], strict=True):
        save_file({f"100_{layer}": part[layer] for layer in (1, 2)}, folder / f"rank{rank}.safetensors")
    return folder


def write_npy(path, array):
    np.save(path, array)
    return path


def write_text(path, text, encoding="utf-8"):
    path.write_bytes(text.encode(encoding))
    return path


WRITERS = {
    "npy": lambda folder: write_npy(folder / "a.npy", COUNTS),
    "pt with an unused step": lambda folder: write_pt(folder / "a.pt", np.array([0 * COUNTS, COUNTS], dtype="i4")),
    "pt by columns": lambda folder: write_pt(folder / "a.pt", np.asfortranarray(COUNTS, dtype="i4")),
    "json": lambda folder: write_text(folder / "a.json", json.dumps({"logical_count": COUNTS.tolist(), "rank": 0})),
    "bare json in utf-16": lambda folder: write_text(folder / "a.txt", json.dumps([COUNTS.tolist()]), "utf-16"),
    "csv": lambda folder: write_text(folder / "a.csv", "0,0,0,0\n90,60,30,20\n5,0,1700,8\n"),
    "csv from a spreadsheet": lambda folder: write_text(
        folder / "a.csv",
        "Loads\r\n;e0;e1;e2;e3\r\nlayer_2;5;0;1.700;8\r\n\r\nlayer_0;0;0;0;0\r\nlayer_1;90;60;30;20\r\n",
    ),
    "trtllm": lambda folder: write_trtllm(folder / "statistics"),
}


@pytest.mark.parametrize("form", WRITERS)
def test_every_format_gives_the_same_loads(tmp_path, form):
    loads = read_loads([WRITERS[form](tmp_path)], Known())
    assert (loads.counts.tolist(), loads.layers, loads.total_layers) == ([COUNTS[1:].tolist()], [1, 2], 3)


def test_a_csv_may_hold_fractions(tmp_path):
    assert read_loads([write_text(tmp_path / "a.csv", "0.25,0.75\n0.5,0.5\n")], Known()).counts[0, 0, 0] == 0.25


def test_further_files_add_windows_with_or_without_dense_rows(tmp_path):
    loads = read_loads([write_npy(tmp_path / "a.npy", 2 * COUNTS[1:]), write_npy(tmp_path / "b.npy", COUNTS)], Known())
    assert (loads.counts[:, 0, 0].tolist(), loads.layers) == ([180, 90], [1, 2])
    with pytest.raises(InputError, match=r"c\.npy has 1 MoE layers.*of one model"):
        read_loads([tmp_path / "b.npy", write_npy(tmp_path / "c.npy", COUNTS[:2])], Known())


@pytest.mark.parametrize(("dense", "rows"), [(0, 58), (3, 61), (3, 62)])
def test_rows_line_up_with_the_models_moe_layers(tmp_path, dense, rows):
    counts = np.ones((rows, 256)) * np.maximum(np.arange(rows) - dense + 1, 0)[:, None]
    with pytest.warns(InputWarning, match="draft layers") if rows > V3.layers else nullcontext():
        loads = read_loads([write_npy(tmp_path / "a.npy", counts)], Known(V3))
    assert (loads.layers, loads.counts[0, :, 0].tolist()) == (list(range(3, 61)), list(range(1, 59)))


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        (np.ones((58, 128)), "128 experts per layer, but deepseek-v3 has 256"),
        (np.ones((59, 256)), "59 layers, but deepseek-v3 has 58"),
        (np.ones((61, 256)), "layer 0 has tokens, but it is dense"),
        (np.tri(58, 256, -1), "layer 3 has no tokens"),
    ],
)
def test_a_shape_that_is_not_the_models_is_refused(tmp_path, counts, message):
    with pytest.raises(InputError, match=message):
        read_loads([write_npy(tmp_path / "a.npy", counts)], Known(V3))


def npy_header(path, shape):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, {"descr": "<f8", "fortran_order": False, "shape": shape})
    path.write_bytes(file.getvalue())
    return path


SMALL = COUNTS.astype("i4")
FAULTS = {
    "window 0, layer 1, expert 0 is -1": lambda folder: write_npy(folder / "a.npy", [[[1, 2], [-1, 2]]]),
    "layer 0, expert 1 is nan": lambda folder: write_text(folder / "a.json", "[[1, NaN]]"),
    "layer 0, expert 1 is None": lambda folder: write_text(folder / "a.json", "[[1, null]]"),
    "layer 0, expert 0 is True": lambda folder: write_text(folder / "a.json", "[[true, 1]]"),
    "layer 0, expert 0 is 1000": lambda folder: write_text(folder / "a.json", f"[[{10**400}, 1]]"),
    "layer 1 has 1 experts where the first has 2": lambda folder: write_text(folder / "a.json", "[[1, 2], [3]]"),
    "line 2: column 2 is '-4'": lambda folder: write_text(folder / "a.csv", "1,2\n3,-4\n"),
    "layer 1 appears twice": lambda folder: write_text(folder / "a.csv", "layer_1,2,4\nlayer_1,3,4\n"),
    "2,049 layers are past": lambda folder: write_text(
        folder / "a.json", '{"logical_count": [' + "[x]," * 2048 + "[x]]}"
    ),
    "8,193 experts are past": lambda folder: write_text(folder / "a.json", "[[[" + "x," * 8192 + "x]]]"),
    "every count is 0": lambda folder: write_npy(folder / "a.npy", 0 * COUNTS),
    r"shape \[4\]": lambda folder: write_npy(folder / "a.npy", COUNTS[1]),
    "holds object values": lambda folder: write_npy(folder / "a.npy", COUNTS.astype(object)),
    "not a whole .npy": lambda folder: npy_header(folder / "a.npy", (58, 256)),
    "counts are past the limit": lambda folder: npy_header(folder / "a.npy", (10**9, 58, 256)),
    "10,000 experts are past": lambda folder: npy_header(folder / "a.npy", (58, 10_000)),
    "are past the limit of 134": lambda folder: write_pt(folder / "a.pt", SMALL, shape=(10**6, 10**6), strides=(0, 0)),
    "is damaged": lambda folder: write_pt(folder / "a.pt", SMALL, shape=(30, 4)),
    "torch.save did not write it": lambda folder: write_text(folder / "a.pt", "text"),
    "recorder-mode stat": lambda folder: write_pt(folder / "a.pt", SMALL, key="records"),
    "give it to --from": lambda folder: write_text(folder / "a.json", '{"physical_to_logical_map": [[0]]}'),
    "no key 'logical_count'": lambda folder: write_text(folder / "a.json", '{"counts": [[1]]}'),
    "lacks rank1": lambda folder: write_trtllm(folder / "statistics", ranks=(0, 2)),
    "load balancer off": lambda folder: write_trtllm(folder / "statistics", experts=3),
    "no rank<N>": lambda folder: folder,
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_refused_with_its_place(tmp_path, message):
    with pytest.raises(InputError, match=message):
        read_loads([FAULTS[message](tmp_path)], Known())


@pytest.mark.parametrize("protocol", [2, 4])
def test_nothing_in_a_pt_file_is_run(tmp_path, protocol):
    class Marker:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    with zipfile.ZipFile(tmp_path / "a.pt", "w") as archive:
        archive.writestr("dump/data.pkl", pickle.dumps({"logical_count": Marker()}, protocol))
    with pytest.raises(InputError, match="Nothing in it was run"):
        read_loads([tmp_path / "a.pt"], Known())
    assert not (tmp_path / "ran").exists()
