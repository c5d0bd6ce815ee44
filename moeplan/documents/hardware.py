"""Finds the GPU that a user names: a preset, or a hardware file."""

import json
import warnings
from pathlib import Path
from typing import Any

from costmodel import catalog
from costmodel.errors import InputError, InputWarning, unknown
from costmodel.specs import NIC_LATENCY_US, Gpu
from moeplan.documents.versions import check_version
from moeplan.files.keys import fold, fold_keys
from moeplan.files.syntax import read_toml
from moeplan.files.text import named_path

_KEYS = (*Gpu.model_fields, "format_version", "base")


def resolve_gpu(text: str) -> Gpu:
    """A preset wins over a file of the same name; `./name` means the file."""
    text = text.strip()
    if catalog.find("gpus", text):
        return catalog.gpu(text)
    if path := named_path(text):
        return read_gpu(path)
    raise InputError(f"{unknown('GPU', text, catalog.names('gpus'))} Or give a hardware file, such as mine.toml.")


def read_gpu(path: Path) -> Gpu:
    fields = fold_keys(read_toml(path), path, _KEYS)
    for key, value in fields.items():
        if isinstance(value, dict):
            raise InputError(f"{path}: a hardware file has no sections. Remove the line [{key}].")
        if key not in _KEYS:
            raise InputError(f"{path}: {unknown('key', key, _KEYS)}")
        if isinstance(value, bool) and key != "link_is_mesh":
            raise InputError(f"{path}: {key} cannot be {str(value).lower()}. Give it a value, or remove it.")

    check_version(fields.pop("format_version", 1), path)
    base: dict[str, Any] = {}
    if "base" in fields:
        base = catalog.gpu(_choose(fields.pop("base"), "base", catalog.names("gpus"), path)).model_dump()
    if "network" in fields:
        if "nic_latency_us" in fields:
            raise InputError(f"{path}: network and nic_latency_us both set the latency. Keep one.")
        fields["network"] = _choose(fields["network"], "network", [*NIC_LATENCY_US], path)
        fields["nic_latency_us"] = NIC_LATENCY_US[fields["network"]]
    if "kernels" in fields:
        fields["kernels"] = _choose(fields["kernels"], "kernels", catalog.names("kernels"), path)
    gpu = Gpu.parse(base | fields | {"name": fields.get("name") or path.stem}, str(path))
    if gpu.nic_gb_s >= gpu.link_gb_s:
        message = f"{path}: the NIC is as fast as the scale-up link. nic_gb_s is in gigabytes: 400 Gb/s is 50."
        warnings.warn(message, InputWarning, stacklevel=2)
    return gpu


def hardware_text(gpu: Gpu) -> str:
    """A file that `read_gpu` reads. The network's name sets its usual latency, so only one of the two is given."""
    is_usual = gpu.nic_latency_us == NIC_LATENCY_US[gpu.network]
    fields = gpu.model_dump(exclude={"nic_latency_us" if is_usual else "network"}, exclude_none=True)
    return "".join(f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in fields.items())


def _choose(value: object, key: str, valid: list[str], path: Path) -> str:
    for name in valid:
        if fold(name) == fold(str(value)):
            return name
    raise InputError(f"{path}: {unknown(key, str(value), valid)}")
