"""A value that the files do not give is a mark within the text, so that it is asked for only where it matters."""

import re

from costmodel.errors import InputError

_MARK = re.compile("[\ue000\ue001]([^\ue000-\ue002]*)\ue002")


def unset(name: str) -> str:
    """A variable that nothing defines. `${NAME:-default}` takes its default."""
    return f"\ue000{name}\ue002"


def opaque(name: str = "") -> str:
    """A value that exists only when the deployment runs. Without a name, no `--set` can give it."""
    return f"\ue001{name}\ue002"


def is_known(text: str) -> bool:
    return "\ue002" not in text


def is_mark(text: str) -> bool:
    return _MARK.fullmatch(text) is not None


def is_unset(text: str) -> bool:
    return is_mark(text) and text.startswith("\ue000")


def names(text: str) -> list[str]:
    return [name for name in dict.fromkeys(_MARK.findall(text)) if name]


def marks(text: str) -> str:
    """What stands for anything that is computed from this text."""
    return "".join(map(opaque, names(text))) or opaque()


def unmarked(text: str) -> str:
    return _MARK.sub("", text)


def shown(text: str) -> str:
    return _MARK.sub(lambda mark: f"${{{mark[1]}}}", text)


def needed(what: str, text: str, where: str) -> InputError:
    missing = names(text)
    if not missing:
        return InputError(f"{where}: {what} comes from a command, and moeplan runs none. Write its value in a copy.")
    return InputError(
        f"{where}: {what} depends on {' and '.join(missing)}, which the files do not define. "
        f"Give {' '.join(f'--set {name}=VALUE' for name in missing)}."
    )
