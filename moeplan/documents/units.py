"""The short texts that options take: speeds, times and pins."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from costmodel.errors import InputError, unknown
from costmodel.layout import FIELDS, LayoutField
from costmodel.limits import MAX_GPUS
from costmodel.roles import ROLES
from studies.pools import PoolSummary

_QUANTITY = re.compile(r"\s*([+]?(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?)\s*([a-z/ ]*?)\s*")
_MS = {"ms": 1.0, "msec": 1.0, "s": 1e3, "sec": 1e3}
_SPEEDS = ("tps", "tok/s", "toks/s", "token/s", "tokens/s", "t/s", "tok/sec", "tokens/sec")

PINS = {"instances": LayoutField(int, 1, MAX_GPUS, "Instances of the phase."), "dp": FIELDS["gpus"], **FIELDS}
MAX_PIN_VALUES = 64
NO_SLO = "none"


def milliseconds(text: object, option: str) -> float:
    """Parses a time; for the SLO also a speed, as the time per token. `20tps` gives exactly what `50ms` does."""
    match = _QUANTITY.fullmatch(str(text).lower())
    number, unit = (float(match[1]), match[2].replace(" ", "")) if match else (0.0, "?")
    speeds = _SPEEDS if option == "slo" else ()
    if 1e-9 < number < 1e12 and (unit in _MS or unit in speeds):
        return float(f"{1e3 / number if unit in speeds else number * _MS[unit]:.12g}")
    forms = "a speed per user (20tps), a time per token (50ms, 0.05s), or none" if speeds else "a time (2s, 500ms)"
    fault = "has no unit, so it is ambiguous" if not unit else "is not a positive number with a unit"
    raise InputError(f"{option} {text!r} {fault}. Valid: {forms}.")


def tpot_ms(slo: object) -> float:
    """The time per token that an SLO allows; infinite for `none`."""
    return math.inf if str(slo).strip().lower() == NO_SLO else milliseconds(slo, "slo")


def pins_of(pools: Iterable[PoolSummary]) -> tuple[str, ...]:
    """The pins that leave the search no other fleet than these pools."""
    pins = {
        f"{pool.phase}.{name}": (float(getattr(pool, name)),)
        for pool in pools
        for name, declared in PINS.items()
        if pool.role in declared.roles and name != "dp"
    }
    return pin_texts(dict(sorted(pins.items())))


def parse_pins(given: Iterable[str] | Mapping[str, Any]) -> dict[str, tuple[float, ...]]:
    """Parses pins from `PHASE.FIELD=VALUE,...` texts, or from a table of them, flat or by phase."""
    pins: dict[str, tuple[float, ...]] = {}
    for key, values in _pairs(given):
        phase, _, field = key.strip().lower().replace("-", "_").partition(".")
        if phase not in ROLES:
            raise InputError(f"pin {key!r}: {unknown('phase', phase, ROLES)} Write it as decode.ep=144.")
        valid = [name for name, declared in PINS.items() if ROLES[phase] in declared.roles]
        if field not in valid:
            raise InputError(f"pin {key!r}: {unknown(f'{phase} field', field, valid)}")
        numbers = tuple(sorted({_pin_value(key, field, value) for value in values}))
        if not 0 < len(numbers) <= MAX_PIN_VALUES:
            raise InputError(f"pin {key!r} needs 1 to {MAX_PIN_VALUES} values.")
        if pins.setdefault(f"{phase}.{field}", numbers) != numbers:
            raise InputError(f"{phase}.{field} is pinned twice. To allow several values, list them: {key}=32,64.")
    return dict(sorted(pins.items()))


def pin_texts(pins: Mapping[str, tuple[float, ...]]) -> tuple[str, ...]:
    return tuple(f"{key}={','.join(f'{value:.12g}' for value in values)}" for key, values in pins.items())


def _pairs(given: Iterable[str] | Mapping[str, Any], prefix: str = "") -> Iterable[tuple[str, list[Any]]]:
    if not isinstance(given, Mapping):
        texts = [given] if isinstance(given, str) else given
        for text in texts:
            key, equals, values = str(text).partition("=")
            if not equals:
                raise InputError(f"pin {text!r} has no value. Write it as PHASE.FIELD=VALUE, such as decode.ep=144.")
            yield key, values.split(",")
        return
    for key, value in given.items():
        if isinstance(value, Mapping):
            yield from _pairs(value, f"{prefix}{key}.")
        else:
            yield prefix + key, list(value) if isinstance(value, list | tuple) else str(value).split(",")


def _pin_value(key: str, field: str, value: object) -> float:
    text = str(value).strip().lower()
    try:
        number = float({"true": "1", "false": "0"}.get(text, text))
    except ValueError:
        number = math.nan
    least, most = PINS[field].least, PINS[field].most
    is_whole = PINS[field].type is not float
    if not least <= number <= most or (is_whole and not number.is_integer()):
        kind = "whole number" if is_whole else "number"
        raise InputError(f"pin {key}={value}: give a {kind} from {least:g} to {most:,}.")
    return number
