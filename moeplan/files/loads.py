"""Reads recorded expert loads: SGLang's .pt and JSON, TensorRT-LLM's statistics folder, .npy and CSV."""

import re
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from costmodel.errors import InputError
from costmodel.specs import Model
from moeplan.files.counts import Loads, as_counts, check_shape, check_size, moe_loads
from moeplan.files.load_tables import read_load_table
from moeplan.files.rows import HEADER_LINES
from moeplan.files.text import fold_keys, opened, read_bytes, read_json, read_lines, within_memory
from moeplan.files.torch_file import read_torch
from moeplan.files.traces.schemas import names_a_trace


def read_loads(paths: Sequence[Path], model: Model | None) -> Loads:
    """The windows of all files together. With a model, their shape must be the model's."""
    if not paths:
        raise InputError("no loads were given. Name a .pt, .json, .npy or .csv file, or a TensorRT-LLM folder.")
    sources, total = [], 0
    with within_memory(", ".join(map(str, paths))):
        for path in paths:
            counts = as_counts(_read(path, model), path)
            check_size(total := total + counts.size, path)
            sources.append((path, counts))
        return moe_loads(sources, model)


def _read(path: Path, model: Model | None) -> Any:
    if path.is_dir():
        return _read_trtllm(path)
    match path.suffix.lower():
        case ".npy":
            return _read_npy(path)
        case ".pt" | ".pth":
            return _logical_count(read_torch(path), path)
        case ".safetensors":
            raise InputError(f"{path} holds one rank's counts. Name its folder, {path.parent}, to add up all ranks.")
        case ".npz" | ".pkl":
            raise InputError(f"{path}: {path.suffix} files are not read. Save the counts with numpy.save, as .npy.")
        case _:
            return _read_text(path, model)


def _read_text(path: Path, model: Model | None) -> Any:
    lines = read_lines(path)
    top = "".join(line[:1000] for line in islice(lines, HEADER_LINES))
    try:
        if path.suffix.lower() != ".json" and not re.match(r"\s*(\{|\[\s*\[)", top):
            return read_load_table(lines, path, model)
        text = "".join(lines)
        _check_json_shape(text, path)
        return _logical_count(read_json(path, text), path)
    except InputError:
        if names_a_trace(top):
            raise InputError(f"{path} is a trace of requests, not expert loads. Give it to --trace.") from None
        raise


def _check_json_shape(text: str, path: Path) -> None:
    """By its brackets and commas, since parsed JSON takes ten times the memory of its text."""
    if start := re.search(r'(\A|"logical_count"\s*:)\s*(\[\s*)?(?P<window>\[\s*)(?P<layer>\[)(?!\s*\[)', text):
        window_end = re.compile(r"\]\s*\]").search(text, start.end())
        layers = text.count("[", start.start("layer"), window_end.start() if window_end else None)
        experts = text.count(",", start.end(), text.find("]", start.end())) + 1
        check_shape([max(1, text.count("[") // (layers + 1)), layers, experts], path)


def _logical_count(document: Any, path: Path) -> Any:
    if not isinstance(document, dict):
        return document
    document = fold_keys(document, path, ["logical_count"])
    if "logical_count" in document:
        return document["logical_count"]
    if "records" in document:
        raise InputError(f"{path} counts one rank's slots. Record with --expert-distribution-recorder-mode stat.")
    if "physical_to_logical_map" in document:
        raise InputError(f"{path} is a placement, not loads. To start from it, give it to --from.")
    raise InputError(f"{path} has no key 'logical_count', only {list(document)!s:.80}. Put the counts under that key.")


def _read_npy(path: Path) -> NDArray[Any]:
    with opened(path) as file:
        return _load_npy(file, path)


def _load_npy(file: BinaryIO, path: Path) -> NDArray[Any]:
    """The header is checked before the counts are read."""
    try:
        major, _ = np.lib.format.read_magic(file)
        read_header = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
        shape, _, dtype = read_header(file)
        if dtype.kind not in "iuf":
            raise InputError(f"{path} holds {dtype!s:.40} values. Save the counts as one array of integers or floats.")
        check_shape(shape, path)
        file.seek(0)
        return np.load(file, allow_pickle=False)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # numpy's header parser raises several kinds
        raise InputError(f"{path} is not a whole .npy file ({error!s:.80}). Save it again with numpy.save.") from None


def _read_trtllm(folder: Path) -> NDArray[np.float64]:
    """Each iteration is a window, summed over ranks. Dense layers have no keys and stay zero."""
    ranks = {
        int(match[1]): path
        for path in folder.iterdir()
        if (match := re.fullmatch(r"rank(\d+)\.safetensors", path.name))
    }
    if not ranks:
        raise InputError(
            f"{folder} has no rank<N>.safetensors files. Name a file of loads, or TensorRT-LLM's statistics; "
            "the pickles of its older revisions are not read."
        )
    for missing in sorted(set(range(len(ranks))) - ranks.keys())[:1]:
        raise InputError(f"{folder} lacks rank{missing}.safetensors. Copy the files of all ranks into it.")
    meta = folder / "meta_info.json"
    experts = fold_keys(read_json(meta), meta).get("num_experts")
    if type(experts) is not int:
        raise InputError(f"{meta}: num_experts is {experts!r:.40}. Give the number of routed experts per layer.")

    totals: dict[tuple[int, int], NDArray[np.float64]] = {}
    for _, path in sorted(ranks.items()):
        for key, vector in _read_rank(path, experts).items():
            totals[key] = totals.get(key, 0) + vector
    window_of = {iteration: window for window, iteration in enumerate(sorted({iteration for iteration, _ in totals}))}
    shape = (len(window_of), 1 + max((layer for _, layer in totals), default=0), experts)
    check_shape(shape, folder)
    counts = np.zeros(shape)
    for (iteration, layer), vector in totals.items():
        counts[window_of[iteration], layer] = vector
    return counts


def _read_rank(path: Path, experts: int) -> dict[tuple[int, int], NDArray[np.float64]]:
    import safetensors.numpy

    data = read_bytes(path)
    try:
        tensors = safetensors.numpy.load(data)
    except (safetensors.SafetensorError, KeyError) as error:
        raise InputError(f"{path} is not a whole safetensors file of counts ({error!s:.80}). Copy it again.") from None
    vectors = {}
    for key, vector in sorted(tensors.items()):
        if not (match := re.fullmatch(r"(\d{1,18})_(\d{1,18})", key)):
            raise InputError(
                f"{path}: the key {key!r:.40} is not <iteration>_<layer>. Is it TensorRT-LLM's statistics?"
            )
        if vector.shape != (experts,):
            raise InputError(
                f"{path}: {key} has shape {list(vector.shape)}, but meta_info.json says {experts} experts. "
                "Record with the load balancer off, so that experts are counted rather than slots."
            )
        for expert in np.flatnonzero(~(vector >= 0))[:1]:
            raise InputError(
                f"{path}: in {key}, the count of expert {expert} is {vector[expert]}. A count is 0 or more."
            )
        vectors[int(match[1]), int(match[2])] = vector.astype(np.float64)
    return vectors
