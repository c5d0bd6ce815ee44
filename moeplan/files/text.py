"""Opens users' files, as bytes or as text."""

import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from costmodel.errors import InputError
from costmodel.limits import MAX_FILE_BYTES

_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be", "cp1252"]


def named_path(text: str) -> Path | None:
    """The path that an option names, or None if no such file exists and the text does not look like a path."""
    if not (os.path.lexists(text) or re.search(r"[/\\]|\.(json|toml)$", text, re.IGNORECASE)):
        return None
    return Path(text).expanduser() if text.startswith("~/") else Path(text)


def read_text(path: Path) -> str:
    """A file's text, with plain newlines and without a Markdown fence around it."""
    import chardet

    data = read_bytes(path)
    encoding = chardet.detect(data, include_encodings=_ENCODINGS, max_bytes=MAX_FILE_BYTES)["encoding"]
    text = data.decode(encoding, errors="replace") if encoding else None
    if text is None or "\0" in text:
        raise InputError(f"{path} is not text, or is damaged. Save a workbook's sheet as CSV, and unpack an archive.")
    text = re.sub(r"\r\r?\n|\r", "\n", text).replace("\ufeff", "")
    if fenced := re.fullmatch(r"\s*```\w*(\n.*)```\s*", text, re.DOTALL):
        text = fenced[1]
    if not text or text.isspace():
        raise InputError(f"{path} is empty.")
    return text


def read_bytes(path: Path) -> bytes:
    with opened(path) as file:
        data = io.BytesIO()
        while data.tell() <= MAX_FILE_BYTES and (piece := file.read(2**20)):  # a pipe does not tell its size
            data.write(piece)
    _check_file_size(data.tell(), path)
    return data.getvalue()


@contextmanager
def opened(path: Path) -> Iterator[BinaryIO]:
    try:
        if path.is_dir():
            raise InputError(f"{path} is a folder. Name the file to read.")
        _check_file_size(path.stat().st_size, path)
        with path.open("rb") as file:
            yield file
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Check the path.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path and its permissions.") from None


def _check_file_size(size: int, path: Path) -> None:
    if size > MAX_FILE_BYTES:
        raise InputError(f"{path} is past the limit of {MAX_FILE_BYTES / 2**20:,.0f} MiB. Use a part of it.")


@contextmanager
def within_memory(path: object) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise InputError(f"{path} does not fit in the memory that is left. Use a part of it.") from None
