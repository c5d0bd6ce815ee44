"""Reads the folder of expert statistics that TensorRT-LLM writes."""

import re
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from costmodel.errors import InputError
from moeplan.files.keys import fold_keys
from moeplan.files.loads.counts import check_shape
from moeplan.files.syntax import read_json
from moeplan.files.text import read_bytes


def read_statistics(folder: Path) -> NDArray[np.float64]:
    """The counts of all ranks, added up, with a window for each iteration. Dense layers have no keys and stay zero."""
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
    if missing := set(range(len(ranks))) - ranks.keys():
        raise InputError(f"{folder} lacks rank{min(missing)}.safetensors. Copy the files of all ranks into it.")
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
        bad_experts = np.flatnonzero(~(vector >= 0))
        if len(bad_experts):
            expert = bad_experts[0]
            raise InputError(
                f"{path}: in {key}, the count of expert {expert} is {vector[expert]}. A count is 0 or more."
            )
        vectors[int(match[1]), int(match[2])] = vector.astype(np.float64)
    return vectors
