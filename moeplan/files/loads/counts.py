"""Checks token counts, wherever they came from, and matches their rows to a model's MoE layers."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from costmodel.arrays import Floats
from costmodel.errors import InputError, InputWarning
from costmodel.limits import MAX_EXPERTS, MAX_FILE_BYTES, MAX_LAYERS
from costmodel.specs import Model

MAX_COUNTS = MAX_FILE_BYTES // 8
_MAX_COUNT = 1e30  # sums of these stay finite
_AXES = ("item", "window", "layer", "expert")
_SHAPES = "Loads are [layer, expert], [window, layer, expert], [layer, rank, local expert] or [token, layer, top k]."


@dataclass(frozen=True)
class Loads:
    counts: Floats  # [window, MoE layer, expert]
    layers: list[int]  # each MoE layer's index in the model, or else in the input
    total_layers: int  # dense ones included
    model: Model | None = None  # the one that the shape was checked against


def check_size(counts: int, where: object) -> None:
    if counts > MAX_COUNTS:
        raise InputError(f"{where}: {counts:,} counts are past the limit of {MAX_COUNTS:,}. Add up some windows.")


def check_shape(shape: Sequence[int], where: object) -> None:
    if len(shape) not in (2, 3, 4) or min(shape) < 1:
        raise InputError(f"{where}: the counts have shape {list(shape)}. {_SHAPES}")
    for size, limit, name in (shape[-2], MAX_LAYERS, "layers"), (shape[-1], MAX_EXPERTS, "experts"):
        if size > limit:
            raise InputError(f"{where}: {size:,} {name} are past the limit of {limit:,}. {_SHAPES}")
    check_size(int(np.prod(shape, dtype=object)), where)


def as_counts(value: Any, where: object) -> Floats:
    """An array or nested lists as checked counts, in the same shape."""
    if isinstance(value, list | tuple):
        _check_lists(value, where)
    array = np.asarray(value)
    if array.dtype.kind not in "iuf" and not isinstance(value, list | tuple):
        raise InputError(f"{where}: expected an array of numbers, found {value!r:.40}. {_SHAPES}")
    check_shape(array.shape, where)
    is_bad = ~((array >= 0) & (array <= _MAX_COUNT))
    if is_bad.any():
        index = np.argwhere(is_bad)[0]
        raise _bad_count(array[tuple(index)], index.tolist(), where)
    return array.astype(np.float64, copy=False)


def _check_lists(value: Any, where: object) -> None:
    """Checks that every list is as long as the first at its depth, and that the innermost lists hold numbers."""
    shape: list[int] = []
    first = value
    while isinstance(first, list | tuple | np.ndarray) and len(shape) <= len(_AXES):
        shape.append(len(first))
        first = first[0] if len(first) else None
    check_shape(shape, where)
    axes = _AXES[-len(shape) :]

    def visit(item: Any, index: list[int]) -> None:
        depth = len(index)
        size = len(item) if isinstance(item, list | tuple | np.ndarray) else 0
        if size != shape[depth]:
            raise InputError(
                f"{where}: {_place(index, axes)} has {size} {axes[depth]}s where the first has {shape[depth]}. "
                "Give all the same number."
            )
        for position, child in enumerate(item):
            if depth + 1 < len(shape):
                visit(child, [*index, position])
            elif isinstance(child, bool) or not isinstance(child, int | float | np.integer | np.floating):
                raise _bad_count(repr(child), [*index, position], where)

    visit(value, [])


def _place(index: Sequence[int], axes: Sequence[str]) -> str:
    return ", ".join(f"{axis} {position}" for axis, position in zip(axes, index, strict=False))


def _bad_count(value: object, index: Sequence[int], where: object) -> InputError:
    return InputError(
        f"{where}: the count of {_place(index, _AXES[-len(index) :])} is {value!s:.40}. "
        "A count is a finite number, 0 or more, without quotes."
    )


def moe_loads(sources: Sequence[tuple[object, Floats]], model: Model | None) -> Loads:
    """The windows of all (name, counts) together, without dense layers and empty windows."""
    sources = [(where, counts.reshape(-1, *counts.shape[-2:])) for where, counts in sources]
    if model is not None:
        rows = [_model_rows(counts, model, where) for where, counts in sources]
        loads = Loads(np.concatenate(rows), model.moe_layer_ids, model.layers, model)
    elif len({counts.shape[1:] for _, counts in sources}) == 1:
        loads = _without_dense(np.concatenate([counts for _, counts in sources]))
    else:
        loads = _join([(where, _without_dense(counts)) for where, counts in sources])

    names = ", ".join(str(where) for where, _ in sources)
    used = loads.counts.sum(axis=2) > 0
    if not used.any():
        raise InputError(f"{names}: every count is 0. Record again while requests are running.")
    empty_rows = np.flatnonzero(~used.any(axis=0))
    if len(empty_rows):
        layer = loads.layers[empty_rows[0]]
        raise InputError(f"{names}: layer {layer} has no tokens, yet the model gives it experts. Check --model.")
    return replace(loads, counts=loads.counts[used.any(axis=1)])


def _without_dense(counts: Floats) -> Loads:
    layers = np.flatnonzero(counts.any(axis=(0, 2)))
    return Loads(counts[:, layers], layers.tolist(), counts.shape[1])


def _join(parts: Sequence[tuple[object, Loads]]) -> Loads:
    """Joins files with and without rows for dense layers. The one with most rows gives the layers' numbers."""
    name, longest = max(parts, key=lambda part: (bool(part[1].layers), part[1].total_layers))
    parts = [(where, loads) for where, loads in parts if loads.layers] or [(name, longest)]
    for where, loads in parts:
        same_layers = loads.layers == longest.layers or loads.total_layers == len(loads.layers)
        if loads.counts.shape[1:] != longest.counts.shape[1:] or not same_layers:
            raise InputError(f"{where} has {_size(loads)}, but {name} has {_size(longest)}. Give loads of one model.")
    return Loads(np.concatenate([loads.counts for _, loads in parts]), longest.layers, longest.total_layers)


def _size(loads: Loads) -> str:
    return f"{len(loads.layers)} MoE layers among {loads.total_layers}, of {loads.counts.shape[2]} experts"


def fits_layers(rows: int, model: Model) -> bool:
    """Whether the rows can be the model's MoE layers, or all its layers, perhaps followed by its draft layers."""
    return rows == model.moe_layers or model.moe_layer_ids[-1] < rows <= model.layers + model.mtp_layers


def _model_rows(counts: Floats, model: Model, where: object) -> Floats:
    _, rows, experts = counts.shape
    if experts != model.experts:
        raise InputError(
            f"{where} has {experts} experts per layer, but {model.name} has {model.experts}. "
            "Check --model, and that the recording counts experts rather than slots."
        )
    if rows == model.moe_layers:
        return counts
    if not fits_layers(rows, model):
        raise InputError(
            f"{where} has {rows} layers, but {model.name} has {model.moe_layers} MoE layers among {model.layers}. "
            "Give a row for each MoE layer or for each layer, or check --model."
        )
    for layer in model.dense_layer_ids:
        if layer < rows and counts[:, layer].any():
            raise InputError(f"{where}: layer {layer} has tokens, but it is dense in {model.name}. Check --model.")
    if counts[:, model.layers :].any():
        warnings.warn(f"{where}: the counts of the draft layers are left out.", InputWarning, stacklevel=2)
    return counts[:, model.moe_layer_ids]
