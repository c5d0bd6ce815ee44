"""Reads and writes the placement files of SGLang, TensorRT-LLM and vllm-ascend."""

import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from costmodel import catalog
from costmodel.arrays import Ints
from costmodel.calibration.profile import Profile
from costmodel.errors import InputError, InputWarning, unknown
from costmodel.limits import MAX_EXPERTS, MAX_LAYERS
from costmodel.specs import Model
from costmodel.system import System
from moeplan.documents.placement import Placement, parse_placement
from moeplan.documents.versions import json_by_rows
from moeplan.files.keys import fold_keys
from moeplan.files.loads.counts import Loads
from moeplan.files.output import settle
from moeplan.files.syntax import read_json, read_yaml
from moeplan.files.torch_file import read_torch

_MAP = "physical_to_logical_map"


class Running(NamedTuple):
    """A placement in any format, with as much of its topology as that format states."""

    slots: Ints  # [MoE layer, slot]
    gpus: int | None = None
    ours: Placement | None = None


def read_running(path: Path, loads: Loads) -> Running:
    """The rows of a placement file, ours or an engine's, that belong to the MoE layers of `loads`."""
    path = path / "placement.json" if path.is_dir() else path
    settle(path.parent)
    readers = {".pt": read_torch, ".yaml": read_yaml, ".yml": read_yaml}
    document = fold_keys(readers.get(path.suffix.lower(), read_json)(path), path, Placement.model_fields)
    if "format_version" in document:
        ours = parse_placement(document, path)
        return Running(
            _select(dict(zip(ours.layers, ours.physical_to_logical_map, strict=True)), loads, path), ours.gpus, ours
        )
    try:
        rows, gpus = _engine_rows(document, path)
    except (KeyError, IndexError, TypeError, AttributeError) as error:
        lack = f"it lacks {error}" if isinstance(error, KeyError) else "a list or an object is not where it should be"
        raise InputError(f"{path} is not a whole placement: {lack}. Export it from the engine again.") from None
    return Running(_select(rows, loads, path), gpus)


def _engine_rows(document: dict[str, Any], path: Path) -> tuple[dict[int, Any], int | None]:
    """The rows by their index in the file, and the number of GPUs where the format has it."""
    if _MAP in document:
        return dict(enumerate(document[_MAP])), None
    if "initial_global_assignments" in document:
        rows = document["initial_global_assignments"]
        for key in rows:
            if not re.fullmatch(r"[0-9]{1,9}", str(key)):
                raise InputError(f"{path}: the key {key!r:.40} is not a layer. Use the layers' numbers as keys.")
        return {int(key): row for key, row in rows.items()}, None
    if "target" in document:
        gpus = document["ep_size"]
        if not _is_index(gpus):
            raise InputError(f"{path}: ep_size is {gpus!r:.40}. Give the number of GPUs.")
        return dict(enumerate(fold_keys(document["target"], path)[_MAP])), int(gpus)
    if "layer_list" in document:
        layers = [fold_keys(layer, path)["device_list"] for layer in document["layer_list"]]
        held = [[fold_keys(device, path)["device_expert"] for device in devices] for devices in layers]
        if len({len(experts) for devices in held for experts in devices}) > 1:
            raise InputError(f"{path}: the devices hold different numbers of experts. Give all the same number.")
        return {row: [e for experts in devices for e in experts] for row, devices in enumerate(held)}, len(held[0])
    raise InputError(
        f"{path} is not a placement: its keys are {list(document)!s:.80}. "
        "Name one written by moeplan, or one for SGLang, TensorRT-LLM or vllm-ascend."
    )


def _select(rows: dict[int, Any], loads: Loads, path: Path) -> Ints:
    """The rows of the loads' MoE layers. A file's rows count those alone, or are indexed like the loads' layers."""
    # Where the loads show no dense layer, spare rows could be dense layers before them or draft layers after them.
    indexed = loads.total_layers > len(loads.layers) or loads.model is not None
    drafts = loads.model.mtp_layers if loads.model else MAX_LAYERS
    if len(rows) == len(loads.layers):
        chosen = sorted(rows)
        if indexed and chosen not in (loads.layers, list(range(len(rows)))):
            raise InputError(
                f"{path} is for layers {chosen!s:.40}, but the loads' MoE layers are {loads.layers!s:.40}. "
                "Check that both files are of one model."
            )
    elif indexed and rows.keys() >= set(loads.layers) and max(rows) < loads.total_layers + drafts:
        chosen = loads.layers
    else:
        raise InputError(
            f"{path} has {len(rows)} layers, but the loads have {len(loads.layers)} MoE layers. "
            "Give --model to say which layers are dense, and check that both files are of that model."
        )
    width = None
    for layer in chosen:
        row = rows[layer].tolist() if isinstance(rows[layer], np.ndarray) else rows[layer]
        if isinstance(row, list) and not width:
            width = len(row)
        if not isinstance(row, list) or len(row) != width:
            raise InputError(
                f"{path}: layer {layer} is not a list as long as the first. Give one expert for each slot."
            )
        for slot, expert in enumerate(row):
            if not _is_index(expert):
                raise InputError(
                    f"{path}: slot {slot} of layer {layer} holds {expert!r:.40}. Give an expert's number, unquoted."
                )
    return np.array([rows[layer] for layer in chosen], dtype=np.int64)


def _is_index(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < MAX_EXPERTS and value % 1 == 0


def check_engine_takes(format: str, loads: Loads) -> None:
    """Refuses a model whose placement the engine never loads rightly. Loads that only look like one get a warning."""
    if not catalog.find("engines", format):
        return
    engine = catalog.engine(format)
    if loads.model:
        models = [loads.model]
    else:
        presets = map(catalog.model, catalog.names("models"))
        models = [model for model in presets if (model.moe_layers, model.experts) == loads.counts.shape[1:]]
    for model in models:
        by_case = System(model, catalog.gpu("h200"), engine, "decode", Profile()).support_by_case
        faults = [support.no_placement for support in by_case.distinct]
        if not all(faults):
            continue
        if loads.model:
            raise InputError(f"{engine.name} {faults[0]}. Drop --format.")
        message = f"these loads look like {model.name}'s. If so, do not use the file: {engine.name} {faults[0]}."
        warnings.warn(message, InputWarning, stacklevel=2)


def engine_placement(placement: Placement, format: str, model: Model | None, draft_layers: int = 0) -> tuple[str, str]:
    """The name and text of the file that an engine loads.

    The model says which layers are dense; without one, the placement's own `layers` do. `draft_layers` is how many
    MTP layers the engine will build. No loads are known for dense and draft layers, so they hold the experts in order.
    """
    if format not in FORMATS:
        raise unknown("placement format", format, FORMATS)
    if placement.loads == "synthetic":
        raise InputError(
            "this placement was made from synthetic loads, and would unbalance a real cluster. "
            "Record the engine's expert loads and plan again with them."
        )
    if not 0 <= draft_layers <= MAX_LAYERS:
        raise InputError(f"{draft_layers:,} draft layers are out of range. Give 0 to {MAX_LAYERS:,}.")
    if model is not None:
        if (len(placement.layers), placement.num_experts) != (model.moe_layers, model.experts):
            raise InputError(
                f"the placement has {len(placement.layers)} MoE layers of {placement.num_experts} experts, "
                f"but {model.name} has {model.moe_layers} of {model.experts}. Check --model."
            )
        placement = placement.replace(layers=model.moe_layer_ids, total_layers=model.layers)
    suffix, write = FORMATS[format]
    return f"placement.{format}{suffix}", write(placement, draft_layers)


def _in_order(placement: Placement) -> list[int]:
    return [slot % placement.num_experts for slot in range(placement.num_experts + placement.redundant)]


def _by_layer(placement: Placement) -> tuple[dict[int, list[int]], int]:
    """The rows by decoder layer, and the number of decoder layers."""
    rows = dict(zip(placement.layers, placement.physical_to_logical_map, strict=True))
    return rows, placement.total_layers or placement.layers[-1] + 1


def _sglang(placement: Placement, _draft_layers: int) -> str:
    """A row for every decoder layer, and no other key. SGLang places draft layers itself."""
    rows, total = _by_layer(placement)
    return json_by_rows({_MAP: [rows.get(layer) or _in_order(placement) for layer in range(total)]})


def _trtllm(placement: Placement, draft_layers: int) -> str:
    import yaml

    rows, total = _by_layer(placement)
    rows |= {total + draft: _in_order(placement) for draft in range(draft_layers)}
    slots = placement.num_experts + placement.redundant
    document = {"num_slots": slots, "layer_updates_per_iter": 0, "initial_global_assignments": rows}
    return yaml.safe_dump(document, default_flow_style=None, sort_keys=False, width=2**30)


def _ascend(placement: Placement, draft_layers: int) -> str:
    sizes = {"num_logical_experts": placement.num_experts, "num_redundant_experts": placement.redundant}
    document = {"version": 1, "ep_size": placement.gpus, "target": sizes | {_MAP: placement.physical_to_logical_map}}
    if draft_layers:
        document["draft"] = sizes | {_MAP: [_in_order(placement)] * draft_layers}
    return json_by_rows(document)


def _ascend_legacy(placement: Placement, draft_layers: int) -> str:
    """The engine places one draft layer itself; more need rows."""
    rows = placement.physical_to_logical_map + [_in_order(placement)] * max(0, draft_layers - 1)
    layers = [
        {
            "layer_id": layer,
            "device_count": placement.gpus,
            "device_list": [{"device_id": gpu, "device_expert": experts} for gpu, experts in enumerate(held)],
        }
        for layer, held in enumerate(np.reshape(rows, (len(rows), placement.gpus, -1)).tolist())
    ]
    return json_by_rows({"moe_layer_count": len(layers), "layer_list": layers})


FORMATS: dict[str, tuple[str, Callable[[Placement, int], str]]] = {
    "sglang": (".json", _sglang),
    "trtllm": (".yaml", _trtllm),
    "vllm-ascend": (".json", _ascend),
    "vllm-ascend-legacy": (".json", _ascend_legacy),
}
