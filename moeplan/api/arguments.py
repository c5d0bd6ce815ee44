"""Checks what programs pass to the Python functions, as click does for the commands."""

import inspect
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Annotated, ParamSpec, TypeVar

import pydantic

from costmodel.errors import InputError, unknown

Seed = Annotated[int, pydantic.Field(ge=0, lt=2**31)]
P = ParamSpec("P")
R = TypeVar("R")


def known_keywords(*options: Iterable[str]) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """A misspelt keyword raises an InputError with the nearest one. `options` name what the function's `**` takes."""

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        parameters = inspect.signature(function).parameters.values()
        named = [parameter.name for parameter in parameters if parameter.kind is not parameter.VAR_KEYWORD]
        known = dict.fromkeys(name for names in (named, *options) for name in names)

        @wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            for name in kwargs:
                if name not in known:
                    raise unknown("option", name, known)
            return function(*args, **kwargs)

        return call

    return decorate


def checked(function: Callable[P, R]) -> Callable[P, R]:
    """An argument that does not fit its annotation raises an InputError."""
    names = list(inspect.signature(function).parameters)
    config = pydantic.ConfigDict(arbitrary_types_allowed=True, defer_build=True)
    validated = pydantic.validate_call(config=config)(function)

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return validated(*args, **kwargs)
        except pydantic.ValidationError as error:
            if error.title != function.__name__:  # it was raised within the function
                raise
            fault = error.errors()[0]
            position_or_name = fault["loc"][0]
            name = names[position_or_name] if isinstance(position_or_name, int) else position_or_name
            why = fault["msg"].replace("Input", "It").replace("valid integer", "whole number")
            raise InputError(f"{name} is {fault['input']!r:.60}. {why}.") from None

    return call
