"""The documents in moeplan's own formats. migrations.py converts those of earlier releases."""

import json
from pathlib import Path
from typing import Any

from pydantic import PrivateAttr

from costmodel.errors import InputError
from costmodel.specs import Spec
from moeplan.files.keys import fold_keys
from moeplan.files.output import settle
from moeplan.files.syntax import read_json


class Document(Spec):
    """A command's result. It prints as one line, however much it holds."""

    _inputs: tuple[Path, ...] = PrivateAttr(())  # files that saving must not replace without keeping them

    def to_json(self) -> str:
        """What the command prints with --json."""
        return json_by_rows(self.model_dump(mode="json", by_alias=True))

    def _brief(self) -> str:
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self._brief()}>"

    __str__ = __repr__


def read_document(path: Path, usual_name: str, required_key: str, newest: int = 1) -> dict[str, Any]:
    """Reads the file, or `usual_name` in a folder. Only this kind of document has the key `required_key`."""
    path = path / usual_name if path.is_dir() else path
    settle(path.parent)
    document = fold_keys(read_json(path), path)
    version = check_version(document.get("format_version", 1), path, newest)
    if required_key not in document:
        raise InputError(f"{path} has no {required_key!r}. Give a {usual_name} that moeplan wrote.")
    return document | {"format_version": version}


def check_version(version: object, path: Path, newest: int = 1) -> int:
    for known in range(1, newest + 1):
        if version in (known, str(known)):
            return known
    raise InputError(f"{path}: format_version is {version!r:.20}, and the newest known is {newest}. Upgrade moeplan.")


def json_by_rows(document: Any, indent: str = "") -> str:
    """JSON with one line for each key, and for each row of a table."""
    inner = indent + "  "
    if isinstance(document, dict):
        lines = [f"{inner}{json.dumps(key)}: {json_by_rows(value, inner)}" for key, value in document.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}" + ("" if indent else "\n")
    if isinstance(document, list) and document and isinstance(document[0], list | dict):
        return "[\n" + ",\n".join(inner + json.dumps(row, separators=(",", ":")) for row in document) + f"\n{indent}]"
    return json.dumps(document, separators=(",", ":"))
