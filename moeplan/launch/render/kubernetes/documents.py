"""Manifests as YAML that Kubernetes reads back as it was meant."""

import re
from collections.abc import Iterable
from typing import Any

import yaml

Manifest = dict[str, Any]
# Kubernetes reads more words as booleans and numbers than PyYAML does, such as `y` and `1e3`.
LOOKS_TYPED = re.compile(r"[yYnN]$|[-+]?\.?[0-9]")


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _text(dumper: _Dumper, text: str) -> yaml.ScalarNode:
    style = None
    if "\n" in text:
        style = "|"
    elif LOOKS_TYPED.match(text):
        style = '"'
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _text)


def dump(manifests: Iterable[Manifest]) -> str:
    return yaml.dump_all(manifests, Dumper=_Dumper, sort_keys=False, width=2**30)


def present(**fields: Any) -> Manifest:
    """A manifest of the fields that are not empty."""
    return {name: value for name, value in fields.items() if value}
