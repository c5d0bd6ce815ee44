"""Typed access to a model's config.json, with errors that name the key."""

from collections.abc import Mapping
from typing import Any

from costmodel.errors import InputError

_LARGEST = 2**40  # far above any real width or context, and safe to multiply as floats


class ConfigKeys:
    """Treats null as absent, and remembers which keys were asked for."""

    def __init__(self, values: Mapping[str, Any], where: str) -> None:
        self.values = {key: value for key, value in values.items() if value is not None}
        self.where = where
        self.asked: set[str] = set()

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def has(self, *keys: str) -> bool:
        return any(key in self for key in keys)

    def error(self, message: str) -> InputError:
        return InputError(f"{self.where}: {message}")

    def unsupported(self, key: str, why: str) -> InputError:
        return self.error(f"{key} {why}. moeplan does not model this; `moeplan list models` shows some that it does.")

    def get(self, key: str, default: Any = None) -> Any:
        self.asked.add(key)
        return self.values.get(key, default)

    def count(self, *keys: str, default: int | None = None, least: int = 1, most: int = _LARGEST) -> int:
        """The whole number under a key or its aliases, which must agree."""
        found = {key: self._constant(key, least, most) for key in keys if key in self}
        if len(set(found.values())) > 1:
            raise self.error(" but ".join(f"{key} is {value}" for key, value in found.items()) + ". Keep one.")
        if found:
            return next(iter(found.values()))
        if default is None:
            raise self.error(f"{keys[0]} is missing. Use the checkpoint's whole config.json.")
        return default

    def optional_count(self, key: str) -> int | None:
        return self.count(key, default=0, least=0) or None

    def first_count(self, *keys: str) -> int | None:
        """The count under the first key that is there; the later ones may differ."""
        self.asked.update(keys)
        return next((self.optional_count(key) for key in keys if key in self), None)

    def limit(self, *keys: str, default: int | None = None) -> int | None:
        """A count, or None where it is 0 or -1."""
        if any(str(self.get(key)).strip() == "-1" for key in keys):
            return None
        return self.count(*keys, default=default, least=0) or None

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if str(value).lower() not in ("true", "false", "1", "0"):
            raise self.error(f"{key} is {value!r:.40}. Write true or false.")
        return str(value).lower() in ("true", "1")

    def items(self, key: str) -> list[Any]:
        value = self.get(key, [])
        if not isinstance(value, list):
            raise self.error(f"{key} is {value!r:.40}. Write a list in brackets.")
        return value

    def indices(self, key: str, layers: int) -> set[int]:
        """Layer indices from a list, or from text with commas."""
        text = self.get(key)
        values = text.split(",") if isinstance(text, str) else self.items(key)
        return {self.whole(key, value, 0, layers - 1) for value in values}

    def per_layer(self, key: str, layers: int, *valid: object) -> list[str]:
        """One of `valid` for each layer, as text; empty if the key is absent. Later items are the MTP layers'."""
        items = [str(item).strip().lower().removesuffix(".0") for item in self.items(key)]
        for item in items:
            if item not in map(str, valid):
                raise self.unsupported(key, f"holds {item!r:.40}, which is none of {', '.join(map(str, valid))}")
        if 0 < len(items) < layers:
            raise self.error(f"{key} has {len(items)} items for {layers} layers. Give one for each layer.")
        return items[:layers]

    def section(self, key: str) -> "ConfigKeys":
        value = self.get(key, {})
        if not isinstance(value, Mapping):
            raise self.error(f"{key} is {value!r:.40}. Write an object in braces.")
        return ConfigKeys(value, f"{self.where}, {key}")

    def _constant(self, key: str, least: int, most: int) -> int:
        """One number, which a list may repeat for each layer."""
        value = self.get(key)
        numbers = {self.whole(key, item, least, most) for item in (value if value and type(value) is list else [value])}
        if len(numbers) > 1:
            raise self.unsupported(key, f"differs between layers, from {min(numbers):,} to {max(numbers):,}")
        return numbers.pop()

    def whole(self, key: str, value: Any, least: int = 1, most: int = _LARGEST) -> int:
        digits = str(value).strip().removesuffix(".0")
        if not digits.isdecimal() or len(digits) > 20 or not least <= int(digits) <= most:
            raise self.error(f"{key} is {value!r:.40}. Write a whole number from {least} to {most:,}.")
        return int(digits)
