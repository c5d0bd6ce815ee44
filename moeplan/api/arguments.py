"""Has pydantic check what programs pass to the Python functions, as click does for the commands."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Annotated, ParamSpec, TypeVar

from pydantic import ConfigDict, Field, ValidationError, validate_call

from costmodel.errors import InputError, unknown

Seed = Annotated[int, Field(ge=0, lt=2**31)]
P = ParamSpec("P")
R = TypeVar("R")


def checked(function: Callable[P, R]) -> Callable[P, R]:
    """An argument that does not fit its annotation raises an InputError."""
    names = list(inspect.signature(function).parameters)
    validated = validate_call(config=ConfigDict(arbitrary_types_allowed=True, defer_build=True))(function)

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return validated(*args, **kwargs)
        except ValidationError as error:
            if error.title != function.__name__:  # from within the function
                raise
            fault = error.errors()[0]
            name = names[fault["loc"][0]] if isinstance(fault["loc"][0], int) else fault["loc"][0]
            if fault["type"] == "unexpected_keyword_argument":
                raise unknown("option", name, names) from None
            why = fault["msg"].replace("Input", "It").replace("valid integer", "whole number")
            raise InputError(f"{name} is {fault['input']!r:.60}. {why}.") from None

    return call
