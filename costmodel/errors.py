"""The two ways in which a request fails, and the wording that their messages share."""

import difflib
import warnings
from collections.abc import Iterable


class InputError(ValueError):
    """The input is wrong. The message names the cause and the fix."""


class Infeasible(Exception):
    """The input is valid, but nothing meets the limits."""


class InputWarning(UserWarning):
    """The input was read, but a part of it was dropped or something was assumed."""


def warn(message: str) -> None:
    warnings.warn(message, InputWarning, stacklevel=3)


def unknown(what: str, name: str, valid: Iterable[str]) -> InputError:
    """The error for a name that is not among the valid ones, with the nearest one if any is near."""
    names = list(valid)
    near = difflib.get_close_matches(name.lower(), names, n=2)
    near.sort(key=lambda match: not name.lower().startswith(match[0]))  # `epp` is as near to `pp` as to `ep`
    hint = f" Did you mean {near[0]!r}?" if near else ""
    return InputError(f"unknown {what} {name!r}.{hint} Valid: {', '.join(names)}.")
