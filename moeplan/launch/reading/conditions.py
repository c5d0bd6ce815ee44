"""The shell's tests. A result is True, False, or the marks of what it depends on."""

import operator
import re
from collections.abc import Callable
from fnmatch import fnmatchcase

from moeplan.launch.reading import unknown

Status = bool | str
_COMPARISONS = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


def negated(status: Status) -> Status:
    return status if isinstance(status, str) else not status


def joined(statuses: list[Status], decisive: bool) -> Status:
    """Joins statuses with `or` if `decisive` is True, and with `and` if it is False."""
    if decisive in statuses:
        return decisive
    return "".join(status for status in statuses if isinstance(status, str)) or not decisive


def holds(words: list[str], exists: Callable[[str], bool]) -> Status:
    for signs, decisive in ((("||", "-o"), True), (("&&", "-a"), False)):
        for index, word in enumerate(words):
            if word in signs and words[:index].count("(") == words[:index].count(")"):
                return joined([holds(words[:index], exists), holds(words[index + 1 :], exists)], decisive)
    match words:
        case ["!", *rest]:
            return negated(holds(rest, exists))
        case ["(", *inner, ")"]:
            return holds(inner, exists)
        case ["-z", value]:
            return negated(holds([value], exists))
        case ["-n", value] | [value]:
            return unknown.marks(value) if unknown.is_mark(value) and not unknown.is_unset(value) else _has_text(value)
        case ["-f" | "-e" | "-r" | "-s", name] if exists(name):
            return True
        case [left, "=" | "==" | "!=" as sign, ""] if unknown.is_unset(left):
            return sign != "!="
        case [left, sign, right] if unknown.is_known(left + right):
            return _compared(left, sign, right)
    return unknown.marks("".join(words)) if len(words) == 3 else unknown.opaque()


def _has_text(value: str) -> bool:
    return bool(value) and not unknown.is_unset(value)


def _compared(left: str, sign: str, right: str) -> Status:
    if sign in ("=", "==", "!="):
        return (left == right or fnmatchcase(left, right)) == (sign != "!=")
    try:
        if sign == "=~" and "[:" not in right:
            return re.search(right, left) is not None
        return _COMPARISONS[sign](int(left), int(right))
    except (KeyError, ValueError, re.error):
        return unknown.opaque()
