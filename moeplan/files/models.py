"""Finds the model that a user names: a preset, a config.json or its folder, or a Hugging Face id."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from costmodel import catalog
from costmodel.errors import InputError, unknown
from costmodel.specs import Model
from costmodel.specs.hf.config import model_from_config
from moeplan.files.keys import fold_keys
from moeplan.files.syntax import read_json
from moeplan.files.text import named_path

CONFIG = "config.json"
MISTRAL_CONFIG = "params.json"
QUANT_CONFIG = "hf_quant_config.json"
AS_READ = "moeplan_model"  # the key of a model as a plan holds it, which `tune` writes for a table of points
_OLDER_QUANT_CONFIGS = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
_TIMEOUT_S = 5
_HF_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_SECTIONS = re.compile(
    r"(?!layer_|extra_).*_config|quantization|config_groups|weights?|input_(activations|tensors)|kv_cache_scheme"
    r"|moe|vision_encoder"
)


def resolve_model(text: str) -> Model:
    """A preset wins over a folder of the same name; `./name` means the folder."""
    text = text.strip()
    if catalog.find("models", text):
        return catalog.model(text)
    if _HF_ID.fullmatch(text) and not text.lower().endswith(".json") and not os.path.lexists(text):
        return _download(text)
    if path := named_path(text):
        return read_model(path)
    error = unknown("model", text, catalog.names("models"))
    raise InputError(f"{error} Or give a config.json, its folder, or a Hugging Face id such as owner/name.")


def read_model(path: Path) -> Model:
    """The model in a config.json or its folder, named after the folder."""
    config = next((path / name for name in (CONFIG, MISTRAL_CONFIG) if os.path.lexists(path / name)), path)
    document = _read(config)
    if AS_READ in document:
        return Model.parse(document[AS_READ], str(config))
    for filename, method in _OLDER_QUANT_CONFIGS.items():
        older = config.with_name(filename)
        if older.exists() and not document.get("quantization_config"):
            document["quantization_config"] = {"quant_method": method} | _read(older)
    quant = config.with_name(QUANT_CONFIG)
    name = config.parent.resolve().name or config.stem
    return model_from_config(document, name, _read(quant) if quant.exists() else None, str(config))


def _read(path: Path) -> dict[str, Any]:
    return _fold_sections(read_json(path), path)


def _fold_sections(table: Any, path: Path, all_are_sections: bool = False) -> dict[str, Any]:
    """Puts keys in lower case, except where they are the names of modules."""
    return {
        key: _fold_sections(value, path, key == "config_groups")
        if isinstance(value, dict) and (all_are_sections or _SECTIONS.fullmatch(key))
        else value
        for key, value in fold_keys(table, path).items()
    }


def _download(hf_id: str) -> Model:
    config = _fetch(hf_id, CONFIG) or _fetch(hf_id, MISTRAL_CONFIG)
    if config is None:
        raise InputError(f"{hf_id} on Hugging Face has no {CONFIG}. Name the repository of the original checkpoint.")
    quant = _fetch(hf_id, QUANT_CONFIG)
    model = model_from_config(_read(config), hf_id.partition("/")[2], _read(quant) if quant else None, hf_id)
    return model.replace(hf_ids=(hf_id,))


def _fetch(hf_id: str, filename: str) -> Path | None:
    """The file, or None if the repository is known to lack it. Without a network, it comes from the cache."""
    import huggingface_hub as hub
    from huggingface_hub import errors

    try:
        if not _exists(hf_id, filename):
            return None
        return Path(hub.hf_hub_download(hf_id, filename, etag_timeout=_TIMEOUT_S))
    except errors.GatedRepoError:
        why = "the repository is gated; accept its terms and set HF_TOKEN"
    except errors.RepositoryNotFoundError:
        why = "Hugging Face has no such public repository (a private one needs HF_TOKEN)"
    except Exception as error:  # the transport's errors differ between releases of huggingface_hub
        with suppress(errors.HFValidationError):
            if (cached := hub.try_to_load_from_cache(hf_id, filename)) is not None:
                return Path(cached) if isinstance(cached, str) else None
        why = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
    raise InputError(
        f"{hf_id!r} is no preset or local path, and its {filename} could not be downloaded: {why}. "
        f"Give a local config.json, or a preset: {', '.join(catalog.names('models'))}."
    )


def _exists(hf_id: str, filename: str) -> bool:
    """Makes one request with a short timeout. Without a network, a download would retry for a minute."""
    import huggingface_hub as hub
    from huggingface_hub import errors

    try:
        hub.get_hf_file_metadata(hub.hf_hub_url(hf_id, filename), timeout=_TIMEOUT_S)
    except errors.HfHubHTTPError as error:
        if isinstance(error, errors.RepositoryNotFoundError) or error.response.status_code != 404:
            raise
        with suppress(OSError, errors.EntryNotFoundError):
            hub.hf_hub_download(hf_id, filename)  # makes the cache remember the absence, for runs offline
        return False
    return True
