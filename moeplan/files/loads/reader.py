"""Opens files of loads: SGLang's .pt and JSON, TensorRT-LLM's statistics, vLLM's completions, .npy and CSV."""

import base64
import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from costmodel.arrays import Floats
from costmodel.errors import InputError
from moeplan.files.keys import fold_keys
from moeplan.files.loads.counts import Loads, as_counts, check_shape, check_size, moe_loads
from moeplan.files.loads.shapes import Known, by_expert, counted_ids, holds_ids
from moeplan.files.loads.trtllm import read_statistics
from moeplan.files.syntax import json_objects, read_json
from moeplan.files.text import opened, read_text, within_memory
from moeplan.files.torch_file import read_torch
from moeplan.files.traces.schemas import names_a_trace


def read_loads(paths: Sequence[Path], known: Known) -> Loads:
    """The windows of all files together. Files of expert ids make one window, since each may hold a single request."""
    if not paths:
        raise InputError("no loads were given. Name a .pt, .json, .npy or .csv file, or a TensorRT-LLM folder.")
    sources, ids = [], []
    total = 0
    with within_memory(", ".join(map(str, paths))):
        for path in paths:
            value, file_known = _read(path, known)
            array = as_counts(value, path)
            total += array.size
            check_size(total, path)
            if holds_ids(array, file_known, path):
                ids.append((path, array))
            else:
                sources.append((path, by_expert(array, file_known, path)))
        if ids:
            name = ids[0][0]
            sources.append((name, counted_ids(_joined([array for _, array in ids], name), known, name)))
        return moe_loads(sources, known.model)


def _read(path: Path, known: Known) -> tuple[Any, Known]:
    """The file's numbers, and `known` with what the file itself says about their shape."""
    if path.is_dir():
        return read_statistics(path), known._replace(read_as="by-expert")
    match path.suffix.lower():
        case ".npy":
            with opened(path) as file:
                return _load_npy(file, path), known
        case ".pt" | ".pth":
            return _logical_count(read_torch(path), path, known)
        case ".safetensors":
            raise InputError(f"{path} holds one rank's counts. Name its folder, {path.parent}, to add up all ranks.")
        case ".npz" | ".pkl":
            raise InputError(f"{path}: {path.suffix} files are not read. Save the counts with numpy.save, as .npy.")
    text = read_text(path)
    if names_a_trace(text[:5000]):
        raise InputError(f"{path} is a trace of requests, not expert loads. Give it to --trace.")
    if path.suffix.lower() != ".json" and not re.match(r"\s*(\{|\[\s*[\[{])", text):
        from moeplan.files.loads.table import read_load_table

        return read_load_table(text, path, known), known._replace(read_as="by-expert")
    if '"routed_experts"' in text:
        return _routed_experts(text, path), known._replace(read_as="expert-ids")
    _check_json_shape(text, path)
    return _logical_count(read_json(path, text), path, known)


def _routed_experts(text: str, path: Path) -> Floats:
    """The expert ids in vLLM's completions, each of whose choices has them as a .npy in base64."""
    arrays = []
    for place, completion in json_objects(text, path):
        try:
            encoded = [choice["routed_experts"] for choice in completion.get("choices", [completion])]
            files = [io.BytesIO(base64.b64decode(npy)) for npy in encoded if npy]
        except (TypeError, KeyError, ValueError):
            raise InputError(f"{place}: a choice has no routed_experts in base64. Keep whole completions.") from None
        arrays += [_load_npy(file, place) for file in files]
    if not arrays:
        raise InputError(f"{path}: no completion has expert ids. Start vLLM with --enable-return-routed-experts.")
    return _joined(arrays, path)


def _joined(ids: Sequence[NDArray[Any]], where: object) -> NDArray[Any]:
    if len({array.shape[1:] for array in ids}) > 1:
        raise InputError(f"{where}: the expert ids differ in their layers or top k. Give those of one model.")
    return np.concatenate(ids)


def _check_json_shape(text: str, path: Path) -> None:
    """Checks the shape by counting brackets and commas, since parsed JSON takes ten times the memory of its text."""
    start = re.search(r'(\A|"logical_count"\s*:)\s*(\[\s*)?(?P<window>\[\s*)(?P<layer>\[)(?!\s*\[)', text)
    if start:
        window_end = re.compile(r"\]\s*\]").search(text, start.end())
        layers = text.count("[", start.start("layer"), window_end.start() if window_end else None)
        experts = text.count(",", start.end(), text.find("]", start.end())) + 1
        check_shape([max(1, text.count("[") // (layers + 1)), layers, experts], path)


def _logical_count(document: Any, path: Path, known: Known) -> tuple[Any, Known]:
    if not isinstance(document, dict):
        return document, known
    document = fold_keys(document, path, ["logical_count"])
    if "logical_count" in document:
        return document["logical_count"], known._replace(read_as=known.read_as or "by-expert")
    if "records" in document:
        raise InputError(f"{path} counts one rank's slots. Record with --expert-distribution-recorder-mode stat.")
    if "physical_to_logical_map" in document:
        raise InputError(f"{path} is a placement, not loads. To start from it, give it to --from.")
    raise InputError(f"{path} has no key 'logical_count', only {list(document)!s:.80}. Put the counts under that key.")


def _load_npy(file: BinaryIO, path: object) -> NDArray[Any]:
    """Loads a .npy file. Its header is checked before the counts are read."""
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
