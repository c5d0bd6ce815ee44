"""Opens the JSON documents that moeplan wrote. A migration from an older format version belongs here."""

from pathlib import Path
from typing import Any

from costmodel.errors import InputError
from moeplan.files.text import fold_keys, read_json

FORMAT_VERSION = 1


def read_document(path: Path, usual_name: str, telltale: str) -> dict[str, Any]:
    """From the file, or from `usual_name` in a folder. Only this kind of document has the key `telltale`."""
    path = path / usual_name if path.is_dir() else path
    document = fold_keys(read_json(path), path)
    if (version := document.get("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise InputError(f"{path}: format_version is {version!r}; this moeplan reads {FORMAT_VERSION}. Upgrade it.")
    if telltale not in document:
        raise InputError(f"{path} has no {telltale!r}. Give a {usual_name} that moeplan wrote.")
    return document
