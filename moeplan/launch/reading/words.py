"""Expands words as the shell does: quotes, variables, arrays, arithmetic and braces."""

import re
from collections.abc import Callable, Iterator, Mapping
from fnmatch import fnmatchcase

from moeplan.launch.reading import unknown
from moeplan.launch.reading.arithmetic import calculate

Variables = dict[str, dict[str, str]]  # by name and index; a plain value has the index 0, and `@` is the arguments
MAX_ITEMS = 4096  # of a range or a loop
_BREAK = "\ue003"  # marks the end of a word
_QUOTED = "\ue004"  # marks a word that exists even if it is empty
_PARAMETER = re.compile(r"([#!]?)(\w+|[@*#?$!])(?:\[([^]]*)\])?(:?[-=+?]|##?|%%?|//?|:|\^\^|,,|)(.*)", re.DOTALL)


def variables_of(values: Mapping[str, str]) -> Variables:
    return {name: {"0": value} for name, value in values.items()}


def array(items: list[str]) -> dict[str, str]:
    return {str(index): item for index, item in enumerate(items)}


def interpolated(text: str, values: Mapping[str, str]) -> str:
    """Fills in a value as Compose and `envsubst` do: only variables, and `$$` for a dollar sign."""
    words = Words(variables_of(values))
    pattern = r"\$(\$|[A-Za-z_]\w*|\{(?:[^{}]|\{[^{}]*\})*\})"
    return re.sub(pattern, lambda found: "$" if found[1] == "$" else words.text(f'"{found[0]}"'), text)


class Words:
    def __init__(self, variables: Variables, output_of: Callable[[str], str] = lambda _: unknown.opaque()) -> None:
        self.variables = variables
        self._output_of = output_of

    def split(self, source: str) -> list[str]:
        fields = (field for word in _braces(source) for field in self._expand(word).split(_BREAK))
        return [field.replace(_QUOTED, "") for field in fields if field]

    def text(self, source: str) -> str:
        """Expands a word as in an assignment, which keeps its spaces."""
        return self._expand(source, splits=False).replace(_BREAK, " ").replace(_QUOTED, "")

    def document(self, source: str) -> str:
        """Expands a here-document, in which quotes are plain characters."""
        return self._expand(source, quoted=True, splits=False).replace(_BREAK, " ").replace(_QUOTED, "")

    def number(self, source: str) -> str:
        return calculate(self.text(source), lambda name: self.text(f"${{{name}}}"), self.set)

    def set(self, name: str, value: str) -> None:
        self.variables[name] = {"0": value}

    def _expand(self, source: str, quoted: bool = False, splits: bool = True) -> str:
        pieces = []
        start = 0
        while start < len(source):
            char = source[start]
            end = start + 1
            if char == "\\":
                escaped = source[end : end + 1]
                end += 1
                if escaped == "\n":
                    piece = ""
                elif not quoted or escaped in '$`"\\':
                    piece = escaped
                else:
                    piece = char + escaped
            elif char in "'\"" and not quoted:
                end = _end(source, start)
                inner = source[start + 1 : end - 1]
                is_list = char == '"' and re.fullmatch(r"\$@|\$\{(@|\w+\[@\])[^}]*\}", inner)
                piece = inner if char == "'" else self._expand(inner, quoted=True)
                if not is_list:
                    piece = _QUOTED + piece
            elif char == "`" or (char == "$" and re.match(r"[\w{(@*#?$!]", source[end : end + 1])):
                end = _end(source, start)
                piece = self._substitute(source[start:end], quoted, splits)
            elif char == "$" and not quoted and source[end : end + 1] == "'":
                end = _end(source, end)
                piece = source[start + 2 : end - 1].replace("\\n", "\n")
            else:
                piece = _BREAK if char.isspace() and splits and not quoted else char
            pieces.append(piece)
            start = end
        return "".join(pieces)

    def _substitute(self, source: str, quoted: bool, splits: bool) -> str:
        if source.startswith("$(("):
            return self.number(source[3:-2])
        if source.startswith(("$(", "`")):
            items = [self._output_of(source[2:-1] if source.startswith("$") else source[1:-1])]
        elif parameter := _PARAMETER.fullmatch(source[2:-1] if source.startswith("${") else source[1:]):
            prefix, name, index, sign, operand = parameter.groups()
            items = self._items(name, index, prefix)
            is_set = bool(items) and not unknown.is_unset(items[0]) and (any(items) or not sign.startswith(":"))
            if sign in ("+", ":+") and not is_set:
                return ""
            if sign in ("=", ":=") and not is_set:
                self.set(name, self.text(operand))
            if sign in ("+", ":+") or (sign in ("-", ":-", "=", ":=") and not is_set):
                return self.text(operand) if quoted and operand[:1] == '"' else self._expand(operand, quoted, splits)
            if sign == ":" and "@" in (name, index):
                items = self._sliced(["", *items] if name == "@" else items, operand)  # the arguments count from 1
            elif sign and sign[-1] not in "-=?":
                items = [self._edited(item, sign, operand) for item in items]
            if "*" in (name, index):
                items = [" ".join(items)]
        else:
            items = [unknown.opaque()]
        if quoted or not splits:
            return (_QUOTED + _BREAK).join(items)
        return re.sub(r"\s+", _BREAK, " ".join(items))

    def _items(self, name: str, index: str | None, prefix: str) -> list[str]:
        if name == "#":
            name, prefix = "@", "#"
        if name in ("?", "$", "!", "0"):
            return ["0" if name == "?" else unknown.opaque()]
        if name.isdigit():
            argument = self.variables.get("@", {}).get(str(int(name) - 1))
            if argument is not None:
                return [argument]
        values = self.variables.get("@", {}) if name in "@*" else self.variables.get(name, {"0": unknown.unset(name)})
        if name in "@*" or index in ("@", "*"):
            items = list(values.values())
            if prefix and len(items) == 1 and unknown.is_mark(items[0]):
                return [unknown.marks(items[0])]
            if prefix == "#":
                return [str(len(items))]
            return list(values) if prefix else items
        key = self.key(index or "0", values)
        is_whole = unknown.is_known(key + "".join(values.values()))
        value = values.get(key, "" if is_whole else unknown.marks(key + "".join(values.values())))
        if prefix and not unknown.is_known(value):
            return [unknown.marks(value)]
        if prefix == "#":
            return [str(len(value))]
        return self._items(value or "_", None, "") if prefix else [value]

    def key(self, index: str, values: Mapping[str, str]) -> str:
        """The key that an index stands for: a number, unless the array has names for keys."""
        text = self.text(index)
        return text if text in values or (text.isidentifier() and text not in self.variables) else self.number(text)

    def _sliced(self, items: list[str], bounds: str) -> list[str]:
        numbers = [self.number(bound) for bound in bounds.split(":")]
        if not unknown.is_known("".join(numbers)):
            return [unknown.marks("".join(numbers))]
        return items[int(numbers[0]) :][: int(numbers[1]) if numbers[1:] else None]

    def _edited(self, value: str, sign: str, operand: str) -> str:
        if not unknown.is_known(value):
            return unknown.marks(value)
        if sign in ("^^", ",,"):
            return value.upper() if sign == "^^" else value.lower()
        if sign == ":":
            return "".join(self._sliced(list(value), operand))
        if sign.startswith("/"):
            old, _, new = operand.partition("/")
            if re.search(r"[*?[]", old):
                return unknown.opaque()
            return value.replace(self.text(old), self.text(new), -1 if sign == "//" else 1)
        pattern = self.text(operand)
        cuts = range(len(value) + 1)
        if sign.startswith("#"):
            rests = [value[cut:] for cut in cuts if fnmatchcase(value[:cut], pattern)]
        else:
            rests = [value[:cut] for cut in reversed(cuts) if fnmatchcase(value[cut:], pattern)]
        return rests[0 if len(sign) == 1 else -1] if rests else value


def _end(source: str, start: int) -> int:
    """The position just past the quotation or the expansion that starts here."""
    if plain := re.compile(r"\$([A-Za-z_]\w*|[^{(])").match(source, start):
        return plain.end()
    position = start + 1 if source[start] == "$" else start
    opener = source[position]
    closer = {"{": "}", "(": ")"}.get(opener, opener)
    position += 1
    while position < len(source) and source[position] != closer:
        opens = source[position : position + 2] in ("${", "$(") or (
            opener in "{(" and source[position] in "'\"" + opener
        )
        if opener != "'" and opens:
            position = _end(source, position)
        else:
            position += 2 if source[position] == "\\" and opener != "'" else 1
    return position + 1


def _braces(source: str) -> Iterator[str]:
    found = re.fullmatch(r"([^'\"{]*)(?<!\$)\{(?:(\d{1,6})\.\.(\d{1,6})|([\w.-]+(?:,[\w.-]+)+))\}([^{]*)", source)
    if not found:
        yield source
        return
    head, first, last, listed, tail = found.groups()
    items = listed.split(",") if listed else range(int(first), int(last) + 1)
    for item in items:
        yield f"{head}{item}{tail}"
