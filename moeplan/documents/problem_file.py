"""Reads problem files, and lays flags over them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from costmodel import catalog
from costmodel.errors import InputError, unknown
from moeplan.documents.migrations import current_plan
from moeplan.documents.problem import BUDGETS, LENGTHS, TRACE_OPTIONS, Problem
from moeplan.documents.units import parse_pins
from moeplan.documents.versions import read_document
from moeplan.files.keys import fold_keys
from moeplan.files.syntax import read_toml

_PATHS = ("trace", "loads", "prefill_loads", "calibration", "model", "gpu", "prefill_gpu")
# A flag also displaces the file's values that would contradict it.
_DISPLACES = {
    **dict.fromkeys(("gpus", "nodes"), (*BUDGETS, "headroom")),
    "demand": (*BUDGETS, "prefill_gpus"),
    "trace": LENGTHS,
    **dict.fromkeys(LENGTHS, ("trace", *TRACE_OPTIONS)),
}


def merged_options(
    config: Problem | str | Path | None, flags: Mapping[str, Any], needs_slo: bool = True
) -> dict[str, Any]:
    """The flags that were given, over the file's options. Pins are merged field by field."""
    given = {name: value for name, value in flags.items() if value is not None and value != ()}
    if isinstance(config, Problem):
        stored = {name: getattr(config, name) for name in config.model_fields_set}
    else:
        stored = _read(Path(config), "demand" in given) if config else {}
    displaced = {other for name in given for other in _DISPLACES.get(name, ())}
    options = {name: value for name, value in stored.items() if name not in displaced} | given
    if stored.get("pin") and "pin" in given:
        options["pin"] = parse_pins(stored["pin"]) | parse_pins(given["pin"])
    if needs_slo and "slo" not in options:
        raise InputError("--slo is missing. Give a speed per user (--slo 20tps), a time per token (50ms), or none.")
    return options


def config_files(config: Problem | str | Path | None) -> tuple[Path, ...]:
    """The file that `config` names, if any."""
    if not config or isinstance(config, Problem):
        return ()
    return (Path(config) / "plan.json" if Path(config).is_dir() else Path(config),)


def _read(path: Path, new_demand: bool) -> dict[str, Any]:
    if path.is_dir() or path.suffix.lower() == ".json":
        table = current_plan(read_document(path, "plan.json", "problem"))["problem"]
        if isinstance(table, dict) and table.get("headroom") == 0 and new_demand:
            del table["headroom"]  # no reason to fill another demand's fleet to the brim
    else:
        table = read_toml(path)
    options = fold_keys(table, path, Problem.model_fields)
    for name, value in options.items():
        if name not in Problem.model_fields:
            raise InputError(f"{path}: {unknown('key', name, Problem.model_fields)}")
        if name in _PATHS and isinstance(value, list):
            options[name] = [_relative_to_file(path, name, item) for item in value]
        elif name in _PATHS:
            options[name] = _relative_to_file(path, name, value)
    return options


def _relative_to_file(config: Path, name: str, value: Any) -> Any:
    """A relative path starts from the file's folder. A preset's name or a Hugging Face id stays as it is."""
    if not isinstance(value, str):
        return value
    path = config.parent / value
    if folder := {"model": "models", "gpu": "gpus", "prefill_gpu": "gpus"}.get(name):
        return str(path.absolute()) if path.exists() and not catalog.find(folder, value) else value
    return str(path)
