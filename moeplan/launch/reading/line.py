"""The flags of one server, from its command, its YAML and its environment, under the names of the engine's table."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal, NamedTuple

from costmodel.errors import InputError
from moeplan.launch.engines.flags import Flag, TrtllmFlag
from moeplan.launch.reading import unknown

Style = Literal["flag", "equals", "yaml", "env"]
_FLAG = re.compile(r"(--?[A-Za-z][\w.-]*)((?:[\ue000\ue001][^\ue002]*\ue002)*)(?:(=|\s+)(.*))?", re.DOTALL)
_SWITCH = re.compile(r"(no|enable|disable|is|trust|enforce)-|(headless|async-scheduling)$")
_SECRET = re.compile(r"(?i)key$|[-_.]token$|^token$|secret|passw|credential")
_URL_SECRETS = re.compile(r"(?<=://)\S*(?=@)|(?<=\?).+")
AS_BEFORE = "<as before>"
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "K": 2**10, "M": 2**20}


class Given(NamedTuple):
    spelled: str  # the flag, the variable, or the dotted path of a YAML key
    value: Any  # a flag's JSON is a dict
    style: Style
    in_full: str = ""  # the whole name of a flag that was cut short

    @property
    def key(self) -> str:
        return key_of(self.in_full or self.spelled)


def key_of(spelling: str) -> str:
    """A spelling's key, which is the same for `--max-num-seqs`, `max_num_seqs` and `maxNumSeqs`."""
    return re.sub(r"_|(?<=[a-z])(?=[A-Z])", "-", spelling.lstrip("-")).lower()


@cache
def keys_of(table: type[Flag]) -> dict[str, Flag]:
    return {key_of(spelling): flag for flag in table for spelling in flag.spellings}


@dataclass
class Line:
    table: type[Flag]
    module: str  # the program or Python module that starts the server
    where: str
    given: list[Given]  # the last one counts
    notes: list[str] = field(default_factory=list)

    def find(self, flag: Flag) -> Iterator[tuple[Given, list[str], Any]]:
        """Each place that sets it, with the keys that lead to it in that place's JSON, and the value."""
        keys = keys_of(self.table)
        for given in self.given:
            head = key_of(keys.get(given.key, given.key))
            if keys.get(given.key) is flag:
                yield given, [], given.value
            elif keys.get(given.key.removeprefix("no-")) is flag:
                yield given, [], False
            elif isinstance(given.value, dict):
                for path, value in leaves(given.value):
                    if keys.get(f"{head}.{key_of(path)}") is flag:
                        yield given, path.split("."), value

    def has(self, flag: Flag) -> bool:
        return self.raw(flag) is not None

    def raw(self, flag: Flag) -> Any:
        return next((value for _, _, value in reversed(list(self.find(flag)))), None)

    def name(self, flag: Flag) -> str:
        places = [".".join([given.spelled, *path]) for given, path, _ in self.find(flag)]
        return places[-1] if places else str(flag)

    def value(self, flag: Flag) -> Any:
        """The value of a flag that matters, which must therefore be known."""
        value = self.raw(flag)
        if isinstance(value, str) and not unknown.is_known(value):
            raise unknown.needed(self.name(flag), value, self.where)
        return value

    def text(self, flag: Flag) -> str:
        return str(self.value(flag) or "").lower()

    def switch(self, flag: Flag, default: bool = False) -> bool:
        value = self.value(flag)
        return default if value is None else str(value).lower() not in ("false", "0", "no", "off", "")

    def number(self, flag: Flag, default: int, least: int = 1) -> int:
        value = self.value(flag)
        if value is None:
            return default
        found = re.fullmatch(r"(-?[0-9]{1,15}(?:\.[0-9]+(?=[kmKM])|\.0)?)([kmKM]?)", str(value).strip())
        if not found or float(found[1]) * _UNITS[found[2]] < least:
            raise InputError(f"{self.where}: {self.name(flag)} needs a whole number of at least {least}. Correct it.")
        return int(float(found[1]) * _UNITS[found[2]])

    def hint(self, flag: Flag) -> int | None:
        """A number that may be unknown, such as a rank or a port."""
        text = str(self.raw(flag))
        return int(text) if re.fullmatch(r"[0-9]{1,9}", text) else None

    def sizes(self, flag: Flag) -> list[int]:
        """A list of numbers; empty if any is unknown."""
        words = re.findall(r"[^\s,\[\]]+", str(self.raw(flag)))
        return list(map(int, words)) if all(re.fullmatch(r"[0-9]{1,9}", word) for word in words) else []

    def label(self, flag: Flag) -> str | None:
        """A name that may be unknown, such as the model's."""
        value = self.raw(flag)
        value = value[0] if isinstance(value, list) and value else value
        return without_secrets(value) if value and isinstance(value, str) and unknown.is_known(value) else None

    def note(self, text: str) -> None:
        self.notes.append(f"{self.where}: {text}")


def without_secrets(name: str) -> str:
    return re.sub(r"(?<=://)\S*@|\?.*", "", name)


def is_secret(key: str) -> bool:
    return _SECRET.search(key) is not None


def masked(value: Any) -> Any:
    """The value with a placeholder for each secret, so that a flag that is written again shows where they go."""
    if isinstance(value, dict):
        return {key: AS_BEFORE if is_secret(str(key)) else masked(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(masked, value))
    return _URL_SECRETS.sub(AS_BEFORE, value) if isinstance(value, str) else value


def leaves(table: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict) and value:
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def from_yaml(table: Mapping[Any, Any]) -> list[Given]:
    return [Given(path, _decoded(value), "yaml") for path, value in leaves(table)]


def from_words(words: Sequence[str], table: type[Flag]) -> tuple[list[Given], list[str]]:
    """The flags, and the words that belong to none."""
    given, loose = [], []
    keys = keys_of(table)
    index = 0
    while index < len(words):
        found = _FLAG.fullmatch(words[index].strip())
        index += 1
        if not found:
            loose.append(words[index - 1])
            continue
        spelled, condition, sign, value = found.groups()
        key = _completed(key_of(spelled), table)
        following = words[index] if index < len(words) else "--end"
        is_switch = _SWITCH.match(key_of(keys.get(key, key))) and following.lower() not in ("true", "false")
        is_hidden = _SECRET.search(key) and key_of(following.partition("=")[0]) not in keys
        if not sign and not is_switch and index < len(words) and (is_hidden or not _FLAG.fullmatch(following)):
            value = following
            index += 1
        if value and keys.get(key) is table["GRAPH_SIZES"] and not sign:  # it takes several words
            while index < len(words) and (words[index].isdecimal() or unknown.is_mark(words[index])):
                value = f"{value} {words[index]}"
                index += 1
        if condition:  # it is there only under a condition
            given.append(Given(spelled, condition, "flag", key))
        else:
            given.append(
                Given(spelled, True if value is None else _decoded(value), "equals" if sign == "=" else "flag", key)
            )
    return given, loose


def _completed(key: str, table: type[Flag]) -> str:
    """The whole key of a flag that was cut short, which `argparse` accepts. TensorRT-LLM's `click` does not."""
    longer = {flag for full_key, flag in keys_of(table).items() if full_key.startswith(key) and flag.startswith("--")}
    is_short = key not in keys_of(table) and len(key) > 6 and len(longer) == 1 and table is not TrtllmFlag
    return key_of(longer.pop()) if is_short else key


def _decoded(value: Any) -> Any:
    """The value decoded, if it is JSON. An unknown value may stand in it without quotes."""
    if not (isinstance(value, str) and value.lstrip().startswith("{")):
        return value
    for text in (value, re.sub(r'(?<=":)\s*((?:[\ue000\ue001][^\ue002]*\ue002)+)(?=\s*[,}])', r'"\1"', value)):
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            continue
    return value
