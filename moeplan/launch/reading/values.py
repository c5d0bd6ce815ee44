"""Settings that come without a command: an engine's own YAML, or a chart's values with a section for each role."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from costmodel.errors import InputError
from moeplan.launch.reading.dialects import DIALECTS
from moeplan.launch.reading.line import key_of, keys_of, leaves
from moeplan.launch.reading.manifests import Table, tables, text
from moeplan.launch.reading.sources import Command, Context, Source, Sources, role_in

_SECTION = re.compile(
    r"(prefill|decode|context|generation|ctx|gen)(-(servers?|workers?|config))?|aggregated|model-spec"
)
_COUNT = re.compile(r"(num-)?(workers|replicas|instances)|replica-count|count")
_MODEL = re.compile(r"(^|\.)(model(-path|-name|-url|-id)?|model(-artifacts)?\.(name|path|id|uri|hf-id))$")
_MENTIONS = {"trtllm": r"trtllm|tensorrt|context_servers", "sglang": r"sglang", "vllm": r"vllm"}
_SHORT_NAMES = {
    "parallelism.tensor": "TP",
    "parallelism.data": "DP",
    "tp": "TP",
    "ep": "EP",
    "expert-parallel-size": "EP",
}


def values_in(sources: Sources, document: Table, source: Source) -> list[Command]:
    sections: dict[str, list[tuple[str, Any]]] = {}
    for name, section in _sections(document):
        sections.setdefault(role_in(name) or name, []).extend(_leaves(section))
    everything = list(_leaves(document))
    model = next((value for path, value in everything if _MODEL.search(key_of(path)) and isinstance(value, str)), None)
    commands = []
    for name, found in (sections or {"": everything}).items():
        engine = _engine(found, source)
        if not engine:
            continue
        where = f"{source.path}, {name}" if name else str(source.path)
        counts = [value for path, value in found if name and _COUNT.fullmatch(key_of(path))]
        counts += [value for path, value in everything if key_of(path).endswith(f"{name}-workers") and name]
        copies = sources.count(next(iter(counts), None), "the number of instances", where)
        context = Context(where, source.path.parent, role=role_in(name), names=(source.path.name,), copies=copies)
        words = [text(word) for path, value in found if key_of(path).endswith("args") for word in _words(value)]
        config = dict(_settings(found, engine)) if name else document
        if model:
            config = {"model": model.removeprefix("hf://")} | config
        commands.append(Command(engine, "", tuple(words), {}, context, {}, config))
    if sections and commands:
        sources.notes.append(f"{source.path} was read by the names of its keys. `helm template` gives the exact lines.")
    return commands


def _sections(node: Table) -> Iterator[tuple[str, Table]]:
    for key, value in node.items():
        is_section = _SECTION.fullmatch(key_of(str(key)))
        for index, child in enumerate(tables(value if isinstance(value, list) else [value])):
            if is_section:
                yield (f"{key} {index + 1}" if index else str(key)), child
            else:
                yield from _sections(child)


def _leaves(node: Table, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value with its dotted path, also in YAML within a text, and in lists such as that of containers."""
    for path, value in leaves(node, prefix):
        if isinstance(value, str) and re.match(r"\s*(#.*\s*)*\w+:.*\n", value):
            with suppress(InputError):
                value = [Source(Path(path), value).table()]
        if not tables(value):
            yield path, value
        for child in tables(value):
            yield from _leaves(child, f"{path}.")


def _words(value: Any) -> list[Any]:
    return value if isinstance(value, list) else text(value).split()


def _settings(found: list[tuple[str, Any]], engine: str) -> Iterator[tuple[str, Any]]:
    """Each key of the engine's table, however deep it lies."""
    table = DIALECTS[engine].table
    keys = keys_of(table)
    for path, value in found:
        parts = path.split(".")
        endings = [".".join(parts[start:]) for start in range(len(parts))]
        inner = [key for key in keys if key.endswith(f".{key_of(parts[-1])}") and "-" in key_of(parts[-1])]
        known = [ending for ending in endings if key_of(ending) in keys and len(key_of(ending)) > 2]
        short = [_SHORT_NAMES[key_of(ending)] for ending in endings if key_of(ending) in _SHORT_NAMES]
        if known:
            if keys[key_of(known[0])].name != "CONFIG" and "graph" not in path.removesuffix(known[0]).lower():
                yield known[0], value
        elif short:
            yield str(table.__members__.get(short[0], short[0])).lstrip("-"), value
        elif inner:
            yield str(keys[inner[0]]).lstrip("-"), value


def _engine(found: list[tuple[str, Any]], source: Source) -> str | None:
    """The engine that knows most of the section's keys, unless the file names just one."""
    flags = {word.partition("=")[0] for _, value in found for word in map(text, _words(value)) if word[:2] == "--"}
    scores = {}
    for engine, dialect in DIALECTS.items():
        keys = keys_of(dialect.table)
        names = {keys[key].name for key in map(key_of, [*dict(_settings(found, engine)), *flags]) if key in keys}
        scores[engine] = len(names) if names & {"TP", "DP", "EP", "REQUESTS"} else 0
    best = [engine for engine, score in scores.items() if score == max(scores.values()) > 0]
    name_and_text = source.path.name + source.text
    named = [
        engine for engine, pattern in _MENTIONS.items() if scores[engine] and re.search(f"(?i){pattern}", name_and_text)
    ]
    chosen = named if len(named) == 1 else best
    if len(chosen) > 1:
        raise InputError(
            f"{source.path} could be for {' or '.join(chosen)}. Give the command that reads it too, or name the "
            "engine in a comment."
        )
    return next(iter(chosen), None)
