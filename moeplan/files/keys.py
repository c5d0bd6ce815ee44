"""Compares the names of keys and columns, and blanks, however they are spelled."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from costmodel.errors import InputError

BLANKS = ("na", "n/a", "#n/a", "nan", "null", "none", "-", "–", "—")  # ways to write a missing value


@lru_cache(maxsize=1024)
def fold(name: str) -> str:
    """A name without its letter case, spacing and punctuation: `Request tokens` equals `requestTokens`."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name)).lower()


def fold_keys(table: Any, where: object, known: Iterable[str] = ()) -> dict[str, Any]:
    """The top level of `table`, each key spelled as in `known`, or else in lower case with underscores."""
    if not isinstance(table, Mapping):
        raise InputError(f"{where}: expected keys with values, found {table!r:.40}.")
    spellings = {fold(name): name for name in known}
    folded = {}
    for key, value in table.items():
        name = spellings.get(fold(str(key))) or re.sub(r"[\s-]+|(?<=[a-z])(?=[A-Z])", "_", str(key).strip()).lower()
        if name in folded:
            raise repeated_key(name, where)
        folded[name] = value
    return folded


def repeated_key(key: str, where: object) -> InputError:
    return InputError(f"{where}: the key {key!r} appears twice. Keep one.")
