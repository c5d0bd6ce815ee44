"""Runs the steps of a start, and notes which of them fail."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from engine_check.messages import Answer


class Refused(Exception):
    """A start broke a rule that the check restates, since the code that holds it cannot run here."""


class Stopped(Exception):
    """A stage failed that later ones need."""


def require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise Refused(otherwise)


@contextmanager
def stage(answer: Answer, name: str, needed: bool = True) -> Iterator[None]:
    answer.stage = name
    try:
        yield
    except Stopped:
        raise
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        failure = f"{name}: {describe(error)}"
        if failure not in answer.failures:
            answer.failures.append(failure)
        if needed:
            raise Stopped from error


def describe(error: BaseException) -> str:
    """The error on one line, with the engine's last line that it passed through."""
    text = " ".join(str(error).split())[:400]
    if isinstance(error, Refused):
        return text
    frames = traceback.extract_tb(error.__traceback__)
    places = [f"{frame.filename.rpartition('-packages/')[2]}:{frame.lineno}" for frame in frames]
    in_engine = [place for place in places if place.startswith(("sglang/", "vllm/"))]
    return f"{type(error).__name__}: {text} ({(in_engine or places)[-1]})"
