"""Reads JSON objects that other programs wrote, keeping the keys that moeplan needs."""

from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

from pydantic import ConfigDict

from costmodel.specs import Spec
from moeplan.files.text import fold_keys, read_json_lines


class Record(Spec):
    model_config = ConfigDict(extra="ignore")


R = TypeVar("R", bound=Record)


def read_records(kind: type[R], path: Path, content: str | None = None) -> Iterator[tuple[str, R]]:
    """Each object of the file, with its file and line. Null and blank text count as absent."""
    known = kind.model_fields.keys()
    for place, raw in read_json_lines(path, content):
        fields = raw if raw.keys() <= known else fold_keys(raw, place, known)
        yield place, kind.parse({key: value for key, value in fields.items() if value not in (None, "")}, place)
