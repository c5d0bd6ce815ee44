"""What an array of loads holds: counts by expert, counts by rank and local expert, or each token's expert ids."""

import math
from typing import Literal, NamedTuple

import numpy as np

from costmodel import catalog
from costmodel.arrays import Floats
from costmodel.errors import InputError, warn
from costmodel.limits import MAX_EXPERTS
from costmodel.specs import Model
from moeplan.files.loads.counts import fits_layers

ReadAs = Literal["by-expert", "by-rank", "expert-ids", "numbered-rows"]
_MOST_TOP_K = 16
_FEWEST_LAYERS = 4
_REPEATS_BY_CHANCE = 10  # if counts would repeat within a row this often, and no value does, they are ids
_MIN_CORRELATION = 0.3  # two recordings of the same experts correlate more than this; those of other experts, near 0


class Known(NamedTuple):
    """What the user said, which settles a shape that can be read in two ways."""

    model: Model | None = None
    read_as: ReadAs | None = None
    gpus: int | None = None


def two_readings(where: object, readings: dict[ReadAs, str]) -> InputError:
    both = ", or ".join(f"{what} (--read-as {option})" for option, what in readings.items())
    return InputError(f"{where} can be read in two ways: {both}. Give --read-as, or --model.")


def by_expert(array: Floats, known: Known, where: object) -> Floats:
    """Checked numbers as counts by expert: [layer, expert] or [window, layer, expert]."""
    if holds_ids(array, known, where):
        return counted_ids(array, known, where)
    if array.ndim == 4:
        return ranks_joined(array, known, where)
    if array.ndim == 3 and _is_by_rank(array, known, where):
        return array.reshape(len(array), -1)
    return array


def holds_ids(array: Floats, known: Known, where: object) -> bool:
    """Whether it is [token, layer, top k]. A token's experts differ, but in a dense layer all are 0."""
    if known.read_as not in (None, "expert-ids"):
        return False
    top_k = array.shape[-1]
    experts = int(array.max()) + 1
    may_be_ids = array.ndim == 3 and top_k <= _MOST_TOP_K and experts <= MAX_EXPERTS and not (array % 1).any()
    routed = array[array.any(axis=-1)] if may_be_ids else array
    if not (may_be_ids and np.diff(np.sort(routed)).all()):
        if known.read_as:
            raise InputError(f"{where} is not [token, layer, top k] with other experts at each pick. Drop --read-as.")
        return False
    if known.model:
        return (
            top_k == known.model.top_k and experts <= known.model.experts and fits_layers(array.shape[1], known.model)
        )
    if known.read_as:
        return True
    if routed.size < 2 * experts or len(np.unique(routed)) <= max(top_k, experts / 2):
        return False
    if top_k == 1 or len(routed) * math.comb(top_k, 2) / experts >= _REPEATS_BY_CHANCE:
        return True
    tokens = f"the {top_k} expert ids of {len(array):,} tokens in {array.shape[1]} layers"
    raise two_readings(where, {"by-expert": _as_windows(array), "expert-ids": tokens})


def counted_ids(ids: Floats, known: Known, where: object) -> Floats:
    """Counts the tokens that each expert gets: [token, layer, top k] -> [layer, expert]."""
    experts = max(int(ids.max()) + 1, known.model.experts if known.model else 0)
    counts = np.array([np.bincount(layer.astype(int).ravel(), minlength=experts) for layer in ids.swapaxes(0, 1)])
    if ids.shape[2] > 1:
        counts[:, 0] -= (~ids.any(axis=2)).sum(axis=0) * ids.shape[2]  # tokens that were not routed
    else:
        counts[~ids.any(axis=(0, 2))] = 0
    assumed = "" if known.model else f" The highest is {experts - 1}, so {experts} experts are assumed; --model says."
    warn(f"{where}: counted the expert ids of {len(ids):,} tokens.{assumed}")
    return counts.astype(float)


def _is_by_rank(array: Floats, known: Known, where: object) -> bool:
    """Whether it is [layer, rank, local expert], rather than [window, layer, expert]."""
    layers, ranks, local = array.shape
    if known.read_as:
        return known.read_as == "by-rank"
    if known.model:
        return local < known.model.experts <= ranks * local and fits_layers(layers, known.model)
    # Every token passes every layer, so the layers of a window have the same total.
    if layers < _FEWEST_LAYERS or ranks == 1 or _equal_totals(array) or _windows_correlate(array):
        return False
    if _equal_totals(array.reshape(1, layers, -1)) or _points_to_ranks(layers, ranks, local, known):
        raise two_readings(where, {"by-expert": _as_windows(array), "by-rank": _as_ranks(layers, ranks, local)})
    return False


def ranks_joined(array: Floats, known: Known, where: object, has_header: bool = False) -> Floats:
    """[window, layer, rank, expert] -> [window, layer, expert]. Each rank counts all experts, or only its own."""
    windows, layers, ranks, local = array.shape
    if known.read_as in ("by-rank", "by-expert"):
        is_local = known.read_as == "by-rank"
    elif known.model:
        is_local = local < known.model.experts <= ranks * local
    elif has_header and (
        _windows_correlate(array.sum(0).swapaxes(0, 1)) or not _points_to_ranks(layers, ranks, local, known)
    ):
        is_local = False
        warn(f"{where}: the ranks' counts are added up. If each numbers its own experts, give --read-as by-rank.")
    else:
        added = f"{layers} layers of {local} experts, which each of {ranks} ranks counts"
        raise two_readings(where, {"by-expert": added, "by-rank": _as_ranks(layers, ranks, local)})
    return array.reshape(windows, layers, -1) if is_local else array.sum(axis=2)


def _points_to_ranks(layers: int, ranks: int, local: int, known: Known) -> bool:
    presets = map(catalog.model, catalog.names("models"))
    is_a_preset = any(model.experts == ranks * local and fits_layers(layers, model) for model in presets)
    return ranks > 1 and (ranks == known.gpus or is_a_preset)


def _equal_totals(counts: Floats) -> bool:
    """Whether in each window, all layers that have tokens have the same number."""
    totals = counts.sum(axis=2)
    return bool((np.isclose(totals, totals.max(axis=1, keepdims=True), rtol=1e-4) | (totals == 0)).all())


def _windows_correlate(counts: Floats) -> bool:
    """Whether the same experts are busy in each window as in the one before: [window, layer, expert]."""
    excess = counts - counts.mean(axis=2, keepdims=True)
    excess /= np.maximum(np.sqrt((excess**2).mean(axis=2, keepdims=True)), 1e-30)
    return len(counts) < 2 or bool((excess[1:] * excess[:-1]).mean() > _MIN_CORRELATION)


def _as_windows(array: Floats) -> str:
    return f"{array.shape[0]:,} windows of {array.shape[1]} layers of {array.shape[2]} experts"


def _as_ranks(layers: int, ranks: int, local: int) -> str:
    return f"{layers} layers of {ranks * local} experts, {local} on each of {ranks} ranks"
